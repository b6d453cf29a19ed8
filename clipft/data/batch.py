"""What the data stream hands to training and to evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from clipft.util.preprocessing import LazyImages


@dataclass(frozen=True)
class Position:
    """The whole data state: `sample` samples of `epoch` are behind us, skipped ones included."""

    epoch: int = 0
    sample: int = 0


@dataclass(frozen=True)
class Skip:
    key: str
    source: str
    reason: str


@dataclass(frozen=True)
class Batch:
    """One rank's part of a global batch, which may be empty. Parts in rank order make the whole."""

    images: np.ndarray | LazyImages  # uint8 [n, height, width, 3]
    tokens: np.ndarray  # int64 [n, context length]
    image_ids: np.ndarray  # int64 [n], equal where the image's bytes are
    keys: list[str]
    skipped: list[Skip]
    epoch: int
    following: Position
    extras: list[Mapping[str, Any]]  # each sample's, as its source gave them


@dataclass(frozen=True)
class EvalBatch:
    """Pictures under the model's exact transform, each with all its captions."""

    images: np.ndarray  # uint8 [n, height, width, 3]
    image_ids: np.ndarray
    keys: list[str]
    captions: list[list[str]]  # a label arrives already put through the template
    labels: list[str | None]  # underscores as spaces
    skipped: list[Skip]
