"""Holds out a share of the pictures for `data.val_fraction`."""

import numpy as np
import xxhash

from clipft.data.sample import Sample
from clipft.data.storage.part import FetchEvents, Part
from clipft.errors import DataError
from clipft.util.hashing import digest_of, scramble


class Selection(Part):
    """Some rows of another part."""

    def __init__(self, whole: Part, rows: np.ndarray) -> None:
        self.whole, self.rows = whole, rows
        self.source, self.count, self.staged = whole.source, len(rows), whole.staged
        self.identity = digest_of(whole.identity, xxhash.xxh3_64_hexdigest(rows.astype("<u8").tobytes()))

    def sample(self, row: int) -> Sample:
        return self.whole.sample(int(self.rows[row]))

    def open(self, events: FetchEvents) -> Part:
        return Selection(self.whole.open(events), self.rows) if self.staged else self


def split_by_image(
    sources: list[list[Part]], fraction: float, seed: int
) -> tuple[list[list[Part]], list[list[Part]]]:
    """Training and validation parts. The split is by a picture's digest, so its copies stay together."""
    hashes = [[scramble(part.picture_digests(), seed, "split") for part in parts] for parts in sources]
    distinct = np.unique(np.concatenate([part_hashes for source in hashes for part_hashes in source]))
    if len(distinct) < 2:
        raise DataError("data.val_fraction needs two different images or more. Set data.val_fraction=0.")
    first_kept = distinct[min(max(1, round(fraction * len(distinct))), len(distinct) - 1)]

    def side(held_out: bool) -> list[list[Part]]:
        return [
            [
                Selection(part, np.flatnonzero((part_hashes < first_kept) == held_out))
                for part, part_hashes in zip(parts, source, strict=True)
            ]
            for parts, source in zip(sources, hashes, strict=True)
        ]

    return side(held_out=False), side(held_out=True)
