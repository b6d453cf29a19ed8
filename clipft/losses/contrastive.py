"""Softmax and sigmoid losses over tiles of logits, so that memory is linear in the batch.

Each computes its gradient in the same sweep as its value. A dense loss is the case of one tile.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_NEVER = -1e4  # a logit whose exponential is exactly 0, and which still multiplies with 0 to 0


class Pairs(NamedTuple):
    """Says which texts are positives for which pictures: those whose pairs share the picture or the caption.

    Text `i` is the caption of picture `i`. There may be more texts than pictures, each with a caption id.
    """

    image_ids: Any  # these are arrays on the host and tensors on the device
    caption_ids: Any
    also_right: Any = None  # [pictures, any]: the ids of each picture's other captions, or -1
    is_real: Any = None  # for each text, and so for its picture; the others only pad the batch

    def counted(self, rows: slice, columns: slice) -> Tensor | None:
        return None if self.is_real is None else self.is_real[rows, None] & self.is_real[None, columns]

    def real(self, texts: int) -> Any:
        """How many of the first so many are real."""
        return texts if self.is_real is None else self.is_real[:texts].sum()

    def mean(self, rows: Tensor) -> Tensor:
        if self.is_real is None:
            return rows.mean(0)
        return (rows * self.is_real[: len(rows), None]).sum(0) / self.real(len(rows))

    def positives(self, rows: slice, columns: slice) -> Tensor:
        positive = self.caption_ids[rows, None] == self.caption_ids[None, columns]
        if columns.start < len(self.image_ids):
            positive.logical_or_(self.image_ids[rows, None] == self.image_ids[None, columns])
        for ids in self.also_right[rows].T if self.also_right is not None else ():
            positive.logical_or_(ids[:, None] == self.caption_ids[None, columns])
        return positive


class _Tiles:
    """Yields tiles of logits, and adds each tile's gradient to the gradients of the embeddings."""

    def __init__(self, image: Tensor, text: Tensor, scale: Tensor, pairs: Pairs, side: int) -> None:
        self.image, self.text, self.scale, self.pairs = image, text, scale, pairs
        self.rows = _spans(0, len(image), side)
        self.columns = self.rows + _spans(len(image), len(text), side)  # a tile's texts are paired, or not
        self.image_grad, self.text_grad = torch.zeros_like(image), torch.zeros_like(text)  # without the scale
        self.bias_grad = image.new_zeros(())

    def __iter__(self) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        for rows in self.rows:
            scaled = self.image[rows] * self.scale
            for columns in self.columns:
                logits, positive = scaled @ self.text[columns].T, self.pairs.positives(rows, columns)
                if (counted := self.pairs.counted(rows, columns)) is not None:
                    logits, positive = logits.masked_fill_(~counted, _NEVER), positive.logical_and_(counted)
                yield rows, columns, logits, positive

    def add_gradient(self, rows: slice, columns: slice, logit_grad: Tensor) -> None:
        self.image_grad[rows].addmm_(logit_grad, self.text[columns])
        self.text_grad[columns].addmm_(logit_grad.T, self.image[rows])
        self.bias_grad += logit_grad.sum()

    def gradients(self) -> tuple[Any, ...]:
        scale_grad = sum((self.image_grad[rows] * self.image[rows]).sum() for rows in self.rows)
        return self.image_grad.mul_(self.scale), self.text_grad.mul_(self.scale), scale_grad, self.bias_grad


def _spans(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _softmax(tiles: _Tiles, smoothing: float) -> Tensor:
    """Cross-entropy both ways, with each target spread evenly over its positives. A bias cancels out.

    A text with no picture of its own competes for the pictures, but does not choose among them.
    """
    count = len(tiles.image)
    row_norm, column_norm = (tiles.image.new_full((count,), -torch.inf) for _ in range(2))
    row_positives, column_positives = (tiles.image.new_zeros(count) for _ in range(2))
    for rows, columns, logits, positive in tiles:
        row_norm[rows] = torch.logaddexp(row_norm[rows], logits.logsumexp(1))
        row_positives[rows] += positive.sum(1, dtype=logits.dtype)
        if columns.start < count:
            column_norm[columns] = torch.logaddexp(column_norm[columns], logits.logsumexp(0))
            column_positives[columns] += positive.sum(0, dtype=logits.dtype)
    total, pairs, texts = tiles.image.new_zeros(()), *map(tiles.pairs.real, (count, len(tiles.text)))
    for rows, columns, logits, positive in tiles:
        directions = [(logits - row_norm[rows, None], row_positives[rows, None], texts)]
        if columns.start < count:
            directions.append(
                (logits.sub_(column_norm[None, columns]), column_positives[None, columns], pairs)
            )
        grad, counted = torch.zeros_like(logits), tiles.pairs.counted(rows, columns)
        for log_probability, positives, answers in directions:
            target = positive / positives
            if smoothing:
                target.mul_(1 - smoothing).add_(smoothing / answers)
            if counted is not None:
                target.masked_fill_(~counted, 0)
                log_probability.masked_fill_(~counted, _NEVER)
            grad.sub_(target)
            total -= target.mul_(log_probability).sum()
            grad.add_(log_probability.exp_())
        tiles.add_gradient(rows, columns, grad.div_(2 * pairs))
    return total / (2 * pairs)


def _sigmoid(tiles: _Tiles, bias: Tensor) -> Tensor:
    count, total = tiles.pairs.real(len(tiles.image)), tiles.image.new_zeros(())
    for rows, columns, logits, positive in tiles:
        sign = positive.to(logits.dtype).mul_(-2).add_(1)
        against = logits.add_(bias).mul_(sign)
        total += F.softplus(against).sum()
        tiles.add_gradient(rows, columns, against.sigmoid_().mul_(sign).div_(count))
    return total / count


TILE_COPIES = 6  # tiles of fp32 alive at once, masks included


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        image: Tensor,
        text: Tensor,
        scale: Tensor,
        bias: Tensor,
        pairs: Pairs,
        kind: str,
        side: int,
        smoothing: float,
    ) -> Tensor:
        tiles = _Tiles(image, text, scale, pairs, side)
        loss = _softmax(tiles, smoothing) if kind == "softmax" else _sigmoid(tiles, bias)
        ctx.save_for_backward(*tiles.gradients())
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(upstream[0] * grad for grad in ctx.saved_tensors), None, None, None, None


def contrastive_loss(
    kind: str,
    image: Tensor,
    text: Tensor,
    scale: Tensor,
    bias: Tensor,
    pairs: Pairs,
    tile: int,
    smoothing: float = 0.0,
) -> Tensor:
    return _Tiled.apply(image, text, scale, bias, pairs, kind, tile, smoothing)
