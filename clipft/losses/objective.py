"""The loss of a whole batch of named embeddings, and its gradient with respect to each."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from clipft.losses.contrastive import Pairs, contrastive_loss

MATCH_TEMPERATURE = (
    0.05  # a model's own suits captions, which lie much further from a picture than other pictures do
)


@dataclass(frozen=True)
class Objective:
    kind: str
    tile: int
    contrastive_weight: float = 1.0
    caption_weight: float = 0.0
    short_sizes: tuple[int, ...] = ()  # Matryoshka: the mean of the loss at each of these and at full size
    smoothing: float = 0.0
    temperature: float | None = None  # in place of the model's own, which then gets no gradient

    def __call__(
        self, inputs: Mapping[str, Tensor], pairs: Pairs, matches: Pairs | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Takes `image`, `text`, `scale` and `bias`. Any other name holds more texts, such as negatives.

        With `matches`, the pictures also meet each other, as in the supervised contrastive loss.
        """
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
        more = [leaf for name, leaf in leaves.items() if name not in ("image", "text", "scale", "bias")]
        total = leaves["image"].new_zeros(())
        scale = leaves["scale"].new_full((), 1 / self.temperature) if self.temperature else leaves["scale"]
        for size in (None, *self.short_sizes):
            image, text = leaves["image"], torch.cat([leaves["text"], *more]) if more else leaves["text"]
            if size:
                image, text = F.normalize(image[:, :size], dim=-1), F.normalize(text[:, :size], dim=-1)
            loss = contrastive_loss(
                self.kind, image, text, scale, leaves["bias"], pairs, self.tile, self.smoothing
            )
            if matches:
                sharpness = scale.new_full((), 1 / (self.temperature or MATCH_TEMPERATURE))
                loss = loss + contrastive_loss(
                    "softmax", image, image, sharpness, leaves["bias"], matches, self.tile, self.smoothing
                )
            loss = loss * (self.contrastive_weight / (1 + len(self.short_sizes)))
            loss.backward()
            total += loss.detach()
        grads = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        return total, grads | ({"scale": torch.zeros_like(scale)} if self.temperature else {})
