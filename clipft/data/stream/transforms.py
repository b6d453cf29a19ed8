"""A picture as the model gets it: as in its library for evaluation, and faster for training."""

import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from clipft.data.images import as_viewed, orientation, to_rgb, upright, upright_size
from clipft.util.hashing import scramble
from clipft.util.preprocessing import Crops, ImageSpec, pil_filter, resized_view

CROP_AREA = (0.9, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
CROP_DRAWS = 22  # random numbers: two for each of ten tries, and two for the place
LEAST_ZOOMED_SIDE = 0.85

Box = tuple[int, int, int, int]  # left, top, right, bottom
MOST_JPEG_PIXELS = 2**22  # a larger one is quicker on the host, which decodes it at a fraction of its size
_ENLARGED = 1.2  # so that a crop still has about as many pixels as the model takes
_SAMPLINGS = ((1, 1), (2, 1), (2, 2))  # 4:4:4, 4:2:2 and 4:2:0
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")  # within a scan, any but a restart


def evaluation_view(image: Image.Image, spec: ImageSpec) -> Image.Image:
    return _fitted(as_viewed(image, spec.pixel_range), spec)


def _fitted(image: Image.Image, spec: ImageSpec) -> Image.Image:
    return as_patches(image, spec) if spec.patches else resized_view(image, spec)


def training_view(image: Image.Image, spec: ImageSpec, seed: int, augment: bool | str = True) -> Image.Image:
    """As `data.augment` says. True is open_clip's random resized crop, whatever the orientation."""
    rng = random.Random(seed)
    if isinstance(augment, str):
        return _zoomed_view(image, spec, rng, augment)
    if spec.patches:
        area = CROP_AREA[0] + (CROP_AREA[1] - CROP_AREA[0]) * rng.random()
        return as_patches(as_viewed(image, spec.pixel_range), spec, area, rng)
    return resized_box(image, crop_box(*image.size, rng), spec.size, spec)


def resized_box(image: Image.Image, part: Box, size: tuple[int, int], spec: ImageSpec) -> Image.Image:
    """A JPEG is decoded at the smallest scale that still fills `size`, and only the result is rotated."""
    exif_orientation = orientation(image)
    width, height = size if exif_orientation >= 5 else size[::-1]
    (full_width, full_height), (left, top, right, bottom) = image.size, part
    needed = math.ceil(full_width * width / (right - left)), math.ceil(full_height * height / (bottom - top))
    drafted = image.draft(None, needed)
    scale = drafted[1][2] / full_width if drafted else 1.0
    image = to_rgb(image, spec.pixel_range)
    box = (left * scale, top * scale, min(right * scale, image.width), min(bottom * scale, image.height))
    return upright(image.resize((width, height), pil_filter(spec), box, reducing_gap=2.0), exif_orientation)


def _zoomed_view(image: Image.Image, spec: ImageSpec, rng: random.Random, augment: str) -> Image.Image:
    """The evaluation view of a part of the picture, so a wide one is squashed or cut as it is in use."""
    image.draft(None, (2 * spec.side, 2 * spec.side))
    image, share = as_viewed(image, spec.pixel_range), 1 - (1 - LEAST_ZOOMED_SIDE) * rng.random()
    across, down = (math.ceil(share * side) for side in image.size)
    left, top = int(rng.random() * (image.width - across + 1)), int(rng.random() * (image.height - down + 1))
    image = image.crop((left, top, left + across, top + down))
    if augment in ("mirror", "flip") and rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if augment == "flip" and rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return _fitted(image, spec)


def crop_box(width: int, height: int, rng: random.Random) -> Box:
    """torchvision's rule, using only `random()`, whose sequence is the same in every Python version."""
    for _ in range(10):
        area = width * height * (CROP_AREA[0] + (CROP_AREA[1] - CROP_AREA[0]) * rng.random())
        ratio = CROP_RATIO[0] * (CROP_RATIO[1] / CROP_RATIO[0]) ** rng.random()
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(rng.random() * (width - across + 1)), int(rng.random() * (height - down + 1))
            return left, top, left + across, top + down
    across, down = min(width, round(height * CROP_RATIO[1])), min(height, round(width / CROP_RATIO[0]))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def crop_boxes(sizes: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`crop_box` for a batch: each box's corner and its size, as [n, 2]. For one picture it is far slower."""
    rows, draws, width, height = np.arange(len(sizes)), draws.reshape(len(sizes), -1, 2), *sizes.T[..., None]
    area = width * height * (CROP_AREA[0] + (CROP_AREA[1] - CROP_AREA[0]) * draws[:, :-1, 0])
    ratio = CROP_RATIO[0] * (CROP_RATIO[1] / CROP_RATIO[0]) ** draws[:, :-1, 1]
    across, down = np.rint(np.sqrt(area * ratio)), np.rint(np.sqrt(area / ratio))
    fits = (across > 0) & (across <= width) & (down > 0) & (down <= height)
    first = fits.argmax(1)
    central = np.minimum(sizes, np.rint(np.hstack([height * CROP_RATIO[1], width / CROP_RATIO[0]])))
    is_found = fits[rows, first, None]
    sides = np.where(is_found, np.stack([across[rows, first], down[rows, first]], axis=1), central)
    corners = np.where(is_found, draws[rows, first + 1] * (sizes - sides + 1), (sizes - sides) // 2)
    return corners.astype(np.int64), sides.astype(np.int64)


def as_patches(
    image: Image.Image, spec: ImageSpec, area: float = 1.0, rng: random.Random | None = None
) -> Image.Image:
    """For NaFlex; see `ImageSpec`. With `rng`, a random crop of the same shape and this share of the area."""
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


@dataclass(frozen=True)
class Canvas:
    """A GPU cuts its own crops, from a canvas of one size that holds all that they reach.

    With no `augment`, it is the model's own input. Sizes are [n, 2] arrays of widths and heights.
    """

    spec: ImageSpec
    augment: bool | str
    leaves_jpegs: bool = False

    @staticmethod
    def suits(spec: ImageSpec) -> bool:
        """Not if the picture is padded or cut into patches, or needs a filter that torch lacks."""
        is_filled = spec.resize_mode in ("shortest", "squash") and (spec.resize_to or math.inf) >= max(
            spec.size
        )
        return is_filled and spec.interpolation in ("bicubic", "bilinear")

    @property
    def size(self) -> tuple[int, int]:
        height, width = (math.ceil(side * (_ENLARGED if self.augment else 1)) for side in self.spec.size)
        return height, width

    def margins(self, sizes: np.ndarray) -> np.ndarray:
        """The whole pixels on either side of each picture that no crop reaches."""
        if self.augment is True:
            reach = sizes[:, ::-1] * CROP_RATIO[1] / CROP_AREA[0]
        else:
            least = LEAST_ZOOMED_SIDE if self.augment else 1
            reach = least * self._viewed(sizes) + (1 - least) * sizes
        return np.maximum(0, (sizes - reach) // 2).astype(np.int64)

    def crops(self, sizes: np.ndarray, positions: Sequence[int], seed: int, epoch: int) -> Crops:
        """They follow the host's rules, with other random numbers."""
        counters = np.add.outer(CROP_DRAWS * np.array(positions), np.arange(CROP_DRAWS)).astype(np.uint64)
        draws = (scramble(counters, seed, "crop", epoch) >> np.uint64(11)) / 2**53
        if self.augment is True:
            corners, sides = crop_boxes(sizes, draws)
            shifts = corners + (sides - sizes) / 2
        else:
            share = 1 - (1 - LEAST_ZOOMED_SIDE) * draws[:, :1]
            shifts = (draws[:, 1:3] - 0.5) * (1 - share) * sizes
            may_flip = [self.augment in ("mirror", "flip"), self.augment == "flip"]
            sides = share * self._viewed(sizes) * np.where(may_flip & (draws[:, 3:5] < 0.5), -1, 1)
        reach = sizes - 2 * self.margins(sizes)
        boxes = np.stack([2 * shifts, sides], axis=1) / reach[:, None]
        return Crops(boxes.astype(np.float32), self.spec.size, self.spec.interpolation)

    def view(self, image: Image.Image) -> Image.Image:
        if not self.augment:
            return evaluation_view(image, self.spec)
        left, top = self.margins(np.array([upright_size(image)]))[0].tolist()
        left, top = (top, left) if orientation(image) >= 5 else (left, top)
        return resized_box(image, (left, top, image.width - left, image.height - top), self.size, self.spec)

    def _viewed(self, sizes: np.ndarray) -> np.ndarray:
        """The size of the part that the model's own transform keeps."""
        own = np.array(self.spec.size[::-1])
        scales = sizes / (self.spec.resize_to or own)
        return own * (scales if self.spec.resize_mode == "squash" else scales.min(1, keepdims=True))


def is_plain_jpeg(image: Any, data: bytes) -> bool:
    """Upright, of a usual kind, and with one whole scan. nvJPEG can pass over damage that Pillow names."""
    if image.format != "JPEG" or image.mode not in ("RGB", "L"):
        return False
    scan = image.fp.tell()  # Pillow stops reading where the scan begins
    first, *others = (tuple(layer[1:3]) for layer in image.layer)
    is_usual = first in _SAMPLINGS and set(others) <= {(1, 1)} and image.layer[0][0] == 1
    is_usual &= image.info.get("adobe_transform", 1) == 1 and "progressive" not in image.info
    end = _MARKER.search(data, scan)
    is_whole = end is not None and end[0] == b"\xff\xd9"
    return (
        is_usual and is_whole and image.width * image.height <= MOST_JPEG_PIXELS and orientation(image) == 1
    )
