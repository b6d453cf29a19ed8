"""Cut a rank's part of a batch into chunks that fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from clipft.errors import DoesNotFitError
from clipft.models.encoder import Chunk
from clipft.parallel.strategies import Strategy
from clipft.reporting import console
from clipft.training.feed import GlobalBatch
from clipft.util.hashing import draw, scramble

RESUME_ADVICE = "`clipft resume` continues from the last checkpoint, and plans for less memory."


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """A chunk whose inputs are copied out of the batch only when it is encoded."""

    inputs: Callable[[], Chunk]
    seed: int
    is_filler: bool  # made up, so that this rank makes as many passes as the others

    def real(self, rows: Tensor) -> Tensor:
        return rows[:0] if self.is_filler else rows


@dataclass
class Chunker:
    size: int
    can_shrink: bool
    text_limit: float | None  # in full-length captions; a chunk of unusually long ones is cut shorter
    text_load: Callable[[np.ndarray], float]
    filler: Chunk
    seed: int
    strategy: Strategy

    def split(self, batch: GlobalBatch, step: int) -> list[MicroBatch]:
        """Filled from the end, because the last chunk is the only one that is not encoded twice."""
        own, spans, stop = batch.own, [], len(batch.own)
        while stop:
            start = max(0, stop - self.size)
            while stop - start > 1 and self.is_too_long(own.tokens[start:stop]):
                start += max(1, (stop - start) // 8)
            spans.append(slice(start, stop))
            stop = start
        spans += [slice(0, 0)] * (self.strategy.passes(max(1, len(spans))) - len(spans))
        # A picture's dropped patches depend on neither its chunk nor its rank.
        seeds = scramble(own.image_ids.astype(np.uint64), self.seed, "patches", step)

        def micro_batch(number: int, span: slice) -> MicroBatch:
            seed = draw(self.seed, "dropout", step, self.strategy.group.rank, number)
            if not span.stop:
                return MicroBatch(lambda: self.filler, seed, is_filler=True)
            return MicroBatch(lambda: own.chunk(span, seeds), seed, is_filler=False)

        return [micro_batch(number, span) for number, span in enumerate(reversed(spans))]

    def is_too_long(self, tokens: np.ndarray) -> bool:
        return self.text_limit is not None and self.text_load(tokens) > self.text_limit

    def shrink(self, batch: GlobalBatch, step: int) -> None:
        """After memory ran out. Raises where the step cannot be repeated."""
        size = min(self.size, len(batch.own))
        if self.strategy.group.world > 1:  # the others are already waiting in a collective
            raise DoesNotFitError(f"A rank ran out of memory in step {step}.\n{RESUME_ADVICE}")
        with self.strategy.group.together():  # which lets the loop save first
            if size <= 1 or not self.can_shrink:
                raise DoesNotFitError(
                    f"Memory ran out in step {step}, and its chunk cannot shrink.\n{RESUME_ADVICE}"
                )
        self.size = max(1, size * 2 // 3)
        console.warn(f"Memory ran out in step {step}; repeating it in chunks of {self.size}.")
