"""The reasons to save and stop early: a signal, the time limit, and RAM."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from clipft.errors import ClipftError, DoesNotFitError, Interrupted
from clipft.parallel.group import Group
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
