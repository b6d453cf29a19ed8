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
    is_real: Any = None  # for each text; the others pad the batch, or stand for a missing caption
    has_picture: Any = None  # with `is_real`, the same for each picture
    own_ids: Any = None  # where the texts are the pictures again: none is contrasted with itself

    def counted(self, rows: slice, columns: slice) -> Tensor | None:
        if self.is_real is None:
            return None
        counted = self.has_picture[rows, None] & self.is_real[None, columns]
        if self.own_ids is not None:
            counted.logical_and_(self.own_ids[rows, None] != self.own_ids[None, columns])
        return counted

    @property
    def pictures(self) -> Any:
        return len(self.image_ids) if self.is_real is None else self.has_picture.sum()

    def mean(self, rows: Tensor) -> Tensor:
        """Over the pictures."""
        return (
            rows.mean(0)
            if self.is_real is None
            else (rows * self.has_picture[:, None]).sum(0) / self.pictures
        )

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

    def __iter__(self) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor | None]]:
        for rows in self.rows:
            scaled = self.image[rows] * self.scale
            for columns in self.columns:
                logits, positive = scaled @ self.text[columns].T, self.pairs.positives(rows, columns)
                if (counted := self.pairs.counted(rows, columns)) is not None:
                    logits, positive = logits.masked_fill_(~counted, _NEVER), positive.logical_and_(counted)
                yield rows, columns, logits, positive, counted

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

    A text or a picture with no positive competes for the others, but does not choose among them.
    """
    count, is_masked = len(tiles.image), tiles.pairs.is_real is not None
    row_norm, column_norm = (tiles.image.new_full((count,), -torch.inf) for _ in range(2))
    row_positives, column_positives, row_answers, column_answers = tiles.image.new_zeros(4, count)
    for rows, columns, logits, positive, counted in tiles:
        for span, way, norm, positives, answers in (
            (rows, 1, row_norm, row_positives, row_answers),
            *[(columns, 0, column_norm, column_positives, column_answers)] * (columns.start < count),
        ):
            norm[span] = torch.logaddexp(norm[span], logits.logsumexp(way))
            positives[span] += positive.sum(way, dtype=logits.dtype)
            if smoothing and counted is not None:
                answers[span] += counted.sum(way, dtype=logits.dtype)
    total, pairs = tiles.image.new_zeros(()), tiles.pairs.pictures
    for rows, columns, logits, positive, counted in tiles:
        choices = row_answers[rows, None] if is_masked else len(tiles.text)
        directions = [(logits - row_norm[rows, None], row_positives[rows, None], choices)]
        if columns.start < count:
            choices = column_answers[None, columns] if is_masked else count
            directions.append(
                (logits.sub_(column_norm[None, columns]), column_positives[None, columns], choices)
            )
        grad = torch.zeros_like(logits)
        for log_probability, positives, choices in directions:
            target = positive / positives
            if smoothing:
                target.mul_(1 - smoothing).add_(smoothing / choices)
            if counted is not None:
                is_idle = ~(counted & (positives > 0))
                target.masked_fill_(is_idle, 0)
                log_probability.masked_fill_(is_idle, _NEVER)
            grad.sub_(target)
            total -= target.mul_(log_probability).sum()
            grad.add_(log_probability.exp_())
        tiles.add_gradient(rows, columns, grad.div_(2 * pairs))
    return total / (2 * pairs)


def _sigmoid(tiles: _Tiles, bias: Tensor) -> Tensor:
    count, total = tiles.pairs.pictures, tiles.image.new_zeros(())
    for rows, columns, logits, positive, _ in tiles:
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
