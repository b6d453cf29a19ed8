"""A model's config, tokenizer and processor files, as clipft trains it.

The model is loaded from these files and they go into every result, so plain transformers computes the same.
"""

import atexit
import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from clipft.errors import ConfigError
from clipft.models.backends.transformers.inputs import (
    PROCESSOR_FILES,
    image_spec,
    import_transformers,
    processor_settings,
    usable_positions,
)
from clipft.models.backends.transformers.towers import LEGACY_EOS, SIGLIPS, TUNED_TEXT
from clipft.models.position_embeddings import check_patches
from clipft.util.files import read_json
from clipft.util.hub import SMALL_FILES

CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"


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
