"""Cut a rank's part of a batch into chunks that fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipft.errors import DoesNotFitError
from clipft.parallel.strategies import Strategy
from clipft.reporting import console
from clipft.util.hashing import draw

RESUME_ADVICE = "`clipft resume` continues from the last checkpoint, and plans for less memory."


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
