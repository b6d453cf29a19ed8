"""Softmax and sigmoid losses over tiles of logits, so that memory is linear in the batch.

Each computes its gradient in the same sweep as its value. A dense loss is the case of one tile.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Pairs:
    """A picture and a caption are positives if their pairs share the picture or the caption."""

    image_ids: Tensor
    caption_ids: Tensor

    def positives(self, rows: slice, columns: slice) -> Tensor:
        same_image = self.image_ids[rows, None] == self.image_ids[None, columns]
        return same_image.logical_or_(self.caption_ids[rows, None] == self.caption_ids[None, columns])


class _Tiles:
    """Hands out tiles of logits, and folds each tile's gradient back into the inputs' gradients."""

    def __init__(self, image: Tensor, text: Tensor, scale: Tensor, pairs: Pairs, side: int) -> None:
        self.image, self.text, self.scale, self.pairs = image, text, scale, pairs
        self.spans = [slice(start, start + side) for start in range(0, len(image), side)]
        self.image_pull, self.text_pull = torch.zeros_like(image), torch.zeros_like(text)
        self.bias_grad = image.new_zeros(())

    def __iter__(self) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        for rows in self.spans:
            scaled = self.image[rows] * self.scale
            for columns in self.spans:
                yield rows, columns, scaled @ self.text[columns].T, self.pairs.positives(rows, columns)

    def add_gradient(self, rows: slice, columns: slice, logit_grad: Tensor) -> None:
        self.image_pull[rows].addmm_(logit_grad, self.text[columns])
        self.text_pull[columns].addmm_(logit_grad.T, self.image[rows])
        self.bias_grad += logit_grad.sum()

    def gradients(self) -> tuple[Tensor, ...]:
        scale_grad = sum((self.image_pull[rows] * self.image[rows]).sum() for rows in self.spans)
        return self.image_pull.mul_(self.scale), self.text_pull.mul_(self.scale), scale_grad, self.bias_grad  # type: ignore[return-value]


def _softmax(tiles: _Tiles, bias: Tensor) -> Tensor:
    """Cross-entropy both ways, with each target spread evenly over its positives. A bias cancels."""
    count = len(tiles.image)
    by_row, by_column = (tiles.image.new_full((count,), -torch.inf) for _ in range(2))
    positives = tiles.image.new_zeros(count)  # the relation is symmetric, so rows and columns agree
    for rows, columns, logits, positive in tiles:
        by_row[rows] = torch.logaddexp(by_row[rows], logits.logsumexp(1))
        by_column[columns] = torch.logaddexp(by_column[columns], logits.logsumexp(0))
        positives[rows] += positive.sum(1, dtype=logits.dtype)
    share, total = 1 / positives, tiles.image.new_zeros(())
    for rows, columns, logits, positive in tiles:
        grad = torch.zeros_like(logits)
        for log_probability, weight in (
            (logits - by_row[rows, None], share[rows, None]),
            (logits.sub_(by_column[None, columns]), share[None, columns]),
        ):
            target = positive * weight
            grad.sub_(target)
            total -= target.mul_(log_probability).sum()
            grad.add_(log_probability.exp_())
        tiles.add_gradient(rows, columns, grad.div_(2 * count))
    return total / (2 * count)


def _sigmoid(tiles: _Tiles, bias: Tensor) -> Tensor:
    count, total = len(tiles.image), tiles.image.new_zeros(())
    for rows, columns, logits, positive in tiles:
        sign = positive.to(logits.dtype).mul_(-2).add_(1)
        against = logits.add_(bias).mul_(sign)
        total += F.softplus(against).sum()
        tiles.add_gradient(rows, columns, against.sigmoid_().mul_(sign).div_(count))
    return total / count


KINDS: dict[str, Callable[[_Tiles, Tensor], Tensor]] = {"softmax": _softmax, "sigmoid": _sigmoid}
TILE_COPIES = 6  # tiles of fp32 alive at once, masks included


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, image: Tensor, text: Tensor, scale: Tensor, bias: Tensor, pairs: Pairs, kind: str, side: int
    ) -> Tensor:
        tiles = _Tiles(image, text, scale, pairs, side)
        loss = KINDS[kind](tiles, bias)
        ctx.save_for_backward(*tiles.gradients())
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(upstream[0] * grad for grad in ctx.saved_tensors), None, None, None


def contrastive_loss(
    kind: str, image: Tensor, text: Tensor, scale: Tensor, bias: Tensor, pairs: Pairs, tile: int
) -> Tensor:
    return _Tiled.apply(image, text, scale, bias, pairs, kind, tile)
