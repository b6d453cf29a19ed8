"""transformers models, from the hub or a folder: CLIP, SigLIP, sentence-transformers' CLIP, remote code."""

import importlib.util
import json
import logging
import shutil
import time
from collections.abc import Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import tqdm
from torch import nn

from clipft.errors import ConfigError, first_line, require
from clipft.models.backends.transformers.inputs import image_spec, tokenize
from clipft.models.backends.transformers.towers import feature_functions, wrap_native, wrap_remote
from clipft.models.blocks import TensorFn
from clipft.models.encoder import Encoder
from clipft.models.source import ModelSource
from clipft.reporting import console
from clipft.util.files import read_json
from clipft.util.preprocessing import Preprocessing
from clipft.util.tensorfile import Tensors, open_tensors

NATIVE_TYPES = ("clip", "siglip")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.py")
_WEIGHT_FILES = {"model.safetensors": "*model*.safetensors*", "pytorch_model.bin": "*pytorch_model*.bin*"}
_OPTIONAL_KERNELS = {"use_text_flash_attn": "flash_attn", "use_vision_xformers": "xformers"}
_NON_COMMERCIAL = {"jina-clip-v2": "cc-by-nc-4.0"}
_REMOTE_CONTEXT_LENGTH = 77
_SILENT_SECONDS = 3.0
_ALTERNATIVES = (
    "Check the name and the network, or use a folder (model.name=DIR), a weights file "
    "(model.pretrained=FILE), another model (model=siglip-b-16), or random weights (model.pretrained=null).\n"
    "On a cluster with no network, first run the command once on a machine that has one and shares HF_HOME."
)


class TransformersSource(ModelSource):
    @cached_property
    def library(self) -> Any:
        library = require("transformers", "transformers", f"The model {self.config.name}")
        logging.getLogger("transformers.configuration_utils").addFilter(_is_not_about_unused_ids)
        return library

    @property
    def licence(self) -> str | None:
        return _NON_COMMERCIAL.get(Path(self.config.name or "").name)

    @cached_property
    def root(self) -> Path:
        if self.licence:
            _warn_of_licence(self.config.name, self.licence)
        return self.saved or self._fetch(_SMALL_FILES)

    @cached_property
    def folder(self) -> Path:
        """Where the transformers files are: `root`, or a subfolder in a sentence-transformers model."""
        return _module_folder(self.root)

    def _fetch(self, patterns: Sequence[str]) -> Path:
        name = self.config.name or ""
        if Path(name).is_dir():
            return Path(name)
        try:
            return snapshot(name, tuple(patterns))
        except Exception as error:  # the hub client's errors share no base class across versions
            raise ConfigError(
                f"{name} is not a folder, and could not be downloaded: {first_line(error)}\n{_ALTERNATIVES}"
            ) from None

    @cached_property
    def settings(self) -> dict[str, Any]:
        try:
            settings = json.loads((self.folder / "config.json").read_text())
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{self.config.name} has no readable config.json: {first_line(error)}\n"
                "For an open_clip folder, use model=open-clip model.name=local-dir:DIR."
            ) from None
        if settings.get("model_type") in NATIVE_TYPES:
            return settings
        if "auto_map" not in settings:
            raise ConfigError(
                f"{self.config.name} is a '{settings.get('model_type')}' model, not CLIP or SigLIP."
            )
        if not self.config.trust_remote_code:
            raise ConfigError(
                f"{self.config.name} runs its own code. If you trust it, add model.trust_remote_code=true."
            )
        return settings

    @property
    def is_remote(self) -> bool:
        return self.settings.get("model_type") not in NATIVE_TYPES

    def identity(self) -> str:
        settings = {key: value for key, value in self.settings.items() if not key.endswith("dtype")}
        return json.dumps(settings, sort_keys=True) + repr(self.preprocessing.image)

    def build(self) -> nn.Module:
        try:
            settings = self.library.AutoConfig.from_pretrained(self.folder, trust_remote_code=self.is_remote)
            if not self.is_remote:
                # The attention is set here, or the config could ask for a kernel from the hub.
                return self.library.AutoModel.from_config(
                    settings, attn_implementation="sdpa", dtype="float32"
                )
            settings.update(missing_kernels(settings))
            model = self.library.AutoModel.from_config(settings, trust_remote_code=True, dtype="float32")
            # Some models freeze their base weights under their own adapters. Those should train too.
            return model.requires_grad_()
        except (OSError, ValueError, ImportError) as error:
            raise ConfigError(f"transformers cannot build {self.config.name}: {first_line(error)}") from None

    def wrap(self, model: nn.Module) -> Encoder:
        spec = self.preprocessing.image
        if self.is_remote:
            encoder = wrap_remote(model, spec, self.tokenizer.pad_token_id)
        else:
            encoder = wrap_native(model, spec, self.config.patch_dropout)
        if self.config.patch_dropout and not encoder.image.drops_patches:
            raise ConfigError(f"{self.config.name} cannot drop patches. Use model.patch_dropout=0.")
        return encoder

    def library_towers(self, model: Any) -> tuple[TensorFn, TensorFn]:
        return feature_functions(model, self.tokenizer.pad_token_id if self.is_remote else None)

    @cached_property
    def tokenizer(self) -> Any:
        try:
            return self.library.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.is_remote)
        except (OSError, ValueError, ImportError, TypeError) as error:
            raise ConfigError(
                f"The tokenizer of {self.config.name} cannot be loaded: {first_line(error)}\n"
                'If a package is missing: pip install "clipft[transformers]"'
            ) from None

    @cached_property
    def preprocessing(self) -> Preprocessing:
        tokenizer, length = self.tokenizer, self._context_length()

        def count(caption: str) -> int:
            return len(tokenizer(caption, verbose=False)["input_ids"])

        image = image_spec(self.folder, self.settings.get("model_type"))
        return Preprocessing(image, partial(tokenize, tokenizer, length), count, length, not self.is_remote)

    def _context_length(self) -> int:
        if self.is_remote:
            return min(self.tokenizer.model_max_length, _REMOTE_CONTEXT_LENGTH)
        settings = self.library.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        return settings.text_config.max_position_embeddings

    def pretrained_weights(self) -> Tensors:
        wanted = self.config.pretrained or ""
        if Path(wanted).is_file():
            return open_tensors(Path(wanted))
        if wanted != "default":
            raise ConfigError(f"model.pretrained={wanted} is not a file. Use a file, default or null.")
        for name, pattern in _WEIGHT_FILES.items():
            folder = _module_folder(self._fetch([pattern, "modules.json"]))
            for path in (folder / name, folder / f"{name}.index.json"):
                if path.exists():
                    return open_tensors(path)
        raise ConfigError(f"{self.config.name} holds no weights.\n{_ALTERNATIVES}")

    def write_config(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in _SMALL_FILES for path in self.folder.glob(pattern)):
            if not path.name.endswith(".index.json") and (self.is_remote or path.suffix != ".py"):
                shutil.copyfile(path, folder / path.name)
        (folder / "config.json").write_text(json.dumps(_as_float32(self.settings), indent=2))
        if self.settings.get("model_type") == "siglip":
            # SigLIP was trained without an attention mask, so its tokenizer must not return one.
            options = read_json(folder / "tokenizer_config.json") | {"model_input_names": ["input_ids"]}
            (folder / "tokenizer_config.json").write_text(json.dumps(options, indent=2))
        if self.folder != self.root:
            # Flattened, so that both transformers and sentence-transformers load the folder.
            module = json.loads((self.root / "modules.json").read_text())[0]
            (folder / "modules.json").write_text(json.dumps([module | {"path": ""}], indent=2))


