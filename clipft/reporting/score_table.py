"""Scores as rows of text, for the terminal, the report and the model card."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

_NAMES = {
    "image_to_image_r1": "image to image R@1",
    "image_to_image_map": "image to image mAP",
    "zero_shot_top1": "accuracy",
    "balanced_top1": "balanced accuracy",
    "zero_shot_top5": "top-5 accuracy",
    **{
        f"{way}_{score}": f"{way.replace('_', ' ')} {name}"
        for way in ("image_to_image", "image_to_text", "text_to_image")
        for score, name in (("r1", "R@1"), ("r5", "R@5"), ("r10", "R@10"), ("median_rank", "median rank"))
    },
    "mean_r1": "mean R@1",
    "mean_recall": "mean recall",
}
_CANDIDATES = {
    "zero_shot": "classes",
    "image_to_text": "captions",
    "text_to_image": "images",
    "image_to_image": "items",
}
_HEADLINES = (
    "image_to_image_r1",
    "image_to_image_map",
    "zero_shot_top1",
    "balanced_top1",
    "image_to_text_r1",
    "text_to_image_r1",
)


def score_rows(*columns: Mapping[str, Any]) -> list[list[str]]:
    """A row for each score, with a cell for each of `columns`; brackets hold the 95% interval."""
    rows = list(_rows("", tuple(_NAMES), columns))
    for size in columns[0].get("by_size", {}):
        sized = tuple(column.get("by_size", {}).get(size, {}) for column in columns)
        rows += _rows(f"{size} dimensions: ", _HEADLINES, sized)
    return rows + list(
        _rows("general set: ", _HEADLINES, tuple(column.get("general", {}) for column in columns))
    )


def headline(scores: Mapping[str, Any]) -> str:
    return ", ".join(f"{_NAMES[name]} {scores[name]:.3f}" for name in _HEADLINES if is_shown(name, scores))


def score_name(name: str) -> str:
    return _NAMES[name]


def _rows(prefix: str, names: tuple[str, ...], columns: tuple[Mapping[str, Any], ...]) -> Iterator[list[str]]:
    for name in names:
        if any(is_shown(name, column) for column in columns):
            yield [prefix + _NAMES[name], *(_cell(name, column) for column in columns)]


def is_shown(name: str, scores: Mapping[str, Any]) -> bool:
    """Where the only captions are the classes' prompts, retrieval says nothing that accuracy does not."""
    is_classifier = scores.get("captions", math.inf) <= scores.get("classes", 0)
    return (
        name in scores
        and not _is_certain(name, scores)
        and not (is_classifier and re.search("text|mean", name))
    )


def _is_certain(name: str, scores: Mapping[str, Any]) -> bool:
    """Such as the top 5 of five classes, which every model gets right."""
    cut = re.fullmatch(r"(\w+)_(?:r|top)(5|10)", name)
    return bool(cut and scores.get(_CANDIDATES[cut[1]], math.inf) <= int(cut[2]))


def _cell(name: str, scores: Mapping[str, Any]) -> str:
    if name not in scores:
        return ""
    if name.endswith("rank"):
        return f"{scores[name]:g}"
    interval = scores.get("intervals", {}).get(name)
    return f"{scores[name]:.3f}" + (f" [{interval[0]:.2f}, {interval[1]:.2f}]" if interval else "")
