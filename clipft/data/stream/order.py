"""The sample order: each epoch shuffles the parts, cuts them into windows, and shuffles each window."""

import contextlib
import itertools
import threading
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from clipft.data.sample import Matching, Position, Sample, Skip
from clipft.data.sources.labels import Labeller
from clipft.data.sources.storage.index import Derived, FetchEvents, Part, Source
from clipft.errors import DataError
from clipft.util.hashing import digest_of, draw, permutation

STAGED_WINDOW_SHARDS = 4
WINDOW_SAMPLES = 2_000_000  # bounds the shuffle, which takes 24 bytes a sample while it is made
_MATCH, _PLAIN, _WRONG = range(3)
_MANY_ITEMS = 10
_PLACEHOLDER = (
    "{} is listed many times, and items that share it count as one. If it is a placeholder, exclude it."
)


class Slot(NamedTuple):
    """A reference to the sample at one position. Only the rank that gets it reads the sample."""

    part: Part
    row: int
    epoch: int
    position: int
    ends_epoch: bool

    def crop_seed(self, seed: int) -> int:
        return draw(seed, "crop", self.epoch, self.position)


Slots = Generator[Slot, None, None]


@dataclass(frozen=True)
class Window:
    """A few parts whose samples are shuffled together."""

    parts: Sequence[Part]
    epoch: int
    number: int
    ends_epoch: bool

    def cached_count(self) -> int | None:
        counts = [part.cached_count() for part in self.parts]
        return None if None in counts else sum(count or 0 for count in counts)


