"""What a model needs done to its inputs: the one thing that `models` and `data` share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Tokenize = Callable[[Sequence[str]], np.ndarray]
"""Captions to int64 token ids of shape [captions, context length], padded as the model expects."""

PixelRange = tuple[float, ...] | Literal["each", "full"] | None
"""As `model.pixel_range`. With None, a picture that a viewer shows nearly black is stretched."""

PIXEL_RANGE = "clipft_pixel_range"  # its name in a model's config, and in a PNG that `pack` converted


@dataclass(frozen=True)
class ImageSpec:
    """A model's evaluation transform. Workers apply all of it but `mean` and `std`.

    `shortest` resizes until the picture covers `resize_to` (default `size`) and crops the centre;
    `longest` resizes until it fits and pads with `fill`; `squash` ignores the aspect ratio.

    `patches` is NaFlex, in which a picture keeps its shape. So that all pictures still have one `size`, it is
    a column of square patches, row by row, and the bytes of one more patch start with the grid's shape.
    """

    size: tuple[int, int]  # height, width
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize_mode: Literal["shortest", "longest", "squash", "patches"] = "shortest"
    interpolation: Literal["bicubic", "bilinear", "lanczos", "nearest"] = "bicubic"
    resize_to: int | None = None
    fill: int = 0
    # torchvision rounds an odd crop margin, and transformers floors it.
    crop_offset: Literal["round", "floor"] = "round"
    pixel_range: PixelRange = None

    @classmethod
    def of_patches(
        cls, count: int, patch: int, mean: tuple[float, ...], std: tuple[float, ...], interpolation: Any
    ) -> "ImageSpec":
        return cls(((count + 1) * patch, patch), mean, std, "patches", interpolation)

    @property
    def patches(self) -> int:
        """The most that a picture is cut into, or 0 if it is not cut."""
        return self.size[0] // self.size[1] - 1 if self.resize_mode == "patches" else 0

    @property
    def side(self) -> int:
        """Of a square picture."""
        return math.isqrt(self.patches) * self.size[1] or min(self.size)

    def grids(self, pictures: np.ndarray) -> np.ndarray:
        """The rows and columns of each picture's patches. A made-up picture uses all the patches."""
        last = np.ascontiguousarray(pictures[:, -self.size[1]]).reshape(len(pictures), -1)
        grids = last[:, :4].copy().view("<u2").astype(np.int64)
        is_valid = (grids.prod(1) > 0) & (grids.prod(1) <= self.patches)
        return np.where(is_valid[:, None], grids, math.isqrt(self.patches))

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
