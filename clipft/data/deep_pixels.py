"""Pixels of more than 8 bits, as in scans and satellite tiles, and how a range of them becomes 8 bits."""

import io
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from clipft.data.sample import BadSample
from clipft.util.preprocessing import PixelRange

HOLD_ANY_BANDS = ("TIFF", "JPEG2000")  # and libraries mark any last one as opacity
PREMULTIPLIED = 1  # among TIFF's kinds of extra band
_WHITE_IS_ZERO, _RGB, _PALETTE, _PLANAR, _NO_DATA = 0, 2, 3, 2, 42113  # the last is GDAL's tag
_OUTLIERS = 0.001  # of a picture's pixels at each end, such as a sensor's hot ones
_MOST_MEASURED, _MOST_FILLERS = 1_000_000, 2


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
