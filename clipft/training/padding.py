"""Pad every batch to one of a few shapes, since a graph has fixed sizes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clipft.models.towers import TextShape, Tower

_GROWTH = 1.5  # from one shape to the next
_LONGER = 1.25  # than any caption in the sample
_DEVIATIONS = 3


@dataclass(frozen=True)
class Padding:
    """The smallest shape holds nearly every batch of captions like those in a sample of the data.

    A batch's shape depends on no earlier batch, so a resumed run rounds as the unbroken one does.
    """

    pairs: int
    drawn_texts: int  # extra ones, in every batch
    most_texts: int  # with the user's wrong captions
    context_length: int
    lengths: np.ndarray  # of the sample's distinct captions
    distinct: float  # how many there are, if they repeat as class prompts do

    @classmethod
    def of(cls, sample: np.ndarray, tower: Tower, pairs: int, drawn_texts: int, most_texts: int) -> "Padding":
        distinct = np.unique(sample, axis=0) if tower.is_deterministic(training=True) else sample
        count = len(distinct) if len(distinct) < len(sample) / 2 else math.inf
        return cls(pairs, drawn_texts, most_texts, sample.shape[1], tower.lengths(distinct), count)

    def extra_texts(self, count: int) -> int:
        size = self.most_texts
        while size // 2 >= max(count, self.drawn_texts, 8):
            size //= 2
        return max(size, count)

    def text(self, rows: int, is_extra: bool = False, level: int = 0) -> TextShape:
        growth = _GROWTH**level
        count = _rounded(math.inf if is_extra else growth * self.distinct, 8, rows)
        longest = _rounded(growth * _LONGER * self.lengths.max(), 8, self.context_length)
        tokens = count * self.lengths.mean() + _DEVIATIONS * self.lengths.std() * math.sqrt(count)
        return TextShape(count, longest, _rounded(growth * tokens, 64, count * longest))

    def texts(self, chunks: Sequence[tuple[int, bool]], own: Sequence[TextShape]) -> list[TextShape]:
        """For chunks of these rows and kinds. All grow together, to keep their combinations few."""
        levels = ([self.text(*chunk, level) for chunk in chunks] for level in itertools.count())
        return next(shapes for shapes in levels if all(map(_holds, shapes, own)))


def _rounded(size: float, multiple: int, most: int) -> int:
    return min(most, multiple * math.ceil(min(size, most) / multiple))


def _holds(shape: TextShape, own: TextShape) -> bool:
    spare = shape.captions - own.captions  # each takes a token
    return spare >= 0 and own.longest <= shape.longest and own.tokens + spare <= shape.tokens
