"""Whether a run made the model better, worse or neither, beyond what chance could explain."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from clipft.inference.scores import WAYS, Scores
from clipft.util.files import read_json, write_json

RANKS = "ranks.json"


def write_ranks(folder: Path, scores: Scores, step: int) -> None:
    """Keeps each query's rank under the base model and under the latest step, for a paired comparison."""
    base = {"0": read_json(folder / RANKS).get("0")} if step else {}
    ranks = {task: each.tolist() for task, each in scores.ranks.items()}
    write_json(folder / RANKS, base | {str(step): {"pictures": scores.pictures_digest, "ranks": ranks}})


def measure_change(
    folder: Path, metric: str, step: int, before: Mapping[str, Any], after: Mapping[str, Any]
) -> dict[str, Any]:
    """The change in `metric`, with its 95% interval."""
    stored = read_json(folder / RANKS)
    ends = [stored.get(str(number)) or {} for number in (0, step)]
    if all(ends) and ends[0]["pictures"] == ends[1]["pictures"]:
        base, tuned = (Scores({task: np.array(each) for task, each in end["ranks"].items()}) for end in ends)
        return tuned.change_from(base)[metric]
    # A lone checkpoint has no ranks, and a picture can go bad. Newcombe's wider interval needs no pairs.
    value = after[metric] - before[metric]
    (before_down, before_up), (after_down, after_up) = (
        _margins(scores, metric) for scores in (before, after)
    )
    interval = [value - math.hypot(after_down, before_up), value + math.hypot(after_up, before_down)]
    return {"value": value, "interval": interval}


def verdict_of(change: Mapping[str, Any]) -> str:
    low, high = change["interval"]
    return "better" if low > 0 else "worse" if high < 0 else "unclear"


def _margins(scores: Mapping[str, Any], metric: str) -> tuple[float, float]:
    names = (
        [name for name in scores["intervals"] if name.startswith(WAYS)]
        if metric == "mean_recall"
        else [metric]
    )
    low, high = np.mean([scores["intervals"][name] for name in names], axis=0).tolist()
    return scores[metric] - low, high - scores[metric]
