"""Train only those rows of a big token table that the captions use.

Token tables have no weight decay, so an optimizer never moves a row that has had no gradient. The rows that
can have one become a small parameter of their own, and the table is frozen. Files hold the whole table.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipft.models.weights import WeightTable
from clipft.parallel.strategies import Strategy
from clipft.util.tensorfile import LazyTensor, Tensors

ROWS = ".rows"
BIG_VOCABULARY = 100_000
_MULTIPLE = 256  # so that rows which are added later start a new block of 8-bit state


def big_table(weights: WeightTable) -> str | None:
    """A table that is tied, or whose module does more than look rows up, must train whole."""
    for name in weights.trainable():
        module = weights.slots[name][0]
        is_plain = type(module) is nn.Embedding and name not in weights.aliases.values()
        if is_plain and len(weights[name]) >= BIG_VOCABULARY:
            return name
    return None


@dataclass(frozen=True)
class TokenRows:
    weights: WeightTable
    table: str
    ids: Tensor  # the token of each row

    @classmethod
    def split_off(
        cls, weights: WeightTable, table: str, used: np.ndarray, earlier: np.ndarray
    ) -> "TokenRows":
        """The `earlier` rows of a checkpoint keep their places, and so their optimizer state."""
        module: Any = weights.slots[table][0]
        free = np.setdiff1d(np.arange(module.num_embeddings), [*earlier, *{module.padding_idx} - {None}])
        is_used = np.isin(free, used)
        ids = torch.from_numpy(
            np.concatenate([earlier, free[is_used], free[~is_used][: -is_used.sum() % _MULTIPLE]])
        )
        places = torch.full((module.num_embeddings,), -1)
        places[ids] = torch.arange(len(ids))
        module.register_buffer("places", places, persistent=False)
        module.rows = nn.Parameter(torch.empty(len(ids), module.embedding_dim, device="meta"))
        module.weight.requires_grad_(False)
        module.forward = partial(_look_up, module)
        weights.slots[table + ROWS] = (module, "rows")
        return cls(weights, table, ids)

    @property
    def name(self) -> str:
        return self.table + ROWS

    def with_rows(self, tensors: Tensors) -> Tensors:
        """Stored tensors, and the rows taken from their table."""
        if not (whole := tensors.get(self.table)):
            return tensors
        shape = len(self.ids), whole.shape[1]
        return {**tensors, self.name: LazyTensor(shape, whole.dtype, lambda: whole.read()[self.ids])}

    def without_rows(self, tensors: Tensors, strategy: Strategy) -> Tensors:
        """Tensors to store, with the rows put into the table."""
        table, rows = self.weights[self.table], tensors[self.name]

        def read() -> Tensor:
            # In place, since the model never reads these rows from the table.
            whole = strategy.stored(table).read().view(table.shape)
            return whole.index_copy_(0, self.ids.to(whole.device), rows.read().view(rows.shape))

        others = {name: lazy for name, lazy in tensors.items() if name != self.name}
        return others | {self.table: LazyTensor(tuple(table.shape), table.dtype, read)}

    def state_dict(self) -> Tensors:
        return {self.table: LazyTensor.of(self.ids)}

    def load_state_dict(self, state: Tensors) -> None:
        """`split_off` has had them already, since they decide the optimizer's size."""


def _look_up(module: Any, ids: Tensor) -> Tensor:
    places = module.places[ids]
    trained = F.embedding(places.clamp(min=0), module.rows)
    return torch.where(places.unsqueeze(-1) >= 0, trained, F.embedding(ids, module.weight))
