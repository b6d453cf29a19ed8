"""Where optimizer state waits between updates: on the device, in host memory, or in a file.

The state is a few blocks of bytes. An update loads one block at a time, each in a single copy.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from clipft.errors import ClipftError
from clipft.util.devices import is_gpu, runtime
from clipft.util.files import offload_file
from clipft.util.tensorfile import raw_bytes


class DeviceStore:
    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.device = device
        self.blocks = [self._zeros(size) for size in sizes]

    def _zeros(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self.device)

    @contextlib.contextmanager
    def on_device(self, block: int) -> Iterator[Tensor]:
        yield self.blocks[block]

    def read(self, block: int, start: int, stop: int) -> Tensor:
        return self.blocks[block][start:stop]

    def write(self, block: int, start: int, data: Tensor) -> None:
        self.read(block, start, start + len(data)).copy_(data)

    def close(self) -> None:
        self.blocks.clear()


class HostStore(DeviceStore):
    """Pinned memory. The copies join the GPU's queue of kernels, so the host never waits for them."""

    def _zeros(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).zero_()

    @contextlib.contextmanager
    def on_device(self, block: int) -> Iterator[Tensor]:
        yield (state := self.blocks[block].to(self.device, non_blocking=True))
        self.blocks[block].copy_(state, non_blocking=True)

    def read(self, block: int, start: int, stop: int) -> Tensor:
        runtime(self.device).synchronize(self.device)  # the last update may still be on its way back
        return super().read(block, start, stop)


class DiskStore:
    def __init__(self, sizes: Sequence[int], device: torch.device, folder: Path) -> None:
        self.sizes, self.device, self.folder = sizes, device, folder
        *self.offsets, total = itertools.accumulate(sizes, initial=0)
        self.file = offload_file(folder, total, "optimizer state")

    @contextlib.contextmanager
    def on_device(self, block: int) -> Iterator[Tensor]:
        on_gpu = is_gpu(self.device)
        on_host = self.read(block, 0, self.sizes[block], pinned=on_gpu)
        yield (state := on_host.to(self.device, non_blocking=on_gpu))
        self.write(block, 0, on_host if state is on_host else on_host.copy_(state))

    def read(self, block: int, start: int, stop: int, pinned: bool = False) -> Tensor:
        data = torch.empty(stop - start, dtype=torch.uint8, pin_memory=pinned)
        with self._at(block, start):
            self.file.readinto(raw_bytes(data))
        return data

    def write(self, block: int, start: int, data: Tensor) -> None:
        with self._at(block, start):
            self.file.write(raw_bytes(data))

    def close(self) -> None:
        self.file.close()

    @contextlib.contextmanager
    def _at(self, block: int, start: int) -> Iterator[None]:
        try:
            self.file.seek(self.offsets[block] + start)
            yield
        except OSError as error:
            raise ClipftError(
                f"The optimizer state in {self.folder} failed: {error.strerror}.\n"
                "Resume from the last checkpoint, with another memory.offload_dir."
            ) from None


Store = DeviceStore | DiskStore


def open_store(offload: str, folder: Path, device: torch.device, sizes: Sequence[int]) -> Store:
    if offload == "disk":
        return DiskStore(sizes, device, folder)
    return (HostStore if offload == "host" else DeviceStore)(sizes, device)
