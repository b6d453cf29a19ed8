"""Follow the process tree's RAM from a thread, and act before the system has to."""

import contextlib
import resource
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import torch

from clipft.reporting import console
from clipft.util import host
from clipft.util.devices import is_gpu, runtime
from clipft.util.units import format_bytes

ALARM = 0.97  # of the machine's limit, past which the system kills
_BUDGET_ALARM = 0.99
_STEPS_OF_WARNING = 2
_SAMPLE_SECONDS = 0.25
_SAMPLES_A_REPORT = 4

Report = Callable[[int, int], None]


@dataclass(frozen=True)
class Reading:
    trainer: int
    others: int  # workers, and the other ranks on this machine

    @property
    def total(self) -> int:
        return self.trainer + self.others


class Watchdog:
    """A step reads only its own process. The other processes and the machine are the thread's to read."""

    def __init__(self, budget: int | None, device: torch.device, shares_machine: bool) -> None:
        self.budget, self.device, self.tree = budget, device, host.ProcessTree(from_parent=shares_machine)
        self._report: Report | None = None
        self.peak = 0
        self._recent = self._others = self._ceiling = 0
        self._high_water = _high_water_mark()
        self._first = Reading(0, 0)
        self._previous: Reading | None = None
        self._previous_peak = 0
        self._rises: deque[int] = deque(maxlen=4)
        self._lock, self._reporting, self._done = threading.Lock(), threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._follow, name="clipft-watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    @property
    def device_peak(self) -> int | None:
        return runtime(self.device).max_memory_reserved(self.device) if is_gpu(self.device) else None

    @contextlib.contextmanager
    def reporting(self, report: Report | None) -> Iterator[None]:
        """`report` gets the highest recent reading and the machine's ceiling, about once a second."""
        self._report = report
        self._tell(self.read().total)
        try:
            yield
        finally:
            self._tell(self.read().total)
            with self._reporting:
                self._report = None

    def read(self) -> Reading:
        self._others = self.tree.others_memory()
        return self._read_own()

    def _read_own(self) -> Reading:
        reading = Reading(self.tree.own_memory(), self._others)
        with self._lock:
            # The kernel's own mark catches a peak that fell between two samples.
            mark = _high_water_mark()
            highest = max(reading.trainer, mark if mark > self._high_water else 0) + reading.others
            self._high_water = mark
            self._recent, self.peak = max(self._recent, highest), max(self.peak, highest)
        return reading

    def recent_peak(self) -> int:
        """The highest reading since the last `check` or `forget_peak`."""
        self._read_own()
        return self._recent

    def forget_peak(self) -> None:
        self._read_own()
        with self._lock:
            self._recent = 0

    def check(self, shed: Callable[[], str | None]) -> str | None:
        """Between steps: give up what `shed` can while near the limit. Returns why the run must stop."""
        if is_starting := len(self._rises) < 2:
            self.tree.refresh()  # the workers are new
            self._others, self._ceiling = self.tree.others_memory(), self.tree.ceiling()
        recent_peak, now, ceiling = self.recent_peak(), self._read_own(), self._ceiling
        self.forget_peak()
        limit = min(ceiling, self.budget or ceiling)
        # Freed blocks that the allocator keeps move the reading but not the peak; scoring, the reverse.
        rise = min(now.total - (self._previous or now).total, recent_peak - self._previous_peak)
        self._rises.append(rise)
        self._previous_peak = recent_peak
        self._first, self._previous = now if is_starting else self._first, now
        # A leak rises again and again; a first step, or workers that start, only once.
        growth = max(0, sorted([0, *self._rises])[-2])
        excess = recent_peak + _STEPS_OF_WARNING * growth - min(ALARM * ceiling, _BUDGET_ALARM * limit)
        if excess <= 0:
            return None
        while (freed := now.total - self._previous.total) < excess and (given_up := shed()):
            console.warn(f"RAM is near the limit of {format_bytes(limit)}; lowering {given_up}.")
            self._previous = self.read()
        self.forget_peak()
        return None if freed >= excess else _what_grew(recent_peak, limit, self._first, now)

    def _tell(self, host_bytes: int) -> None:
        self._ceiling = self.tree.ceiling()
        with self._reporting:
            if self._report:
                self._report(host_bytes, self._ceiling)

    def _follow(self) -> None:
        highest, samples = 0, 0
        while not self._done.wait(_SAMPLE_SECONDS):
            highest, samples = max(highest, self.read().total), samples + 1
            if samples % _SAMPLES_A_REPORT == 0:
                self.tree.refresh()
                self._tell(highest)
                highest = 0


def _what_grew(peak: int, limit: int, first: Reading, now: Reading) -> str:
    trainer = f"{format_bytes(first.trainer)} to {format_bytes(now.trainer)}"
    others = f"{format_bytes(first.others)} to {format_bytes(now.others)}"
    return (
        f"RAM reached {format_bytes(peak)} of {format_bytes(limit)}. Since the first step, "
        f"the trainer went from {trainer} between steps, and the other processes from {others}."
    )


def _high_water_mark() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
