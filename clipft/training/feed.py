"""The next batch, with what every rank must know of the other ranks' parts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from clipft.data.batch import Batch, Position, Skip
from clipft.models.encoder import Encoder
from clipft.parallel.group import Group


@dataclass(frozen=True)
class SharedBatch:
    """`own` is this rank's part; the other fields cover the global batch."""

    own: Batch
    order: np.ndarray  # the rows of `own` as they are encoded: equal captions together, to be encoded once
    counts: list[int]
    image_ids: np.ndarray  # in the order of encoding
    caption_ids: np.ndarray
    caption_targets: int
    keys: list[str]
    skipped: list[Skip]

    @property
    def size(self) -> int:
        return sum(self.counts)

    @property
    def following(self) -> Position:
        return self.own.following


class _Part(NamedTuple):
    image_ids: np.ndarray
    caption_ids: np.ndarray
    caption_targets: int
    keys: list[str]
    skipped: list[Skip]


def share(batch: Batch, encoder: Encoder, group: Group) -> SharedBatch:
    captions = np.array([xxhash.xxh3_64_intdigest(row.tobytes()) >> 1 for row in batch.tokens], np.int64)
    order = np.argsort(captions, kind="stable")
    targets = encoder.caption_targets(batch.tokens)
    parts = group.gather(_Part(batch.image_ids[order], captions[order], targets, batch.keys, batch.skipped))
    return SharedBatch(
        own=batch,
        order=order,
        counts=[len(part.keys) for part in parts],
        image_ids=np.concatenate([part.image_ids for part in parts]),
        caption_ids=np.concatenate([part.caption_ids for part in parts]),
        caption_targets=sum(part.caption_targets for part in parts),
        keys=[key for part in parts for key in part.keys],
        skipped=[skip for part in parts for skip in part.skipped],
    )


def feed(
    batches: Iterator[Batch], encoder: Encoder, group: Group, on_skips: Callable[[SharedBatch], None]
) -> Iterator[SharedBatch]:
    """What one rank's loader or `on_skips` raises, all ranks raise."""
    while True:
        batch = share(group.each(lambda: next(batches)), encoder, group)
        if batch.skipped:
            group.each(partial(on_skips, batch))
        yield batch
