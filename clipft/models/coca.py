"""CoCa: a contrastive model with a caption decoder on top of both towers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipft.models.encoder import Chunk, Encoder, EncoderSettings, Inputs
from clipft.models.layers import find_layers, under
from clipft.models.towers import TextShape, Tower, TowerInputs
from clipft.util.transfer import Rows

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

    def prepare(self, chunk: Chunk, training: bool, shape: TextShape | None = None) -> Inputs:
        if not (self.trains_captions and training) or chunk.images is None or chunk.tokens is None:
            return super().prepare(chunk, training, shape)
        image, text = TowerInputs(Rows.of(chunk.images)), TowerInputs(chunk.tokens)
        return Inputs(
            image, chunk.crops, text, caption_targets=self.caption_targets(np.asarray(chunk.tokens))
        )

    def _encode(self, inputs: Inputs) -> tuple[dict[str, Tensor], Tensor | None]:
        if inputs.caption_targets is None or not (inputs.image and inputs.text):
            return super()._encode(inputs)
        pixels = self.image.convert(self._cropped(inputs.image, inputs.crops).data, self.device)
        tokens = inputs.text.data
        if not torch.is_grad_enabled():
            # The recording pass draws the same random numbers, and has no use for the decoder.
            return {"image": self.model.encode_image(pixels), "text": self.model.encode_text(tokens)}, None
        labels = tokens[:, 1:].masked_fill(tokens[:, 1:] == self.model.pad_id, IGNORED)
        out = self.model(pixels, tokens, labels=labels, caption_loss_chunk_size=LOGIT_ROWS)
        summed = out["caption_loss_ce"] * inputs.caption_targets
        return {"image": out["image_features"], "text": out["text_features"]}, summed

    def trained_part(self, inputs: Inputs) -> Inputs:
        return inputs if self.trains_captions else super().trained_part(inputs)

    def caption_targets(self, tokens: np.ndarray) -> int:
        return int((tokens[:, 1:] != self.model.pad_id).sum()) if self.trains_captions else 0

    def unused_parameters(self) -> list[str]:
        return [] if self.trains_captions else list(self.towers["decoder"].layers.depths)
