"""The loss of a whole batch of embeddings, and its gradient with respect to them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clipft.losses.contrastive import Pairs, contrastive_loss


class Embeddings(NamedTuple):
    image: Tensor
    text: Tensor
    scale: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Objective:
    kind: str
    tile: int
    contrastive_weight: float = 1.0
    caption_weight: float = 0.0
    short_sizes: tuple[int, ...] = ()  # Matryoshka: the mean of the loss at each of these and at full size

    def __call__(self, embeddings: Embeddings, pairs: Pairs) -> tuple[Tensor, Embeddings]:
        image, text, scale, bias = leaves = [tensor.detach().requires_grad_() for tensor in embeddings]
        total = image.new_zeros(())
        for size in (None, *self.short_sizes):
            towers = [F.normalize(rows[:, :size], dim=-1) if size else rows for rows in (image, text)]
            loss = contrastive_loss(self.kind, towers[0], towers[1], scale, bias, pairs, self.tile)
            loss = loss * (self.contrastive_weight / (1 + len(self.short_sizes)))
            loss.backward()
            total += loss.detach()
        return total, Embeddings(
            *(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves)
        )
