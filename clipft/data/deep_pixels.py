"""Pixels of more than 8 bits, as in scans and satellite tiles, and how a range of them becomes 8 bits."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from clipft.data.sample import BadSample
from clipft.util.preprocessing import PixelRange

_WHITE_IS_ZERO, _RGB, _PLANAR, _NO_DATA = 0, 2, 2, 42113  # the last is GDAL's tag
_OUTLIERS = 0.001  # of a picture's pixels at each end, such as a sensor's hot ones
_MOST_MEASURED, _MOST_FILLERS = 1_000_000, 2


def to_eight_bits(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    values, opacity = _one_band(image) if pixel_range == "full" else _values(image)
    if pixel_range == "full":
        values = np.nan_to_num(values)
        low, high = 0.0, _viewers_white(values)
    elif pixel_range == "each":
        low, high = own_range(image)
    elif pixel_range:
        low, high = pixel_range
    else:  # as a viewer shows it, unless that would be nearly black
        least, most = own_range(image)
        low, high = 0.0, _viewers_white(np.array(most, values.dtype))
        if least < most and (least < -most / 10 or most < high / 4):
            low, high = least, most
    with np.errstate(all="ignore"):
        scaled = (values - np.float32(low) if low else values) * np.float32(255 / (high - low or 1))
    levels = np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)
    if _tags(image).get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO and pixel_range != "full":
        levels = 255 - levels
    result = Image.fromarray(levels)
    if opacity is not None:
        result.putalpha(Image.fromarray(opacity))
    return result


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
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if data[2] == 43 else 8])  # 43 is BigTIFF
    (file := io.BytesIO(data)).seek(tags.next)
    tags.load(file)
    size = tags[Tag.ImageWidth], tags[Tag.ImageLength]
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
    import imagecodecs

    if image.format == "PNG":
        values = imagecodecs.png_decode(image.encoded)
        bands, has_alpha = 1 if values.shape[2] < 3 else 3, values.shape[2] in (2, 4)
    else:
        tags = _tags(image)
        bands, has_alpha = _colour_bands(tags), any(tags.get(TiffImagePlugin.EXTRASAMPLES, ()))
        values = np.atleast_3d(imagecodecs.tiff_decode(image.encoded))
        if bands > 1 and tags.get(Tag.PlanarConfiguration) == _PLANAR:
            values = np.moveaxis(values, 0, 2)
    opaque = np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1
    if image.format == "TIFF":  # libraries mark any fourth band as opacity, and infrared is nowhere opaque
        has_alpha = has_alpha and values[..., -1].max() >= opaque
    opacity = (values[..., -1] * (255 / opaque)).round().clip(0, 255).astype(np.uint8) if has_alpha else None
    return values[..., 0] if bands == 1 else values[..., :3], opacity


def _tags(image: Image.Image) -> Mapping[int, Any]:
    return getattr(image, "tag_v2", {})


def _viewers_white(values: np.ndarray) -> float:
    brightest = float(values.max())
    scales = (65535,) if values.dtype.kind == "u" and values.itemsize == 2 else (1, 255, 65535)
    return next((scale for scale in scales if brightest <= scale), brightest)
