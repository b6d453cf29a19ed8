"""What a model gets wrong on the validation data, for the report."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from clipft.inference.embedded_set import EmbeddedSet
from clipft.inference.scores import BLOCK_SCORES, Outcomes, Task

_QUERIES, _RETRIEVED, _WEAKEST, _CONFUSIONS, _MISSES = 6, 5, 12, 3, 60


def review(embedded: EmbeddedSet, outcomes: Mapping[str, Outcomes]) -> dict[str, Any]:
    """Plain values. A picture is a dict of its `key` and `id`."""
    name = "zero_shot" if embedded.classes else "image_to_text"
    task, ranks = embedded.tasks()[name], outcomes[name].ranks
    missed = np.flatnonzero(ranks > 1).tolist()
    answers = embedded.classes or embedded.captions
    pictures = embedded.labelled_pictures if embedded.classes else np.arange(len(embedded.keys))
    right: dict[int, list[int]] = defaultdict(list)
    for query, answer in dict.fromkeys(map(tuple, task.positives.tolist())):
        right[query].append(answer)
    guesses = dict(zip(missed, _best_wrong_answers(task, missed, right), strict=True))
    misses = [
        {
            "picture": _picture(embedded, pictures[query]),
            "guess": answers[guesses[query]],
            "right": [answers[answer] for answer in right[query][:_CONFUSIONS]],
        }
        for query in sorted(missed, key=lambda query: -ranks[query])[:_MISSES]
    ]
    return {
        "retrievals": _retrievals(embedded),
        "classes": _weakest_classes(embedded.classes, right, guesses) if embedded.classes else [],
        "misses": misses,
        "missed": len(missed),
    }


def _best_wrong_answers(task: Task, queries: list[int], right: Mapping[int, list[int]]) -> list[int]:
    found, rows = [], max(1, BLOCK_SCORES // len(task.candidates))
    for block in (queries[start : start + rows] for start in range(0, len(queries), rows)):
        scores = task.queries[block] @ task.candidates.T
        places = [(row, answer) for row, query in enumerate(block) for answer in right[query]]
        scores[tuple(torch.tensor(places).T)] = -torch.inf
        found += scores.argmax(1).tolist()
    return found


def _weakest_classes(
    names: list[str], right: Mapping[int, list[int]], guesses: Mapping[int, int]
) -> list[dict[str, Any]]:
    sizes = Counter(label for labels in right.values() for label in labels)
    confusions: dict[int, Counter[str]] = defaultdict(Counter)
    for query, guess in guesses.items():
        for label in right[query]:
            confusions[label][names[guess]] += 1
    weakest = sorted(confusions, key=lambda label: (-confusions[label].total() / sizes[label], -sizes[label]))
    return [
        {
            "name": names[label],
            "pictures": sizes[label],
            "right": sizes[label] - confusions[label].total(),
            "taken_for": confusions[label].most_common(_CONFUSIONS),
        }
        for label in weakest[:_WEAKEST]
    ]


def _retrievals(embedded: EmbeddedSet) -> list[dict[str, Any]]:
    found = []
    for text in np.unique(np.linspace(0, len(embedded.texts) - 1, _QUERIES).astype(int)):
        scores = embedded.images @ embedded.texts[text]
        right = embedded.pairs[embedded.pairs[:, 1] == text, 0].tolist()
        top = scores.topk(min(_RETRIEVED, len(scores))).indices.tolist()
        pictures = [_picture(embedded, row) | {"is_right": row in right} for row in top]
        answer = _picture(embedded, right[0]) | {"is_right": True}
        found.append({"query": embedded.captions[text], "pictures": pictures, "answer": answer})
    return found


def _picture(embedded: EmbeddedSet, row: int) -> dict[str, Any]:
    return {"key": embedded.keys[row], "id": embedded.image_ids[row]}
