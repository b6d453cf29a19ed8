"""One batch in, one update out, with a smaller chunk if memory runs out on the way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from clipft.errors import DoesNotFitError
from clipft.models.encoder import Chunk
from clipft.optim.optimizer import Updater
from clipft.reporting import console
from clipft.training.feed import SharedBatch
from clipft.training.step import Step
from clipft.util.devices import is_gpu, runtime, unless_out_of_memory


class Outcome:
    """A step's numbers on their way to the host. Reading them waits for that step, and not for later ones."""

    def __init__(self, metrics: dict[str, Tensor], device: torch.device) -> None:
        self._names = list(metrics)
        values = torch.stack([value.float() for value in metrics.values()])
        self._values = values.to("cpu", non_blocking=is_gpu(device))
        self._copied = None
        if is_gpu(
            device
        ):  # a blocking event sleeps, where a plain one would spin on a core that workers need
            self._copied = (
                runtime(device).current_stream(device).record_event(runtime(device).Event(blocking=True))
            )

    @property
    def is_queued(self) -> bool:
        return self._copied is not None

    def read(self) -> dict[str, float]:
        if self._copied is not None:
            self._copied.synchronize()
        return dict(zip(self._names, self._values.tolist(), strict=True))


@dataclass
class Learner:
    step: Step
    updater: Updater
    can_chunk: bool
    on_smaller_chunk: Callable[[int], None] = lambda size: None
    probe: Chunk | None = None

    def learn(self, batch: SharedBatch, number: int, lr: float) -> Outcome:
        if batch.own.keys:
            self.probe = batch.own.chunk(slice(0, 1))
        device = self.step.strategy.device
        while (metrics := unless_out_of_memory(partial(self.step, batch, number), device)) is None:
            self.step.encoder.zero_grad()
            self._shrink(number, len(batch.own))
        if (update := unless_out_of_memory(partial(self.updater.apply, lr, metrics["loss"]), device)) is None:
            raise DoesNotFitError(f"Memory ran out in the update of step {number}.\n{_RESUME}")
        return Outcome(metrics | update, device)

    def has_sound_weights(self) -> bool:
        """Finite weights can still be so large that everything computed from them overflows."""
        encoder, strategy = self.step.encoder, self.step.strategy
        with encoder.scoring(widen=False):
            out = encoder(self.probe or self.step.chunker.filler)
        sums = [strategy.local(weight).sum() for weight in self.updater.weights.values()]
        lengths = torch.stack([out.image.norm(), out.text.norm()])
        is_sound = bool(torch.stack(sums).isfinite().all() and (lengths > 0.5).all())
        return all(strategy.group.gather(is_sound))

    def _shrink(self, number: int, samples: int) -> None:
        size = min(self.step.chunker.size, samples)
        if self.step.strategy.group.world > 1:  # the others are already waiting in a collective
            raise DoesNotFitError(f"A rank ran out of memory in step {number}.\n{_RESUME}")
        if size <= 1 or not self.can_chunk:
            error = DoesNotFitError(
                f"Memory ran out in step {number}, and its chunk cannot shrink.\n{_RESUME}"
            )
            error.on_every_rank = True
            raise error
        self.step.chunker.size = max(1, size * 2 // 3)
        console.warn(f"Memory ran out in step {number}; repeating it in chunks of {self.step.chunker.size}.")
        self.on_smaller_chunk(self.step.chunker.size)


_RESUME = "`clipft resume` continues from the last checkpoint, and plans for less memory."
