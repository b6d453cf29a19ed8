"""What the data stream hands to training and to evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clipft.data.sample import Sample
from clipft.util.preprocessing import LazyImages


@dataclass(frozen=True)
class Position:
    """All the state of the data: the epoch, and how many of its samples were read or skipped."""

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
    image_ids: np.ndarray  # int64 [n], equal for images with equal bytes
    keys: list[str]
    skipped: list[Skip]
    epoch: int
    following: Position  # where the next batch starts
    extras: list[Mapping[str, Any]]  # each sample's, as its source gave them
    samples: Sequence[Sample] = ()  # none in a made-up batch
    captions: Sequence[str] = ()  # the one that was drawn for each sample


@dataclass(frozen=True)
class EvalBatch:
    """Pictures under the model's evaluation transform, each with all its captions."""

    images: np.ndarray | LazyImages  # uint8 [n, height, width, 3]
    image_ids: np.ndarray
    keys: list[str]
    captions: list[list[str]]  # for a labelled picture with no caption, the filled-in template
    labels: list[Sequence[str]]  # underscores as spaces
    skipped: list[Skip]