class _DelayedProgressBar(tqdm):
    """Appears only after a few seconds, because the hub also draws bars for cached files."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._shown_from = time.monotonic() + _SILENT_SECONDS
        super().__init__(*args, **options | {"delay": _SILENT_SECONDS})

    def display(self, *args: Any, **options: Any) -> bool:
        return time.monotonic() >= self._shown_from and super().display(*args, **options)


@cache
def snapshot(name: str, patterns: tuple[str, ...]) -> Path:
    """Cached, so that a run keeps to one revision and does not wait for the hub at every save."""
    return Path(
        huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), tqdm_class=_DelayedProgressBar)
    )


def missing_kernels(settings: Any) -> dict[str, bool]:
    """The changes to a config that switch off the kernels which are not installed."""
    return {
        flag: False
        for flag, package in _OPTIONAL_KERNELS.items()
        if hasattr(settings, flag) and not importlib.util.find_spec(package)
    }


def _is_not_about_unused_ids(record: logging.LogRecord) -> bool:
    """SigLIP's configs inherit CLIP's special ids, which lie outside its vocabulary and are never read."""
    return "an integer within the vocabulary" not in record.getMessage()


@cache
def _warn_of_licence(name: str, licence: str) -> None:
    console.warn(f"{name} is under {licence.upper()}: no commercial use, of it or of its fine-tunes.")


def _module_folder(root: Path) -> Path:
    if not (root / "modules.json").exists():
        return root
    try:
        return root / json.loads((root / "modules.json").read_text())[0]["path"]
    except (ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{root / 'modules.json'} names no module: {first_line(error)}") from None


def _as_float32(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    dtype_keys = ("dtype", "torch_dtype")
    return {
        key: "float32" if key in dtype_keys and value else _as_float32(value)
        for key, value in settings.items()
    }
