"""How a trial is judged.

Accuracy on a hundred pictures moves in steps that are too coarse to choose by. The criterion is a smooth form
of it: the probability that the model gives to a right answer, at the temperature that suits it best.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from clipft.fitting.record import Trial
from clipft.inference.embedded_set import EmbeddedSet
from clipft.inference.scores import WAYS, Task

_SCALES = np.geomspace(1, 200, 24).tolist()  # inverse temperatures; trained models have about 100
# Many trials are compared with the base, so one of them will be lucky. Both bars allow for that.
_STANDARD_ERRORS, _LEAST_GAIN = 2.5, 0.005
_BENEFIT_OF_DOUBT = 0.5  # standard errors
# SigLIP, tuned on EuroSAT, lost nothing on COCO up to these drifts. Deeper layers move the drawn shapes more
# for the same harm. Heads lost two points at one and a half times theirs.
_SAFE_DRIFT_OF_HEADS, _SAFE_DRIFT, _HARMFUL = 0.1, 0.22, 1.5


@dataclass(frozen=True)
class Judgement:
    """The arrays have a value for each held-out picture, together with its copies or its group."""

    accuracy: float
    probability: np.ndarray
    above_chance: np.ndarray  # less what the same answers would earn with the pairs shuffled
    chance_variance: np.ndarray  # of those earnings; infinite where a picture has several right answers

    @classmethod
    def pooled(cls, folds: Sequence["Judgement"]) -> "Judgement":
        accuracy = np.average(
            [each.accuracy for each in folds], weights=[len(each.probability) for each in folds]
        )
        arrays = zip(
            *((each.probability, each.above_chance, each.chance_variance) for each in folds), strict=True
        )
        return cls(float(accuracy), *map(np.concatenate, arrays))

    @property
    def score(self) -> float:
        return float(self.probability.mean())

    def beats(self, base: "Judgement") -> bool:
        """A model that has only learnt which answers are common does not."""
        gain, real_gain = self.probability - base.probability, self.above_chance - base.above_chance
        # Finding the four dogs among two hundred cats is no luck, though the gain rests on four pictures.
        by_luck = math.sqrt(max(self.chance_variance.sum(), base.chance_variance.sum())) / len(gain)
        errors = standard_error(gain), min(standard_error(real_gain), by_luck)
        freedom = max(1, len(self.probability) - 1)
        bar = _STANDARD_ERRORS * (1 + 2 / freedom + 16 / freedom**3)  # near the quantile of Student's t
        return all(
            each.mean() > max(_LEAST_GAIN, bar * error)
            for each, error in zip((gain, real_gain), errors, strict=True)
        )


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.inf


def judge(embedded: EmbeddedSet, metric: str | None) -> Judgement:
    """By classification or by retrieval, whichever the run's verdict will use."""
    tasks = embedded.tasks()
    if "zero_shot" in tasks and "top" in (metric or "top"):
        clusters, (hits, *rest) = tasks["zero_shot"].clusters, _by_query(tasks["zero_shot"])
    else:
        by_picture, by_caption = (_by_query(tasks[way]) for way in WAYS)
        pictures, captions = embedded.pairs.T
        of_own_captions = [np.bincount(pictures, row[captions]) / np.bincount(pictures) for row in by_caption]
        clusters, (hits, *rest) = embedded.clusters, (by_picture + of_own_captions) / 2
    numbers = np.unique(clusters, return_inverse=True)[1]
    return Judgement(float(hits.mean()), *(np.bincount(numbers, row) / np.bincount(numbers) for row in rest))


def drift(embedded: EmbeddedSet, base: EmbeddedSet) -> float:
    """One less the mean cosine with the base model's embeddings, added up over pictures and captions.

    Each side is centred first, since a shift that all the embeddings share changes few ranks.
    """
    sides = (embedded.images, base.images), (embedded.texts, base.texts)
    cosines = (F.cosine_similarity(now - now.mean(0), before - before.mean(0)) for now, before in sides)
    return sum(max(0.0, 1 - each.mean().item()) for each in cosines)


def is_no_worse(deep: Trial, head: Trial) -> bool:
    """On the pictures that judged both. Depth usually pays, so a loss that is well within chance is none."""
    count = min(len(deep.probability), len(head.probability))
    gain = np.subtract(deep.probability[:count], head.probability[:count])
    costs = [trial.best.score - trial.best.merit for trial in (deep, head)]
    return count > 1 and bool(gain.mean() - costs[0] + costs[1] > -_BENEFIT_OF_DOUBT * standard_error(gain))


def merit(score: float, base_score: float, moved: float, mode: str) -> float:
    """The last of the gain takes most of the drift, so a drift that is not safe costs a share of the gain."""
    excess = max(0.0, moved / _safe_drift(mode) - 1) / (_HARMFUL - 1)
    cost = excess**2 / (4 + excess**2)  # a fifth where harm begins, and never all of it
    return score - cost * max(0.0, score - base_score)


def may_have_forgotten(moved: float, mode: str) -> bool:
    return moved >= _HARMFUL * _safe_drift(mode)


def _safe_drift(mode: str) -> float:
    return _SAFE_DRIFT_OF_HEADS if mode == "head" else _SAFE_DRIFT


def _by_query(task: Task) -> np.ndarray:
    """Whether the top answer is right, and then the arrays of a `Judgement`."""
    cosines = (task.queries @ task.candidates.T).cpu()
    is_right = torch.zeros_like(cosines, dtype=torch.bool)
    is_right[tuple(torch.from_numpy(task.positives.copy()).T)] = True

    def log_likelihood(scale: float) -> float:
        return (scale * cosines).log_softmax(1).where(is_right, -torch.inf).logsumexp(1).sum().item()

    probabilities = (max(_SCALES, key=log_likelihood) * cosines).softmax(1)
    frequencies = is_right.float().mean(0)
    right, by_chance = (probabilities * is_right).sum(1), probabilities @ frequencies
    variance = (probabilities - by_chance[:, None]).square() @ frequencies
    if is_right.sum() > len(is_right):
        variance.fill_(torch.inf)
    hits = is_right.gather(1, cosines.argmax(1, keepdim=True)).flatten()
    return torch.stack([hits, right, right - by_chance, variance]).double().numpy()
