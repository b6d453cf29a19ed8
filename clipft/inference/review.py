"""What a model gets wrong on the validation data, for the report."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from clipft.checkpoint.classifier import Classifier
from clipft.data.sources.labels import class_of
from clipft.inference.embedded_set import EmbeddedSet
from clipft.inference.scores import BLOCK_SCORES, Matches, Outcomes, Task

_QUERIES, _RETRIEVED, _ANSWERS, _MISSES, _NEAREST = 6, 5, 3, 60, 3


def review(embedded: EmbeddedSet, outcomes: Mapping[str, Outcomes]) -> dict[str, Any]:
    """Plain values. A picture is a dict of its `key` and `id`."""
    matches = _matches_found(embedded, embedded.matches) if embedded.matches else []
    if not embedded.captions:
        return {"retrievals": matches, "classes": [], "misses": [], "missed": 0}
    name = "zero_shot" if embedded.classes else "image_to_text"
    task, ranks = embedded.tasks()[name], outcomes[name].ranks
    missed = np.flatnonzero(ranks > 1).tolist()
    answers, pictures = embedded.classes or embedded.captions, embedded.pictures_of(name)
    right: dict[int, list[int]] = defaultdict(list)
    for query, answer in dict.fromkeys(map(tuple, task.positives.tolist())):
        right[query].append(answer)
    guesses = dict(zip(missed, _best_wrong_answers(task, missed, right), strict=True))
    worst = sorted(missed, key=lambda query: -ranks[query])[:_MISSES]
    misses = [
        {
            "picture": _picture(embedded, pictures[query]),
            "guess": answers[guesses[query]],
            "right": [answers[answer] for answer in right[query][:_ANSWERS]],
        }
        for query in worst
    ]
    return {
        "retrievals": matches
        + (_retrievals(embedded) if len(embedded.captions) > len(embedded.classes) else []),
        "classes": by_class(embedded) if embedded.classes else [],
        "misses": misses,
        "missed": len(missed),
        "embeddings_of_misses": task.queries[worst].tolist(),
    }


def nearest(image: np.ndarray, images: np.ndarray, left_out: Sequence[int] | np.ndarray = ()) -> list[int]:
    """A few rows of `images`, the nearest first."""
    distances = -(images @ image)
    distances[list(left_out)] = np.inf
    rows = np.argpartition(distances, range(min(_NEAREST, len(images))))[:_NEAREST]
    return [row for row in rows.tolist() if distances[row] < np.inf]


def _best_wrong_answers(task: Task, queries: list[int], right: Mapping[int, list[int]]) -> list[int]:
    found, rows = [], max(1, BLOCK_SCORES // len(task.candidates))
    for block in (queries[start : start + rows] for start in range(0, len(queries), rows)):
        scores = task.queries[block] @ task.candidates.T
        places = [(row, answer) for row, query in enumerate(block) for answer in right[query]]
        scores[tuple(torch.tensor(places).T)] = -torch.inf
        found += scores.argmax(1).tolist()
    return found


def by_class(embedded: EmbeddedSet, among: Classifier | None = None) -> list[dict[str, Any]]:
    """A picture is given as many answers as it has labels. With `among`, only that model's classes.

    `hits` has a 1 for each picture of the class that was given it, and `given` counts all that were.
    """
    names, labels = embedded.classes, embedded.labels()
    candidates = embedded.tasks()["zero_shot"].candidates.clone()
    ruled_out = np.full(len(names), bool(among))
    for number, name in enumerate(among.classes if among else ()):
        if (row := embedded.class_rows.get(class_of(name))) is not None:
            ruled_out[row] = False
            if among and among.embeddings is not None:  # its prompts may have been other ones
                candidates[row] = torch.from_numpy(among.embeddings[number])
    hits: list[list[int]] = [[] for _ in names]
    given, taken_for = Counter[int](), [Counter[str]() for _ in names]
    size = max(1, BLOCK_SCORES // len(names))
    for start in range(0, len(labels), size):
        block = (embedded.images[start : start + size] @ candidates.T).cpu().numpy()
        block[:, ruled_out] = -np.inf
        for scores, right in zip(block, labels[start:], strict=False):
            scores[right] = np.nextafter(scores[right], np.float32(-np.inf))  # a tie loses
            answers = [row for row in np.argsort(-scores)[: len(right)].tolist() if not ruled_out[row]]
            given.update(answers)
            wrong = (names[row] for row in answers if row not in right)
            for row in right:
                hits[row].append(int(row in answers))
                if row not in answers:
                    taken_for[row].update(itertools.islice(wrong, 1))
    return [
        {
            "name": name,
            "is_known": not ruled_out[row],
            "hits": hits[row],
            "given": given[row],
            "taken_for": dict(taken_for[row].most_common()),
        }
        for row, name in enumerate(names)
    ]


def _retrievals(embedded: EmbeddedSet) -> list[dict[str, Any]]:
    found = []
    for text in np.unique(np.linspace(0, len(embedded.texts) - 1, _QUERIES).astype(int)):
        scores = embedded.images @ embedded.texts[text]
        right = embedded.pairs[embedded.pairs[:, 1] == text, 0].tolist()
        found.append({"query": embedded.captions[text], **_found(embedded, scores, right)})
    return found


def _matches_found(embedded: EmbeddedSet, task: Matches) -> list[dict[str, Any]]:
    found = []
    for query in np.unique(np.linspace(0, len(task.queries) - 1, _QUERIES).astype(int)):
        (cosines,), (is_right,) = task.compared(slice(query, query + 1))
        scores = torch.full((len(embedded.keys),), -torch.inf)
        scores[task.candidates] = cosines
        asked = _picture(embedded, task.queries[query])
        right = task.candidates[is_right.numpy()].tolist()
        found.append({"query": asked["key"], "picture": asked, **_found(embedded, scores, right)})
    return found


def _found(embedded: EmbeddedSet, scores: torch.Tensor, right: list[int]) -> dict[str, Any]:
    top = scores.topk(min(_RETRIEVED, int(scores.isfinite().sum()))).indices.tolist()
    pictures = [_picture(embedded, row) | {"is_right": row in right} for row in top]
    return {"pictures": pictures, "answer": _picture(embedded, right[0]) | {"is_right": True}}


def _picture(embedded: EmbeddedSet, row: int) -> dict[str, Any]:
    return {"key": embedded.keys[row], "id": embedded.image_ids[row]}
