"""The reasons to save and stop early: a signal, the time limit, and RAM."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from clipft.errors import ClipftError, DoesNotFitError, Interrupted
from clipft.memory.watch import Watchdog
from clipft.parallel.group import Group
from clipft.util.signals import StopSignals

_SLOW_DISK_BYTES_A_SECOND = 100e6


class OutOfTime(ClipftError):
    """`train.max_time` is near. This is how the user asked for the launch to end, so it is no failure."""


class NearRamLimit(DoesNotFitError):
    pass


@dataclass
class Stops:
    signals: StopSignals
    watchdog: Watchdog
    shed: Callable[[], str | None]
    group: Group
    deadline: float | None  # on `time.time()`
    checkpoint_bytes: int
    save_seconds: float | None = None
    step_seconds: float | None = None  # None until this launch has made a step

    def after_step(self, seconds: float) -> int:
        """Returns the step's peak of RAM."""
        self.step_seconds = seconds
        return self.watchdog.recent_peak()

    def check(self) -> None:
        """If any rank must stop, raises on all."""
        self.group.each(self._check)

    def _check(self) -> None:
        if self.signals.received:
            raise Interrupted(self.signals.received)
        # Every launch makes a step, or a short limit would never let the run end.
        if self.deadline and self.step_seconds is not None:
            saving = self.save_seconds or self.checkpoint_bytes / _SLOW_DISK_BYTES_A_SECOND
            if time.time() + 1.5 * (self.step_seconds + saving) > self.deadline:
                raise OutOfTime("train.max_time is reached.")
        if reason := self.watchdog.check(self.shed):
            raise NearRamLimit(
                f"{reason}\nThe run stopped before the system had to kill it. "
                "`clipft resume` plans for less memory."
            )
