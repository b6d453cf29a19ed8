"""Where optimizer state waits between updates: on the device, in host memory, or in a file."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from clipft.errors import ClipftError, ConfigError
from clipft.tensorfile import raw_bytes
from clipft.units import format_bytes

Key = tuple[str, str]  # the weight's name, and the slot's
Layout = Mapping[Key, tuple[int, torch.dtype]]


class MemoryStore:
    """State in the memory of `home`, which is the training device itself unless it is offloaded."""

    def __init__(self, layout: Layout, home: torch.device) -> None:
        self.tensors = {
            key: torch.zeros(size, dtype=dtype, device=home) for key, (size, dtype) in layout.items()
        }

    def read(self, key: Key, start: int, stop: int) -> Tensor:
        return self.tensors[key][start:stop]

    def write(self, key: Key, start: int, values: Tensor) -> None:
        target = self.tensors[key][start : start + len(values)]
        if target.device != values.device or target.data_ptr() != values.data_ptr():
            target.copy_(values)

    def close(self) -> None:
        self.tensors.clear()


class DiskStore:
    """State in a file with no name, which the system removes however the run ends."""

    def __init__(self, layout: Layout, folder: Path) -> None:
        self.folder = folder
        self.places: dict[Key, tuple[int, torch.dtype]] = {}
        total = 0
        for key, (size, dtype) in layout.items():
            self.places[key] = total, dtype
            total += size * dtype.itemsize
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self.file.truncate(total)
            if total and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.file.fileno(), 0, total)  # a full disk shows now, not hours in
        except OSError as error:
            raise ConfigError(
                f"{format_bytes(total)} of optimizer state cannot be kept in {folder}: {error.strerror}.\n"
                "Set memory.offload_dir to a folder on a disk with room."
            ) from None

    def read(self, key: Key, start: int, stop: int) -> Tensor:
        values = torch.empty(stop - start, dtype=self.places[key][1])
        with self._at(key, start):
            self.file.readinto(raw_bytes(values))
        return values

    def write(self, key: Key, start: int, values: Tensor) -> None:
        with self._at(key, start):
            self.file.write(raw_bytes(values.cpu()))

    def close(self) -> None:
        self.file.close()

    @contextlib.contextmanager
    def _at(self, key: Key, start: int) -> Iterator[None]:
        offset, dtype = self.places[key]
        try:
            self.file.seek(offset + start * dtype.itemsize)
            yield
        except OSError as error:
            raise ClipftError(
                f"The optimizer state in {self.folder} failed: {error.strerror}.\n"
                "Resume from the last checkpoint, with another memory.offload_dir."
            ) from None


Store = MemoryStore | DiskStore
