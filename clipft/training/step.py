"""The training step. It gives a batch its exact gradient one chunk at a time, as GradCache does."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clipft.losses.objective import Objective
from clipft.models.encoder import Encoded, Encoder, Inputs
from clipft.optim.averaging import MovingAverage
from clipft.optim.optimizer import Optimizer
from clipft.parallel.group import Group
from clipft.parallel.strategies import Strategy
from clipft.training.chunks import RESUME_ADVICE, Chunker
from clipft.training.feed import GlobalBatch
from clipft.training.prepare import Prepared, Preparer, StepInputs
from clipft.util.devices import explaining_out_of_memory, seed_generators, unless_out_of_memory
from clipft.util.transfer import on_device

Metrics = dict[str, Tensor]


class BatchLoss:
    """Every rank gathers all the embeddings and computes the whole loss, so no collective has a gradient."""

    def __init__(
        self, objective: Objective, batch: StepInputs, outs: Mapping[int, Encoded], group: Group
    ) -> None:
        """`outs` are by the chunk's number."""
        self.objective, self.batch, self.group = objective, batch, group
        self.last = list(outs)[-1]
        self.scale = outs[self.last].scale.detach()
        self.contrastive = self.similarity = self.captions = torch.zeros_like(self.scale)
        self.grads: dict[tuple[int, str], Tensor] = {}
        if objective.contrastive_weight:
            self._contrast(outs)

    def share_of(self, chunk: int, out: Encoded) -> Tensor:
        """A scalar whose gradient is this chunk's part of the batch's gradient."""
        share = torch.zeros_like(self.scale)
        if out.caption_loss is not None:
            captions = out.caption_loss * (not self.batch.chunks[chunk].is_filler)
            self.captions = self.captions + captions.detach()
            share = captions * (self.objective.caption_weight / max(1, self.batch.caption_targets))
        for name, rows in self.batch.chunks[chunk].embeddings(out).items():
            share = share + (rows * self.grads.get((chunk, name), 0)).sum()
        # Ranks average their gradients. Each has a part of the towers' gradient, and all of the scalars'.
        share = share * self.group.world + out.scale * self.grads.get((chunk, "scale"), 0)
        return share if out.bias is None else share + out.bias * self.grads.get((chunk, "bias"), 0)

    def metrics(self) -> dict[str, Tensor]:
        metrics = {"loss": self.contrastive, "temperature": 1 / self.scale, "similarity": self.similarity}
        if self.batch.caption_targets:
            metrics["caption_loss"] = self.group.sum(self.captions) / self.batch.caption_targets
            metrics["loss"] = self.contrastive + self.objective.caption_weight * metrics["caption_loss"]
        return metrics

    def _contrast(self, outs: Mapping[int, Encoded]) -> None:
        group, last = self.group, outs[self.last]
        own: dict[str, dict[int, Tensor]] = defaultdict(dict)
        for chunk, out in outs.items():
            for name, part in self.batch.chunks[chunk].embeddings(out).items():
                own[name][chunk] = part.detach()
        counts = group.gather({name: sum(map(len, parts.values())) for name, parts in own.items()})
        rows = {
            name: group.all_rows(torch.cat(list(parts.values())), [each[name] for each in counts])
            for name, parts in own.items()
        }
        scalars = {"scale": last.scale, "bias": self.contrastive if last.bias is None else last.bias}
        pairs, matches = on_device((self.batch.pairs, self.batch.matches), self.scale.device)
        self.contrastive, grads = self.objective(rows | scalars, pairs, matches)
        self.similarity = pairs.mean(rows["image"]).square().sum()  # the mean cosine between two pictures

        self.grads |= {(self.last, name): grads[name] for name in scalars}
        for name, parts in own.items():
            mine = grads[name].split([each[name] for each in counts])[group.rank]
            by_chunk = zip(parts, mine.split([len(part) for part in parts.values()]), strict=True)
            self.grads |= {(chunk, name): grad for chunk, grad in by_chunk}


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
