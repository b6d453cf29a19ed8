"""Memory that workers write pixels into, so that the trainer receives them without a copy.

It is a file with no name. On Linux that lies in RAM and outside /dev/shm, which containers keep small.
"""

import contextlib
import errno
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clipft.errors import ClipftError

_KEPT_FREE = 2  # regions that keep their pages while they wait; using one again costs no page faults


@dataclass(frozen=True)
class SharedRows:
    """Rows of a shared array, as a worker fills them. The file's descriptor has the same number there."""

    file: int
    offset: int
    array: np.ndarray | None = None  # in the trainer, it keeps the region taken while a worker may write

    def __getitem__(self, span: slice) -> "SharedRows":
        assert self.array is not None
        return SharedRows(self.file, self.offset + span.start * self.array.strides[0], self.array[span])

    def __setitem__(self, row: int, values: np.ndarray) -> None:
        with _sharing():
            if os.pwrite(self.file, values.data, self.offset + row * values.nbytes) < values.nbytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedRows, (self.file, self.offset)


class _Region(NamedTuple):
    offset: int
    memory: mmap.mmap


class SharedMemory:
    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.file = open(os.memfd_create("clipft-pixels"), "r+b", buffering=0)  # noqa: SIM115
        else:
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._size = 0
        self._free: list[_Region] = []

    def array(self, shape: tuple[int, ...]) -> tuple[np.ndarray, SharedRows]:
        """Of bytes. Its region is used again once nothing refers to the array, or to a view of it."""
        count = math.prod(shape)
        region = next((each for each in self._free[::-1] if len(each.memory) >= count), None)
        if region:
            self._free.remove(region)
        else:
            region = self._new_region(count)
        array = np.frombuffer(region.memory, np.uint8, count)
        weakref.finalize(array, self._release, region).atexit = False
        return (array := array.reshape(shape)), SharedRows(self.file.fileno(), region.offset, array)

    def _new_region(self, count: int) -> _Region:
        # Pages that are never written cost nothing, and sizes that are rounded up fit more often.
        offset, size = self._size, max(mmap.ALLOCATIONGRANULARITY, 1 << count.bit_length())
        with _sharing():
            self.file.truncate(offset + size)
            memory = mmap.mmap(self.file.fileno(), size, offset=offset)
        self._size += size
        return _Region(offset, memory)

    def _release(self, region: _Region) -> None:
        if len(self._free) < _KEPT_FREE:
            self._free.append(region)
            return
        with contextlib.suppress(AttributeError, OSError):  # not every system can take the pages back
            region.memory.madvise(mmap.MADV_REMOVE)
        self._free.insert(0, region)


@contextlib.contextmanager
def _sharing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClipftError(
            f"Cannot share memory with the data workers: {error.strerror}. Use data.workers=0."
        ) from None
