"""Cut a rank's part of a batch into chunks that fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from clipft.errors import DoesNotFitError
from clipft.models.encoder import Chunk, Encoded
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
    is_extra: bool = False  # holds extra texts, and no pairs

    def embeddings(self, out: Encoded) -> dict[str, Tensor]:
        """The rows that count, under the names that the loss knows them by."""
        return {
            "extra" if self.is_extra else name: rows[:0] if self.is_filler else rows
            for name, rows in out.embeddings.items()
        }


@dataclass
class Chunker:
    size: int
    can_shrink: bool
    text_limit: float | None  # in full-length captions; a chunk of unusually long ones is cut shorter
    text_load: Callable[[np.ndarray], float]
    filler: Chunk
    seed: int
    strategy: Strategy
    texts_per_pair: int = 1  # extra texts of full length that take the room of one pair

    def split(self, batch: GlobalBatch, step: int) -> list[MicroBatch]:
        """The extra texts, then the pairs. The last chunk is the only one that is not encoded twice."""
        own = batch.own
        # A picture's dropped patches depend on neither its chunk nor its rank.
        seeds = scramble(own.patch_seeds.astype(np.uint64), self.seed, "patches", step)
        pairs = self._cut(own.tokens, partial(own.chunk, seeds=seeds), step, is_extra=False)
        if not (batch.extra and len(batch.extra.ids)):
            return pairs
        tokens = batch.extra.own_tokens
        return self._cut(tokens, lambda span: Chunk(tokens=tokens[span]), step, is_extra=True) + pairs

    def _cut(
        self, tokens: np.ndarray, take: Callable[[slice], Chunk], step: int, *, is_extra: bool
    ) -> list[MicroBatch]:
        """Filled from the end, so that the last chunk is full."""
        size, spans, stop = self.size * (self.texts_per_pair if is_extra else 1), [], len(tokens)
        while stop:
            start = max(0, stop - size)
            while stop - start > 1 and not is_extra and self.is_too_long(tokens[start:stop]):
                start += max(1, (stop - start) // 8)
            spans.append(slice(start, stop))
            stop = start
        spans += [slice(0, 0)] * (self.strategy.passes(max(1, len(spans))) - len(spans))
        filler = Chunk(tokens=self.filler.tokens) if is_extra else self.filler

        def micro_batch(number: int, span: slice) -> MicroBatch:
            seed = draw(self.seed, "extra" if is_extra else "dropout", step, self.strategy.group.rank, number)
            return MicroBatch(
                partial(take, span) if span.stop else lambda: filler, seed, not span.stop, is_extra
            )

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
