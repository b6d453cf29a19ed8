"""Rank each query's right answer, and turn the ranks into scores with their uncertainty."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from clipft.checkpoint.classifier import Classifier

BLOCK_SCORES = 2**23
WAYS = ("image_to_text", "text_to_image")
MATCHES = "image_to_image"
CUTS = {**dict.fromkeys((*WAYS, MATCHES), (1, 5, 10)), "zero_shot": (1, 5)}
_MEANS = {"mean_r1": (1,), "mean_recall": (1, 5, 10)}

Change = dict[str, Any]  # a `value` and its `interval`


class Task(NamedTuple):
    queries: Tensor
    candidates: Tensor
    positives: np.ndarray  # (query, candidate) rows; every query has one
    clusters: np.ndarray  # of the queries. Those of one picture, its copies or its group are not independent

    @property
    def frequencies(self) -> np.ndarray:
        """The share of the queries that each candidate is right for."""
        counts = np.bincount(np.unique(self.positives, axis=0)[:, 1], minlength=len(self.candidates))
        return counts / len(self.queries)

    @property
    def balancing_weights(self) -> np.ndarray:
        """With these weights on the queries, every candidate counts the same."""
        queries, candidates = np.unique(self.positives, axis=0).T
        return np.bincount(queries, 1 / self.frequencies[candidates])


class Matches(NamedTuple):
    """The task of finding a picture's item. Its right answers may be too many to list."""

    pictures: Tensor
    items: np.ndarray  # of each picture
    duplicates: np.ndarray  # equal for a picture and its copies
    queries: np.ndarray  # rows of `pictures`; every query has a right answer
    candidates: np.ndarray
    clusters: np.ndarray  # of the queries

    def compared(self, queries: slice) -> tuple[Tensor, Tensor]:
        """On the host, their cosines with the candidates, and which of those are right. A copy comes last."""
        rows = self.queries[queries]
        is_same, is_copy = (
            torch.from_numpy(ids[rows, None] == ids[self.candidates]) for ids in (self.items, self.duplicates)
        )
        cosines = (self.pictures[rows.tolist()] @ self.pictures.T).cpu()[:, self.candidates]
        return cosines.masked_fill_(is_copy, -torch.inf), is_same & ~is_copy


class Outcomes(NamedTuple):
    """A value for each query of a task."""

    ranks: np.ndarray
    by_chance: np.ndarray  # for each cut, how often this query's top answers would suit a random query
    clusters: np.ndarray
    balancing_weights: np.ndarray
    average_precisions: np.ndarray = np.zeros(0)  # only of `Matches`


