"""Chooses the one range of pixel values by which a set of scans becomes 8 bits."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from clipft.config.convert import replaced
from clipft.config.recipes import as_typed
from clipft.config.schema import Config
from clipft.data.images import is_deep, opened, own_range
from clipft.data.sample import BadSample, Sample
from clipft.data.stream.order import Collection, Dataset
from clipft.errors import DataError
from clipft.util.preprocessing import PIXEL_RANGE, PixelRange

_SEARCHED, _MEASURED = 64, 256  # pictures: to find a deep one, and then in all
_ALWAYS_SHALLOW = (".jpg", ".jpeg", ".webp", ".gif", ".bmp")


@dataclass
class _Measured:
    ranges: list[tuple[float, float]] = field(default_factory=list)  # of the deep pictures that are not blank
    packed: set[str] = field(default_factory=set)  # as JSON: the ranges by which `pack` converted others


def with_pixel_range(config: Config, train: Dataset, val: Dataset | None, inherited: PixelRange) -> Config:
    """The user's range, else the `inherited` one of the model, else that of the training pictures."""
    own, other, stated = _measure(train), _measure(val) if val else _Measured(), config.model.pixel_range
    packed = [_from_json(text) for text in sorted(own.packed | other.packed)]
    chosen = stated or inherited or next(iter(packed), None) or _common_range(own.ranges)
    if differing := [each for each in packed if each != chosen]:
        raise DataError(
            f"Some pictures were packed with {_override(differing[0])}, which is not the model's range.\n"
            f"Pack them again with {_override(chosen)}."
        )
    for what, ranges in (("training", own.ranges), ("validation", other.ranges)):
        if not stated and isinstance(chosen, tuple) and _loses_contrast(ranges, chosen):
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


def _from_json(text: str) -> PixelRange:
    value = json.loads(text)
    return tuple(value) if isinstance(value, list) else value


def _measure(dataset: Dataset) -> _Measured:
    found = _Measured()
    for number, sample in enumerate(_readable_samples(dataset)):
        if number == _SEARCHED and not (found.ranges or found.packed):
            break
        if sample.problem or sample.name.lower().endswith(_ALWAYS_SHALLOW):
            continue
        try:
            with opened(sample.picture.read()) as image:
                if is_deep(image) and (ends := own_range(image))[0] < ends[1]:
                    found.ranges.append(ends)
                elif PIXEL_RANGE in image.info:
                    found.packed.add(json.dumps(_from_json(image.info[PIXEL_RANGE])))
        except BadSample:
            continue  # it is named and counted when its turn comes
    return found


def _readable_samples(dataset: Dataset) -> Iterator[Sample]:
    """Of remote and compressed shards, only the first is fetched."""
    parts = [part for part in dataset.parts if not part.staged] or [dataset.parts[0].open_now()]
    yield from Collection(parts, dataset.labeller).typical_samples(_MEASURED)


def _common_range(ranges: Sequence[tuple[float, float]]) -> PixelRange:
    if not ranges:
        return None
    low, high = _hull(ranges)
    return "each" if _loses_contrast(ranges, (low, high)) else (low, high)


def _hull(ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Round numbers that hold all but the most extreme pictures, such as a satellite's clouds."""
    lows, highs = np.transpose(ranges)
    low, high = np.quantile(lows, 0.02, method="lower"), np.quantile(highs, 0.98, method="higher")
    digits = 1 - math.floor(math.log10(high - low))
    step = 10.0**-digits
    return round(math.floor(low / step) * step, digits), round(math.ceil(high / step) * step, digits)


def _loses_contrast(ranges: Sequence[tuple[float, float]], common: tuple[float, ...]) -> bool:
    """Many faint pictures, or a few that must be in other units: blank ones, or of 12 bits among 16."""
    if not ranges:
        return False
    levels = 255 * np.ptp(np.clip(ranges, common[0], common[1]), axis=1) / (common[1] - common[0])
    lows, highs = np.transpose(ranges)
    fills_its_bits = np.any([(highs > 0.9 * top) & (highs < top) for top in (2**8, 2**10, 2**12)], axis=0)
    is_other = (levels < 1) | ((levels < 20) & fills_its_bits & (abs(lows) < 0.1 * highs))
    return bool(np.mean(levels < 20) > 0.3 or np.mean(is_other) > 0.02)
