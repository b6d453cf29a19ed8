"""The training step. It gives a batch its exact gradient one chunk at a time, as GradCache does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clipft.losses.objective import Objective
from clipft.models.encoder import Encoded, Encoder, Inputs
from clipft.optim.averaging import MovingAverage
from clipft.optim.optimizer import Optimizer
from clipft.parallel.strategies import Strategy
from clipft.training.batch_loss import BatchLoss
from clipft.training.chunks import RESUME_ADVICE, Chunker
from clipft.training.feed import GlobalBatch
from clipft.training.prepare import Prepared, Preparer, StepInputs
from clipft.util.devices import explaining_out_of_memory, seed_generators, unless_out_of_memory

Metrics = dict[str, Tensor]


class Rates(NamedTuple):
    """What changes with a step's number. Under a graph they are tensors."""

    lr: Any
    average_share: Any
    is_trial: Any = False


@dataclass
class TrainStep:
    encoder: Encoder
    model: Callable[[Inputs], Encoded]  # the encoder, as the strategy wraps it
    strategy: Strategy
    preparer: Preparer
    objective: Objective
    optimizer: Optimizer
    average: MovingAverage | None = None
    replays: int = 0  # in this launch

    @property
    def chunker(self) -> Chunker:
        return self.preparer.chunker

    def __call__(self, batch: GlobalBatch, number: int, lr: float) -> Metrics:
        """Make one update. If memory runs out, the batch is repeated in smaller chunks."""
        rates = Rates(lr, self.average.share_of(number) if self.average else 0.0)

        def attempt() -> Metrics:
            return self._run(self.prepared(batch, number), rates)

        while (metrics := unless_out_of_memory(attempt, self.strategy.device)) is None:
            self.encoder.zero_grad()
            self.release()
            self.chunker.shrink(self.preparer.rows(batch), number)
        return metrics

    def prepared(self, batch: GlobalBatch, number: int) -> Prepared:
        """The feed has prepared it, unless the chunk has shrunk since."""
        is_current = batch.prepared and batch.prepared.chunk_size == self.chunker.size
        prepared = batch.prepared if is_current else self.preparer(batch, number)
        for buffer, rows in prepared.buffers:
            buffer.fill(rows)
        return prepared

    def release(self) -> None:
        """Give back the memory that is held between steps."""

    def _run(self, prepared: Prepared, rates: Rates) -> Metrics:
        return self.update(prepared.on(self.strategy.device), rates)

    def update(self, inputs: StepInputs, rates: Rates) -> Metrics:
        """The device's work, and all that a graph holds."""
        metrics = self.backward(inputs)
        with explaining_out_of_memory("while the weights were being updated", RESUME_ADVICE):
            metrics |= self.optimizer.step(rates.lr, metrics["loss"], rates.is_trial)
            if self.average:
                self.average.update(rates.average_share, rates.is_trial)
        return metrics

    def backward(self, inputs: StepInputs) -> Metrics:
        """Leave the whole batch's gradient on the weights. Only the last chunk is encoded just once."""
        *earlier, last = range(len(inputs.chunks))
        with torch.no_grad():
            outs = {
                chunk: self._encode(inputs, chunk) for chunk in earlier if self.objective.contrastive_weight
            }

        with self.strategy.syncing(self.model, final=not earlier):
            outs[last] = self._encode(inputs, last)
            loss = BatchLoss(self.objective, inputs, outs, self.strategy.group)
            self.optimizer.backward(loss.share_of(last, outs[last]))

        for chunk in earlier:
            with self.strategy.syncing(self.model, final=chunk == earlier[-1]):
                self.optimizer.backward(loss.share_of(chunk, self._encode(inputs, chunk, again=True)))
        return loss.metrics()

    def _encode(self, inputs: StepInputs, chunk: int, again: bool = False) -> Encoded:
        seed_generators(
            inputs.seeds[chunk], self.strategy.device
        )  # so that both passes draw the same dropout
        own = inputs.chunks[chunk].inputs
        return self.model(self.encoder.trained_part(own) if again else own)
