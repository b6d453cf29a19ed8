"""The model that is being exported, and the pictures and captions on which its export is compared with it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from clipft.checkpoint.format import RunState
from clipft.data.stream.transforms import evaluation_view
from clipft.models.encoder import Chunk
from clipft.models.source import ModelSource
from clipft.models.stored import StoredModel
from clipft.models.towers import Pixels
from clipft.util import allocator
from clipft.util.preprocessing import ImageSpec
from clipft.util.tensorfile import Tensors

# These cover where tokenizers differ: case, punctuation, accents, digits, padding and truncation.
CAPTIONS = ["a dog", "A red square, on white!", "Café no. 42 isn't open", "snow on the hills at dawn " * 100]
# These sizes leave an even crop margin, because libraries round an odd one differently.
_SIZES = ((320, 320), (480, 240), (150, 300))


class ConversionError(Exception):
    """A format cannot express this model. The message says why."""


@dataclass(frozen=True)
class ExportedModel:
    stored: StoredModel
    alpha: float
    state: RunState | None  # None for a base model
    towers: tuple[str, ...]  # both, or only `image`

    @property
    def source(self) -> ModelSource:
        return self.stored.source

    @property
    def backend(self) -> str:
        return self.source.config.backend

    def weights(self) -> Tensors:
        """The weights with LoRA merged and `alpha` applied. Each is read only when it is written."""
        return self.stored.table.with_aliases(self.stored.weights(self.alpha))


class Outputs(NamedTuple):
    image: Tensor
    text: Tensor | None  # where the export has that tower
    scale_and_bias: tuple[float, float]


def pictures() -> list[Image.Image]:
    noise = np.random.default_rng(0).integers(0, 256, (len(_SIZES), 5, 5, 3), np.uint8)
    return [
        Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)
        for pixels, size in zip(noise, _SIZES, strict=True)
    ]


def _resized(spec: ImageSpec) -> np.ndarray:
    return np.stack([np.asarray(evaluation_view(picture, spec)) for picture in pictures()])


def pixel_values(spec: ImageSpec) -> Tensor:
    return Pixels(spec)(_resized(spec), torch.device("cpu")).contiguous()


def reference_outputs(exported: ExportedModel) -> Outputs:
    """The outputs of clipft's own encoder, which trained and scored the model."""
    inputs = exported.source.preprocessing
    encoder = exported.stored.encoder(torch.device("cpu"), None, exported.alpha)
    out = encoder(Chunk(_resized(inputs.image), inputs.tokenize(CAPTIONS)))
    outputs = Outputs(out.image, out.text, scale_and_bias(encoder))
    del encoder
    allocator.release_memory()
    return outputs


def scale_and_bias(model: Any) -> tuple[float, float]:
    bias = getattr(model, "logit_bias", None)
    scale = model.logit_scale.exp() if hasattr(model, "logit_scale") else 1 / model.temperature
    return scale.item(), 0.0 if bias is None else bias.item()


def lowest_cosine(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return 0.0
    return F.cosine_similarity(ours.double(), theirs.double()).min().item()
