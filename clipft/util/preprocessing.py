"""What a model needs done to its inputs: the one thing that `models` and `data` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Tokenize = Callable[[Sequence[str]], np.ndarray]
"""Captions to int64 token ids of shape [captions, context length], padded as the model expects."""


@dataclass(frozen=True)
class ImageSpec:
    """A model's evaluation transform. Workers apply all of it but `mean` and `std`.

    `shortest` resizes until the picture covers `resize_to` (default `size`) and crops the centre;
    `longest` resizes until it fits and pads with `fill`; `squash` ignores the aspect ratio.
    """

    size: tuple[int, int]  # height, width
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize_mode: Literal["shortest", "longest", "squash"] = "shortest"
    interpolation: Literal["bicubic", "bilinear", "lanczos", "nearest"] = "bicubic"
    resize_to: int | None = None
    fill: int = 0
    # torchvision rounds an odd crop margin, and transformers floors it.
    crop_offset: Literal["round", "floor"] = "round"

    @property
    def nbytes(self) -> int:
        return 3 * self.size[0] * self.size[1]


@dataclass(frozen=True)
class Preprocessing:
    image: ImageSpec
    tokenize: Tokenize
    count_tokens: Callable[[str], int]  # before truncation, special tokens included
    context_length: int
    tokenize_pickles: bool = False  # so that a worker process can run it


@dataclass(frozen=True)
class LazyImages:
    """Pictures that a feature cache knows by id. Those that it holds are decoded only if it loses them."""

    ids: np.ndarray
    readers: Sequence[Callable[[], np.ndarray]]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | Sequence[int] | np.ndarray) -> "LazyImages":
        chosen = np.arange(len(self))[rows]
        return LazyImages(self.ids[chosen], [self.readers[row] for row in chosen])

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return np.stack([read() for read in self.readers])
