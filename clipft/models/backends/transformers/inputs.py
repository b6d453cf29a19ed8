"""A transformers model's inputs: its image processor's settings, and captions through its tokenizer."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from clipft.errors import ConfigError, require
from clipft.models.source import height_and_width
from clipft.util.preprocessing import ImageSpec
from clipft.util.resizing import resized_view

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"
_PIL_FILTERS: dict[int, Any] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def import_transformers() -> Any:
    return require("transformers", "transformers", "This model or format")


def pillow_processor(folder: Path, trust: bool = False) -> Any:
    """Training resizes with Pillow. The torchvision processor gives slightly different pixels."""
    library = import_transformers()
    pillow = {"use_fast": False} if library.__version__.startswith("4.") else {"backend": "pil"}
    return library.AutoImageProcessor.from_pretrained(folder, trust_remote_code=trust, **pillow)


def tokenize(tokenizer: Any, length: int, captions: Sequence[str]) -> np.ndarray:
    if not len(captions):
        return np.zeros((0, length), np.int64)
    # Always pad to full length. SigLIP attends to its padding, so the length changes the embedding.
    batch = tokenizer(list(captions), padding="max_length", truncation=True, max_length=length)
    return np.array(batch["input_ids"], np.int64)


def usable_positions(text_config: Any) -> int | None:
    """RoBERTa's positions start after its padding id."""
    if not (rows := getattr(text_config, "max_position_embeddings", None)):
        return None
    is_roberta = re.search("roberta|camembert|mpnet|altclip|xmod", text_config.model_type)
    return rows - (text_config.pad_token_id + 1 if is_roberta else 0)


def measured_spec(processor: Any) -> ImageSpec:
    """Processors normalise in many ways, which a black and a white picture reveal. A third checks it all."""
    spec = image_spec(json.loads(processor.to_json_string()), None)
    probe = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 12, 3), np.uint8)).resize(
        (480, 240)
    )
    pictures = [*(Image.new("RGB", probe.size, colour) for colour in ("black", "white")), probe]
    black, white, pixels = (
        processor(pictures, return_tensors="pt")["pixel_values"].movedim(1, -1).double().numpy()
    )
    low, span = black[0, 0], white[0, 0] - black[0, 0]
    ours = np.asarray(resized_view(probe, spec))
    if ours.shape != pixels.shape or np.abs(255 * (pixels - low) / span - ours).mean() > 1:
        raise ConfigError(f"clipft cannot resize and crop pictures as this {type(processor).__name__} does.")
    return replace(spec, mean=tuple((-low / span).round(6).tolist()), std=tuple((1 / span).round(6).tolist()))


def image_spec(settings: dict[str, Any], model_type: str | None) -> ImageSpec:
    is_siglip = model_type in ("siglip", "siglip2")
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
    if model_type == "siglip2":
        patches = settings.get("max_num_patches", 256), settings.get("patch_size", 16)
        return ImageSpec.of_patches(*patches, mean, std, _PIL_FILTERS.get(settings.get("resample", 2)))
    if "resize_mode" in settings:  # processors modelled on open_clip's, such as jina's
        return ImageSpec(height_and_width(size), mean, std, settings["resize_mode"], interpolation)
    if size.get("height") if isinstance(size, dict) else is_siglip or isinstance(size, list):
        size = height_and_width(size)
        crop = (
            height_and_width(settings["crop_size"])
            if settings.get("do_center_crop") and settings.get("crop_size")
            else size
        )
        if crop == size:
            return ImageSpec(size, mean, std, "squash", interpolation)
        return ImageSpec(crop, mean, std, "squash", interpolation, resize_to=size[0], crop_offset="floor")
    shortest = size["shortest_edge"] if isinstance(size, dict) else size
    crop = height_and_width(settings.get("crop_size") or shortest)
    return ImageSpec(crop, mean, std, "shortest", interpolation, resize_to=shortest, crop_offset="floor")


def processor_settings(folder: Path) -> dict[str, Any]:
    combined, separate = (folder / name for name in PROCESSOR_FILES)
    if combined.exists() and (nested := json.loads(combined.read_text()).get("image_processor")):
        return nested
    if not separate.exists():
        raise ConfigError(f"{folder} has no preprocessor_config.json. Save the model's processor there too.")
    return json.loads(separate.read_text())
