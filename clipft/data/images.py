"""Decodes image bytes to the upright RGB picture that a viewer shows."""

import contextlib
import functools
import io
import logging
import math
import struct
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from clipft.data.deep_pixels import (
    HOLD_ANY_BANDS,
    PREMULTIPLIED,
    is_opacity,
    is_shallow,
    to_eight_bits,
    unopened_tiff,
)
from clipft.data.sample import MAX_PIXELS, BadSample
from clipft.errors import first_line
from clipft.util.preprocessing import PixelRange

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "jp2"}
    | {"ppm", "pgm", "pbm", "heic", "heif"}
)
_ANY_EXTENSION = IMAGE_EXTENSIONS | {"dcm", "dicom", "ima"}  # in a shard, DICOM needs `data.image_key`
# Only decoders that start no other program: Pillow hands EPS to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")
HEIC_ADVICE = 'HEIC needs an extra; install it with: pip install "clipft[heic]"'
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_EVERY_PILLOWS = (1, 2, 3, 4, 5, 6, 7, 8, 32771, 32773, 32946)  # of TIFF's compressions
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0")
logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # it logs each file with many bands


def is_image_name(name: str) -> bool:
    _, dot, extension = name.rpartition(".")
    return bool(dot) and extension.lower() in _ANY_EXTENSION


