"""The training loop. It decides when to step, score, save and stop."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from clipft.checkpoint.format import RunState
from clipft.checkpoint.manager import CheckpointManager
from clipft.config.checks import default_metric
from clipft.config.schema import EvalConfig
from clipft.errors import ClipftError, ConfigError, DivergedError, DoesNotFitError, Interrupted
from clipft.optim.schedule import Schedule
from clipft.parallel.group import Group
from clipft.reporting import console
from clipft.reporting.journal import Journal
from clipft.reporting.score_table import headline
from clipft.training.feed import GlobalBatch
from clipft.training.health import Health
from clipft.training.step import TrainStep
from clipft.training.step_log import StepLog
from clipft.util.signals import StopSignals


class OutOfTime(ClipftError):
    """`train.max_time` is near. This is how the user asked for the launch to end, so it is no failure."""


class NearRamLimit(DoesNotFitError):
    pass


class Deadline(NamedTuple):
    at: float  # on `time.time()`
    key: str  # that set it


@dataclass
class StopConditions:
    signals: StopSignals
    deadline: Deadline | None
    check_ram: Callable[[], str | None]  # returns why the run must stop
    group: Group
    seconds_to_save: Callable[[], float] = lambda: 0.0
    step_seconds: float | None = None

    @contextlib.contextmanager
    def timing_step(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.step_seconds = time.monotonic() - started

    def check(self) -> None:
        """If any rank must stop, raises on all."""
        with self.group.together():
            if self.signals.received:
                raise Interrupted(self.signals.received)
            # Every launch makes a step, or a short limit would never let the run end.
            if self.deadline and self.step_seconds is not None:
                needed = self.step_seconds + self.seconds_to_save()
                if time.time() + 1.5 * needed > self.deadline.at:
                    raise OutOfTime(f"{self.deadline.key} is reached.")
            if reason := self.check_ram():
                raise NearRamLimit(
                    f"{reason}\nThe run stopped before the system had to kill it. "
                    "`clipft resume` plans for less memory."
                )


@dataclass(frozen=True)
class Validator:
    """When to score the model, which step is the best, and when to stop waiting for a better one."""

    config: EvalConfig
    state: RunState
    score: Callable[[], Any] | None  # None without validation data
    journal: Journal
    keep: Callable[[int, Any], None] = lambda step, scores: None  # those of the base and of each new best

    def is_due(self) -> bool:
        step, every = self.state.step, self.config.every_steps
        is_wanted = step == 0 or self.state.is_complete or (every and step % every == 0)
        return bool(self.score and is_wanted and all(line["step"] != step for line in self.state.evaluations))

    def validate(self) -> None:
        assert self.score
        measured = self.score()
        scores = measured.plain()
        if self.config.metric and self.config.metric not in scores:
            raise ConfigError(f"This validation data has no score eval.metric={self.config.metric}.")
        self.state.evaluations.append({"step": self.state.step, "eval": scores})
        if self.state.step in (0, self.best_step):
            self.keep(self.state.step, measured)
        self.journal.metrics(self.state.evaluations[-1])
        console.say(f"Step {self.state.step}: {headline(scores)}")

    @property
    def metric(self) -> str | None:
        if self.config.metric or not self.state.evaluations:
            return self.config.metric
        return default_metric(self.state.evaluations[0]["eval"])

    @property
    def best_step(self) -> int | None:
        """The earliest of equals. The base model is no checkpoint, so it does not compete."""
        trained = [line for line in self.state.evaluations if line["step"]]
        return max(trained, key=lambda line: line["eval"].get(self.metric, 0))["step"] if trained else None

    @property
    def is_out_of_patience(self) -> bool:
        if not self.config.patience:
            return False
        best = self.best_step or 0
        return sum(line["step"] > best for line in self.state.evaluations) >= self.config.patience


@dataclass(frozen=True)
class Loop:
    state: RunState
    batches: Iterator[GlobalBatch]
    schedule: Schedule
    step: TrainStep
    checkpoints: CheckpointManager | None  # None leaves no trace
    validator: Validator
    stops: StopConditions
    health: Health
    log: StepLog
    steer: Callable[[], None] = lambda: None  # between steps and at the end; it may change the length

    def run(self) -> None:
        try:
            self.steer()
            self._validate_if_due()
            with self.log.showing_progress():
                while not (self.state.is_complete or self.validator.is_out_of_patience):
                    self.stops.check()
                    self._train(self.state.step + 1)
                    self.steer()
                    if self.checkpoints and self.checkpoints.is_due() and not self.health.bad_streak:
                        self._save(may_lag=True)
                    self._validate_if_due()
            self._save()
        except ClipftError as error:
            if error.on_every_rank and not isinstance(error, DivergedError):
                self._save()
            raise

    def _train(self, number: int) -> None:
        with self.stops.timing_step():
            batch, lr = next(self.batches), self.schedule(number, self.state.total_steps)
            replays, metrics = self.step.replays, self.step(batch, number, lr) if batch.size else None
        batch.count_in(self.state)
        self.state.replayed_steps += self.step.replays - replays
        self.state.plan["chunk_size"] = self.step.chunker.size
        if number == 1 and self.checkpoints:
            self.checkpoints.mark_folder_used()
        if metrics:
            self.log.add(batch, lr, metrics)

    def _validate_if_due(self) -> None:
        if self.validator.is_due():
            if self.state.is_complete:
                self._save()  # scoring takes a while, and a kill during it must not cost the last steps
            with self.log.paused():
                self.validator.validate()
                if self.validator.best_step == self.state.step:
                    self._save(may_lag=not self.state.is_complete)

    def _save(self, may_lag: bool = False) -> None:
        self.log.flush()  # a resume keeps the log's lines up to its checkpoint
        if not self.checkpoints:
            return
        if self.checkpoints.has_unsaved_steps:
            self.health.check_weights(self.state.step)
        self.checkpoints.save(self.validator.best_step, may_lag=may_lag)
