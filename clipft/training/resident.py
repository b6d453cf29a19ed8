"""Keep a set's pixels or frozen features on the GPU or in RAM, so that each is made only once."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipft.util.devices import to_device
from clipft.util.transfer import take


class Table:
    """Rows by the id of their picture or caption. If it ever fills up, it starts again."""

    def __init__(self, capacity: int, home: torch.device) -> None:
        self.capacity, self.home = capacity, home
        self._slots: dict[int, int] = {}
        self._rows: Tensor | None = None

    def rows(self, ids: list[int], make: Callable[[np.ndarray], Any]) -> Tensor:
        """`make` gets the places in `ids` of those that are not here yet."""
        if len(self._slots) + len(set(ids).difference(self._slots)) > self.capacity:
            self._slots.clear()
        if new := {each: place for place, each in enumerate(ids) if each not in self._slots}:
            made, start = to_device(make(np.array([*new.values()])), self.home), len(self._slots)
            if self._rows is None:
                self._rows = made.new_empty(self.capacity, *made.shape[1:])
            self._rows[start : start + len(made)] = made
            self._slots.update(zip(new, itertools.count(start)))
        assert self._rows is not None
        slots = np.array([self._slots[each] for each in ids])
        if not self._rows.is_cpu:
            return take(self._rows, slots)
        pinned = torch.empty(len(ids), *self._rows.shape[1:], dtype=self._rows.dtype, pin_memory=True)
        np.take(
            self._rows.numpy(), slots, axis=0, out=pinned.numpy(), mode="clip"
        )  # torch's would wake its threads
        return pinned
