"""The training loop. It decides when to step, score, save and stop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from clipft.checkpoint.format import RunState
from clipft.checkpoint.manager import CheckpointManager
from clipft.errors import ClipftError, DivergedError
from clipft.optim.schedule import Schedule
from clipft.training.feed import GlobalBatch
from clipft.training.health import Health
from clipft.training.step import TrainStep
from clipft.training.step_log import StepLog
from clipft.training.stops import StopConditions
from clipft.training.validator import Validator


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
