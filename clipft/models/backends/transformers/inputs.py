"""A transformers model's inputs: its image processor's settings, and captions through its tokenizer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from clipft.errors import ConfigError
from clipft.models.source import height_and_width
from clipft.util.preprocessing import ImageSpec

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_PIL_FILTERS: dict[int, Any] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def tokenize(tokenizer: Any, length: int, captions: Sequence[str]) -> np.ndarray:
    if not len(captions):
        return np.zeros((0, length), np.int64)
    # Always pad to full length. SigLIP attends to its padding, so the length changes the embedding.
    batch = tokenizer(list(captions), padding="max_length", truncation=True, max_length=length)
    return np.array(batch["input_ids"], np.int64)


def image_spec(folder: Path, model_type: str | None) -> ImageSpec:
    settings = _processor_settings(folder)
    is_siglip = model_type == "siglip"
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mean, std = ((0.5,) * 3, (0.5,) * 3) if is_siglip else (CLIP_MEAN, CLIP_STD)
    if settings.get("do_normalize", True):
        mean = tuple(settings.get("image_mean") or settings.get("mean") or mean)
        std = tuple(settings.get("image_std") or settings.get("std") or std)
    else:
        mean, std = (0.0,) * 3, (1.0,) * 3
    size = settings.get("size", 224)
    interpolation = settings.get("interpolation") or _PIL_FILTERS.get(settings.get("resample", 3), "bicubic")
    if "resize_mode" in settings:  # processors modelled on open_clip's, such as jina's
        return ImageSpec(height_and_width(size), mean, std, settings["resize_mode"], interpolation)
    if size.get("height") if isinstance(size, dict) else is_siglip:
        return ImageSpec(height_and_width(size), mean, std, "squash", interpolation)
    shortest = size["shortest_edge"] if isinstance(size, dict) else size
    crop = height_and_width(settings.get("crop_size") or shortest)
    return ImageSpec(crop, mean, std, "shortest", interpolation, resize_to=shortest, crop_offset="floor")


def _processor_settings(folder: Path) -> dict[str, Any]:
    combined, separate = folder / "processor_config.json", folder / "preprocessor_config.json"
    if combined.exists() and (nested := json.loads(combined.read_text()).get("image_processor")):
        return nested
    if not separate.exists():
        raise ConfigError(f"{folder} has no preprocessor_config.json. Save the model's processor there too.")
    return json.loads(separate.read_text())
