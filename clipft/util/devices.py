"""Choose the device, and move host arrays to it."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from clipft.errors import ConfigError, DoesNotFitError
from clipft.util import nvidia
from clipft.util.units import MIB

MAX_PINNED_BATCH_BYTES = 256 * MIB  # a larger batch is pinned one chunk at a time
CAPTURE_LOCK = threading.Lock()  # another thread that allocates or waits on the GPU could break a capture
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "alloc_failed",  # cuBLAS, and cuDNN 8
    "allocation_failed",  # cuDNN 9
    "unable to find an engine",  # torch passes over each cuDNN engine whose workspace does not fit
    "unable to find a valid cudnn algorithm",
)
_STATE_A_BUDGET = (
    "Something else may be using it. State what is really free with memory.budget or memory.host_budget."
)

T = TypeVar("T")


def choose_device(name: str, local_rank: int = 0, *, must_exist: bool = True) -> torch.device:
    """A GPU that torch cannot use is refused, since a run on the CPU instead would take many times longer."""
    if must_exist and name.startswith(("auto", "cuda")) and not torch.cuda.is_available():
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # the last is Slurm's
        _refuse(None if is_hidden else nvidia.unseen_gpu(torch.__version__, torch.version.cuda))
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(f"cuda:{local_rank}" if name == "cuda" else name)
    if must_exist and not is_present(device):
        raise ConfigError(
            f"device={device} is not available: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA device(s).\n"
            "Use device=cpu, or run `clipft doctor` to learn why."
        )
    if must_exist and device.type == "cuda":
        gpu = nvidia.Gpu(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))
        _refuse(nvidia.unsupported_gpu(torch.__version__, torch.cuda.get_arch_list(), gpu))
    return device


def _refuse(problem: nvidia.Problem | None) -> None:
    if problem:
        raise ConfigError(f"{problem.detail}\n{problem.fix}\nTo run without the GPU, add device=cpu.")


def is_gpu(device: torch.device) -> bool:
    """Whether it has memory of its own, and streams. An Apple GPU shares the host's memory."""
    return device.type not in ("cpu", "mps", "meta")


def runtime(device: torch.device) -> Any:
    """`torch.cuda`, or its counterpart for this device."""
    return torch.get_device_module(device)


def is_present(device: torch.device) -> bool:
    if is_gpu(device):
        return (device.index or 0) < runtime(device).device_count()
    return device.type != "mps" or torch.backends.mps.is_available()


def to_device(array: Any, device: torch.device) -> Tensor:
    """To a GPU, the copy leaves pinned memory on a side stream, while earlier kernels are still running."""
    tensor = (
        array if isinstance(array, Tensor) else torch.from_numpy(np.require(array, requirements=("C", "W")))
    )
    if not is_gpu(device) or is_gpu(tensor.device):
        return tensor.to(device)
    side, main = own_stream(device, "copies"), runtime(device).current_stream(device)
    with runtime(device).stream(side):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    main.wait_stream(side)
    moved.record_stream(main)
    return moved


def pinned_bytes(size: int) -> int:
    """What torch really takes for a pinned block of this size."""
    return 1 << (size - 1).bit_length()


def is_capturing(device: torch.device) -> bool:
    """Whether kernels are being recorded for a graph, during which CUDA refuses to touch its generator."""
    return is_gpu(device) and runtime(device).is_current_stream_capturing()


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type not in ("cpu", "meta") and not is_capturing(device):
        runtime(device).manual_seed(seed)


def forked_generators(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return (
        torch.random.fork_rng([device], device_type=device.type)
        if is_gpu(device)
        else torch.random.fork_rng([])
    )


def release_cached_memory(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        runtime(device).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    )


def unless_out_of_memory(work: Callable[[], T], device: torch.device) -> T | None:
    try:
        return work()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    release_cached_memory(device)  # outside `except`, where the failed attempt's tensors have been freed
    return None


@contextlib.contextmanager
def explaining_out_of_memory(when: str, advice: str = _STATE_A_BUDGET) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DoesNotFitError(f"Memory ran out {when}.\n{advice}") from None


@functools.cache
def own_stream(device: torch.device, purpose: str) -> Any:
    """One for each purpose, since the allocator and cuBLAS keep memory for every stream that they meet."""
    return runtime(device).Stream(device)
