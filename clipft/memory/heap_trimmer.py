"""Let the C allocator keep freed memory up to a level, and no further.

A block that is mapped afresh costs a page fault for every page, and one that is kept costs none. But kept
blocks fragment the heap, and left alone the process would grow with every step.
"""

import contextlib
import math
import threading
from collections.abc import Iterator

import psutil

from clipft.memory.forecast import forecast
from clipft.memory.workload import Limits, Plan, Workload
from clipft.util import allocator
from clipft.util.units import MIB

_ROOMY = 0.8  # of the limit
_REUSE_ALLOWANCE = 1.03  # of the forecast
_POLL_SECONDS = 0.01
_GROWTH_BETWEEN_TRIMS = 16 * MIB  # a process that really holds more than the level has nothing to give


@contextlib.contextmanager
def held_to_forecast(work: Workload, plan: Plan, limits: Limits) -> Iterator[None]:
    """Keep a run on the CPU near its forecast."""
    expected = forecast(work, plan)
    level = (expected.host_peak - expected.host["loader"] - work.launcher_bytes) // work.local_world
    # Kept blocks can carry the process past the level for a moment, which a tight plan has no room for.
    if expected.share_of(limits) > _ROOMY:
        with trimming_above(level):
            yield
    else:
        with allocator.keeping_freed_blocks(of_any_size=True), trimming_above(int(_REUSE_ALLOWANCE * level)):
            yield


@contextlib.contextmanager
def trimming_above(resident_bytes: int) -> Iterator[None]:
    done = threading.Event()
    thread = threading.Thread(target=_follow, args=(resident_bytes, done), name="clipft-trim", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _follow(level: int, done: threading.Event) -> None:
    process, lowest = psutil.Process(), -math.inf
    while not done.wait(_POLL_SECONDS):
        resident = process.memory_info().rss
        if resident > max(level, lowest + _GROWTH_BETWEEN_TRIMS):
            allocator.trim()
            lowest = process.memory_info().rss
        lowest = min(lowest, resident)
