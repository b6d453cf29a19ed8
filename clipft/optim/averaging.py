"""The weights that a run hands back: a moving average of those it trains, and their blend with the base."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from clipft.models.encoder import Encoder
from clipft.models.lora import UP
from clipft.optim.algorithms import Rate
from clipft.optim.optimizer import WITNESS
from clipft.parallel.strategies import Strategy
from clipft.util.tensorfile import Tensors


class MovingAverage:
    """Corrected for its start as Adam's moments are, so a short run is not drawn back to the base."""

    def __init__(self, decay: float, encoder: Encoder, strategy: Strategy) -> None:
        self.decay, self.encoder, self.strategy = decay, encoder, strategy
        self.weights = encoder.weights.trainable()
        # On a resume the weights are not loaded yet, and the checkpoint fills these in too.
        own = {name: strategy.local(weight) for name, weight in self.weights.items()}
        self.values = {
            name: torch.empty_like(part, device=strategy.device) if part.is_meta else part.clone()
            for name, part in own.items()
        }

    def share_of(self, step: int) -> float:
        """Of that step's weights in the average after it."""
        return (1 - self.decay) / (1 - self.decay**step)

    def update(self, share: Rate, is_trial: Any = False) -> None:
        values, current = list(self.values.values()), list(map(self.strategy.local, self.weights.values()))
        if isinstance(share, Tensor):
            held = share * ~is_trial
            torch._foreach_lerp_(values, current, [held if len(part) > WITNESS else share for part in values])
        else:
            torch._foreach_lerp_(values, current, share)

    def witnesses(self) -> list[Tensor]:
        """All that a trial changes."""
        return [part for part in self.values.values() if len(part) <= WITNESS]

    def state_dict(self) -> Tensors:
        tensors = {
            name: self.strategy.stored(weight, self.values[name]) for name, weight in self.weights.items()
        }
        return self.encoder.without_rows(tensors, self.strategy)

    def load_state_dict(self, state: Tensors) -> None:
        state = self.encoder.with_rows(state)
        for name, weight in self.weights.items():
            self.values[name].copy_(self.strategy.own_part(weight, state[name].read()))


@contextlib.contextmanager
def using_final_weights(
    encoder: Encoder, strategy: Strategy, average: MovingAverage | None, base: Tensors, blend: float
) -> Iterator[None]:
    """In this block the encoder has the weights that `model/` would get. Its own wait on the host."""
    frozen, waiting, base = encoder.weights.frozen(), [], encoder.with_rows(base)
    try:
        for name, weight in encoder.weights.items() if average or blend != 1 else ():
            if name in frozen or not weight.is_floating_point():
                continue
            local = strategy.local(weight)
            waiting.append((local, local.to("cpu", copy=True)))
            if average and name in average.values:
                local.copy_(average.values[name])
            if name.endswith(UP):  # an adapter's update is linear in this half
                local.mul_(blend)
            elif blend != 1 and name in base:
                local.copy_(strategy.own_part(weight, base[name].read()).to(local.device).lerp(local, blend))
        yield
    finally:
        for local, values in waiting:
            local.copy_(values)


@torch.no_grad()
def reset_weights(
    encoder: Encoder, strategy: Strategy, average: MovingAverage | None, start: Tensors
) -> None:
    """Undo a run. In place, since the optimizer and the other ranks know the weights by their address."""
    frozen, start = encoder.weights.frozen(), encoder.with_rows(start)
    for name, weight in encoder.weights.items():
        if name in start and name not in frozen:
            (local := strategy.local(weight)).copy_(strategy.own_part(weight, start[name].read()))
            if average and name in average.values:
                average.values[name].copy_(local)
