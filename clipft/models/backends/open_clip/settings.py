"""Changes to the contents of an `open_clip_config.json`: a weights file's preprocessing, and other sizes."""

import re
from pathlib import Path
from typing import Any

import open_clip
import timm
from open_clip.transform import PreprocessCfg, merge_preprocess_dict

from clipft.errors import ConfigError
from clipft.util.files import read_json
from clipft.util.torchscript import is_torchscript

CONFIG_FILE = "open_clip_config.json"
_UNSUPPORTED = {
    "clap": "embeds sound, and not pictures",
    "genlap": "describes sound, and has no embeddings to contrast",
    "genlip": "only writes captions, and has no embeddings to contrast",
    "mammut": "has one text tower for both embedding and captioning, which clipft cannot run in chunks",
}


def refuse_unsupported(name: str, model: dict[str, Any]) -> None:
    traits = open_clip.traits_from_config(model)
    if traits.family.value not in ("clip", "coca"):
        raise ConfigError(f"{name} {_UNSUPPORTED.get(traits.family.value, 'is not a two-tower model')}.")
    if traits.variable_text:
        raise ConfigError(f"{name} takes captions of any length, and clipft pads them to one.")


def is_naflex(model: dict[str, Any]) -> bool:
    return "multimodal_cfg" not in model and "naflex" in (model["vision_cfg"].get("timm_model_name") or "")


def tag_of_file(name: str, path: Path) -> dict[str, Any]:
    """How the weights in a file expect their input."""
    if "model_cfg" in (beside := read_json(path.with_name(CONFIG_FILE))):
        return beside.get("preprocess_cfg", {}) | {"quick_gelu": beside["model_cfg"].get("quick_gelu")}
    names = open_clip.list_pretrained_tags_by_model(name)
    tags = {tag: _meaning(open_clip.get_pretrained_cfg(name, tag)) for tag in names}
    spelt = re.sub(r"[\W_]+", "_", "_" + path.stem.lower() + "_")
    named = (
        ["openai"] if "openai" in tags and is_torchscript(path) else [t for t in tags if f"_{t}_" in spelt]
    )
    meanings = [tags[tag] for tag in ([max(named, key=len)] if named else tags)]
    if all(meaning == meanings[0] for meaning in meanings):
        return meanings[0] if meanings else {}
    alike: dict[str, list[str]] = {}
    for tag, meaning in tags.items():
        activation = "QuickGELU" if meaning["quick_gelu"] else "GELU"
        described = f"{activation}, mean {meaning['mean'][0]:.2f}, resize {meaning['resize_mode']}"
        alike.setdefault(f"{described} ({meaning['interpolation']})", []).append(tag)
    raise ConfigError(
        f"{path.name} does not say which activation and preprocessing it was trained with, and the weights "
        f"of {name} differ in them.\n"
        "Add model.pretrained_tag=…, with the tag that it came from, or one like it:\n"
        + "\n".join(f"  {described}: {', '.join(group)}" for described, group in alike.items())
    )


def _meaning(tag: dict[str, Any]) -> dict[str, Any]:
    return merge_preprocess_dict(PreprocessCfg(), tag) | {"quick_gelu": bool(tag.get("quick_gelu"))}


def set_image_size(model: dict[str, Any], side: int) -> None:
    vision = model["vision_cfg"]
    vision["image_size"] = side
    vision.pop("image_seq_len", None)
    name = vision.get("timm_model_name")
    if name and not is_naflex(model) and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        vision["timm_model_kwargs"] = (vision.get("timm_model_kwargs") or {}) | {"img_size": side}


def set_context_length(model: dict[str, Any], length: int) -> None:
    for tower in {"text_cfg", "multimodal_cfg"} & model.keys():
        model[tower]["context_length"] = length


def patch_size(visual: Any) -> int | None:
    if isinstance(visual, open_clip.modified_resnet.ModifiedResNet):
        return 32
    trunk = getattr(visual, "trunk", visual)
    stem = getattr(trunk, "patch_embed", None) or getattr(trunk, "embeds", trunk)
    return getattr(stem, "patch_size", [None])[0]
