"""Choose pictures at random by their digests, so that a picture's captions and copies stay together."""

import numpy as np

from clipft.data.storage.part import FetchEvents, Part, Selection
from clipft.errors import DataError
from clipft.util.hashing import permutation, scramble

Sources = list[list[Part]]  # the parts of each `data.train` entry


class ShuffledPictures:
    """The distinct pictures in a seeded order. Slices of that order share no picture."""

    def __init__(self, sources: Sources, *context: int | str) -> None:
        self._parts = [[(part, part.picture_digests()) for part in parts] for parts in sources]
        self._context = context
        every = np.concatenate([digests for parts in self._parts for _, digests in parts])
        self._hashes = np.unique(scramble(every, *context))

    def __len__(self) -> int:
        return len(self._hashes)

    def __getitem__(self, span: slice) -> Sources:
        chosen = self._hashes[span]

        def select(part: Part, digests: np.ndarray) -> Part:
            hashes = scramble(digests, *self._context)
            return Selection(part, digests, np.flatnonzero((chosen[0] <= hashes) & (hashes <= chosen[-1])))

        return [[select(*pair) for pair in parts] for parts in self._parts]


def sample_pictures(sources: Sources, wanted: int, seed: int) -> ShuffledPictures:
    """Of each remote source, only as many shards are downloaded as hold `wanted` samples."""
    return ShuffledPictures([_readable(parts, wanted, seed) for parts in sources], seed, "sample")


def _readable(parts: list[Part], wanted: int, seed: int) -> list[Part]:
    if not any(part.remote for part in parts):
        return parts
    chosen: list[Part] = []
    events = FetchEvents()
    events.needed.set()
    for number in permutation(len(parts), seed, "shards"):
        if sum(part.count or 0 for part in chosen) < wanted:
            digests = parts[number].open(events).picture_digests()
            chosen.append(Selection(parts[number], digests, np.arange(len(digests))))
    return chosen


def split_by_image(sources: Sources, fraction: float, seed: int) -> tuple[Sources, Sources]:
    """Training and validation parts, for `data.val_fraction`."""
    pictures = ShuffledPictures(sources, seed, "split")
    if len(pictures) < 2:
        raise DataError("data.val_fraction needs two different images or more. Set data.val_fraction=0.")
    held_out = min(max(1, round(fraction * len(pictures))), len(pictures) - 1)
    return pictures[held_out:], pictures[:held_out]