def rank_matches(task: Matches, rows: range) -> tuple[np.ndarray, np.ndarray]:
    """The ranks and the average precisions of these queries. A tie with a wrong answer loses."""
    ranks, precisions, size = [], [], max(1, BLOCK_SCORES // 4 // len(task.pictures))
    for start in rows[::size]:
        cosines, is_right = task.compared(slice(start, min(start + size, rows.stop)))
        cosines[is_right] = cosines[is_right].nextafter(torch.tensor(-torch.inf))
        hits = is_right.gather(1, cosines.argsort(dim=1, descending=True))
        found = hits.cumsum(1)
        ranks += (1 + (found == 0).sum(1)).tolist()
        precisions += ((hits * found / torch.arange(1, hits.shape[1] + 1)).sum(1) / found[:, -1]).tolist()
    return np.array(ranks, np.int64), np.array(precisions)


def rank(task: Task, cuts: tuple[int, ...], rows: range) -> tuple[np.ndarray, np.ndarray]:
    """`ranks` and `by_chance` for these queries. Ranks count from 1, and a tie with a wrong answer loses."""
    positives, frequencies = task.positives[np.argsort(task.positives[:, 0], kind="stable")], task.frequencies
    ranks, by_chance = np.empty(len(rows), np.int64), np.zeros((len(rows), len(cuts)))
    size, depths = max(1, BLOCK_SCORES // len(frequencies)), np.minimum(cuts, len(frequencies))
    for start in rows[::size]:
        scores = task.queries[start : min(start + size, rows.stop)] @ task.candidates.T
        block = slice(start - rows.start, start - rows.start + len(scores))
        if np.ptp(frequencies):  # otherwise chance is the same for every model
            top = scores.topk(depths[-1]).indices.cpu().numpy()
            by_chance[block] = frequencies[top].cumsum(1)[:, depths - 1].clip(max=1)
        first, last = np.searchsorted(positives[:, 0], [start, start + len(scores)])
        query, candidate = torch.from_numpy(positives[first:last] - [start, 0]).to(scores.device).T
        best = scores.new_full((len(scores),), -torch.inf)
        best.scatter_reduce_(0, query, scores[query, candidate], "amax")
        scores[query, candidate] = -torch.inf
        ranks[block] = 1 + scores.ge_(best[:, None]).sum(1).cpu().numpy()
    return ranks, by_chance


class _Hits(NamedTuple):
    hits: np.ndarray
    by_chance: np.ndarray
    clusters: np.ndarray
    weights: np.ndarray


@dataclass
class Scores:
    outcomes: dict[str, Outcomes]  # by task
    pictures_digest: str = ""  # of the pictures that could be read, in order
    classes: int = 0
    items: int = 0
    shared_pictures: int = 0  # that were left out
    by_size: dict[int, "Scores"] = field(default_factory=dict)
    general: "Scores | None" = None
    review: dict[str, Any] = field(default_factory=dict)
    classifier: Classifier | None = None  # calibrated on these pictures
    has_own_captions: bool = False  # as in `EmbeddedSet`

    def plain(self) -> dict[str, Any]:
        named, ranks = dict(self._hits()), {task: each.ranks for task, each in self.outcomes.items()}
        result: dict[str, Any] = {
            name: float(np.average(each.hits, weights=each.weights)) for name, each in named.items()
        }
        for name, cuts in self._means():
            result[name] = float(np.mean([result[f"{way}_r{cut}"] for way in WAYS for cut in cuts]))
        result |= {
            f"{way}_median_rank": float(np.median(ranks[way])) for way in (*WAYS, MATCHES) if way in ranks
        }
        pictures = self.outcomes.get(MATCHES) or self.outcomes["image_to_text"]
        result |= {"images": len(pictures.ranks), "captions": len(ranks.get("text_to_image", ()))}
        result["groups"] = len(np.unique(pictures.clusters))
        result["shared_pictures"] = self.shared_pictures
        result |= {name: count for name, count in (("classes", self.classes), ("items", self.items)) if count}
        result |= {"has_own_captions": True} if self.has_own_captions else {}
        result["intervals"] = {
            name: wilson_interval(each.hits, each.clusters, each.weights) for name, each in named.items()
        }
        if self.by_size:
            result["by_size"] = {str(size): scores.plain() for size, scores in self.by_size.items()}
        if self.general:
            result["general"] = self.general.plain()
        return result

    def change_from(self, base: "Scores", picked_from: int = 1) -> dict[str, Change]:
        """Both saw the same queries, so each is compared with itself; that narrows the interval.

        `beyond_chance` is the change less what the same answers would earn with the pictures shuffled.
        `picked_from` counts the models of which this one scored best on these queries.
        """
        z, before, changes = z_score(picked_from), dict(base._hits()), {}
        gains = {}
        for name, now in self._hits():
            gain = now.hits - before[name].hits
            gains[name] = np.stack([gain, gain - (now.by_chance - before[name].by_chance)])
            changes[name] = [_paired_change(row, now.clusters, now.weights, z) for row in gains[name]]
        for name, cuts in self._means():
            by_way = []
            for way in WAYS:
                mean, own = np.mean([gains[f"{way}_r{cut}"] for cut in cuts], axis=0), before[f"{way}_r1"]
                by_way.append([_paired_change(row, own.clusters, own.weights, z) for row in mean])
            # The two ways rank the same pairs, so their errors are taken to add up and not to cancel.
            changes[name] = np.mean(by_way, axis=0).tolist()
        return {
            name: {"value": value, "interval": ends, "beyond_chance": {"value": beyond, "interval": its_ends}}
            for name, ((value, *ends), (beyond, *its_ends)) in changes.items()
        }

    def _means(self) -> list[tuple[str, tuple[int, ...]]]:
        return list(_MEANS.items()) if WAYS[0] in self.outcomes else []

    def _hits(self) -> Iterator[tuple[str, _Hits]]:
        for task, (ranks, by_chance, clusters, balancing_weights, precisions) in self.outcomes.items():
            if task == MATCHES:
                yield f"{task}_map", _Hits(precisions, np.zeros(len(ranks)), clusters, np.ones(len(ranks)))
            for column, cut in enumerate(CUTS[task]):
                name = f"{task}_top{cut}" if task == "zero_shot" else f"{task}_r{cut}"
                hits = (ranks <= cut).astype(float)
                yield name, _Hits(hits, by_chance[:, column], clusters, np.ones(len(hits)))
                if name == "zero_shot_top1":
                    yield "balanced_top1", _Hits(hits, np.zeros(len(hits)), clusters, balancing_weights)


def verdict_of(change: Mapping[str, Any]) -> str:
    """Learning which answers are common is no gain, and forgetting that is no loss."""
    (low, high), is_real = change["interval"], change["beyond_chance"]["interval"][0] > 0
    if low > 0 and is_real:
        return "better"
    return "worse" if high < 0 and not is_real else "unclear"


def z_score(comparisons: int = 1) -> float:
    """For 95% intervals that hold for all the comparisons at once (Bonferroni)."""
    return NormalDist().inv_cdf(1 - 0.025 / comparisons)


def by_cluster(
    values: np.ndarray, clusters: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each cluster's part of the weighted mean, and its share of the weight."""
    numbers, shares = np.unique(clusters, return_inverse=True)[1], weights / weights.sum()
    return np.bincount(numbers, values * shares), np.bincount(numbers, shares)


def wilson_interval(hits: np.ndarray, clusters: np.ndarray, weights: np.ndarray) -> list[float]:
    """At the number of independent queries that would be as certain as these."""
    parts, shares = by_cluster(hits, clusters, weights)
    score, z = min(1.0, float(parts.sum())), z_score()
    # One more cluster that is all hits or all misses keeps the count honest where the others agree.
    typical = np.square(shares).sum()
    variance = np.square(parts - score * shares).sum() + score * (1 - score) * typical**2
    count = score * (1 - score) * (1 + typical) / variance if 1e-9 < score < 1 - 1e-9 else 1 / typical
    count = min(count, weights.sum() ** 2 / np.square(weights).sum())
    centre = (score * count + z**2 / 2) / (count + z**2)
    margin = z * math.sqrt(score * (1 - score) * count + z**2 / 4) / (count + z**2)
    return [max(0.0, float(centre - margin)), min(1.0, float(centre + margin))]


def _paired_change(gains: np.ndarray, clusters: np.ndarray, weights: np.ndarray, z: float) -> list[float]:
    """The mean gain, and the ends of its interval."""
    parts, shares = by_cluster(gains, clusters, weights)
    # Two more clusters, with half a gain and half a loss between them (Agresti and Min), keep the interval
    # open when nothing changed, and wide when the clusters are few.
    value, typical = float(parts.sum()), float(np.square(shares).sum())
    centre = value / (1 + 2 * typical)
    squares = np.square(parts - centre * shares).sum() + typical**2 * (1 + 2 * centre**2)
    margin = z * math.sqrt(squares) / (1 + 2 * typical)
    return [value, max(-1.0, centre - margin), min(1.0, centre + margin)]
