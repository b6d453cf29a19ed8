"""The sample order: each epoch shuffles the parts, cuts them into windows, and shuffles each window."""

import contextlib
import itertools
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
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


class Window(NamedTuple):
    """A few parts whose samples are shuffled together."""

    parts: Sequence[Part]
    epoch: int = 0
    number: int = 0
    ends_epoch: bool = True

    @property
    def size(self) -> int:
        return sum(part.count or 0 for part in self.parts)

    def slots(self, order: np.ndarray, position: int = 0) -> Iterator[Slot]:
        """`order` indexes the samples of all its parts, concatenated."""
        starts = np.cumsum([0, *(part.count or 0 for part in self.parts)])
        last = position + len(order) - 1 if self.ends_epoch else -1
        for first in range(0, len(order), 4096):
            block = order[first : first + 4096]
            owners = np.searchsorted(starts, block, side="right") - 1
            for owner, row in zip(owners.tolist(), (block - starts[owners]).tolist(), strict=True):
                yield Slot(self.parts[owner], row, self.epoch, position, position == last)
                position += 1


class Dataset:
    """Every sample of its parts, once an epoch."""

    sources_read: Sequence[Source] = ()  # none for pictures that were held out of another dataset
    item_sizes: np.ndarray = np.zeros(0, int)  # how many pictures each item of a training set has

    def __init__(self, parts: Sequence[Part], labeller: Labeller, window: int | None = None) -> None:
        self.parts, self.labeller = [part for part in parts if part.count != 0], labeller
        self.is_remote = any(part.remote for part in self.parts)
        counts = [part.count for part in self.parts if part.count is not None]
        self.size = sum(counts) if len(counts) == len(self.parts) else None  # of an epoch, with bad samples
        self.window = max(1, min(window or self._default_window(), len(self.parts)))
        identities = [part.identity for part in self.parts]
        self.fingerprint = digest_of(identities, self.window, labeller.template, labeller.name_lines)
        self.skipped: list[Skip] = []  # missing or damaged shards; a bad sample is reported in its batch
        self.notes: list[str] = []

    def sample(self, slot: Slot) -> Sample:
        return self.labeller.apply(slot.part.sample(slot.row))

    def samples(self) -> Iterator[Sample]:
        return map(self.sample, self.in_order())

    def in_order(self) -> Slots:
        """Every sample once, as stored."""
        position = 0
        for window in _prefetched(self._windows(self.parts, epoch=0)):
            yield from window.slots(np.arange(window.size), position)
            position += window.size
            del window  # lets the cache evict its shards

    def shuffled(self, seed: int, start: Position) -> Slots:
        """Epoch after epoch, without end."""
        windows, position = self._windows_from(seed, start)
        for window in _prefetched(windows):
            position = position if window.number else 0
            done = max(0, start.sample - position) if window.epoch == start.epoch else 0
            order = permutation(window.size, seed, "samples", window.epoch, window.number)
            yield from window.slots(order[done:], position + done)
            position += window.size
            if window.ends_epoch and not position:
                raise DataError(f"{self.parts[0].source} holds no samples.")
            del window, order

    def first_epoch(self, seed: int) -> Iterator[Slot]:
        return itertools.takewhile(lambda slot: slot.epoch == 0, self.shuffled(seed, Position()))

    def typical_samples(self, count: int) -> Iterator[Sample]:
        """At most so many, at random, bad ones included. One remote shard is downloaded at most."""
        window = Window([part for part in self.parts if not part.remote] or [self.parts[0].open()])
        if (total := window.size) <= WINDOW_SAMPLES:
            rows = permutation(total, "captions")[:count]
        else:
            rows = np.array([draw("captions", number) % total for number in range(count)])
        return map(self.sample, window.slots(rows))

    def sample_captions(self, count: int) -> list[str]:
        """Typical captions for a batch of `count`, or fewer if the dataset is smaller."""
        some = (each.captions for each in self.typical_samples(2 * count) if not each.problem)
        return [own[n % len(own)] for n, own in enumerate(itertools.islice(filter(None, some), count))]

    def _default_window(self) -> int:
        staged = (part.staged if part.was_staged is None else part.was_staged for part in self.parts)
        if self.size is None or any(staged):
            return STAGED_WINDOW_SHARDS
        return max(STAGED_WINDOW_SHARDS, len(self.parts) * WINDOW_SAMPLES // max(1, self.size))

    def _windows_from(self, seed: int, start: Position) -> tuple[Iterator[Window], int]:
        """The windows from `start` on, and the position of the first. Earlier ones are not downloaded."""

        def of_epoch(epoch: int) -> Iterator[Window]:
            order = permutation(len(self.parts), seed, "parts", epoch)
            return self._windows([self.parts[number] for number in order], epoch)

        windows, position = itertools.chain.from_iterable(map(of_epoch, itertools.count(start.epoch))), 0
        while (window := next(windows)).epoch == start.epoch and start.sample:
            counts = [part.cached_count() for part in window.parts]
            if None in counts or (end := position + sum(filter(None, counts))) > start.sample:
                break
            position = end
        return itertools.chain([window], windows), position

    def _windows(self, parts: Sequence[Part], epoch: int) -> Iterator[Window]:
        for number, first in enumerate(range(0, len(parts), self.window)):
            yield Window(parts[first : first + self.window], epoch, number, first + self.window >= len(parts))


class Pairing(Dataset):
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
        self.item_sizes = np.bincount(self._items)[[isinstance(name, str) for name in numbers]]
        self.size = len(self._order(0, 0))

    def shuffled(self, seed: int, start: Position) -> Slots:
        parts = [Derived(part.open(), self._with_text) for part in self.parts]
        for epoch in itertools.count(start.epoch):
            done = start.sample if epoch == start.epoch else 0
            yield from Window(parts, epoch).slots(self._order(seed, epoch)[done:], done)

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
        with_wrong = (each for row in map(int, order) for each in (row, *waiting.pop(row, ())))
        return np.fromiter(with_wrong, int) if waiting else order


class Mixture(Dataset):
    """An epoch is as long as all sources together, and each source fills its share, evenly spread.

    A source continues its own order across epochs, so no sample repeats before all have been seen.
    """

    def __init__(self, sources: Sequence[Dataset], weights: Sequence[float]) -> None:
        parts = [part for source in sources for part in source.parts]
        super().__init__(parts, sources[0].labeller, min(source.window for source in sources))
        self.sources, self.sizes = sources, [source.size for source in sources if source.size]
        if len(self.sizes) < len(sources):
            raise DataError(
                "data.weights needs the size of every source, and a remote one does not state it.\n"
                "Put a sizes.json beside its shards, or write them with `clipft pack`."
            )
        self.size = self.length = sum(self.sizes)
        self.quotas = _apportion(self.length, weights)
        self.item_sizes = np.concatenate([source.item_sizes for source in sources])
        self.fingerprint = digest_of([source.fingerprint for source in sources], self.quotas)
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


def _prefetched(windows: Iterable[Window]) -> Iterator[Window]:
    """Each window with its parts opened, while the next window's parts are fetched in the background."""
    cancelled = threading.Event()
    fetches = (_fetching(window, FetchEvents(cancelled=cancelled)) for window in windows)
    try:
        wait = next(fetches, None)
        while wait:
            opened, wait = wait(), next(fetches, None)
            yield opened
            del opened
    finally:
        cancelled.set()


def _fetching(window: Window, events: FetchEvents) -> Callable[[], Window]:
    """Starts the downloads, and gives the function that waits for them. Only that raises their errors."""
    futures = {part: Future[Part]() for part in window.parts if part.staged}

    def fetch(part: Part) -> None:
        try:
            futures[part].set_result(part.open(events))
        except Exception as error:
            futures[part].set_exception(error)

    def wait() -> Window:
        events.needed.set()
        return window._replace(
            parts=[futures[each].result() if each.staged else each for each in window.parts]
        )

    for part in futures:  # daemons, so that a stalled download never holds up the exit
        threading.Thread(target=fetch, args=(part,), name="clipft-fetch", daemon=True).start()
    return wait


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole shares that add up to `total`, each at least 1."""
    sums = list(itertools.accumulate(map(Fraction, weights), initial=Fraction(0)))
    edges = [round(total * running / sums[-1]) for running in sums]
    shares = [after - before for before, after in itertools.pairwise(edges)]
    while 0 in shares:
        shares[shares.index(max(shares))] -= 1
        shares[shares.index(0)] = 1
    return shares
