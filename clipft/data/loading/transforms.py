"""A picture as the model gets it: as in its library for evaluation, and faster for training."""

import math
import random

from PIL import Image

from clipft.data.images import as_viewed, orientation, to_rgb, upright
from clipft.data.loading.patches import as_patches
from clipft.util.preprocessing import ImageSpec
from clipft.util.resizing import pil_filter, resized_view

CROP_AREA = (0.9, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
_LEAST_ZOOMED_SIDE = 0.85

Box = tuple[int, int, int, int]  # left, top, right, bottom


def evaluation_view(image: Image.Image, spec: ImageSpec) -> Image.Image:
    return _fitted(as_viewed(image, spec.pixel_range), spec)


def _fitted(image: Image.Image, spec: ImageSpec) -> Image.Image:
    return as_patches(image, spec) if spec.patches else resized_view(image, spec)


def training_view(image: Image.Image, spec: ImageSpec, seed: int) -> Image.Image:
    """open_clip's random resized crop. A JPEG is decoded at the smallest scale that still fills the input.

    The crop does not depend on the orientation, so only the small result is rotated.
    """
    if spec.patches:
        rng = random.Random(seed)
        area = CROP_AREA[0] + (CROP_AREA[1] - CROP_AREA[0]) * rng.random()
        return as_patches(as_viewed(image, spec.pixel_range), spec, area, rng)
    exif_orientation = orientation(image)
    width, height = spec.size if exif_orientation >= 5 else spec.size[::-1]
    full_width, full_height = image.size
    left, top, right, bottom = crop_box(full_width, full_height, random.Random(seed))
    needed = math.ceil(full_width * width / (right - left)), math.ceil(full_height * height / (bottom - top))
    drafted = image.draft(None, needed)
    scale = drafted[1][2] / full_width if drafted else 1.0
    image = to_rgb(image, spec.pixel_range)
    box = (left * scale, top * scale, min(right * scale, image.width), min(bottom * scale, image.height))
    return upright(image.resize((width, height), pil_filter(spec), box, reducing_gap=2.0), exif_orientation)


def zoomed_view(image: Image.Image, spec: ImageSpec, seed: int, augment: str) -> Image.Image:
    """The evaluation view of a part of the picture, so a wide one is squashed or cut as it is in use."""
    rng = random.Random(seed)
    image.draft(None, (2 * spec.side, 2 * spec.side))
    image, share = as_viewed(image, spec.pixel_range), 1 - (1 - _LEAST_ZOOMED_SIDE) * rng.random()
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
