"""Parts put in an order that is a pure function of the seed and the position."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from clipft.data.batch import Position, Skip
from clipft.data.order.windows import Window, opened_ahead
from clipft.data.sample import Sample
from clipft.data.sources.labels import Labeller
from clipft.data.storage.part import Demand, Part
from clipft.errors import DataError
from clipft.util.hashing import digest_of, draw, permutation

STAGED_WINDOW_SHARDS = 4
WINDOW_SAMPLES = 2_000_000  # bounds the shuffle, which takes 24 bytes a sample while it is made


class Slot(NamedTuple):
    """A place in the stream. Only the rank that gets it reads the sample."""

    part: Part
    row: int
    epoch: int
    position: int
    ends_epoch: bool

    def crop_seed(self, seed: int) -> int:
        return draw(seed, "crop", self.epoch, self.position)


Slots = Generator[Slot, None, None]


class Dataset(ABC):
    size: int | None  # positions in one epoch, bad samples included
    fingerprint: str
    skipped: list[Skip]  # left out whole; a bad sample keeps its position and is reported in its batch
    notes: list[str]
    labeller: Labeller

    @abstractmethod
    def shuffled(self, seed: int, start: Position) -> Slots:
        """Epoch after epoch, without end."""

    @abstractmethod
    def in_order(self) -> Slots:
        """Every sample once, as stored."""

    @abstractmethod
    def sample_captions(self, count: int) -> list[str]:
        """About the captions that a batch of `count` would hold; fewer only where the data is smaller."""

    def sample(self, slot: Slot) -> Sample:
        return self.labeller.apply(slot.part.sample(slot.row))


class Collection(Dataset):
    """Every sample of its parts, once an epoch."""

    def __init__(self, parts: Sequence[Part], labeller: Labeller, window: int | None = None) -> None:
        self.parts = [part for part in parts if part.count != 0]
        self.labeller = labeller
        counts = [part.count for part in self.parts if part.count is not None]
        self.size = sum(counts) if len(counts) == len(self.parts) else None
        self.window = max(1, min(window or self._default_window(), len(self.parts)))
        identities = [part.identity for part in self.parts]
        self.fingerprint = digest_of(identities, self.window, labeller.template, labeller.class_names)
        self.skipped, self.notes = [], []

    def shuffled(self, seed: int, start: Position) -> Slots:
        windows, position = self._windows_from(seed, start)
        with contextlib.closing(opened_ahead(windows)) as opened:
            for window, parts in opened:
                position = position if window.number else 0
                count = sum(part.count or 0 for part in parts)
                behind = max(0, start.sample - position) if window.epoch == start.epoch else 0
                order = permutation(count, seed, "samples", window.epoch, window.number)[behind:]
                yield from _slots(window, parts, order, position + behind)
                position += count
                if window.ends_epoch and not position:
                    raise DataError(f"{self.parts[0].source} holds no samples.")
                del parts, order

    def in_order(self) -> Slots:
        position = 0
        with contextlib.closing(opened_ahead(self._cut(self.parts, epoch=0))) as opened:
            for window, parts in opened:
                count = sum(part.count or 0 for part in parts)
                yield from _slots(window, parts, np.arange(count), position)
                position += count
                del parts

    def sample_captions(self, count: int) -> list[str]:
        parts = [part for part in self.parts if not part.remote]
        if not parts:
            demand = Demand()
            demand.needed.set()
            parts = [self.parts[0].open(demand)]
        total = sum(part.count or 0 for part in parts)
        if total <= WINDOW_SAMPLES:
            rows = permutation(total, "captions")[: 2 * count]
        else:
            rows = np.array([draw("captions", number) % total for number in range(2 * count)])
        samples = map(self.sample, _slots(Window(parts, 0, 0, True), parts, rows, 0))
        usable = (sample for sample in samples if sample.captions and not sample.problem)
        return [
            sample.captions[number % len(sample.captions)]
            for number, sample in enumerate(itertools.islice(usable, count))
        ]

    def _default_window(self) -> int:
        if self.size is None or any(part.staged for part in self.parts):
            return STAGED_WINDOW_SHARDS
        return max(STAGED_WINDOW_SHARDS, len(self.parts) * WINDOW_SAMPLES // max(1, self.size))

    def _windows_from(self, seed: int, start: Position) -> tuple[Iterator[Window], int]:
        """Pass over the windows that lie behind `start` unopened; also gives the samples that they hold."""
        windows = (
            window
            for epoch in itertools.count(start.epoch)
            for window in self._cut(
                [self.parts[number] for number in permutation(len(self.parts), seed, "parts", epoch)], epoch
            )
        )
        position = 0
        while True:
            window = next(windows)
            count = window.recall_count() if window.epoch == start.epoch and start.sample else None
            if count is None or position + count > start.sample:
                return itertools.chain([window], windows), position
            position += count

    def _cut(self, parts: Sequence[Part], epoch: int) -> Iterator[Window]:
        for number, first in enumerate(range(0, len(parts), self.window)):
            yield Window(parts[first : first + self.window], epoch, number, first + self.window >= len(parts))


def _slots(window: Window, parts: Sequence[Part], order: np.ndarray, position: int) -> Iterator[Slot]:
    """`order` counts through the samples of `parts`, laid end to end."""
    starts = np.cumsum([0, *(part.count or 0 for part in parts)])
    last = position + len(order) - 1 if window.ends_epoch else -1
    for first in range(0, len(order), 4096):
        block = order[first : first + 4096]
        owners = np.searchsorted(starts, block, side="right") - 1
        for owner, row in zip(owners.tolist(), (block - starts[owners]).tolist(), strict=True):
            yield Slot(parts[owner], row, window.epoch, position, position == last)
            position += 1
