"""Read and write files of tensors one tensor at a time, so that no second copy of a model exists."""

import json
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.serialization import StorageType

from clipft.errors import ConfigError, first_line
from clipft.util.units import MIB

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_REMAP_AFTER = 64 * MIB
_EXTRAS = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace"),
)


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach)

    def like(self, slot: Tensor) -> "LazyTensor":
        shape, dtype = tuple(slot.shape), slot.dtype
        return LazyTensor(shape, dtype, lambda: self.read().reshape(shape).to(dtype))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Tensors = Mapping[str, LazyTensor]


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    """A safetensors file, an index of shards, or a torch file, of which only the weights are read."""
    try:
        if path.name.endswith(".index.json"):
            shards = sorted(set(json.loads(path.read_text())["weight_map"].values()))
            return {k: v for shard in shards for k, v in open_tensors(path.parent / shard).items()}
        if path.suffix == ".safetensors":
            return _open_safetensors(path)
        if is_torchscript(path):
            return _open_torchscript(path)
        return _TorchFile(path).tensors()
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError, EOFError, KeyError) as error:
        raise ConfigError(f"{path} cannot be read as plain weights: {first_line(error)}") from None


def ignoring_extras() -> AbstractContextManager[None]:
    """Lets `torch.load` pass over what older trainers saved beside the weights, without building it."""
    return torch.serialization.safe_globals([(_Inert, name) for name in _EXTRAS])


def load_into(model: torch.nn.Module, path: Path) -> None:
    stored = open_tensors(path)
    for name, tensor in model.state_dict().items():
        tensor.copy_(stored[name].read())


def write_tensors(path: Path, tensors: Tensors, metadata: Mapping[str, str] | None = None) -> None:
    """Write a safetensors file. The library's own writer needs every tensor in RAM at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    offset = 0
    for name, lazy in in_file_order(tensors):
        span = [offset, offset := offset + lazy.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[lazy.dtype], "shape": lazy.shape, "data_offsets": span}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for _, lazy in in_file_order(tensors):
            file.write(raw_bytes(lazy.read().to("cpu", lazy.dtype).reshape(lazy.shape)))


def in_file_order(tensors: Tensors) -> list[tuple[str, LazyTensor]]:
    """Widest types first, which keeps every tensor aligned."""
    return sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _open_safetensors(path: Path) -> dict[str, LazyTensor]:
    # Read with pread, because mapped pages would count as resident memory beside their copies.
    file = safe_open(path, "pt", backend="pread")
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {
        name: LazyTensor(tuple(part.get_shape()), _DTYPES[part.get_dtype()], partial(file.get_tensor, name))
        for name, part in slices.items()
    }


class _TorchFile:
    """Memory-maps the file, so that unused tensors are never read. Remaps it to free the pages read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.mappable = zipfile.is_zipfile(path)
        self._map()

    def _map(self) -> None:
        with ignoring_extras():
            saved = torch.load(self.path, map_location="cpu", weights_only=True, mmap=self.mappable)
        saved = saved.get("state_dict", saved) if isinstance(saved, dict) else {}
        self.state = {name: value for name, value in saved.items() if isinstance(value, Tensor)}
        self.touched = 0

    def tensors(self) -> dict[str, LazyTensor]:
        return {
            name: LazyTensor(tuple(tensor.shape), tensor.dtype, partial(self._read, name))
            for name, tensor in self.state.items()
        }

    def _read(self, name: str) -> Tensor:
        tensor = self.state[name].detach().clone(memory_format=torch.contiguous_format)
        self.touched += tensor.nbytes
        if self.mappable and self.touched > _REMAP_AFTER:
            self._map()
        return tensor


class _Inert:
    """Stands in for a pickled object, and keeps its state."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _View(NamedTuple):
    storage: tuple[str, torch.dtype, str]  # its second item is the dtype, and its third the member's name
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _View(*arguments[:4])
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return StorageType(name).dtype if module == "torch" and name.endswith("Storage") else _Inert

    def persistent_load(self, storage: Any) -> Any:
        return storage


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _open_torchscript(path: Path) -> dict[str, LazyTensor]:
    """Such as OpenAI's CLIP files. None of their code runs."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as file:
            model = _Unpickler(file).load()

    def read(view: _View) -> Tensor:
        with zipfile.ZipFile(path) as archive:
            data = bytearray(archive.read(f"{root}/data/{view.storage[2]}"))
        storage = torch.frombuffer(data, dtype=view.storage[1])
        return storage.as_strided(view.shape, view.stride, view.offset).contiguous()

    return {
        name: LazyTensor(view.shape, view.storage[1], partial(read, view)) for name, view in _views(model, "")
    }


def _views(module: Any, prefix: str) -> Iterator[tuple[str, _View]]:
    for name, value in module.state.items() if isinstance(getattr(module, "state", None), dict) else ():
        yield from [(prefix + name, value)] if isinstance(value, _View) else _views(value, f"{prefix}{name}.")
