"""How weights and gradients are spread over the ranks: whole on each, or sharded."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from clipft.parallel.group import Group
from clipft.util.tensorfile import LazyTensor


@dataclass(frozen=True)
class Span:
    """The part of a flattened tensor that this rank holds. `counts` is empty if it is not sharded."""

    start: int
    stop: int
    total: int
    counts: tuple[int, ...] = ()


class Strategy:
    """One process. The subclasses change only what differs."""

    is_sharded = False

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device

    def shard(self, model: nn.Module, blocks: Iterable[nn.Module]) -> None:
        """Called before the weights are loaded."""

    def place(self, slot: Tensor, value: Tensor) -> Tensor:
        """This rank's part of `value`, ready to replace `slot`."""
        return value.to(self.device)

    def wrap(self, model: nn.Module) -> Callable[..., Any]:
        """Called once the weights are loaded."""
        return model

    def syncing(self, wrapped: Any, *, final: bool) -> contextlib.AbstractContextManager[object]:
        """Around each chunk's forward and backward pass. Gradients are reduced in the final one."""
        return contextlib.nullcontext()

    def passes(self, needed: int) -> int:
        """How many forward passes this rank must make, if it needs `needed`."""
        return needed

    def span(self, tensor: Tensor) -> Span:
        return Span(0, tensor.numel(), tensor.numel())

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.detach().view(-1)

    def whole(self, part: Tensor, span: Span) -> Tensor:
        """Where the span is a shard, every rank must call this."""
        return self.group.all_rows(part.to(self.device), span.counts) if span.counts else part

    def stored(self, weight: Tensor, part: Tensor | None = None) -> LazyTensor:
        """A weight as a file holds it, or another `part` that is spread over the ranks as that weight is."""

        def read() -> Tensor:
            return self.whole(self.local(weight) if part is None else part, self.span(weight))

        return LazyTensor(tuple(weight.shape), weight.dtype, read)

    def own_part(self, weight: Tensor, whole: Tensor) -> Tensor:
        span = self.span(weight)
        return whole.reshape(-1)[span.start : span.stop]


class DDPStrategy(Strategy):
    def wrap(self, model: nn.Module) -> Callable[..., Any]:
        # Every rank has read the same weights. Library models hold parameters that no loss reaches.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.11 has no other name
            return nn.parallel.DistributedDataParallel(
                model,
                broadcast_buffers=False,
                init_sync=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )

    def syncing(self, wrapped: Any, *, final: bool) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if final else wrapped.no_sync()


class FSDPStrategy(Strategy):
    """FSDP2. It reduces after every chunk, or whole gradients would pile up."""

    is_sharded = True

    def shard(self, model: nn.Module, blocks: Iterable[nn.Module]) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        # It warns of changing an output in place, which nothing here does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        mesh = init_device_mesh(self.device.type, (self.group.world,))
        # The temperature and the bias cannot be cut, and every rank computes their whole gradient.
        scalars = {p for name, p in model.named_parameters() if name.endswith(("logit_scale", "logit_bias"))}
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)

    def place(self, slot: Tensor, value: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        if not isinstance(slot, DTensor):
            return value.to(self.device)
        part = self.own_part(slot, value).reshape(slot.to_local().shape).to(self.device, copy=True)
        return DTensor.from_local(
            part, slot.device_mesh, slot.placements, shape=slot.shape, stride=slot.stride()
        )

    def passes(self, needed: int) -> int:
        return max(self.group.gather(needed))

    def span(self, tensor: Tensor) -> Span:
        if not hasattr(tensor, "to_local"):
            return super().span(tensor)
        total = tensor.numel()
        each = math.ceil(len(tensor) / self.group.world) * (total // len(tensor))
        edges = [min(rank * each, total) for rank in range(self.group.world + 1)]
        counts = tuple(edges[rank + 1] - edges[rank] for rank in range(self.group.world))
        return Span(edges[self.group.rank], edges[self.group.rank + 1], total, counts)

    def local(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).view(-1)


def choose_strategy(name: str, group: Group, device: torch.device) -> Strategy:
    if group.world == 1:
        return Strategy(group, device)
    return (FSDPStrategy if name == "fsdp" else DDPStrategy)(group, device)
