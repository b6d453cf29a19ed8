"""The training step. It gives a batch its exact gradient one chunk at a time, as GradCache does."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from clipft.losses.objective import Objective
from clipft.models.encoder import Chunk, Encoded, Encoder
from clipft.optim.averaging import MovingAverage
from clipft.optim.optimizer import Optimizer
from clipft.parallel.strategies import Strategy
from clipft.training.batch_loss import BatchLoss
from clipft.training.chunks import RESUME_ADVICE, Chunker, MicroBatch
from clipft.training.feed import GlobalBatch
from clipft.util.devices import explaining_out_of_memory, seed_generators, unless_out_of_memory


@dataclass(frozen=True)
class TrainStep:
    encoder: Encoder
    model: Callable[[Chunk], Encoded]  # the encoder, as the strategy wraps it
    strategy: Strategy
    chunker: Chunker
    objective: Objective
    optimizer: Optimizer
    average: MovingAverage | None = None

    def __call__(self, batch: GlobalBatch, number: int, lr: float) -> dict[str, Tensor]:
        """Make one update. If memory runs out, the batch is repeated in smaller chunks."""
        attempt = partial(self.backward, batch, number)
        while (metrics := unless_out_of_memory(attempt, self.strategy.device)) is None:
            self.encoder.zero_grad()
            self.chunker.shrink(batch, number)
        with explaining_out_of_memory(f"in the update of step {number}", RESUME_ADVICE):
            metrics |= self.optimizer.step(lr, metrics["loss"])
        if self.average:
            self.average.update(number)
        return metrics

    def backward(self, batch: GlobalBatch, number: int) -> dict[str, Tensor]:
        """Leave the whole batch's gradient on the weights. Only the last chunk is encoded just once."""
        *earlier, last = self.chunker.split(batch, number)
        with torch.no_grad():
            outs = {chunk: self._encode(chunk) for chunk in earlier if self.objective.contrastive_weight}

        with self.strategy.syncing(self.model, final=not earlier):
            outs[last] = self._encode(last)
            loss = BatchLoss(self.objective, batch, outs, self.strategy.group)
            self.optimizer.backward(loss.share_of(last, outs[last]))

        for chunk in earlier:
            with self.strategy.syncing(self.model, final=chunk is earlier[-1]):
                self.optimizer.backward(loss.share_of(chunk, self._encode(chunk, replay=True)))
        return loss.metrics()

    def _encode(self, chunk: MicroBatch, replay: bool = False) -> Encoded:
        seed_generators(chunk.seed, self.strategy.device)  # so that a replay draws the same dropout
        return self.model(self.encoder.trained_part(chunk.inputs()) if replay else chunk.inputs())
