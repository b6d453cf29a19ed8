"""What the data stream hands to training and to evaluation, and the samples that it leaves out."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clipft.data.sample import Sample
from clipft.errors import DataError
from clipft.util.preprocessing import Crops, LazyImages

# Data whose share of bad samples is within the limit fails a check less than once in a million.
_EVIDENCE = math.log(1e6)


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
    crops: Crops | None = None  # where `images` are canvases


@dataclass(frozen=True)
class EvalBatch:
    """Pictures under the model's evaluation transform."""

    images: np.ndarray | LazyImages  # uint8 [n, height, width, 3]
    image_ids: np.ndarray
    samples: list[Sample]
    skipped: list[Skip]


class SkipTally:
    """Skips by the kind of reason, with the first few of each kind."""

    def __init__(self, examples: int = 3) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[Skip]] = {}
        self._room = examples

    def add(self, skip: Skip) -> None:
        kind = re.sub(r"\d[\d,.]*", "N", re.split(r"[:;]| at ", skip.reason)[0])
        self.counts[kind] += 1
        if len(examples := self.examples.setdefault(kind, [])) < self._room:
            examples.append(skip)

    def describe(self) -> str:
        firsts = ((count, self.examples[kind][0]) for kind, count in self.counts.most_common(10))
        return "\n".join(f"  {count:,} like {skip.name or skip.key}: {skip.reason}" for count, skip in firsts)


def check_skipped(
    skipped: int, seen: int, size: int | None, max_skipped: float, latest: Sequence[Skip]
) -> None:
    """`seen` counts positions, the skipped ones included, and `size` those of one epoch."""
    if not _exceeded(skipped, seen, size, max_skipped):
        return
    examples = "".join(f"\n  {skip.name or skip.source}: {skip.reason}" for skip in latest[-3:])
    fix = "Mend the data, and resume with data.allow_changes=true"
    if skipped < seen:
        fix += ", or raise data.max_skipped"
    raise DataError(
        f"{skipped:,} of the {seen:,} samples read so far were left out; data.max_skipped is {max_skipped:g}."
        f"{examples}\n{fix}. `clipft inspect` lists the bad samples."
    )


def _exceeded(skipped: int, seen: int, size: int | None, limit: float) -> bool:
    if size and skipped >= seen >= size:
        return True  # nothing is left to train on
    if not seen or skipped <= limit * seen:
        return False
    if limit == 0:
        return True
    if size:
        # Stop as soon as there are more skips than the epochs begun so far may hold in all.
        return skipped > limit * size * math.ceil(seen / size) or _unlikely(skipped / seen, seen, limit)
    return _unlikely(skipped / seen, seen, limit)


def _unlikely(share: float, seen: int, limit: float) -> bool:
    """Whether chance cannot explain this share in data that is within the limit (Chernoff's bound)."""
    divergence = share * math.log(share / limit)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - limit))
    return seen * divergence > _EVIDENCE
