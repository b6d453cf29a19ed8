"""NaFlex: a picture keeps its shape, within a number of patches. `ImageSpec` describes the layout."""

import math
import random

import numpy as np
from PIL import Image

from clipft.util.preprocessing import ImageSpec
from clipft.util.resizing import pil_filter


def as_patches(
    image: Image.Image, spec: ImageSpec, area: float = 1.0, rng: random.Random | None = None
) -> Image.Image:
    """With `rng`, a random crop of the same shape and of this share of the area."""
    patch, (rows, columns) = spec.size[1], _grid(image.height, image.width, spec)
    across, down = (side * math.sqrt(area) for side in image.size)
    left, top = (rng.random() * spare if rng else 0 for spare in (image.width - across, image.height - down))
    box = left, top, min(image.width, left + across), min(image.height, top + down)
    image = image.resize((columns * patch, rows * patch), pil_filter(spec), box)
    column = np.zeros((spec.patches + 1, patch, patch, 3), np.uint8)
    cut = np.asarray(image).reshape(rows, patch, columns, patch, 3).swapaxes(1, 2)
    column[: rows * columns] = cut.reshape(-1, patch, patch, 3)
    column[-1].reshape(-1)[:4] = np.array([rows, columns], "<u2").view(np.uint8)
    return Image.fromarray(column.reshape(*spec.size, 3))


def as_picture(pixels: bytes, spec: ImageSpec) -> Image.Image:
    """What a worker has decoded, for a person to look at."""
    array, patch = np.frombuffer(pixels, np.uint8).reshape(*spec.size, 3), spec.size[1]
    if not spec.patches:
        return Image.fromarray(array)
    rows, columns = array[-patch].reshape(-1)[:4].view("<u2").tolist()
    cut = array[: rows * columns * patch].reshape(rows, columns, patch, patch, 3)
    return Image.fromarray(cut.swapaxes(1, 2).reshape(rows * patch, columns * patch, 3))


def _grid(height: int, width: int, spec: ImageSpec) -> tuple[int, int]:
    """The largest that fits. The bounds are those of the libraries' search, which decide its close calls."""

    def at(scale: float) -> tuple[int, int]:
        rows, columns = (max(1, math.ceil(side * scale / spec.size[1])) for side in (height, width))
        return rows, columns

    fits, too_large = 1e-6, 100.0
    while too_large - fits >= 1e-5:
        middle = (fits + too_large) / 2
        fits, too_large = (middle, too_large) if math.prod(at(middle)) <= spec.patches else (fits, middle)
    return at(fits)
