"""What a model needs done to its inputs: the one thing that `models` and `data` share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

Tokenize = Callable[[Sequence[str]], np.ndarray]
"""Captions to int64 token ids of shape [captions, context length], padded as the model expects."""

PixelRange = tuple[float, ...] | Literal["each", "full"] | None
"""As `model.pixel_range`. With None, a picture that a viewer shows nearly black is stretched."""

PIXEL_RANGE = "clipft_pixel_range"  # its name in a model's config, and in a PNG that `pack` converted
# Resizing a very thin picture by its short side would take gigabytes, nearly all cropped away.
_MAX_RESIZED_PIXELS = 2**24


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

    def remembering(self) -> "Preprocessing":
        """For a set that is kept in memory, whose captions then need to be tokenized only once."""
        known: dict[str, bytes] = {}

        def tokenize(captions: Sequence[str]) -> np.ndarray:
            if new := [caption for caption in dict.fromkeys(captions) if caption not in known]:
                known.update(zip(new, map(bytes, self.tokenize(new).astype(np.int32)), strict=True))
            rows = np.frombuffer(b"".join(map(known.__getitem__, captions)), np.int32)
            return rows.reshape(-1, self.context_length).astype(np.int64)

        return replace(self, tokenize=tokenize, tokenize_pickles=False)


class Crops(NamedTuple):
    """What the device is to cut from each picture's canvas."""

    boxes: Any  # [n, 2, 2]: the centre and half the size, with the canvas from -1 to 1; negative to flip
    size: tuple[int, int]
    interpolation: str

    def of(self, rows: slice | np.ndarray) -> "Crops":
        return self._replace(boxes=self.boxes[rows])


@dataclass(frozen=True)
class LazyImages:
    """Pictures that a cache knows by id. Those that it holds are decoded only if it loses them."""

    ids: np.ndarray
    places: np.ndarray
    read: Callable[[int], np.ndarray]  # the picture at one of those

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | list[int] | np.ndarray) -> "LazyImages":
        return LazyImages(self.ids[rows], self.places[rows], self.read)

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return np.stack([self.read(place) for place in self.places.tolist()])


def resized_view(image: Image.Image, spec: ImageSpec) -> Image.Image:
    height, width = spec.size
    resized = _resized_size(image.size, spec)
    left, top = _crop_start(resized[0], width, spec), _crop_start(resized[1], height, spec)
    if resized[0] * resized[1] > _MAX_RESIZED_PIXELS and min(left, top) >= 0:
        x, y = image.width / resized[0], image.height / resized[1]
        box = (left * x, top * y, min(image.width, (left + width) * x), min(image.height, (top + height) * y))
        return image.resize((width, height), pil_filter(spec), box)
    view = Image.new("RGB", (width, height), (spec.fill,) * 3)
    view.paste(image.resize(resized, pil_filter(spec)), (-left, -top))
    return view


def _resized_size(size: tuple[int, int], spec: ImageSpec) -> tuple[int, int]:
    width, height = size
    target_height, target_width = (spec.resize_to, spec.resize_to) if spec.resize_to else spec.size
    if spec.resize_mode == "squash":
        return target_width, target_height
    if spec.resize_mode == "shortest" and target_height == target_width:
        long_side = int(target_width * max(size) / min(size))
        return (target_width, long_side) if width <= height else (long_side, target_height)
    choose = min if spec.resize_mode == "shortest" else max
    ratio = choose(height / target_height, width / target_width)
    return max(1, round(width / ratio)), max(1, round(height / ratio))


def _crop_start(have: int, want: int, spec: ImageSpec) -> int:
    """Negative where the picture is padded."""
    if spec.crop_offset == "floor":
        return (have - want) // 2
    return round((have - want) / 2) if have >= want else -((want - have) // 2)


def pil_filter(spec: ImageSpec) -> Image.Resampling:
    return Image.Resampling[spec.interpolation.upper()]
