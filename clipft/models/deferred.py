"""Frozen weights that stay in a file: the layers that a cache answers for, and a table of tokens."""

import contextlib
import mmap
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from clipft.models.weights import overwrite
from clipft.util import allocator
from clipft.util.files import offload_file, writing
from clipft.util.tensorfile import Tensors, raw_bytes

_IDLE_LOADINGS = 50  # so that reading them again takes at most 2% of the time


class DeferredWeights:
    def __init__(self, tensors: Mapping[str, Tensor], stored: Tensors) -> None:
        self.tensors, self.stored = tensors, stored
        self.is_loaded, self._loading_seconds, self._last_used = False, 0.0, 0.0
        for tensor in tensors.values():
            overwrite(tensor, _placeholder(tensor))

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        if not self.is_loaded:
            self._load()
        yield
        self._last_used = time.monotonic()

    def drop_if_idle(self) -> None:
        if self.is_loaded and time.monotonic() > self._last_used + _IDLE_LOADINGS * self._loading_seconds:
            for tensor in self.tensors.values():
                tensor.data = _placeholder(tensor)
            self.is_loaded = False
            allocator.trim()

    def _load(self) -> None:
        started = time.monotonic()
        for name, tensor in self.tensors.items():
            tensor.data = self.stored[name].read().to(tensor.dtype)
        self.is_loaded, self._loading_seconds = True, time.monotonic() - started


class MappedTable:
    """A lookup reads its rows from a file with no name, and then lets their pages go."""

    def __init__(self, name: str, module: nn.Module, folder: Path) -> None:
        self.name, self.folder = name, folder
        module.register_forward_hook(lambda *_: self._memory.madvise(mmap.MADV_DONTNEED))

    def mapped(self, table: Tensor) -> Tensor:
        with offload_file(self.folder, table.nbytes, "token embeddings") as file, writing(self.folder):
            file.write(raw_bytes(table))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 0)
        return torch.frombuffer(self._memory, dtype=table.dtype).view(table.shape)


def _placeholder(tensor: Tensor) -> Tensor:
    """It takes no room, and any use of it shows."""
    return torch.full((), torch.nan, dtype=tensor.dtype).expand(tensor.shape)
