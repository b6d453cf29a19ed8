"""open_clip models, by registry name, `hf-hub:` or `local-dir:`."""

import copy
import json
import re
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import timm
from open_clip import pretrained as hub
from open_clip.transform import PreprocessCfg, merge_preprocess_dict
from torch import nn

from clipft.errors import ConfigError, did_you_mean, first_line, require
from clipft.models.backends.open_clip.towers import image_tower, text_tower
from clipft.models.blocks import TensorFn
from clipft.models.encoder import CocaEncoder, Encoder, EncoderSettings
from clipft.models.position_embeddings import check_patches
from clipft.models.source import TUNED, ModelSource, height_and_width
from clipft.models.weights import WeightTable
from clipft.util.files import read_json
from clipft.util.hub import SMALL_FILES, reason_of, snapshot
from clipft.util.preprocessing import PIXEL_RANGE, ImageSpec, Preprocessing
from clipft.util.tensorfile import LazyTensor, Tensors, ignoring_extras, is_torchscript, open_tensors

TINY = {
    "embed_dim": 64,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 96, "head_width": 24, "layers": 2},
    "text_cfg": {"context_length": 24, "vocab_size": 49408, "width": 48, "heads": 2, "layers": 2},
}
_WEIGHT_FILES = ("open_clip_model.safetensors", "*.safetensors", "open_clip_*.bin", "*.bin", "*.pth", "*.pt")
_TEXT_NAMES = ("text_projection", "positional_embedding", "token_embedding", "transformer", "ln_final")
_BPE_CACHE_WORDS = 50_000
CONFIG_FILE = "open_clip_config.json"
_UNSUPPORTED = {
    "clap": "embeds sound, and not pictures",
    "genlap": "describes sound, and has no embeddings to contrast",
    "genlip": "only writes captions, and has no embeddings to contrast",
    "mammut": "has one text tower for both embedding and captioning, which clipft cannot run in chunks",
}


