"""What workers do with a picture: decode it for a batch, describe it for `inspect`, recode it for `pack`."""

import io
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from clipft.data.images import as_viewed, is_deep, opened, orientation, to_rgb, upright, upright_size
from clipft.data.sample import BadSample, Picture
from clipft.data.stream.pool import SharedRows
from clipft.data.stream.transforms import Canvas, HostCrop, is_plain_jpeg
from clipft.util.preprocessing import PIXEL_RANGE, ImageSpec, PixelRange
from clipft.util.units import MIB

JPEG_QUALITY = 95
DETAIL_SIDE, GREY_SIDE, COLOUR_SIDE = 32, 16, 4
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


def task_size(spec: ImageSpec) -> int:
    """The pictures that a worker decodes for one reply."""
    return max(1, min(64, 10 * MIB // spec.nbytes))


def image_id(data: bytes) -> int:
    """A picture's identity in every cache and batch: the `Sample.digest` of its bytes, cut to fit int64."""
    return xxhash.xxh3_64_intdigest(data, len(data)) >> 1


def decode_pictures(
    pictures: Sequence[Picture], canvas: Canvas, out: np.ndarray | SharedRows, crops: Sequence[HostCrop] = ()
) -> list[DecodedImage | str]:
    """Each picture on the canvas, or else its crop. A bad one gives a reason."""
    results: list[DecodedImage | str] = []
    for row, picture in enumerate(pictures):
        try:
            with opened(data := picture.read()) as image:
                size, is_left = upright_size(image), canvas.leaves_jpegs and is_plain_jpeg(image, data)
                view = (
                    None if is_left else crops[row].view(image, canvas.spec) if crops else canvas.view(image)
                )
                pixels = None if view is None else np.asarray(view)
        except BadSample as reason:
            results.append(str(reason))
            continue
        if pixels is not None:
            out[row] = pixels
        jpeg = bytearray(data) if is_left else None
        results.append(DecodedImage(image_id(data), xxhash.xxh3_64_intdigest(data) >> 1, *size, jpeg))
    return results


def describe(data: bytes) -> ImageInfo:
    """Decodes at the smallest scale, which is quick and still finds any damage."""
    with opened(data) as image:
        described = ImageInfo(image_id(data), *upright_size(image), image.format or "")
        image.draft(None, (1, 1))
        as_viewed(image)
        return described


def thumbnails(data: bytes) -> list[bytes]:
    """What copies are recognised by: the picture twice in float32 grey, and far more coarsely in RGB."""
    with opened(data) as image:
        exif_orientation, drafted = orientation(image), image.draft(None, (4 * GREY_SIDE, 4 * GREY_SIDE))
        box, rgb = drafted[1] if drafted else None, to_rgb(image)
        whole, sides = rgb.convert("F"), (DETAIL_SIDE, GREY_SIDE)
        greys = [whole.resize((side, side), Image.Resampling.BILINEAR, box, 8.0) for side in sides]
        colour = rgb.resize((COLOUR_SIDE, COLOUR_SIDE), Image.Resampling.BILINEAR, box, 16.0)
        return [upright(each, exif_orientation).tobytes() for each in (*greys, colour)]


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
        file, text, is_lossy = io.BytesIO(), PngInfo(), kind in _LOSSY and not is_deep(image)
        # A model that trains on the result must read the original files by the same range.
        converted_by = json.dumps(pixel_range) if is_deep(image) else image.info.get(PIXEL_RANGE, "null")
        if converted_by != "null":
            text.add_text(PIXEL_RANGE, converted_by)
        if is_lossy:
            view.save(file, "JPEG", quality=JPEG_QUALITY)
        else:
            view.save(file, "PNG", pnginfo=text)
        return RecodedImage("jpg" if is_lossy else "png", file.getvalue(), scale < 1, scale == 1)
