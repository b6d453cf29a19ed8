"""Choose the device, and move host arrays to it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from clipft.errors import ConfigError, DoesNotFitError

T = TypeVar("T")


def choose_device(name: str, local_rank: int = 0, *, must_exist: bool = True) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(f"cuda:{local_rank}" if name == "cuda" else name)
    if must_exist and not is_present(device):
        raise ConfigError(
            f"device={device} is not available: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA device(s).\n"
            "Use device=cpu, or run `clipft doctor` to learn why."
        )
    return device


def is_present(device: torch.device) -> bool:
    if device.type == "cuda":
        return (device.index or 0) < torch.cuda.device_count()
    return device.type != "mps" or torch.backends.mps.is_available()


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """On CUDA the copy runs on a side stream from pinned memory, beside the kernels already queued."""
    tensor = (
        array if isinstance(array, Tensor) else torch.from_numpy(np.require(array, requirements=("C", "W")))
    )
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return tensor.to(device)
    side, main = _side_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(side):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    main.wait_stream(side)
    moved.record_stream(main)
    return moved


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def release_cached_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "alloc_failed")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )


def unless_out_of_memory(work: Callable[[], T], device: torch.device) -> T | None:
    try:
        return work()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    release_cached_memory(device)  # out here, the failed attempt's frames and their tensors are gone
    return None


@contextlib.contextmanager
def explaining_out_of_memory(when: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DoesNotFitError(
            f"Memory ran out {when}; something else may be using it.\n"
            "State what is really free with memory.budget or memory.host_budget."
        ) from None


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
