"""fp32 operations on the CPU, where the kernel that torch would choose is not the fastest."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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
