"""Make the C allocator give memory back: what it hoards counts against the budget too. Imports no torch."""

import ctypes
import gc
import os
import sys
from typing import Any

from clipft.units import MIB

_M_MMAP_THRESHOLD = -3
_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


def configure() -> None:
    """Call before torch is imported. The user's own settings stand."""
    # Huge pages make it cheap to map each large tensor afresh.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # oneDNN keeps a kernel for each shape it has seen, and packed captions bring new ones with every batch.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "96")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "96")
    if hasattr(_libc, "mallopt") and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        _libc.mallopt(_M_MMAP_THRESHOLD, MIB)


def give_back() -> None:
    """After a model is dropped: its parts refer to each other."""
    gc.collect()
    trim()


def trim() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
