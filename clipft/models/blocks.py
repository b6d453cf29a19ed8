"""A pre-norm transformer block that skips work which cannot affect the embedding.

The tokens of all samples are packed into one [tokens, width] matrix, and are padded only for attention.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from clipft.models.linear import Linear, Projection, cast_and_fuse
from clipft.util.devices import is_gpu

Pool = Literal["first", "last"] | None
TensorFn = Callable[[Tensor], Tensor]
_LENGTH_MULTIPLE = 8
# cuDNN's attention has given NaN gradients for a single query, and for some masks.
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TokenLayout(NamedTuple):
    """Which rows of the packed matrix belong to which sample."""

    samples: int
    longest: int
    causal: bool
    pooled_rows: Any  # these are arrays on the host and tensors on the device, or None
    padded_rows: Any  # each token's row once samples are padded; None if none needs padding
    is_token: Any  # [samples, 1, 1, longest]

    @classmethod
    def of(cls, lengths: np.ndarray, causal: bool, pool: Pool, device: torch.device) -> "TokenLayout":
        longest = int(lengths.max())
        if lengths.min() < longest:
            return cls.ragged(lengths, lengths, longest, device)
        ends = np.cumsum(lengths)
        pooled = None if pool is None else ends - 1 if pool == "last" else ends - lengths
        return cls(len(lengths), longest, causal, pooled, None, None)

    @classmethod
    def ragged(
        cls, lengths: np.ndarray, spans: np.ndarray, longest: int, device: torch.device
    ) -> "TokenLayout":
        """Of causal captions. Each has `spans` rows, and those past its length cannot reach its result."""
        if is_gpu(device):  # cuDNN plans attention anew for each shape
            longest += -longest % _LENGTH_MULTIPLE
        places, pooled = np.arange(longest), np.cumsum(spans) - spans + lengths - 1
        rows, is_token = np.flatnonzero(places < spans[:, None]), places < lengths[:, None]
        return cls(len(lengths), longest, True, pooled, rows, is_token[:, None, None])

    def padded(self, rows: Tensor) -> Tensor:
        if self.padded_rows is None:
            return rows
        total = self.samples * self.longest
        if torch.compiler.is_compiling():
            # torch 2.11 compiles `_PadRows` to a wrong gradient, and the compiler needs no such help.
            return rows.new_zeros(total, rows.shape[1]).index_copy(0, self.padded_rows, rows)
        return _PadRows.apply(rows, self.padded_rows, total)

    def split_heads(self, padded: Tensor, heads: int) -> Tensor:
        return padded.reshape(self.samples, self.longest, heads, -1).transpose(1, 2)

    def join_heads(self, attended: Tensor) -> Tensor:
        rows = attended.transpose(1, 2).reshape(self.samples * self.longest, -1)
        return rows if self.padded_rows is None else rows.index_select(0, self.padded_rows)


class _PadRows(torch.autograd.Function):
    """`index_copy` into zeros. The built-in saves its source for backward, which wastes memory."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, rows: Tensor, places: Tensor, total: int) -> Tensor:
        ctx.save_for_backward(places)
        return rows.new_zeros(total, rows.shape[1]).index_copy_(0, places, rows)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, *grads: Tensor) -> tuple[Tensor, None, None]:
        return grads[0].index_select(0, ctx.saved_tensors[0]), None, None  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Block:
    """Replaces a library block's `forward`, and uses that block's own submodules."""

    heads: int
    norm1: TensorFn
    qkv: tuple[Projection, ...]  # one fused projection, or three
    out: Projection
    norm2: TensorFn
    fc1: Projection
    activation: TensorFn
    fc2: Projection

    def __call__(self, x: Tensor, layout: TokenLayout, pooled_only: bool) -> Tensor:
        *qkv, out, fc1, fc2 = self._linears(x.device)
        if pooled_only:
            assert layout.pooled_rows is not None
            x = x.index_select(0, layout.pooled_rows) + out(self._attend_pooled(qkv, self.norm1(x), layout))
        else:
            x = x + out(self._attend(qkv, self.norm1(x), layout))
        return x + fc2(self.activation(fc1(self.norm2(x))))

    def _linears(self, device: torch.device) -> list[Linear]:
        qkv = [projection.linear() for projection in self.qkv]
        others = [projection.linear() for projection in (self.out, self.fc1, self.fc2)]
        if not torch.is_autocast_enabled(device.type):
            return [*qkv, *others]
        return cast_and_fuse([qkv, *([linear] for linear in others)], torch.get_autocast_dtype(device.type))

    def _attend(self, qkv: list[Linear], x: Tensor, layout: TokenLayout) -> Tensor:
        if len(qkv) == 1:
            parts = layout.padded(qkv[0](x)).chunk(3, dim=-1)
        else:
            parts = tuple(layout.padded(linear(x)) for linear in qkv)
        q, k, v = (layout.split_heads(part, self.heads) for part in parts)
        # No padding mask is needed: only causal towers are padded, and the padding comes last.
        return layout.join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=layout.causal))

    def _attend_pooled(self, qkv: list[Linear], x: Tensor, layout: TokenLayout) -> Tensor:
        assert layout.pooled_rows is not None
        pooled, width = x.index_select(0, layout.pooled_rows), x.shape[1]
        if len(qkv) == 1:
            q = qkv[0](pooled, slice(0, width))
            k, v = layout.padded(qkv[0](x, slice(width, None))).chunk(2, dim=-1)
        else:
            q, k, v = qkv[0](pooled), layout.padded(qkv[1](x)), layout.padded(qkv[2](x))
        with sdpa_kernel(_NOT_CUDNN):
            attended = F.scaled_dot_product_attention(
                q.reshape(layout.samples, self.heads, 1, -1),
                layout.split_heads(k, self.heads),
                layout.split_heads(v, self.heads),
                attn_mask=layout.is_token,
            )
        return attended.reshape(layout.samples, -1)
