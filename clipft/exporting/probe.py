"""A few pictures and captions, and what a model makes of them."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from clipft.data.loading.transforms import evaluation_view
from clipft.exporting.subject import Subject
from clipft.models.encoder import Chunk
from clipft.util.preprocessing import ImageSpec

# Case, punctuation, accents, digits, padding and truncation: where tokenizers differ.
CAPTIONS = ["a dog", "A red square, on white!", "Café no. 42 isn't open", "snow on the hills at dawn " * 100]
# Libraries round an odd crop margin differently, which is no fault of an export. These leave an even one.
_SIZES = ((320, 320), (480, 240), (150, 300))


class Answers(NamedTuple):
    image: Tensor
    text: Tensor
    scale_and_bias: tuple[float, float]


def pictures() -> list[Image.Image]:
    blots = np.random.default_rng(0).integers(0, 256, (len(_SIZES), 5, 5, 3), np.uint8)
    return [
        Image.fromarray(blot).resize(size, Image.Resampling.BICUBIC)
        for blot, size in zip(blots, _SIZES, strict=True)
    ]


def views(spec: ImageSpec) -> np.ndarray:
    return np.stack([np.asarray(evaluation_view(picture, spec)) for picture in pictures()])


def own_answers(subject: Subject) -> Answers:
    """From the code that trained and scored the model."""
    inputs = subject.source.preprocessing
    encoder = subject.stored.encoder(torch.device("cpu"), None, subject.alpha)
    out = encoder(Chunk(views(inputs.image), inputs.tokenize(CAPTIONS)))
    return Answers(out.image, out.text, scale_and_bias(encoder))


def scale_and_bias(model: Any) -> tuple[float, float]:
    bias = getattr(model, "logit_bias", None)
    return model.logit_scale.exp().item(), 0.0 if bias is None else bias.item()


def lowest_cosine(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return 0.0
    return F.cosine_similarity(ours.double(), theirs.double()).min().item()
