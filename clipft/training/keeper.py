"""When to checkpoint, and what goes in."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from clipft.checkpoint.format import OPTIMIZER, WEIGHTS
from clipft.checkpoint.manager import Saver
from clipft.checkpoint.state import RunState
from clipft.config.schema import CheckpointConfig
from clipft.training.learner import Learner
from clipft.util.tensorfile import LazyTensor


@dataclass
class Keeper:
    config: CheckpointConfig
    state: RunState
    learner: Learner
    saver: Saver
    in_background: bool
    bring_up_to_date: Callable[[], None]
    saved_step: int = field(init=False)

    def __post_init__(self) -> None:
        self.saved_step, self._saved_at = self.state.step, time.monotonic()

    def is_due(self) -> bool:
        steps, minutes = self.config.every_steps, self.config.every_minutes
        is_late = bool(minutes and time.monotonic() - self._saved_at >= 60 * minutes)
        return bool(steps and self.state.step % steps == 0) or self.saver.group.gather(is_late)[0]

    def save(self, best: int | None, *, may_lag: bool) -> None:
        self.saved_step = self.state.step  # also if it fails: a full disk is not tried twice
        updater, weights = self.learner.updater, self.learner.step.encoder.weights
        self.bring_up_to_date()
        self.state.updates, self.state.scaler = int(updater.updates), updater.scaler.state()
        left_to_base = weights.frozen() if self.state.leaves_out_frozen else {}
        own = {name: self._whole(tensor) for name, tensor in weights.items() if name not in left_to_base}
        files = {WEIGHTS: own, OPTIMIZER: updater.state()}
        self.saver.save(self.state, files, best, background=self.in_background and may_lag)
        self._saved_at = time.monotonic()

    def _whole(self, tensor: Tensor) -> LazyTensor:
        strategy = self.learner.step.strategy
        return LazyTensor(
            tuple(tensor.shape),
            tensor.dtype,
            lambda: strategy.whole(strategy.local(tensor), strategy.span(tensor)),
        )
