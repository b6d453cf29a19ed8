"""Make the C allocator give memory back: what it hoards counts against the budget too. Imports no torch."""

import atexit
import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from typing import Any

from clipft.util.host import is_busy
from clipft.util.units import MIB

_MALLOPT = {"MALLOC_MMAP_THRESHOLD_": -3, "MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_MAX_": -4}
# The size from which a block has a mapping of its own, the free top of the heap that is kept, and how many
# blocks may have such a mapping.
_RETURNING = (MIB, MIB // 8, 65536)
_KEEPING = (32 * MIB, 2**31 - 1, 65536)  # the most that glibc takes
_KEEPING_ALL = (*_KEEPING[:2], 0)
_YOUNG_COLLECTIONS = 200  # for each full one
_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


def configure() -> None:
    """Call before torch is imported. The user's own settings stand."""
    # Huge pages make it cheap to map each large tensor afresh.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # oneDNN keeps a kernel for each shape it has seen, and packed captions bring new ones with every batch.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "96")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "96")
    # Chunks and captions change shape, and CUDA's fixed segments would be left with holes that fit nothing.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # OpenMP's threads spin while they wait, which on a busy machine keeps the awaited thread off its core.
    if "torch" not in sys.modules and is_busy():
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    _set_thresholds(_RETURNING)


def collect_seldom() -> None:
    """Python would walk all the libraries' objects many times as they load, and again at exit."""
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def keeping_freed_blocks(of_any_size: bool = False) -> Iterator[None]:
    """They are then used again with no page faults, until `trim` returns them."""
    _set_thresholds(_KEEPING_ALL if of_any_size else _KEEPING)
    try:
        yield
    finally:
        _set_thresholds(_RETURNING)


def release_memory() -> None:
    """After a model is dropped: its parts refer to each other."""
    gc.collect()
    trim()


def trim() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def _set_thresholds(values: tuple[int, ...]) -> None:
    for (variable, option), value in zip(_MALLOPT.items(), values, strict=True):
        if hasattr(_libc, "mallopt") and variable not in os.environ:
            _libc.mallopt(option, value)