class Dataset(ABC):
    size: int | None  # positions in one epoch, bad samples included
    fingerprint: str
    skipped: list[Skip]  # missing or damaged shards; a bad sample is reported in its batch instead
    notes: list[str]
    labeller: Labeller
    parts: Sequence[Part]
    sources_read: Sequence[Source] = ()  # none for pictures that were held out of another dataset

    @abstractmethod
    def shuffled(self, seed: int, start: Position) -> Slots:
        """Epoch after epoch, without end."""

    @abstractmethod
    def in_order(self) -> Slots:
        """Every sample once, as stored."""

    @abstractmethod
    def typical_samples(self, count: int) -> Iterator[Sample]:
        """At most so many, at random, bad ones included. One remote shard is downloaded at most."""

    def sample_captions(self, count: int) -> list[str]:
        """Typical captions for a batch of `count`, or fewer if the dataset is smaller."""
        usable = (
            sample for sample in self.typical_samples(2 * count) if sample.captions and not sample.problem
        )
        return [
            sample.captions[number % len(sample.captions)]
            for number, sample in enumerate(itertools.islice(usable, count))
        ]

    def first_epoch(self, seed: int) -> Slots:
        with contextlib.closing(self.shuffled(seed, Position())) as slots:
            yield from itertools.takewhile(lambda slot: slot.epoch == 0, slots)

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
        self.fingerprint = digest_of(identities, self.window, labeller.template, labeller.name_lines)
        self.skipped, self.notes = [], []

    def shuffled(self, seed: int, start: Position) -> Slots:
        windows, position = self._windows_from(seed, start)
        with contextlib.closing(_prefetched(windows)) as opened:
            for window, parts in opened:
                position = position if window.number else 0
                count = sum(part.count or 0 for part in parts)
                done = max(0, start.sample - position) if window.epoch == start.epoch else 0
                order = permutation(count, seed, "samples", window.epoch, window.number)[done:]
                yield from _slots(window, parts, order, position + done)
                position += count
                if window.ends_epoch and not position:
                    raise DataError(f"{self.parts[0].source} holds no samples.")
                del parts, order

    def in_order(self) -> Slots:
        position = 0
        with contextlib.closing(_prefetched(self._windows(self.parts, epoch=0))) as opened:
            for window, parts in opened:
                count = sum(part.count or 0 for part in parts)
                yield from _slots(window, parts, np.arange(count), position)
                position += count
                del parts

    def typical_samples(self, count: int) -> Iterator[Sample]:
        parts = [part for part in self.parts if not part.remote] or [self.parts[0].open_now()]
        total = sum(part.count or 0 for part in parts)
        if total <= WINDOW_SAMPLES:
            rows = permutation(total, "captions")[:count]
        else:
            rows = np.array([draw("captions", number) % total for number in range(count)])
        return map(self.sample, _slots(Window(parts, 0, 0, True), parts, rows, 0))

    def _default_window(self) -> int:
        staged = (part.staged if part.was_staged is None else part.was_staged for part in self.parts)
        if self.size is None or any(staged):
            return STAGED_WINDOW_SHARDS
        return max(STAGED_WINDOW_SHARDS, len(self.parts) * WINDOW_SAMPLES // max(1, self.size))

    def _windows_from(self, seed: int, start: Position) -> tuple[Iterator[Window], int]:
        """The windows from `start` on, and the position of the first. Earlier ones are not downloaded."""
        windows = (
            window
            for epoch in itertools.count(start.epoch)
            for window in self._windows(
                [self.parts[number] for number in permutation(len(self.parts), seed, "parts", epoch)], epoch
            )
        )
        position = 0
        while True:
            window = next(windows)
            count = window.cached_count() if window.epoch == start.epoch and start.sample else None
            if count is None or position + count > start.sample:
                return itertools.chain([window], windows), position
            position += count

    def _windows(self, parts: Sequence[Part], epoch: int) -> Iterator[Window]:
        for number, first in enumerate(range(0, len(parts), self.window)):
            yield Window(parts[first : first + self.window], epoch, number, first + self.window >= len(parts))


class Pairing(Collection):
    """Each picture comes beside another of its item, and then its wrong pictures, so that they share a batch.

    A query comes with a match, which repeats. Otherwise only an item's odd picture repeats another.
    """

    def __init__(self, parts: Sequence[Part], labeller: Labeller) -> None:
        super().__init__(parts, labeller, len(parts))
        samples = (((part, row), part.sample(row)) for part in self.parts for row in range(part.count or 0))
        numbers: dict[str | int, int] = {}
        aliases, wrong, items, kinds = {}, dict[int, Sequence[str]](), array("q"), array("b")
        self._lenders: dict[str, tuple[Part, int]] = {}  # by item, a sample that has a text
        pictures = Counter[int]()  # by digest
        for row, (place, sample) in enumerate(samples):
            own = Matching() if sample.problem else sample.matching
            items.append(numbers.setdefault(own.item or row, len(numbers)))
            is_only_wrong = own.alias and not (own.item or sample.captions or sample.labels)
            kinds.append(_WRONG if is_only_wrong else _MATCH if own.is_match > own.is_query else _PLAIN)
            aliases[own.alias] = row
            if own.item and (sample.captions or sample.labels):
                self._lenders.setdefault(own.item, place)
            if own.item and not (own.is_query or own.is_match):
                pictures[sample.digest] += 1
                if pictures[sample.digest] == _MANY_ITEMS:
                    self.notes.append(_PLACEHOLDER.format(sample.name))
            wrong |= {row: own.wrong} if own.wrong else {}
        # A wrong picture that is not here has been held out.
        self._wrong = {row: [aliases[each] for each in own if each in aliases] for row, own in wrong.items()}
        self._items, self._kinds = np.array(items, int), np.array(kinds)
        self.item_sizes = np.bincount(self._items)[
            [n for name, n in numbers.items() if isinstance(name, str)]
        ]
        self.size = len(self._order(0, 0))

    def shuffled(self, seed: int, start: Position) -> Slots:
        parts = [Derived(part.open_now(), self._with_text) for part in self.parts]
        for epoch in itertools.count(start.epoch):
            done = start.sample if epoch == start.epoch else 0
            yield from _slots(Window(parts, epoch, 0, True), parts, self._order(seed, epoch)[done:], done)

    def _with_text(self, sample: Sample) -> Sample:
        """Or the picture would count as wrong for its item's caption, where another item has that too."""
        if sample.captions or sample.labels or not (place := self._lenders.get(sample.matching.item)):
            return sample
        return replace(sample, captions=self.labeller.apply(place[0].sample(place[1])).captions)

    def _order(self, seed: int, epoch: int) -> np.ndarray:
        rows = permutation(len(self._items), seed, "items", epoch)
        rows = rows[np.lexsort((self._kinds[rows], self._items[rows]))]  # an item's matches come first
        items, kinds = self._items[rows], self._kinds[rows]
        first, size = np.searchsorted(items, items), np.bincount(items)[items]
        place, matches = np.arange(len(rows)) - first, np.bincount(items, kinds == _MATCH).astype(int)[items]
        mates = rows[first + np.where(matches, place % matches.clip(1), (place + 1) % size)]
        pairs = np.stack([rows, np.where(mates == rows, -1, mates)], axis=1)
        pairs = pairs[(kinds == _PLAIN) & ((matches > 0) | (place % 2 == 0))]
        order = pairs[permutation(len(pairs), seed, "pairs", epoch)].ravel()
        order, waiting = order[order >= 0], dict(self._wrong)
        return (
            np.array([r for row in order.tolist() for r in (row, *waiting.pop(row, ()))])
            if waiting
            else order
        )


class Mixture(Dataset):
    """An epoch is as long as all sources together, and each source fills its share, evenly spread.

    A source continues its own order across epochs, so no sample repeats before all have been seen.
    """

    def __init__(self, sources: Sequence[Dataset], weights: Sequence[float]) -> None:
        self.sources = sources
        self.sizes = [source.size for source in sources if source.size]
        if len(self.sizes) < len(sources):
            raise DataError(
                "data.weights needs the size of every source, and a remote one does not state it.\n"
                "Put a sizes.json beside its shards, or write them with `clipft pack`."
            )
        self.size = self.length = sum(self.sizes)
        self.quotas = _apportion(self.length, weights)
        self.labeller = sources[0].labeller
        self.parts = [part for source in sources for part in source.parts]
        self.fingerprint = digest_of([source.fingerprint for source in sources], self.quotas)
        self.skipped = []
        shares = (f"{quota:,} from {size:,}" for quota, size in zip(self.quotas, self.sizes, strict=True))
        self.notes = [f"With data.weights, an epoch draws {', '.join(shares)} samples."]

    def shuffled(self, seed: int, start: Position) -> Slots:
        with contextlib.ExitStack() as stack:
            streams = []
            for number, taken in enumerate(self._taken_before(start.sample)):
                own_start = Position(*divmod(start.epoch * self.quotas[number] + taken, self.sizes[number]))
                stream = self.sources[number].shuffled(draw(seed, "source", number), own_start)
                streams.append(stack.enter_context(contextlib.closing(stream)))
            for step in itertools.count(start.epoch * self.length + start.sample):
                epoch, position = divmod(step, self.length)
                slot = next(streams[self._owner(position)])
                yield slot._replace(epoch=epoch, position=position, ends_epoch=position == self.length - 1)

    def in_order(self) -> Slots:
        position = 0
        for source in self.sources:
            for slot in source.in_order():
                yield slot._replace(position=position, ends_epoch=position == self.length - 1)
                position += 1

    def typical_samples(self, count: int) -> Iterator[Sample]:
        for source, size in zip(self.sources, self.sizes, strict=True):
            yield from source.typical_samples(max(1, count * size // self.length))

    def sample_captions(self, count: int) -> list[str]:
        count = min(count, self.length)
        supplies = [itertools.cycle(source.sample_captions(count)) for source in self.sources]
        drawn = (next(supplies[self._owner(position)], None) for position in range(count))
        return [caption for caption in drawn if caption is not None]

    def _taken_before(self, position: int) -> list[int]:
        """How many samples each source gives before `position`. Each fills the gaps of the earlier ones."""
        taken, left = [], self.length
        for quota in self.quotas:
            taken.append(position * quota // left)
            position, left = position - taken[-1], left - quota
        return taken

    def _owner(self, position: int) -> int:
        pairs = zip(self._taken_before(position), self._taken_before(position + 1), strict=True)
        return next(number for number, (before, after) in enumerate(pairs) if after > before)


def item_sizes(dataset: Dataset) -> np.ndarray:
    """How many pictures each item of a training set has."""
    sources = dataset.sources if isinstance(dataset, Mixture) else [dataset]
    return np.concatenate(
        [np.zeros(0, int), *(each.item_sizes for each in sources if isinstance(each, Pairing))]
    )


def _prefetched(windows: Iterable[Window]) -> Generator[tuple[Window, list[Part]], None, None]:
    """Each window with its parts opened, while the next window's parts are fetched in the background."""
    cancelled = threading.Event()
    fetches = (_WindowFetch(window, FetchEvents(cancelled=cancelled)) for window in windows)
    try:
        fetch = next(fetches, None)
        while fetch:
            window, parts = fetch.window, fetch.wait()
            fetch = next(fetches, None)
            yield window, parts
            del parts  # lets the cache evict them
    finally:
        cancelled.set()


class _WindowFetch:
    def __init__(self, window: Window, events: FetchEvents) -> None:
        self.window, self._events = window, events
        self._futures = [self._start(part) if part.staged else None for part in window.parts]

    def wait(self) -> list[Part]:
        """A failed download is raised here, when the window is needed."""
        self._events.needed.set()
        pairs = zip(self.window.parts, self._futures, strict=True)
        return [future.result() if future else part for part, future in pairs]

    def _start(self, part: Part) -> Future[Part]:
        future: Future[Part] = Future()

        def fetch() -> None:
            try:
                future.set_result(part.open(self._events))
            except Exception as error:
                future.set_exception(error)

        # A daemon, so that a stalled download never holds up the exit.
        threading.Thread(target=fetch, name="clipft-fetch", daemon=True).start()
        return future


def _slots(window: Window, parts: Sequence[Part], order: np.ndarray, position: int) -> Iterator[Slot]:
    """`order` indexes the samples of all `parts`, concatenated."""
    starts = np.cumsum([0, *(part.count or 0 for part in parts)])
    last = position + len(order) - 1 if window.ends_epoch else -1
    for first in range(0, len(order), 4096):
        block = order[first : first + 4096]
        owners = np.searchsorted(starts, block, side="right") - 1
        for owner, row in zip(owners.tolist(), (block - starts[owners]).tolist(), strict=True):
            yield Slot(parts[owner], row, window.epoch, position, position == last)
            position += 1


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole shares that add up to `total`, each at least 1."""
    sums = list(itertools.accumulate(map(Fraction, weights), initial=Fraction(0)))
    edges = [round(total * running / sums[-1]) for running in sums]
    shares = [after - before for before, after in itertools.pairwise(edges)]
    while 0 in shares:
        shares[shares.index(max(shares))] -= 1
        shares[shares.index(0)] = 1
    return shares
