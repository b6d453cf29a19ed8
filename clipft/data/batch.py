"""What the data stream hands to training and to evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clipft.data.sample import Sample
from clipft.util.preprocessing import Crops, LazyImages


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
    name: str = ""  # see `Sample.name`

    @classmethod
    def of(cls, sample: Sample, reason: str) -> "Skip":
        return cls(sample.key, sample.source, reason, sample.name)


@dataclass(frozen=True)
class Batch:
    """One rank's part of a global batch, which may be empty. Parts in rank order make the whole."""

    images: Any  # uint8 [n, height, width, 3]: an array, `LazyImages`, or a tensor that the GPU has decoded
    tokens: np.ndarray  # int64 [n, context length]
    image_ids: np.ndarray  # int64 [n], equal for images with equal bytes
    keys: list[str]
    skipped: list[Skip]
    epoch: int
    following: Position  # where the next batch starts
    patch_seeds: np.ndarray  # int64 [n], for patch dropout
    samples: Sequence[Sample] = ()  # none in a made-up batch
    captions: Sequence[str] = ()  # the one that was drawn for each sample
    crops: Crops | None = None  # where `images` are canvases


@dataclass(frozen=True)
class EvalBatch:
    """Pictures under the model's evaluation transform."""

    images: np.ndarray | LazyImages  # uint8 [n, height, width, 3]
    image_ids: np.ndarray
    samples: list[Sample]
    skipped: list[Skip]
