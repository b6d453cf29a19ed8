"""CoCa: a contrastive model with a caption decoder on top of both towers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipft.models.encoder import Chunk, Encoder, EncoderSettings
from clipft.models.layers import find_layers, under
from clipft.models.towers import Tower
from clipft.util.devices import to_device

IGNORED = -100
LOGIT_ROWS = 128  # tokens whose vocabulary logits exist at once


class CocaEncoder(Encoder):
    model: Any

    def __init__(self, model: Any, image: Tower, text: Tower, settings: EncoderSettings) -> None:
        super().__init__(model, image, text, settings)
        decoder = find_layers(model, under("text_decoder."), interleaved=True)
        self.towers["decoder"] = Tower(decoder, settings.device, model.text_decoder)
        self.trains_captions = settings.trains_captions
        # Logits, their softmax and its gradient, and one more gradient of the vocabulary matrix.
        vocabulary = model.text_decoder.lm_head_params[0]
        self.workspace_bytes = 4 * (3 * LOGIT_ROWS * len(vocabulary) + vocabulary.numel())

    def _encode(self, chunk: Chunk) -> tuple[dict[str, Tensor], Tensor | None]:
        if not (self.trains_captions and self.training) or chunk.images is None or chunk.tokens is None:
            return super()._encode(chunk)
        pixels, tokens = self.image.prepare(chunk.images, self.device), to_device(chunk.tokens, self.device)
        if not torch.is_grad_enabled():
            # The recording pass draws the same random numbers, and has no use for the decoder.
            return {"image": self.model.encode_image(pixels), "text": self.model.encode_text(tokens)}, None
        labels = tokens[:, 1:].masked_fill(tokens[:, 1:] == self.model.pad_id, IGNORED)
        out = self.model(pixels, tokens, labels=labels, caption_loss_chunk_size=LOGIT_ROWS)
        summed = out["caption_loss_ce"] * self.caption_targets(chunk.tokens)
        return {"image": out["image_features"], "text": out["text_features"]}, summed

    def trained_part(self, chunk: Chunk) -> Chunk:
        return chunk if self.trains_captions else super().trained_part(chunk)

    @property
    def is_cached(self) -> Callable[[int], bool] | None:
        return None if self.trains_captions else super().is_cached

    def caption_targets(self, tokens: np.ndarray) -> int:
        return int((tokens[:, 1:] != self.model.pad_id).sum()) if self.trains_captions else 0

    def unused_parameters(self) -> list[str]:
        return [] if self.trains_captions else list(self.towers["decoder"].layers.depths)
