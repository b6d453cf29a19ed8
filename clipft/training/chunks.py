"""Cut a rank's part of a batch into chunks that fit in memory, and pad them to a graph's few shapes."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipft.errors import DoesNotFitError
from clipft.models.towers import TextShape, Tower
from clipft.parallel.strategies import Strategy
from clipft.reporting import console
from clipft.util.hashing import draw

_GROWTH = 1.5  # from one shape to the next
_LONGER = 1.25  # than any caption in the sample
_DEVIATIONS = 3
RESUME_ADVICE = "`clipft resume` continues from the last checkpoint, and plans for less memory."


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


class Cut(NamedTuple):
    span: slice
    seed: int
    is_extra: bool

    @property
    def is_filler(self) -> bool:
        return not self.span.stop


@dataclass
class Chunker:
    size: int
    can_shrink: bool
    text_limit: float | None  # in full-length captions; a chunk of unusually long ones is cut shorter
    text_load: Callable[[np.ndarray], float]
    seed: int
    strategy: Strategy
    texts_per_pair: int = 1  # extra texts of full length that take the room of one pair

    def cut(self, tokens: np.ndarray, size: int, step: int, *, is_extra: bool, evenly: bool) -> list[Cut]:
        """Filled from the end, so that the last chunk, which is encoded only once, is full."""
        size, spans, stop = size * (self.texts_per_pair if is_extra else 1), [], len(tokens)
        while stop:
            start = max(0, stop - size)
            while stop - start > 1 and not (is_extra or evenly) and self.is_too_long(tokens[start:stop]):
                start += max(1, (stop - start) // 8)
            spans.append(slice(start, stop))
            stop = start
        spans += [slice(0, 0)] * (self.strategy.passes(max(1, len(spans))) - len(spans))
        context = self.seed, "extra" if is_extra else "dropout", step, self.strategy.group.rank
        return [Cut(span, draw(*context, number), is_extra) for number, span in enumerate(reversed(spans))]

    def is_too_long(self, tokens: np.ndarray) -> bool:
        return self.text_limit is not None and self.text_load(tokens) > self.text_limit

    def shrink(self, rows: int, step: int) -> None:
        """After memory ran out. Raises where the step cannot be repeated."""
        size = min(self.size, rows)
        if self.strategy.group.world > 1:  # the others are already waiting in a collective
            raise DoesNotFitError(f"A rank ran out of memory in step {step}.\n{RESUME_ADVICE}")
        with self.strategy.group.together():  # which lets the loop save first
            if size <= 1 or not self.can_shrink:
                raise DoesNotFitError(
                    f"Memory ran out in step {step}, and its chunk cannot shrink.\n{RESUME_ADVICE}"
                )
        self.size = max(1, size * 2 // 3)
        console.warn(f"Memory ran out in step {step}; repeating it in chunks of {self.size}.")
