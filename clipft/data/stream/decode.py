"""What workers do with a picture: decode it for a batch, describe it for `inspect`, recode it for `pack`."""

import io
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from clipft.data.images import as_viewed, is_deep, opened, orientation, upright_size
from clipft.data.sample import BadSample, Picture
from clipft.data.stream.pool import SharedRows
from clipft.data.stream.transforms import Canvas, is_plain_jpeg, training_view
from clipft.util.preprocessing import PIXEL_RANGE, PixelRange

JPEG_QUALITY = 95
Crop = tuple[int, bool | str]  # a seed, and `data.augment`
_KEPT = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png"}
_LOSSY = ("JPEG", "MPO", "WEBP", "AVIF", "HEIF", "JPEG2000")


class DecodedImage(NamedTuple):
    image_id: int
    patch_seed: int = 0
    width: int = 0  # of the upright picture
    height: int = 0
    jpeg: bytearray | None = None  # if it is left for the device to decode


class ImageInfo(NamedTuple):
    image_id: int
    width: int
    height: int
    format: str


class RecodedImage(NamedTuple):
    extension: str
    data: bytes
    shrunk: bool = False
    converted: bool = False


def image_id(data: bytes) -> int:
    """A picture's identity in every cache and batch: the `Sample.digest` of its bytes, cut to fit int64."""
    return xxhash.xxh3_64_intdigest(data, len(data)) >> 1


def decode_pictures(
    pictures: Sequence[Picture], canvas: Canvas, out: np.ndarray | SharedRows, crops: Sequence[Crop] = ()
) -> list[DecodedImage | str]:
    """Each picture on the canvas, or else its crop. A bad one gives a reason."""
    results: list[DecodedImage | str] = []
    for row, picture in enumerate(pictures):
        try:
            with opened(data := picture.read()) as image:
                size, is_left = upright_size(image), canvas.leaves_jpegs and is_plain_jpeg(image, data)
                if not is_left:
                    view = training_view(image, canvas.spec, *crops[row]) if crops else canvas.view(image)
        except BadSample as reason:
            results.append(str(reason))
            continue
        if not is_left:
            out[row] = np.asarray(view)
        jpeg = bytearray(data) if is_left else None
        results.append(DecodedImage(image_id(data), xxhash.xxh3_64_intdigest(data) >> 1, *size, jpeg))
    return results


def work_on(pictures: Sequence[Picture | str], work: Callable[[bytes], Any]) -> list[Any]:
    """A string, among the pictures or the results, is the reason for a skip."""
    results = []
    for picture in pictures:
        try:
            results.append(picture if isinstance(picture, str) else work(picture.read()))
        except BadSample as reason:
            results.append(str(reason))
    return results


def describe(data: bytes) -> ImageInfo:
    """Decodes at the smallest scale, which is quick and still finds any damage."""
    with opened(data) as image:
        described = ImageInfo(image_id(data), *upright_size(image), image.format or "")
        image.draft(None, (1, 1))
        as_viewed(image)
        return described


def recode(data: bytes, max_side: int | None, pixel_range: PixelRange = None) -> RecodedImage:
    """An upright RGB JPEG or PNG, which every webdataset reader shows correctly.

    An image that needs no change keeps its bytes, but is still decoded to find damage.
    """
    with opened(data) as image:
        kind, size = image.format or "", upright_size(image)
        scale = min(1.0, max_side / max(size)) if max_side else 1.0
        plain = image.mode in ("RGB", "L", "P", "1") and not (image.has_transparency_data or is_deep(image))
        if scale == 1 and kind in _KEPT and plain and orientation(image) == 1:
            image.draft(None, (1, 1))
            image.load()
            return RecodedImage(_KEPT[kind], data)
        image.draft(None, (max(1, int(2 * scale * image.width)), max(1, int(2 * scale * image.height))))
        target = (max(1, round(size[0] * scale)), max(1, round(size[1] * scale)))
        view = as_viewed(image, pixel_range).resize(target, Image.Resampling.LANCZOS)
        view.info.clear()  # its profile and its EXIF describe the old pixels
        file, text = io.BytesIO(), PngInfo()
        if kind in _LOSSY and not is_deep(image):
            view.save(file, "JPEG", quality=JPEG_QUALITY)
            return RecodedImage("jpg", file.getvalue(), scale < 1, scale == 1)
        # A model that trains on the result must read the original files by the same range.
        converted_by = json.dumps(pixel_range) if is_deep(image) else image.info.get(PIXEL_RANGE, "null")
        if converted_by != "null":
            text.add_text(PIXEL_RANGE, converted_by)
        view.save(file, "PNG", pnginfo=text)
        return RecodedImage("png", file.getvalue(), scale < 1, scale == 1)
