"""The memory that a run may use, and how the allocators of the device and of the host are held to it."""

import contextlib
import math
import threading
from collections.abc import Iterator

import psutil
import torch

from clipft.config.schema import MemoryConfig
from clipft.errors import ConfigError
from clipft.memory.forecast import CUDA_CONTEXT_BYTES, forecast
from clipft.memory.workload import Limits, Plan, Workload
from clipft.reporting import console
from clipft.util import allocator, host
from clipft.util.devices import is_gpu, is_present, runtime
from clipft.util.units import MIB, format_bytes

_ROOMY = 0.8  # of the limit
_REUSE_ALLOWANCE = 1.03  # of the forecast
_POLL_SECONDS = 0.01
_GROWTH_BETWEEN_TRIMS = 16 * MIB  # a process that really holds more than the level has nothing to give


def read_limits(
    memory: MemoryConfig, device: torch.device, shares_machine: bool, is_for_here: bool = True
) -> Limits:
    """A plan for another machine takes its budgets at their word."""
    real = host.ProcessTree(from_parent=shares_machine).ceiling()
    if not is_gpu(device):
        # A CPU's or an Apple GPU's memory is the host's, so either budget bounds it.
        return Limits(_stated_or_real(memory.host_budget or memory.budget, real, is_for_here))
    host_limit = _stated_or_real(memory.host_budget, real, is_for_here)
    if not is_present(device) or (memory.budget and not is_for_here):
        if not memory.budget:
            raise ConfigError("To plan for a GPU that is not here, state its memory: memory.budget=16GiB.")
        return Limits(host_limit, memory.budget)
    gpu = runtime(device)
    free = gpu.mem_get_info(device)[0] + gpu.memory_reserved(device) + CUDA_CONTEXT_BYTES
    return Limits(host_limit, min(memory.budget or free, free))


@contextlib.contextmanager
def device_budget(budget: int | None, device: torch.device) -> Iterator[None]:
    """Make CUDA's allocator fail at the budget, so that a step that passes it is retried smaller."""
    if not is_gpu(device):
        yield
        return
    gpu = runtime(device)
    gpu.reset_peak_memory_stats(device)
    before, total = gpu.get_per_process_memory_fraction(device), gpu.mem_get_info(device)[1]
    if budget:
        gpu.set_per_process_memory_fraction(min(before, max(0, budget - CUDA_CONTEXT_BYTES) / total), device)
    try:
        yield
    finally:
        gpu.set_per_process_memory_fraction(before, device)


def _stated_or_real(stated: int | None, real: int, is_for_here: bool) -> int:
    if stated and stated > real:
        console.warn(
            f"The RAM budget is {format_bytes(stated)}, but this machine has {format_bytes(real)} to give."
        )
    return min(stated or real, real) if is_for_here else stated or real


@contextlib.contextmanager
def held_to_forecast(work: Workload, plan: Plan, limits: Limits) -> Iterator[None]:
    """Keep a run on the CPU near its forecast.

    A block that is mapped afresh costs a page fault for every page, and one that is kept costs none. But kept
    blocks fragment the heap, and left alone the process would grow with every step.
    """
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
