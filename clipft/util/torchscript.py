"""Read the weights of a TorchScript archive, such as OpenAI's CLIP files, and run none of its code."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class Inert:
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
        return _DTYPES[name] if module == "torch" and name in _DTYPES else Inert

    def persistent_load(self, storage: Any) -> Any:
        return storage


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def torchscript_tensors(
    path: Path,
) -> Iterator[tuple[str, tuple[int, ...], torch.dtype, Callable[[], Tensor]]]:
    """Each tensor's name, shape, dtype and reader."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as file:
            model = _Unpickler(file).load()
    for name, view in _views(model, ""):
        yield name, view.shape, view.storage[1], partial(_read, path, f"{root}/data/{view.storage[2]}", view)


def _views(module: Any, prefix: str) -> Iterator[tuple[str, _View]]:
    for name, value in module.state.items() if isinstance(getattr(module, "state", None), dict) else ():
        yield from [(prefix + name, value)] if isinstance(value, _View) else _views(value, f"{prefix}{name}.")


def _read(path: Path, member: str, view: _View) -> Tensor:
    with zipfile.ZipFile(path) as archive:
        storage = torch.frombuffer(bytearray(archive.read(member)), dtype=view.storage[1])
    return storage.as_strided(view.shape, view.stride, view.offset).contiguous()
