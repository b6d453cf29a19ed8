"""The training loop. It knows time and files, and leaves the mathematics to the learner."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from clipft.checkpoint.state import RunState
from clipft.errors import ClipftError, DivergedError
from clipft.optim.schedule import Schedule
from clipft.reporting import console
from clipft.training.feed import SharedBatch
from clipft.training.keeper import Keeper
from clipft.training.learner import Learner
from clipft.training.step_log import StepLog
from clipft.training.stops import Stops
from clipft.training.validator import Scoreboard


@dataclass
class Loop:
    state: RunState
    batches: Iterator[SharedBatch]
    schedule: Schedule
    learner: Learner
    keeper: Keeper
    scoreboard: Scoreboard
    stops: Stops
    log: StepLog
    on_first_step: Callable[[], None]

    def run(self) -> None:
        try:
            self._score_if_due()
            with console.progress("Training", self.schedule.total, self.state.step) as self.log.advance:
                while not self._is_over:
                    self.stops.check()
                    self._step()
                    if self.keeper.is_due() and not self.log.health.bad_streak:
                        self._save(may_lag=True)
                    self._score_if_due()
            self._save()
        except ClipftError as error:
            if error.on_every_rank and not isinstance(error, DivergedError):
                self._save()
            raise

    @property
    def _is_over(self) -> bool:
        return self.state.step >= self.schedule.total or self.scoreboard.is_out_of_patience

    def _step(self) -> None:
        state, started = self.state, time.monotonic()
        batch, number = next(self.batches), state.step + 1
        outcome = self.learner.learn(batch, number, self.schedule(number)) if batch.size else None
        state.step, state.epoch, state.sample = number, batch.own.following.epoch, batch.own.following.sample
        state.seen += batch.size + len(batch.skipped)
        state.skipped += len(batch.skipped)
        if self.stops.step_seconds is None:
            self.on_first_step()
        host_bytes = self.stops.after_step(time.monotonic() - started)
        if outcome:
            self.log.add(number, self.schedule(number), batch, outcome, host_bytes)

    def _score_if_due(self) -> None:
        is_last = self.state.step >= self.schedule.total
        if not self.scoreboard.is_due(self.state.step, is_last):
            return
        if is_last:
            self._save()  # scoring takes a while, and a kill in it must not cost the last steps
        self.log.flush()
        self.scoreboard.score(self.state.step)
        if self.scoreboard.best_step == self.state.step:
            self._save(may_lag=not is_last)
        self.log.restart_clock()

    def _save(self, may_lag: bool = False) -> None:
        """Returns with this step on disk, unless `may_lag`. Step 0 needs no checkpoint to start again."""
        self.log.flush()
        self.log.journal.flush()  # a resume takes the log's lines up to the checkpoint as given
        if self.keeper.saved_step == self.state.step:
            self.keeper.saver.settle(self.scoreboard.best_step, may_lag=may_lag)
            return
        if self.log.health.bad_streak >= self.state.step or not self.learner.has_sound_weights():
            raise self.log.health.diverged(f"the model's output is not finite after step {self.state.step}")
        started = time.monotonic()
        self.keeper.save(self.scoreboard.best_step, may_lag=may_lag)
        if not (may_lag and self.keeper.in_background):
            self.stops.save_seconds = time.monotonic() - started
