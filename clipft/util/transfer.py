"""A step's inputs on their way to the device. They are nested tuples of arrays, `Rows` and plain values."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from clipft.util.devices import is_gpu, to_device

_ALIGNMENT = 256  # bytes; compiled kernels assume that their inputs are aligned

T = TypeVar("T")


@dataclass(frozen=True)
class Rows:
    """Pixels or features. They are too large to copy out for every chunk, so they are read when it runs."""

    read: Callable[[Any], Any]  # a part of `index` to an array or a tensor
    index: np.ndarray | range
    is_features: bool = False  # the output of a tower's frozen layers, and not its input

    @classmethod
    def of(cls, inputs: Any) -> "Rows":
        return inputs if isinstance(inputs, Rows) else cls(partial(take, inputs), range(len(inputs)))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, span: slice) -> "Rows":
        return replace(self, index=self.index[span])

    def fetch(self) -> Any:
        return self.read(self.index)


def take(rows: Any, index: np.ndarray | range) -> Any:
    if isinstance(index, range):
        return rows[index.start : index.stop]
    if isinstance(rows, Tensor) and is_gpu(rows.device):
        return rows.index_select(0, to_device(index, rows.device))
    return rows[index]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return change(tree)
    items = [map_leaves(change, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


def on_device(tree: T, device: torch.device) -> T:
    """With a tensor on the device in place of every array and all `Rows`."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Rows):
            return to_device(leaf.fetch(), device)
        return to_device(leaf, device) if isinstance(leaf, np.ndarray | Tensor) else leaf

    return map_leaves(move, tree)


@dataclass(frozen=True)
class _Place:
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Packed(NamedTuple):
    """Inputs whose arrays share one pinned buffer, so that a single copy moves them all.

    `shape` is everything else, Python's numbers included. Inputs of one shape launch the same kernels.
    """

    shape: Hashable
    data: Tensor

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        arrays: list[tuple[_Place, np.ndarray]] = []

        def place(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            leaf, used = np.ascontiguousarray(leaf), arrays[-1][0].stop if arrays else 0
            start = used + -used % _ALIGNMENT
            dtype = getattr(torch, leaf.dtype.name)
            arrays.append((_Place(start, start + leaf.nbytes, leaf.shape, dtype), leaf))
            return arrays[-1][0]

        shape = map_leaves(place, tree)
        data = torch.empty(arrays[-1][0].stop, dtype=torch.uint8, pin_memory=True)
        memory = data.numpy()
        for own, array in arrays:
            memory[own.start : own.stop] = array.reshape(-1).view(np.uint8)
        return cls(shape, data)

    def viewing(self, data: Tensor) -> Any:
        """The inputs, with views of `data` as their arrays."""

        def view(leaf: Any) -> Any:
            is_array = isinstance(leaf, _Place)
            return data[leaf.start : leaf.stop].view(leaf.dtype).view(leaf.shape) if is_array else leaf

        return map_leaves(view, self.shape)
