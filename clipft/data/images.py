"""Decodes image bytes to the upright RGB picture that a viewer shows. Deeper pixels become 8 bits."""

import contextlib
import functools
import io
import logging
import math
import re
import struct
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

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
HOLD_ANY_BANDS = ("TIFF", "JPEG2000")  # and libraries mark any last one as opacity
PREMULTIPLIED = 1  # among TIFF's kinds of extra band
_WHITE_IS_ZERO, _RGB, _PALETTE, _PLANAR, _NO_DATA = 0, 2, 3, 2, 42113  # the last is GDAL's tag
_OUTLIERS = 0.001  # of a picture's pixels at each end, such as a sensor's hot ones
_MOST_MEASURED, _MOST_FILLERS = 1_000_000, 2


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


def is_shallow(image: Image.Image) -> bool:
    """Whether it is a TIFF of 8 bits or fewer, with no sign."""
    tags = _tags(image)
    return (
        bool(tags)
        and max(tags.get(Tag.BitsPerSample, (1,))) <= 8
        and tags.get(Tag.SampleFormat, (1,))[0] == 1
    )


def is_opacity(values: np.ndarray, opaque: float) -> bool:
    """Of the last band. Opacity hides some pixels, and shows most others whole. Infrared lies in between."""
    if not (shown := np.count_nonzero(band := values[..., -1])):
        return bool((values == values[:1, :1]).all())  # a blank canvas, and not a tile of water
    return bool(shown < band.size and 2 * np.count_nonzero(band >= opaque) > shown)


def to_eight_bits(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    is_full = pixel_range == "full" and not is_shallow(image)
    values, opacity = _one_band(image) if is_full else _values(image)
    low, high = _ends(image, values, pixel_range)
    with np.errstate(all="ignore"):
        scaled = (values - np.float32(low) if low else values) * np.float32(255 / (high - low or 1))
    levels = np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)
    if _tags(image).get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO and not is_full:
        levels = 255 - levels
    result = Image.fromarray(levels)
    if opacity is None:
        return result
    mode = result.mode + ("a" if PREMULTIPLIED in _tags(image).get(Tag.ExtraSamples, ()) else "A")
    return Image.merge(mode, (*result.split(), Image.fromarray(opacity))).convert(mode.upper())


def _ends(image: Image.Image, values: np.ndarray, pixel_range: PixelRange) -> tuple[float, ...]:
    """The values of black and of white."""
    white = getattr(image, "white", 0)
    if is_shallow(image):
        return 0, 255 if values.ndim == 3 else 2 ** _tags(image).get(Tag.BitsPerSample, (1,))[0] - 1
    if pixel_range == "full":
        return 0.0, _viewers_white(np.nan_to_num(values))
    if pixel_range == "each":
        return own_range(image)
    if pixel_range:
        # A range far past what a grey PGM or JPEG 2000 can hold is in 16-bit units, as Pillow gives them.
        was_scaled = white in (2**10 - 1, 2**12 - 1) and values.ndim == 2 and pixel_range[1] > 4 * (white + 1)
        return tuple(end * white / 65535 for end in pixel_range) if was_scaled else pixel_range
    least, most = own_range(image)  # as a viewer shows it, unless that would be nearly black
    white = white or _viewers_white(np.array(most, values.dtype))
    return (least, most) if least < most and (least < -most / 10 or most < white / 4) else (0.0, white)


