"""LoRA as a parametrization of the weight, since some libraries read it without calling the layer."""

import math
from functools import partial

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.utils import parametrize

from clipft.config.schema import TuneConfig
from clipft.models.weights import WeightTable
from clipft.util.tensorfile import LazyTensor, Tensors

DOWN, UP = ".lora_down", ".lora_up"


class LoraAdapter(nn.Module):
    def __init__(self, weight: Tensor, rank: int, scale: float, seed: int) -> None:
        super().__init__()
        rows, columns = weight.shape
        uniform = torch.rand(rank, columns, generator=torch.Generator().manual_seed(seed))
        self.down = nn.Parameter((2 * uniform - 1) / math.sqrt(columns))
        self.up = nn.Parameter(torch.zeros(rows, rank))
        self.scale = scale

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.scale * (self.up @ self.down)


def lora_scale(tune: TuneConfig) -> float:
    return (tune.alpha or 2 * tune.rank) / tune.rank


def is_adaptable(table: WeightTable, name: str) -> bool:
    module, attribute = table.slots[name]
    is_matrix = isinstance(module, nn.Linear) or attribute.endswith(("proj_weight", "original"))
    return is_matrix and table[name].ndim == 2


def add_adapter(table: WeightTable, name: str, tune: TuneConfig, seed: int) -> None:
    module, attribute = table.slots[name]
    adapter = LoraAdapter(
        table[name], tune.rank, lora_scale(tune), xxhash.xxh32_intdigest(f"{seed}{name}".encode())
    )
    parametrize.register_parametrization(module, attribute, adapter, unsafe=True)
    table.slots[name] = (module.parametrizations[attribute], "original")  # type: ignore[index, assignment]
    table.slots[name + DOWN] = (adapter, "down")
    table.slots[name + UP] = (adapter, "up")


def merged(tensors: Tensors, scale: float) -> dict[str, LazyTensor]:
    """The same weights with every adapter folded in."""

    def read(name: str) -> Tensor:
        up, down = tensors[name + UP].read(), tensors[name + DOWN].read()
        return torch.addmm(tensors[name].read().float(), up, down, alpha=scale)

    return {
        name: LazyTensor(lazy.shape, torch.float32, partial(read, name)) if name + UP in tensors else lazy
        for name, lazy in tensors.items()
        if not name.endswith((DOWN, UP))
    }
