"""A block's linear layers, with fused 16-bit casts and LoRA, and faster fp32 kernels for the CPU."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ALL_ROWS = slice(None)
_TENSORS = ("weight", "bias", "lora_down", "lora_up")


@dataclass  # not a NamedTuple, which torch 2.10 cannot compile a call to
class Linear:
    """LoRA is a separate matmul, because a small update added to a 16-bit weight would round away."""

    weight: Tensor
    bias: Tensor | None
    lora_down: Tensor | None = None
    lora_up: Tensor | None = None
    lora_scale: float = 1.0

    def __call__(self, x: Tensor, rows: slice = ALL_ROWS) -> Tensor:
        x, weight, bias = x.to(self.weight.dtype), self.weight, self.bias
        if rows != ALL_ROWS:
            weight, bias = weight[rows], None if bias is None else bias[rows]
        out = product(x, weight, bias)
        if self.lora_down is None or self.lora_up is None:
            return out
        return out.addmm_(F.linear(x, self.lora_down), self.lora_up[rows].T, alpha=self.lora_scale)


@dataclass(frozen=True)
class Projection:
    """Looks its weight up by name on each use, because LoRA and FSDP replace parameters."""

    module: nn.Module
    weight: str = "weight"
    bias: str = "bias"

    def linear(self) -> Linear:
        adapters, bias = getattr(self.module, "parametrizations", {}), getattr(self.module, self.bias)
        if self.weight not in adapters:
            return Linear(getattr(self.module, self.weight), bias)
        adapter = adapters[self.weight][0]
        return Linear(adapters[self.weight].original, bias, adapter.down, adapter.up, adapter.scale)


def cast_and_fuse(groups: Sequence[Sequence[Linear]], dtype: torch.dtype) -> list[Linear]:
    """Cast the layers to `dtype`, and fuse each group (such as q, k and v) into one layer.

    Autocast would launch a kernel for each weight, each bias and each use of the input, and as many again for
    their gradients. This launches one kernel forward and one backward for the whole block.
    """
    stacks = [[getattr(linear, field) for linear in group] for group in groups for field in _TENSORS]
    cast = iter(_cast_stacks([stack for stack in stacks if stack[0] is not None], dtype))
    tensors: list[Any] = [None if stack[0] is None else next(cast) for stack in stacks]
    fused = []
    for number, group in enumerate(groups):
        weight, bias, down, up = tensors[4 * number : 4 * number + 4]
        if up is not None and len(group) > 1:
            up = _block_diagonal(up, len(group))
        fused.append(Linear(weight, bias, down, up, group[0].lora_scale))
    return fused


def _block_diagonal(stacked: Tensor, count: int) -> Tensor:
    """Like `torch.block_diag` for parts of equal size, but without a kernel launch for each part."""
    mask = torch.eye(count, dtype=stacked.dtype, device=stacked.device).view(count, 1, count, 1)
    return (stacked.view(count, -1, 1, stacked.shape[1]) * mask).view(len(stacked), -1)


def _cast_stacks(stacks: list[list[Any]], dtype: torch.dtype) -> list[Tensor]:
    """Concatenate the tensors of each stack, and cast those that are not already in `dtype`."""
    if torch.compiler.is_compiling():  # the compiler fuses the casts itself
        return [torch.cat(stack).to(dtype) for stack in stacks]
    to_cast = [stack for stack in stacks if stack[0].dtype != dtype]
    cast = iter(_CastTogether.apply(dtype, [len(stack) for stack in to_cast], *itertools.chain(*to_cast)))
    return [
        next(cast) if stack[0].dtype != dtype else stack[0] if len(stack) == 1 else torch.cat(stack)
        for stack in stacks
    ]


class _CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, counts: list[int], *weights: Tensor) -> tuple[Tensor, ...]:
        edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
        stacks = [weights[start:stop] for start, stop in edges]
        outs = [
            stack[0].new_empty((len(stack) * len(stack[0]), *stack[0].shape[1:]), dtype=dtype)
            for stack in stacks
        ]
        torch._foreach_copy_(_unstack(outs, counts), weights)
        ctx.mark_non_differentiable(
            *(out for out, stack in zip(outs, stacks, strict=True) if not stack[0].requires_grad)
        )
        ctx.set_materialize_grads(False)
        ctx.counts = counts
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        parts = _unstack(grads, ctx.counts)
        half = [part for part in parts if part is not None]
        full = [part.new_empty(part.shape, dtype=torch.float32) for part in half]
        torch._foreach_copy_(full, half)
        converted = iter(full)
        return None, None, *(None if part is None else next(converted) for part in parts)


def _unstack(stacked: Sequence[Tensor | None], counts: list[int]) -> list[Any]:
    """Split the stacks again. The parts are contiguous, or foreach would take its slow path."""
    parts: list[Tensor | None] = []
    for tensor, count in zip(stacked, counts, strict=True):
        if tensor is None:
            parts += [None] * count
        else:
            parts += [tensor.contiguous()] if count == 1 else tensor.contiguous().chunk(count)
    return parts


def _mkl_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, and oneDNN does not."""
    cpuinfo = Path("/proc/cpuinfo")
    has_both = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_both and has_avx512 and cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()


USE_ONEDNN = _mkl_is_slow()
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for a 2-D input."""
    is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if USE_ONEDNN and is_plain and not torch.compiler.is_compiling():
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def gelu_tanh(x: Tensor) -> Tensor:
    """Written with a sigmoid, it takes half the time. Its gradient would gain nothing."""
    if x.requires_grad or not (x.is_cpu and x.dtype == torch.float32) or torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    inner = torch.addcmul(x.new_tensor(_GELU_SLOPE), x, x, value=0.044715 * _GELU_SLOPE)
    return inner.mul_(x).sigmoid_().mul_(x)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, upstream[0].contiguous()
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            _onednn(grad, weight.T) if wants_x else None,
            _onednn(grad.T, x.T) if wants_weight else None,
            grad.sum(0) if wants_bias else None,
        )