def own_range(image: Image.Image) -> tuple[float, float]:
    """Without a few outliers, and without a value like -9999 that only fills the gaps."""
    flat = _values(image)[0].ravel()
    flat = flat[:: len(flat) // _MOST_MEASURED // 6 * 6 + 1].astype(np.float64)  # a step that meets each band
    flat = flat[np.isfinite(flat) & (flat != float(_tags(image).get(_NO_DATA, "nan")))]
    if not len(flat):
        return 0.0, 0.0
    inner = flat
    for _ in range(_MOST_FILLERS):
        inner = inner[(inner > inner.min()) & (inner < inner.max())]
        if not (len(inner) and (span := np.ptp(inner))):
            break
        flat = flat[(flat >= inner.min() - 2 * span) & (flat <= inner.max() + 2 * span)]
    low, high = np.quantile(flat, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    return (float(low), float(high)) if low < high else (float(flat.min()), float(flat.max()))


def unopened_tiff(data: bytes) -> Image.Image:
    """A stand-in for a TIFF whose bands or whose type of number Pillow has no mode for."""
    is_big = b"+" in data[2:4]  # Pillow sees that only in a little-endian header
    tags = TiffImagePlugin.ImageFileDirectory_v2(b"II+\0" + data[4:16] if is_big else data[:8], data[:2])
    (file := io.BytesIO(data)).seek(tags.next)
    tags.load(file)
    size = (tags[Tag.ImageWidth], tags[Tag.ImageLength])[:: -1 if tags.get(Tag.Orientation, 1) >= 5 else 1]
    Image._decompression_bomb_check(size)
    _colour_bands(tags)
    image: Any = Image.new("1", size)
    image.format, image.tag_v2, image.encoded = "TIFF", tags, data
    return image


def _colour_bands(tags: Mapping[int, Any]) -> int:
    bands = tags.get(Tag.SamplesPerPixel, 1)
    if bands in (1, 3) or (bands == 4 and tags.get(Tag.PhotometricInterpretation) == _RGB):
        return min(bands, 3)
    raise BadSample(f"the image has {bands} bands; save one of them, or three as red, green and blue")


def _values(image: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The colours, and the opacity in 8 bits if there is any. They are decoded once."""
    if not hasattr(image, "decoded"):
        image.decoded = _all_bands(image) if hasattr(image, "encoded") else _one_band(image)
    return image.decoded


def _one_band(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    values = np.asarray(image)
    if "transparency" not in image.info:
        return values, None
    return values, np.where(values == image.info["transparency"], 0, 255).astype(np.uint8)


def _all_bands(image: Any) -> tuple[np.ndarray, np.ndarray | None]:
    values, tags = np.atleast_3d(_decoded(image)), _tags(image)
    if tags.get(Tag.SamplesPerPixel, 1) > 1 and tags.get(Tag.PlanarConfiguration) == _PLANAR:
        values = np.moveaxis(values, 0, 2)
    if tags.get(Tag.PhotometricInterpretation) == _PALETTE:
        return (np.reshape(tags[Tag.ColorMap], (3, -1)).T >> 8)[values[..., 0].astype(int)], None
    colours, last = values[..., 0] if values.shape[2] < 3 else values[..., :3], values[..., -1]
    has_alpha = any(tags.get(Tag.ExtraSamples, ())) if tags else values.shape[2] in (2, 4)
    opaque = getattr(image, "white", np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1)
    if not has_alpha or (image.format in HOLD_ANY_BANDS and not is_opacity(values, opaque)):
        return colours, None
    return colours, (last * (255 / opaque)).round().clip(0, 255).astype(np.uint8)


def _decoded(image: Any) -> np.ndarray:
    """In the file's own units."""
    if image.format == "PPM":
        codec, _, start, _ = image.tile[0]
        shape, data = (image.height, image.width, len(image.getbands())), image.encoded[start:]
        is_text = codec == "ppm_plain"
        values = (
            np.array(re.sub(rb"#.*", b"", data).split(), "u2")
            if is_text
            else np.frombuffer(data, ">u2", len(data) // 2)
        )
        return values[: math.prod(shape)].reshape(shape)
    if image.format == "HEIF":
        import pillow_heif

        return np.array(pillow_heif.open_heif(image.encoded, convert_hdr_to_8bit=False, hdr_to_16bit=False))
    import imagecodecs

    if image.format == "TIFF":
        _colour_bands(image.tag_v2)
    return getattr(imagecodecs, f"{image.format.lower().replace('2000', '2k')}_decode")(image.encoded)


def _tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})


def _viewers_white(values: np.ndarray) -> float:
    brightest = float(values.max())
    scales = (65535,) if values.dtype.kind == "u" and values.itemsize == 2 else (1, 255, 65535)
    return next((scale for scale in scales if brightest <= scale), brightest)