@contextlib.contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """The image with only its header read. Whatever a decoder raises inside becomes `BadSample`."""
    # Other libraries change these globals, and every process must skip the same samples.
    before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = MAX_PIXELS // 2, False  # Pillow allows double
    try:
        with warnings.catch_warnings(action="ignore"), _open(data) as image:
            yield image
    except (BadSample, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise BadSample(f"the image is past the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:
        raise BadSample(f"the image is damaged: {first_line(error)}") from error
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = before


def upright_size(image: Image.Image) -> tuple[int, int]:
    width, height = image.size
    return (height, width) if orientation(image) >= 5 else (width, height)


def orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # these are turned as they are decoded
        return 1
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # a viewer shows a picture whose EXIF is damaged
        return 1
    return int(value) if value in _UPRIGHT else 1


def as_viewed(image: Image.Image, pixel_range: PixelRange = None) -> Image.Image:
    exif_orientation = orientation(image)
    return upright(to_rgb(image, pixel_range), exif_orientation)


def upright(image: Image.Image, exif_orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[exif_orientation]) if exif_orientation in _UPRIGHT else image


@functools.cache
def reads_heic() -> bool:
    try:
        import pillow_heif
    except ModuleNotFoundError:
        return False
    pillow_heif.register_heif_opener(thumbnails=False)
    return True


def _open(data: bytes) -> Image.Image:
    if not data:
        raise BadSample("the image file is empty")
    if is_dicom(data):
        return _open_dicom(data)
    if data.startswith(b"MM\0+"):  # Pillow misreads a big-endian BigTIFF's header
        return unopened_tiff(data)
    try:
        return _with_all_bits(Image.open(io.BytesIO(data), formats=_FORMATS), data)
    except (UnidentifiedImageError, KeyError):  # KeyError: this Pillow has no AVIF
        if data.startswith(_TIFF_STARTS):
            return unopened_tiff(data)
        if data[4:8] == b"ftyp" and not reads_heic():
            raise BadSample(HEIC_ADVICE) from None
        with contextlib.suppress(UnidentifiedImageError):
            if data[4:8] == b"ftyp":
                return _with_all_bits(Image.open(io.BytesIO(data), formats=["HEIF"]), data)
        raise BadSample(f"the file is not a readable image; it starts with {data[:12]!r}") from None


def is_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def _open_dicom(data: bytes) -> Image.Image:
    """The first frame, in the modality's own units, such as Hounsfield's."""
    try:
        from pydicom import dcmread, pixels
    except ModuleNotFoundError:
        raise BadSample('DICOM needs an extra; install it with: pip install "clipft[dicom]"') from None
    if "Rows" not in (scan := dcmread(io.BytesIO(data))):
        raise BadSample("the DICOM file holds no picture")
    Image._decompression_bomb_check((scan.Columns, scan.Rows))
    if not (decoder := pixels.get_decoder(scan.file_meta.TransferSyntaxUID)).is_available:
        raise BadSample(f"its compression, {decoder.UID.name}, needs a package: pip install python-gdcm")
    values, kind = pixels.pixel_array(scan, index=0), scan.PhotometricInterpretation
    if kind == "MONOCHROME1":  # in which a low value is white
        values = (-1 if scan.PixelRepresentation else 2**scan.BitsStored - 1) - values
    if kind == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, scan)[..., :3]
        values = values >> 8 if values.max() > 255 else values
    elif values.ndim == 3:
        values = values >> max(0, scan.BitsStored - 8)
    else:
        values = pixels.apply_modality_lut(values, scan)
    is_plain = values.ndim == 3 or values.dtype == np.uint8
    image: Any = Image.fromarray(values.astype(np.uint8 if is_plain else np.float32))
    image.format, image.white = "DICOM", math.inf  # its units have no white, so a viewer stretches it
    return image


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or (hasattr(image, "encoded") and not is_shallow(image))


def to_rgb(image: Image.Image, pixel_range: PixelRange = None) -> Image.Image:
    """Transparent areas become white. The EXIF orientation is not applied."""
    if is_deep(image) or hasattr(image, "encoded"):
        image = _to_eight_bits(image, pixel_range)
    image.load()
    is_any_band = image.format in HOLD_ANY_BANDS and image.mode in ("RGBA", "LA")
    if image.has_transparency_data and (not is_any_band or is_opacity(np.asarray(image), 255)):
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    """Pillow's own conversion clips one band at 255, and keeps only the high byte of several."""
    if pixel_range == "full" and hasattr(image, "encoded") and is_deep(image):
        if image.mode == "1":
            raise BadSample("this kind of TIFF needs a model.pixel_range other than full")
        return to_eight_bits(image, pixel_range) if image.mode.startswith(("I", "F")) else image
    result = to_eight_bits(image, pixel_range)
    tags = getattr(image, "tag_v2", {}) if hasattr(image, "encoded") else {}  # Pillow has not turned these
    return upright(result, tags.get(ExifTags.Base.Orientation, 1))


def _with_all_bits(image: Any, data: bytes) -> Image.Image:
    """Keeps the file at hand where Pillow would drop bits, scale them, or mistake their order or sign."""
    if tags := getattr(image, "tag_v2", None):
        if tags.get(ExifTags.Base.SamplesPerPixel, 1) > 1 == len(image.getbands()):
            return unopened_tiff(data)
        is_pillows = is_shallow(image) or image.mode.startswith(("I;16", "CMYK"))
        is_pillows &= tags.get(ExifTags.Base.Compression, 1) in _EVERY_PILLOWS
        if not is_pillows or PREMULTIPLIED in tags.get(ExifTags.Base.ExtraSamples, ()):
            image.encoded = data
    elif (white := _stated_white(image, data)) > 255:
        image.encoded, image.white = data, white
    return image


def _stated_white(image: Any, data: bytes) -> int:
    """The highest value that the file's header allows."""
    if image.format == "PNG" and image.mode in ("RGB", "RGBA", "LA"):
        return 2 ** data[24] - 1
    if image.format == "PPM" and image.mode in ("RGB", "I") and image.tile[0][0] != "raw":
        return image.tile[0][3][-1]
    if image.format == "JPEG2000":
        return 2 ** (data[data.index(b"\xff\x4f\xff\x51") + 42] % 128 + 1) - 1
    # With 10 bits, these two hold ordinary photographs.
    is_avif_12 = image.format == "AVIF" and data[data.find(b"av1C") + 6] & 0x20
    return 4095 if is_avif_12 or (image.format == "HEIF" and image.info["bit_depth"] == 12) else 255
