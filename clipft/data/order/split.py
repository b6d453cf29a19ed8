"""Holding out a share of the pictures."""

from collections.abc import Sequence

import numpy as np

from clipft.data.storage.part import Part, Selection
from clipft.errors import DataError
from clipft.util.hashing import scramble

Sources = list[list[Part]]


def split_by_image(sources: Sequence[Sequence[Part]], fraction: float, seed: int) -> tuple[Sources, Sources]:
    """Training and validation parts. A picture's bytes choose its side, so its copies go with it."""
    lots = [[scramble(part.picture_digests(), seed, "split") for part in parts] for parts in sources]
    distinct = np.unique(np.concatenate([lot for source in lots for lot in source]))
    if len(distinct) < 2:
        raise DataError("data.val_fraction needs two different images or more. Set data.val_fraction=0.")
    first_kept = distinct[min(max(1, round(fraction * len(distinct))), len(distinct) - 1)]

    def side(held_out: bool) -> Sources:
        return [
            [
                Selection(part, np.flatnonzero((lot < first_kept) == held_out))
                for part, lot in zip(parts, source, strict=True)
            ]
            for parts, source in zip(sources, lots, strict=True)
        ]

    return side(held_out=False), side(held_out=True)
