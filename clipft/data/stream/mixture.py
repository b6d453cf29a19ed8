"""Several datasets mixed by weight."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction

from clipft.data.batch import Position
from clipft.data.sample import Sample
from clipft.data.stream.order import Dataset, Slots
from clipft.errors import DataError
from clipft.util.hashing import digest_of, draw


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


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole shares that add up to `total`, each at least 1."""
    sums = list(itertools.accumulate(map(Fraction, weights), initial=Fraction(0)))
    edges = [round(total * running / sums[-1]) for running in sums]
    shares = [after - before for before, after in itertools.pairwise(edges)]
    while 0 in shares:
        shares[shares.index(max(shares))] -= 1
        shares[shares.index(0)] = 1
    return shares
