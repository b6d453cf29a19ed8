"""The memory that a run may use: the stated budgets, or what the machine really has."""

import contextlib
from collections.abc import Iterator

import torch

from clipft.config.schema import MemoryConfig
from clipft.errors import ConfigError
from clipft.memory.forecast import CUDA_CONTEXT_BYTES
from clipft.memory.workload import Limits
from clipft.reporting import console
from clipft.util import host
from clipft.util.devices import is_gpu, is_present, runtime
from clipft.util.units import format_bytes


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
