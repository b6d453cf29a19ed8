"""Follow the process tree's RAM from a thread, and act before the system has to."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch

from clipft import host
from clipft.memory import allocator
from clipft.reporting import console
from clipft.units import format_bytes

ALARM = 0.97  # of the limit
_SAMPLE_SECONDS = 0.25
_SAMPLES_A_REPORT = 4


@dataclass(frozen=True)
class Reading:
    trainer: int
    others: int  # workers, and the other ranks on this machine

    @property
    def total(self) -> int:
        return self.trainer + self.others


class Watchdog:
    """`report` gets the highest recent reading about once a second, for a killed run to leave behind."""

    def __init__(self, budget: int | None, device: torch.device, shares_machine: bool) -> None:
        self.budget, self.device, self.shares_machine = budget, device, shares_machine
        self.report: Callable[[int], None] = lambda _: None
        self.peak = 0
        self._recent = 0
        self._high_water = _high_water_mark()
        self._first: Reading | None = None
        self._previous: Reading | None = None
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
        return torch.cuda.max_memory_reserved(self.device) if self.device.type == "cuda" else None

    def stop_reporting(self) -> None:
        with self._reporting:
            self.report = lambda _: None

    def limit(self) -> int:
        real = host.memory_ceiling(self.shares_machine)
        return min(real, self.budget or real)

    def read(self) -> Reading:
        reading = Reading(*host.tree_memory(self.shares_machine))
        with self._lock:
            # The kernel's own mark catches a peak that fell between two samples.
            mark = _high_water_mark()
            highest = max(reading.trainer, mark if mark > self._high_water else 0) + reading.others
            self._high_water = mark
            self._recent, self.peak = max(self._recent, highest), max(self.peak, highest)
        return reading

    def recent_peak(self) -> int:
        """The highest reading since this was last called."""
        self.read()
        with self._lock:
            recent, self._recent = self._recent, 0
        return recent

    def check(self, recent_peak: int, shed: Callable[[], str | None]) -> str | None:
        """Between steps: give up what `shed` can while near the limit. Returns why the run must stop."""
        now, limit = self.read(), self.limit()
        growth = max(0, now.total - self._previous.total) if self._previous else 0
        self._first, self._previous = self._first or now, now
        excess = recent_peak + growth - ALARM * limit
        if excess <= 0:
            return None
        allocator.trim()
        while now.total - self.read().total < excess and (given_up := shed()):
            console.warn(f"RAM is near the limit of {format_bytes(limit)}; lowering {given_up}.")
            allocator.trim()
        self._previous = self.read()
        self.recent_peak()
        if now.total - self._previous.total >= excess:
            return None
        return (
            f"RAM reached {format_bytes(recent_peak)} of {format_bytes(limit)}. Since the first step, "
            "the trainer "
            f"went from {format_bytes(self._first.trainer)} to {format_bytes(now.trainer)} between steps, "
            "and the "
            f"other processes from {format_bytes(self._first.others)} to {format_bytes(now.others)}."
        )

    def _follow(self) -> None:
        highest, samples = 0, 0
        while not self._done.wait(_SAMPLE_SECONDS):
            highest, samples = max(highest, self.read().total), samples + 1
            if samples % _SAMPLES_A_REPORT == 0:
                with self._reporting:
                    self.report(highest)
                highest = 0


def _high_water_mark() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