class OpenClipSource(ModelSource):
    weights_file = "open_clip_model.safetensors"

    @property
    def name(self) -> str:
        name = self.config.name or ""
        return name if ":" in name else name.replace("/", "-")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of an `open_clip_config.json`."""
        try:
            if folder := self._folder:
                found = json.loads((folder / CONFIG_FILE).read_text())
            elif self.name.startswith("hf-hub:"):
                found = json.loads(Path(hub.download_pretrained_from_hf(self._repo, CONFIG_FILE)).read_text())
            else:
                found = self._registry_settings()
            preprocess = merge_preprocess_dict(PreprocessCfg(), found.get("preprocess_cfg", {}))
            model = found["model_cfg"]
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(
                f"model.name={self.name} has no readable {CONFIG_FILE}: {_reason(error)}\n"
                "Check the name and the network. For a transformers model, use model=transformers."
            ) from None
        if _asks_for_code(model) and not self.config.trust_remote_code:
            raise ConfigError(
                f"{self.name} runs its own code. If you trust it, add model.trust_remote_code=true."
            )
        refuse_unsupported(self.name, model)
        if self.config.image_size:
            set_image_size(model, self.config.image_size)
        for tower in {"text_cfg", "multimodal_cfg"} & model.keys() if self.config.context_length else ():
            model[tower]["context_length"] = self.config.context_length
        preprocess["size"] = model["vision_cfg"].get("image_size", 224)
        # A checkpoint without this mark is of a run that began on square pictures.
        keeps_shapes = found.get("keeps_shapes") if self.saved else is_naflex(model)
        marks = {
            "keeps_shapes": bool(keeps_shapes),
            PIXEL_RANGE: found.get(PIXEL_RANGE),
            TUNED: found.get(TUNED),
        }
        marks = {name: mark for name, mark in marks.items() if mark}
        return {"model_cfg": model, "preprocess_cfg": preprocess} | marks

    @property
    def _folder(self) -> Path | None:
        """Of the config and the tokenizer, unless open_clip finds them by the name."""
        folder = self.saved or self._local_folder()
        if not folder and self.config.revision and self.name.startswith("hf-hub:"):
            return snapshot(self._repo, SMALL_FILES, self.config.revision)
        return folder

    def _registry_settings(self) -> dict[str, Any]:
        model = copy.deepcopy(TINY) if self.name == "tiny" else open_clip.get_model_config(self.name)
        if model is None:
            hint = did_you_mean(self.name, open_clip.list_models())
            raise ConfigError(f"open_clip has no model '{self.name}'.{hint}")
        tag = self._tag() or {}
        if tag.get("quick_gelu"):
            model["quick_gelu"] = True
        return {"model_cfg": model, "preprocess_cfg": tag}

    def _tag(self) -> dict[str, Any] | None:
        wanted = self.config.pretrained
        if wanted is None:
            return None
        if Path(wanted).is_file():
            if not self.config.pretrained_tag:
                return tag_of_file(self.name, Path(wanted))
            wanted = self.config.pretrained_tag
        if tag := open_clip.get_pretrained_cfg(self.name, wanted):
            return tag
        tags = open_clip.list_pretrained_tags_by_model(self.name)
        problem = f"{wanted} is neither a file, an earlier run nor a tag of {self.name}."
        problem = f"{self.name} needs model.pretrained=…." if wanted == "default" else problem
        raise ConfigError(f"{problem}{did_you_mean(wanted, tags)}\n{self._alternatives()}")

    def _alternatives(self) -> str:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(self.name))
        return (
            f"You can use {f'a tag ({tags}), ' if tags else ''}a weights file (model.pretrained=FILE), "
            "another model (model=siglip-b-16), or random weights (model.pretrained=null)."
        )

    def _local_folder(self) -> Path | None:
        is_local = self.name.startswith("local-dir:")
        return self.earlier or (Path(self.name.removeprefix("local-dir:")) if is_local else None)

    @property
    def pools_last_position(self) -> bool:
        text = self.settings["model_cfg"]["text_cfg"]
        return text.get("pool_type") == "last" or bool(text.get("embed_cls"))

    def check_size(self) -> None:
        side = self.config.image_size
        is_new = side and not self.saved and side != self.at_own_size.settings["preprocess_cfg"]["size"]
        if side and is_new and (patch := patch_size(self.at_own_size.skeleton().visual)):
            check_patches(side, patch)
        super().check_size()

    @property
    def _repo(self) -> str:
        return self.name.removeprefix("hf-hub:")

    def identity(self) -> str:
        return json.dumps(self.settings, sort_keys=True) + repr(self.pixel_range)

    def build(self) -> nn.Module:
        settings = copy.deepcopy(self.settings["model_cfg"])
        vision, text = settings["vision_cfg"], settings["text_cfg"]
        vision |= {"patch_dropout": self.config.patch_dropout, "timm_model_pretrained": False}
        if "hf_model_name" in text:
            require("transformers", "transformers", f"The text tower of {self.name}")
            text["hf_model_pretrained"] = False
        custom = (
            settings.pop("custom_text", False) or "hf_model_name" in text or text.get("text_arch") == "modern"
        )
        kind = open_clip.CustomTextCLIP if custom else open_clip.CLIP
        try:
            return (open_clip.CoCa if "multimodal_cfg" in settings else kind)(**settings)
        except (OSError, TypeError, ValueError, RuntimeError, AssertionError) as error:
            raise ConfigError(f"open_clip cannot build {self.name}: {first_line(error)}") from None

    def wrap(self, model: nn.Module, settings: EncoderSettings) -> Encoder:
        dropout = self.config.patch_dropout
        if dropout and not any("PatchDropout" in type(module).__name__ for module in model.modules()):
            raise ConfigError("This image tower has no patches to drop. Use model.patch_dropout=0.")
        encoder = CocaEncoder if isinstance(model, open_clip.CoCa) else Encoder
        image = image_tower(model, settings.device, self.preprocessing.image, dropout)
        return encoder(model, image, text_tower(model, settings.device), settings)

    def library_towers(self, model: Any) -> tuple[TensorFn, TensorFn]:
        return model.encode_image, model.encode_text

    @cached_property
    def tokenizer(self) -> Any:
        text = self.settings["model_cfg"]["text_cfg"]
        if self.name == "tiny" and not self.earlier:
            return _tiny_tokenizer(text["context_length"])
        if text.get("hf_tokenizer_name"):
            require("transformers", "transformers", f"The tokenizer of {self.name}")
        try:
            name = f"local-dir:{self._folder}" if self._folder else self.name
            return open_clip.get_tokenizer(name, context_length=text.get("context_length"))
        except (OSError, ValueError, ImportError) as error:
            raise ConfigError(f"The tokenizer of {self.name} cannot be had: {first_line(error)}") from None

    def library_preprocessing(self) -> Preprocessing:
        settings = self.settings["preprocess_cfg"]
        image = ImageSpec(
            size=height_and_width(settings["size"]),
            mean=tuple(np.broadcast_to(settings["mean"], 3).tolist()),
            std=tuple(np.broadcast_to(settings["std"], 3).tolist()),
            resize_mode=settings["resize_mode"],
            interpolation="bilinear" if settings["interpolation"] == "bilinear" else "bicubic",
            fill=settings["fill_color"],
        )
        if self.settings.get("keeps_shapes"):
            patch = patch_size(self.skeleton().visual) or 1
            count = (
                self.settings["model_cfg"]["vision_cfg"].get("image_seq_len") or (image.side // patch) ** 2
            )
            image = ImageSpec.of_patches(count, patch, image.mean, image.std, image.interpolation)
        words = _BoundedTokenizer(self.tokenizer)
        return Preprocessing(image, words.tokenize, words.count, self.tokenizer.context_length, True)

    def pretrained_weights(self) -> Tensors:
        path, table = self._weights_path(), self.table
        is_numpy = path.suffix in (".npz", ".npy")
        if not is_numpy:
            tensors = {_own_name(name, table): lazy for name, lazy in open_tensors(path).items()}
            if not table.mismatches(self.resized(tensors)):
                return tensors
        # Other layouts and resolutions need open_clip's converters, which work in RAM. The one for numpy
        # files copies into a real model. The others load the whole file, and a skeleton takes its tensors.
        model: Any = self.at_own_size.build() if is_numpy else self.at_own_size.skeleton()
        model.load_state_dict = partial(model.load_state_dict, assign=True)
        try:
            with ignoring_extras():
                open_clip.load_checkpoint(model, str(path))
        except (RuntimeError, KeyError, AssertionError, ValueError) as error:
            detail = " ".join(str(error).split())[:300]
            raise ConfigError(f"The weights in {path} do not fit {self.name}: {detail}") from None
        finally:
            del model.load_state_dict  # a reference cycle would keep the weights until the next collection
        return {name: LazyTensor.of(tensor.contiguous()) for name, tensor in model.state_dict().items()}

    def _weights_path(self) -> Path:
        wanted = self.config.pretrained or ""
        if Path(wanted).is_file():
            return Path(wanted)
        if ":" in self.name and wanted != "default" and not self.earlier:
            raise ConfigError(
                f"model.pretrained={wanted} is not a file, and {self.name} brings its own weights.\n"
                "Use model=open-clip with that name, or add model.pretrained=default."
            )
        if folder := self._local_folder():
            for pattern in _WEIGHT_FILES:
                if found := sorted(folder.glob(pattern)):
                    return found[0]
            raise ConfigError(f"{folder} holds no weights.\n{self._alternatives()}")
        tag = {"hf_hub": self._repo + "/"} if self.name.startswith("hf-hub:") else self._tag()
        try:
            if self.config.revision:
                repo, _, file = (tag or {}).get("hf_hub", "").rpartition("/")
                return Path(hub.download_pretrained_from_hf(repo, file or None, self.config.revision))
            return Path(open_clip.download_pretrained(tag))
        except (OSError, RuntimeError) as error:
            raise ConfigError(
                f"The weights of {self.name} ({wanted}) could not be downloaded: {_reason(error)}\n"
                + self._alternatives()
            ) from None

    def write_config(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / CONFIG_FILE).write_text(json.dumps(self.settings, indent=2))
        self.write_marks(folder)
        if hasattr(self.tokenizer, "save_pretrained"):
            self.tokenizer.save_pretrained(folder)


@cache
def _tiny_tokenizer(context_length: int) -> Any:
    """Cached, because reading the vocabulary takes longer than building the tiny model."""
    return open_clip.SimpleTokenizer(context_length=context_length)


class _BoundedTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def tokenize(self, captions: Any) -> np.ndarray:
        if not len(captions):
            return np.zeros((0, self.tokenizer.context_length), np.int64)
        self._forget_words()
        rows: dict[str, int] = {}  # class prompts repeat
        places = [rows.setdefault(caption, len(rows)) for caption in captions]
        return self.tokenizer(list(rows)).numpy()[places]

    def count(self, caption: str) -> int:
        self._forget_words()
        return len(self.tokenizer.encode(caption, add_special_tokens=True))

    def _forget_words(self) -> None:
        # open_clip remembers every word it has split, which grows without end on web captions.
        if len(getattr(self.tokenizer, "cache", ())) > _BPE_CACHE_WORDS:
            special = [self.tokenizer.decoder[number] for number in self.tokenizer.all_special_ids]
            self.tokenizer.cache = {token: token for token in special}


def _reason(error: Exception) -> str:
    """open_clip raises an error of its own while it handles the Hub's."""
    return reason_of(error.__context__ or error)


def _asks_for_code(settings: Any) -> bool:
    """open_clip passes parts of a config, such as `trust_remote_code`, straight to transformers."""
    if not isinstance(settings, dict):
        return False
    return any(("trust_remote" in key and value) or _asks_for_code(value) for key, value in settings.items())


def _own_name(name: str, table: WeightTable) -> str:
    """Undo the prefixes of DDP and `torch.compile`, and follow the move of text weights under `text.`."""
    name = name.removeprefix("module.").replace("_orig_mod.", "")
    moved = name.startswith(_TEXT_NAMES) and f"text.{name}" in table.slots
    return f"text.{name}" if moved else name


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


def patch_size(visual: Any) -> int | None:
    if isinstance(visual, open_clip.modified_resnet.ModifiedResNet):
        return 32
    trunk = getattr(visual, "trunk", visual)
    stem = getattr(trunk, "patch_embed", None) or getattr(trunk, "embeds", trunk)
    return getattr(stem, "patch_size", [None])[0]
