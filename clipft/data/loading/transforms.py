"""Resizes a picture for the model: as its library does for evaluation, and faster for training."""

import math
import random

from PIL import Image

from clipft.data.images import as_viewed, orientation, to_rgb, upright
from clipft.data.loading.patches import as_patches
from clipft.util.preprocessing import ImageSpec

CROP_AREA = (0.9, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
# Resizing a very thin picture by its short side would take gigabytes, nearly all cropped away.
_MAX_RESIZED_PIXELS = 2**24

Box = tuple[int, int, int, int]  # left, top, right, bottom


def evaluation_view(image: Image.Image, spec: ImageSpec) -> Image.Image:
    image = as_viewed(image)
    if spec.patches:
        return as_patches(image, spec)
    height, width = spec.size
    resized = _resized_size(image.size, spec)
    left, top = _crop_start(resized[0], width, spec), _crop_start(resized[1], height, spec)
    if resized[0] * resized[1] > _MAX_RESIZED_PIXELS and min(left, top) >= 0:
        x, y = image.width / resized[0], image.height / resized[1]
        box = (left * x, top * y, min(image.width, (left + width) * x), min(image.height, (top + height) * y))
        return image.resize((width, height), _filter(spec), box)
    view = Image.new("RGB", (width, height), (spec.fill,) * 3)
    view.paste(image.resize(resized, _filter(spec)), (-left, -top))
    return view


def training_view(image: Image.Image, spec: ImageSpec, seed: int) -> Image.Image:
    """open_clip's random resized crop. A JPEG is decoded at the smallest scale that still fills the input.

    The crop does not depend on the orientation, so only the small result is rotated.
    """
    if spec.patches:
        rng = random.Random(seed)
        return as_patches(
            as_viewed(image), spec, CROP_AREA[0] + (CROP_AREA[1] - CROP_AREA[0]) * rng.random(), rng
        )
    exif_orientation = orientation(image)
    width, height = spec.size if exif_orientation >= 5 else spec.size[::-1]
    full_width, full_height = image.size
    left, top, right, bottom = crop_box(full_width, full_height, random.Random(seed))
    needed = math.ceil(full_width * width / (right - left)), math.ceil(full_height * height / (bottom - top))
    drafted = image.draft(None, needed)
    scale = drafted[1][2] / full_width if drafted else 1.0
    image = to_rgb(image)
    box = (left * scale, top * scale, min(right * scale, image.width), min(bottom * scale, image.height))
    return upright(image.resize((width, height), _filter(spec), box, reducing_gap=2.0), exif_orientation)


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


def _filter(spec: ImageSpec) -> Image.Resampling:
    return Image.Resampling[spec.interpolation.upper()]
