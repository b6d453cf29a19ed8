"""Cut a rank's part of a batch into chunks that fit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from clipft.models.encoder import Chunk
from clipft.parallel.strategies import Strategy
from clipft.training.feed import SharedBatch
from clipft.util.hashing import draw, scramble


@dataclass(frozen=True)
class Piece:
    """A chunk that is gathered only when it is encoded. A filler keeps ranks in step, and has no rows."""

    inputs: Callable[[], Chunk]
    rows: slice  # among this rank's embeddings
    seed: int

    @property
    def size(self) -> int:
        return self.rows.stop - self.rows.start


@dataclass
class Chunker:
    size: int
    text_limit: float | None  # in full-length captions; a chunk of unusually long ones is cut shorter
    text_load: Callable[[np.ndarray], float]
    filler: Chunk
    seed: int

    def split(self, batch: SharedBatch, step: int, strategy: Strategy) -> list[Piece]:
        """Filled from the end, because the last chunk is the only one that is not encoded twice."""
        own, spans, stop = batch.own, [], len(batch.own)
        while stop:
            start = max(0, stop - self.size)
            while stop - start > 1 and self.is_too_long(own.tokens[start:stop]):
                start += max(1, (stop - start) // 8)
            spans.append(slice(start, stop))
            stop = start
        spans += [slice(0, 0)] * (strategy.passes(max(1, len(spans))) - len(spans))
        # A picture's dropped patches depend on neither its chunk nor its rank.
        seeds = scramble(own.image_ids.astype(np.uint64), self.seed, "patches", step)

        def piece(number: int, span: slice) -> Piece:
            return Piece(
                lambda: own.chunk(span, seeds) if span.stop else self.filler,
                span,
                draw(self.seed, "dropout", step, strategy.group.rank, number),
            )

        return [piece(number, span) for number, span in enumerate(reversed(spans))]

    def is_too_long(self, tokens: np.ndarray) -> bool:
        return self.text_limit is not None and self.text_load(tokens) > self.text_limit
