"""Chooses the one range of pixel values by which a set of scans becomes 8 bits."""

import contextlib
import json
import math
from collections.abc import Sequence

import numpy as np

from clipft.config.convert import replaced
from clipft.config.recipes import as_typed
from clipft.config.schema import Config
from clipft.data.images import is_deep, opened, own_range
from clipft.data.sample import BadSample
from clipft.data.stream.order import Dataset
from clipft.errors import DataError
from clipft.util.preprocessing import PIXEL_RANGE, PixelRange

_SEARCHED, _MEASURED = 64, 256  # pictures: to find a deep one, and then in all
_ALWAYS_SHALLOW = (".jpg", ".jpeg", ".webp", ".gif", ".bmp")


def with_pixel_range(config: Config, train: Dataset, val: Dataset | None, inherited: PixelRange) -> Config:
    """The user's range, else the `inherited` one of the model, else that of the training pictures."""
    (own, packed), (other, more) = _measure(train), _measure(val) if val else ([], [])
    stated, packed = config.model.pixel_range, sorted(packed + more, key=json.dumps)
    chosen = stated or inherited or next(iter(packed), None)
    if own and not chosen:
        chosen = "each" if _loses_contrast(own, hull := _hull(own)) else hull
    if differing := [each for each in packed if each != chosen]:
        raise DataError(
            f"Some pictures were packed with {_override(differing[0])}, which is not the model's range.\n"
            f"Pack them again with {_override(chosen)}."
        )
    for what, ranges in (("training", own), ("validation", other)):
        if ranges and not stated and isinstance(chosen, tuple) and _loses_contrast(ranges, chosen):
            low, high = _hull(ranges)
            raise DataError(
                f"The {what} pictures run from {low:g} to {high:g}, and many would be nearly blank in the "
                f"model's range of {chosen[0]:g} to {chosen[1]:g}.\n"
                "Give a range with model.pixel_range=[LOW,HIGH], or stretch each picture by its own with "
                "model.pixel_range=each."
            )
    return replaced(config, {"model.pixel_range": chosen})


def describe_range(pixel_range: PixelRange) -> str:
    if isinstance(pixel_range, tuple):
        rule = f"{pixel_range[0]:g} is black, and {pixel_range[1]:g} is white"
    else:
        rule = "each picture is stretched by its own range"
    return f"Pixels of more than 8 bits: {rule} ({_override(pixel_range)})"


def _override(pixel_range: PixelRange) -> str:
    typed = [f"{end:.10g}" for end in pixel_range] if isinstance(pixel_range, tuple) else pixel_range
    return f"model.pixel_range={as_typed('', typed)}"


def _measure(dataset: Dataset) -> tuple[list[tuple[float, float]], list[PixelRange]]:
    """The ranges of the deep pictures that are not blank, and those by which `pack` converted others."""
    ranges, packed = list[tuple[float, float]](), list[PixelRange]()
    parts = [part for part in dataset.parts if not part.staged] or [dataset.parts[0].open()]
    for number, sample in enumerate(Dataset(parts, dataset.labeller).typical_samples(_MEASURED)):
        if number == _SEARCHED and not (ranges or packed):
            break
        if sample.problem or sample.name.lower().endswith(_ALWAYS_SHALLOW):
            continue
        # A bad picture is named and counted when its turn comes.
        with contextlib.suppress(BadSample), opened(sample.picture.read()) as image:
            if is_deep(image) and (ends := own_range(image))[0] < ends[1]:
                ranges.append(ends)
            elif PIXEL_RANGE in image.info:
                value = json.loads(image.info[PIXEL_RANGE])
                packed.append(tuple(value) if isinstance(value, list) else value)
    return ranges, packed


def _hull(ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Round numbers that hold all but the most extreme pictures, such as a satellite's clouds."""
    lows, highs = np.transpose(ranges)
    low, high = np.quantile(lows, 0.02, method="lower"), np.quantile(highs, 0.98, method="higher")
    digits = 1 - math.floor(math.log10(high - low))
    step = 10.0**-digits
    return round(math.floor(low / step) * step, digits), round(math.ceil(high / step) * step, digits)


def _loses_contrast(ranges: Sequence[tuple[float, float]], common: tuple[float, ...]) -> bool:
    """Many faint pictures, or a few that must be in other units: blank ones, or of 12 bits among 16."""
    levels = 255 * np.ptp(np.clip(ranges, common[0], common[1]), axis=1) / (common[1] - common[0])
    lows, highs = np.transpose(ranges)
    fills_its_bits = np.any([(highs > 0.9 * top) & (highs < top) for top in (2**8, 2**10, 2**12)], axis=0)
    is_other = (levels < 1) | ((levels < 20) & fills_its_bits & (abs(lows) < 0.1 * highs))
    return bool(np.mean(levels < 20) > 0.3 or np.mean(is_other) > 0.02)
