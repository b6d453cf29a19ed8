"""A model's config, tokenizer and processor files, as clipft trains it.

The model is loaded from these files and they go into every result, so plain transformers computes the same.
"""

import atexit
import contextlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from clipft.errors import ConfigError, require
from clipft.models.backends.transformers.towers import LEGACY_EOS, SIGLIPS, TUNED_TEXT
from clipft.models.position_embeddings import check_patches
from clipft.models.source import height_and_width
from clipft.util.files import read_json
from clipft.util.hub import SMALL_FILES
from clipft.util.preprocessing import ImageSpec, resized_view

CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"
_PIL_FILTERS: dict[int, Any] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def small_files(folder: Path) -> list[Path]:
    paths = (path for pattern in SMALL_FILES for path in folder.glob(pattern))
    # These two describe one set of weights, and would be wrong beside any other.
    return sorted(path for path in paths if not path.name.endswith((".index.json", "classifier.json")))


@contextlib.contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    yield (settings := read_json(path))
    path.write_text(json.dumps(settings, indent=2))


def adjusted(original: Path, image_size: int | None, context_length: int | None) -> Path:
    stamp = tuple((path, path.stat().st_mtime_ns, path.stat().st_size) for path in small_files(original))
    return _adjusted(stamp, image_size, context_length)


@cache
def _adjusted(stamp: tuple[tuple[Path, int, int], ...], image_size: int | None, length: int | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="clipft-model-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for path, _, _ in stamp:
        shutil.copyfile(path, folder / path.name)
    config = import_transformers().AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if not (hasattr(config, "text_config") and hasattr(config, "vision_config")):
        raise ValueError(f"a '{config.model_type}' model is no dual encoder of pictures and text")
    if config.model_type in SIGLIPS:
        _lower_case(folder)
    if config.model_type == "clip" and config.text_config.eos_token_id == LEGACY_EOS:
        _name_the_end_token(folder)
    if image_size:
        _set_image_size(folder, config, image_size)
    if length or config.model_type in TUNED_TEXT:
        _set_length(folder, config, length or config.text_config.max_position_embeddings)
    if config.model_type == "siglip2":
        # NaFlex's combined processor has fixed sizes, and only the tokenizer's settings override them.
        sizes = {
            k: v for k, v in processor_settings(folder).items() if k in ("max_num_patches", "patch_size")
        }
        with editing(folder / TOKENIZER_CONFIG) as options:
            options |= sizes | {"max_length": options["model_max_length"]}
    return folder


def _lower_case(folder: Path) -> None:
    """SigLIP 2 was trained on lower case, but its Gemma tokenizer ignores `do_lower_case`."""
    from tokenizers import Tokenizer, normalizers

    with editing(folder / TOKENIZER_CONFIG) as options:
        if not options.get("tokenizer_class", "").startswith("Gemma"):
            return
        if not (path := folder / "tokenizer.json").exists():
            import_transformers().AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(path))
        core = Tokenizer.from_file(str(path))
        core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [core.normalizer])])
        core.save(str(path), pretty=False)
        # The generic class, because Gemma's would rebuild its own normalizer when loaded.
        options |= {"tokenizer_class": "PreTrainedTokenizerFast", "padding_side": "right"}
    (folder / "tokenizer.model").unlink(missing_ok=True)


def _name_the_end_token(folder: Path) -> None:
    """With the legacy id transformers pools the highest token, which an added token would be."""
    tokenizer = import_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if tokenizer.eos_token_id not in (None, len(tokenizer) - 1):
        _set(folder, "text_config", eos_token_id=tokenizer.eos_token_id)


def _set_length(folder: Path, config: Any, length: int) -> None:
    with editing(folder / TOKENIZER_CONFIG) as options:
        options["model_max_length"] = length
        options |= {} if config.model_type in TUNED_TEXT else {"context_length": length, "max_length": length}
    if "processing_kwargs" in read_json(path := folder / "sentence_bert_config.json"):
        with editing(path) as settings:
            settings["processing_kwargs"].setdefault("text", {})["max_length"] = length
    lacking = length - (usable_positions(config.text_config) or length)
    if lacking > 0 or (lacking and config.model_type in TUNED_TEXT):
        _set(
            folder,
            "text_config",
            max_position_embeddings=config.text_config.max_position_embeddings + lacking,
        )


def _set_image_size(folder: Path, config: Any, side: int) -> None:
    vision, processor = config.vision_config, processor_settings(folder)
    patch = getattr(vision, "patch_size", None)
    if not isinstance(patch, int):
        raise ConfigError(
            f"model.image_size needs an image tower of patches, and {vision.model_type} is none."
        )
    if side != getattr(vision, "image_size", None):
        check_patches(side, patch)
    if config.model_type == "siglip2":
        processor["max_num_patches"] = (side // patch) ** 2
    else:
        _set(folder, "vision_config", image_size=side)
        factor = side / image_spec(processor, config.model_type).side
        for name in {"size", "crop_size"} & processor.keys():
            processor[name] = _scaled(processor[name], factor)
        processor.setdefault("size", side)
    combined, separate = (folder / name for name in PROCESSOR_FILES)
    if "image_processor" in read_json(combined):
        with editing(combined) as settings:
            settings["image_processor"] = processor
    separate.write_text(json.dumps(processor, indent=2))


def _scaled(size: Any, factor: float) -> Any:
    if isinstance(size, dict):
        return {name: _scaled(value, factor) for name, value in size.items()}
    return (
        [_scaled(value, factor) for value in size]
        if isinstance(size, list)
        else size and round(size * factor)
    )


def _set(folder: Path, tower: str, **values: int) -> None:
    with editing(folder / CONFIG) as settings:
        settings[tower] = (settings.get(tower) or {}) | values
        if settings.get(f"{tower}_dict"):  # in older configs, this one wins
            settings[f"{tower}_dict"] |= values


def import_transformers() -> Any:
    logging.getLogger("transformers.configuration_utils").addFilter(_is_not_about_unused_ids)
    return require("transformers", "transformers", "This model or format")


def _is_not_about_unused_ids(record: logging.LogRecord) -> bool:
    """SigLIP's configs inherit CLIP's special ids, which lie outside its vocabulary and are never read."""
    return "an integer within the vocabulary" not in record.getMessage()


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
