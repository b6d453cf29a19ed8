"""Steer the chosen run: fit its length to the clock, and at its end judge it on the reserve."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from clipft.data.datasets import Datasets, open_general
from clipft.errors import ClipftError
from clipft.fitting.costs import Costs, Size
from clipft.fitting.criterion import is_no_worse
from clipft.fitting.record import Trial
from clipft.fitting.state import FitState
from clipft.fitting.trials import TrialRunner
from clipft.optim.schedule import DECAY_SHARE
from clipft.run.trainer import Trainer

_GRACE = 0.05  # of the time allowed: a run that ends as planned is worth more than a punctual one
_WINDOW, _FEWEST_TIMED = 0.04, 3  # the speed is that of this share of the time, or of so many steps
_WORTH_A_CHANGE = 0.03


class Disappoints(ClipftError):
    """The deep run is no better than what was in hand before it."""


class Steering:
    def __init__(self, fit: FitState, runner: TrialRunner, data: Datasets) -> None:
        self.fit, self.runner, self.record, self.started = fit, runner, fit.record, time.monotonic()
        size, scored = Size.of(data.train), Size.of(data.val, open_general(fit.config))
        self.costs, self.pace = Costs(fit.config, fit.record, size.captions / size.pictures, scored), None
        record, self.has_stepped = self.record, False  # in this launch
        if record.most_steps and record.chosen:
            # A run that will not be judged must be at least as long as the trial that vouches for it.
            least = 1 if record.fallback else record.trials[record.winner or 0].recipe["train.steps"]
            closing, step = self.costs.closing(record.chosen), self.costs.step(record.chosen)
            self.pace = Pace(least, record.most_steps, fit.config.fit.max_time, closing, step)

    def __call__(self, trainer: Trainer, check: Callable[[], None]) -> None:
        state, record = trainer.state, self.record
        if record.has_abandoned:  # its checkpoints have now been set aside
            record.has_abandoned = False
            self.fit.save(counts_time=False)
        if state.is_complete:
            record.most_steps = 0
            if record.fallback:
                self._judge(trainer, check)
        elif self.pace:
            own = self.pace.total_steps(state.step, state.total_steps, self.fit.seconds_left())
            if (total := trainer.launch.group.gather(own)[0]) != state.total_steps:
                self._amend(trainer, "train.steps", total)
        self.has_stepped = True

    def _judge(self, trainer: Trainer, check: Callable[[], None]) -> None:
        record, reserve = self.record, trainer.data.reserve
        assert record.chosen and reserve.scored
        recipe = {key: value for key, value in record.chosen.items() if key != "train.blend"}
        trial, heads = Trial(recipe, "reserve"), next(iter(record.tried("reserve")), None)
        blends = self.costs.blends(recipe, reserve.scored.size or 0)
        if not self.has_stepped:  # the last checkpoint is already written, with its blend
            blends = (trainer.config.train.blend,)
        self.runner.fill_in(
            trial, [self.runner.assess(trainer, reserve, blends, check)], trainer.config.tune.mode
        )
        trial.seconds, record.base = time.monotonic() - self.started, record.base or self.runner.base
        self.fit.add(trial)
        trial = record.trials[-1]
        if not (is_no_worse(trial, heads) if heads and heads.candidates else trial.beats_base):
            raise Disappoints
        record.winner, record.blend, record.fallback = len(record.trials) - 1, trial.best.blend, None
        if "train.blend" in record.chosen:
            self._amend(trainer, "train.blend", record.blend)

    def _amend(self, trainer: Trainer, key: str, value: float) -> None:
        assert self.record.chosen
        self.record.chosen[key] = value
        self.fit.save(counts_time=False)
        trainer.amend({key: value})


@dataclass
class Pace:
    """With the WSD schedule, a length that is set before the decay begins gives the run that it names."""

    least_steps: int
    most_steps: int
    max_time: float
    closing: float  # the seconds that are needed after the last step
    timed_step: float  # if steps take longer than this, so will the closing
    _marks: deque[tuple[int, float]] = field(default_factory=deque)  # a step, and the seconds left after it

    def total_steps(self, step: int, total: int, seconds_left: float) -> int:
        marks = self._marks
        marks.append((step, seconds_left))
        while len(marks) > _FEWEST_TIMED + 1 and marks[1][1] - seconds_left > _WINDOW * self.max_time:
            marks.popleft()
        if len(marks) <= _FEWEST_TIMED or step >= total:
            return total
        each = max(1e-6, (marks[0][1] - seconds_left) / (step - marks[0][0]))
        seconds = seconds_left - self.closing * max(1.0, each / self.timed_step)
        in_time, in_grace = (
            step + int(spare / each) for spare in (seconds, seconds + _GRACE * self.max_time)
        )
        if step >= (1 - DECAY_SHARE) * total:
            return max(step + 1, self.least_steps, min(total, in_grace))
        with_whole_decay = math.ceil(step / (1 - DECAY_SHARE))
        wanted = max(
            step + 1, self.least_steps, min(self.most_steps, max(in_time, min(with_whole_decay, in_grace)))
        )
        return wanted if abs(wanted - total) > _WORTH_A_CHANGE * total else total
