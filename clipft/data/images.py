"""Decodes image bytes to the upright RGB picture that a viewer shows."""

import contextlib
import functools
import io
import struct
import warnings
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from clipft.data.sample import MAX_PIXELS, BadSample
from clipft.errors import first_line

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "jp2"}
    | {"ppm", "pgm", "pbm", "heic", "heif"}
)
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


def is_image_name(name: str) -> bool:
    _, dot, extension = name.rpartition(".")
    return bool(dot) and extension.lower() in IMAGE_EXTENSIONS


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
    if image.format == "TIFF":  # Pillow rotates these itself
        return 1
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # a viewer shows a picture whose EXIF is damaged
        return 1
    return int(value) if value in _UPRIGHT else 1


def as_viewed(image: Image.Image) -> Image.Image:
    exif_orientation = orientation(image)
    return upright(to_rgb(image), exif_orientation)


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
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except (UnidentifiedImageError, KeyError):  # KeyError: this Pillow has no AVIF
        if data[4:8] == b"ftyp" and not reads_heic():
            raise BadSample(HEIC_ADVICE) from None
        with contextlib.suppress(UnidentifiedImageError):
            if data[4:8] == b"ftyp":
                return Image.open(io.BytesIO(data), formats=["HEIF"])
        raise BadSample(f"the file is not a readable image; it starts with {data[:12]!r}") from None


def to_rgb(image: Image.Image) -> Image.Image:
    """Transparent areas become white. The EXIF orientation is not applied."""
    image.load()
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit grey white and 0–1 floats black."""
    import numpy as np  # a third of a worker's memory, and only such pictures need it

    values = np.nan_to_num(np.asarray(image))
    brightest = float(values.max())
    scales = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((scale for scale in scales if brightest <= scale), brightest)
    grey = Image.fromarray((values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey
