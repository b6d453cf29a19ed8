"""transformers models, from the hub or a folder: dual encoders, sentence-transformers' CLIP, remote code."""

import importlib.util
import json
import shutil
from collections.abc import Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from clipft.errors import ConfigError, first_line
from clipft.models.backends.transformers import files
from clipft.models.backends.transformers.files import (
    image_spec,
    import_transformers,
    measured_spec,
    pillow_processor,
    processor_settings,
    tokenize,
    usable_positions,
)
from clipft.models.backends.transformers.towers import SIGLIPS, TUNED_TEXT, feature_functions, wrap_model
from clipft.models.blocks import TensorFn
from clipft.models.encoder import Encoder, EncoderSettings
from clipft.models.source import ModelSource
from clipft.reporting import console
from clipft.util.files import read_json
from clipft.util.hub import SMALL_FILES, snapshot
from clipft.util.preprocessing import Preprocessing
from clipft.util.tensorfile import LazyTensor, Tensors, open_tensors

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_OPTIONAL_KERNELS = {"use_text_flash_attn": "flash_attn", "use_vision_xformers": "xformers"}
_NON_COMMERCIAL = {"jina-clip-v2": "cc-by-nc-4.0"}
_USUAL_CONTEXT_LENGTH = 77  # a tower made for 512 tokens would spend most of its time on padding
_OLDER_LIBRARY = (
    'Its code may be written for transformers 4, as jina\'s is: pip install "transformers>=4.56,<5"'
)
_ALTERNATIVES = (
    "Check the name and the network, or use a folder (model.name=DIR), a weights file "
    "(model.pretrained=FILE), another model (model=siglip-b-16), or random weights (model.pretrained=null).\n"
    "On a cluster with no network, first run the command once on a machine that has one and shares HF_HOME."
)


class TransformersSource(ModelSource):
    @property
    def licence(self) -> str | None:
        return _NON_COMMERCIAL.get(Path(self.config.name or "").name)

    @cached_property
    def root(self) -> Path:
        if self.licence:
            _warn_of_licence(self.config.name, self.licence)
        return self.saved or self.earlier or self._fetch(SMALL_FILES)

    @cached_property
    def original(self) -> Path:
        """Where the transformers files are: `root`, or a subfolder in a sentence-transformers model."""
        return _module_folder(self.root)

    @cached_property
    def folder(self) -> Path:
        """Those files as they are trained with. A checkpoint's stay as they were when its run began."""
        if self.saved or self.is_remote:
            return self.original
        try:
            return files.adjusted(self.original, self.config.image_size, self.config.context_length)
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise ConfigError(f"{self.config.name} cannot be used: {first_line(error)}") from None

    def _fetch(self, patterns: Sequence[str]) -> Path:
        name = self.config.name or ""
        if self.earlier or Path(name).is_dir():
            return self.earlier or Path(name)
        try:
            with console.without_logged_warnings():  # of each name that the repository does not have
                return snapshot(name, tuple(patterns), self.config.revision)
        except ConfigError as error:
            raise ConfigError(
                f"{name} is not a folder, and could not be downloaded: {error}\n{_ALTERNATIVES}"
            ) from None

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_json(self.folder / files.CONFIG)

    @cached_property
    def is_remote(self) -> bool:
        if not (settings := read_json(self.original / files.CONFIG)):
            raise ConfigError(
                f"{self.config.name} has no readable config.json.\n"
                "For an open_clip folder, use model=open-clip model.name=local-dir:DIR."
            )
        is_remote = "auto_map" in settings and settings.get("model_type") not in ("clip", "siglip")
        if is_remote and not self.config.trust_remote_code:
            raise ConfigError(
                f"{self.config.name} runs its own code. If you trust it, add model.trust_remote_code=true."
            )
        return is_remote

    @property
    def kind(self) -> str:
        return self.settings.get("model_type", "")

    @property
    def pools_last_position(self) -> bool:
        return self.kind in SIGLIPS

    def check_size(self) -> None:
        if self.config.image_size and self.is_remote:
            raise ConfigError(
                f"The code of {self.config.name} decides its image size. Leave out model.image_size."
            )
        super().check_size()

    def identity(self) -> str:
        settings = {key: value for key, value in self.settings.items() if not key.endswith("dtype")}
        return json.dumps(settings, sort_keys=True) + repr(self.preprocessing.image)

    def build(self) -> nn.Module:
        library, folder = import_transformers(), self.folder
        try:
            settings = library.AutoConfig.from_pretrained(folder, trust_remote_code=self.is_remote)
            if self.is_remote:
                settings.update(missing_kernels(settings))
                model = library.AutoModel.from_config(settings, trust_remote_code=True, dtype="float32")
                # Some models freeze their base weights under their own adapters. Those should train too.
                return model.requires_grad_()
            # The attention is set here, or the config could ask for a kernel from the hub.
            attention = "sdpa" if library.MODEL_MAPPING[type(settings)]._supports_sdpa else "eager"
            model = library.AutoModel.from_config(settings, attn_implementation=attention, dtype="float32")
        except Exception as error:  # remote code can raise anything
            is_newer = self.is_remote and not library.__version__.startswith("4.")
            problem = (
                f"transformers {library.__version__} cannot build {self.config.name}: {first_line(error)}"
            )
            raise ConfigError(f"{problem}\n{_OLDER_LIBRARY}" if is_newer else problem) from None
        if self.kind == "align":  # it learns the temperature itself, and not the logarithm of its inverse
            del model.temperature
            model.logit_scale = nn.Parameter(-torch.tensor(float(settings.temperature_init_value)).log())
        return model

    def wrap(self, model: nn.Module, settings: EncoderSettings) -> Encoder:
        patch_dropout = self.config.patch_dropout
        encoder = wrap_model(model, self.preprocessing.image, patch_dropout, self.tokenizer, settings)
        if patch_dropout and not encoder.image.drops_patches:
            raise ConfigError(f"{self.config.name} cannot drop patches. Use model.patch_dropout=0.")
        return encoder

    def library_towers(self, model: Any) -> tuple[TensorFn, TensorFn]:
        return feature_functions(model, self.tokenizer)

    @cached_property
    def tokenizer(self) -> Any:
        try:
            return import_transformers().AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.is_remote
            )
        except (OSError, ValueError, ImportError, TypeError) as error:
            raise ConfigError(
                f"The tokenizer of {self.config.name} cannot be loaded: {first_line(error)}\n"
                'If a package is missing: pip install "clipft[transformers]"'
            ) from None

    def library_preprocessing(self) -> Preprocessing:
        tokenizer, length = self.tokenizer, self._context_length()

        def count(caption: str) -> int:
            return len(tokenizer(caption, verbose=False)["input_ids"])

        image = image_spec(processor_settings(self.folder), self.kind)
        if not self.is_remote and self.kind not in TUNED_TEXT:
            image = measured_spec(pillow_processor(self.folder))
        return Preprocessing(image, partial(tokenize, tokenizer, length), count, length, not self.is_remote)

    def _context_length(self) -> int:
        stated = self.config.context_length or self.tokenizer.init_kwargs.get("context_length")
        usual = min(self.tokenizer.model_max_length, _USUAL_CONTEXT_LENGTH)
        if self.is_remote:
            return stated or usual
        text = (
            import_transformers().AutoConfig.from_pretrained(self.folder, trust_remote_code=False).text_config
        )
        if self.kind in TUNED_TEXT:
            return text.max_position_embeddings
        return stated or min(usual, usable_positions(text) or usual)

    def pretrained_weights(self) -> Tensors:
        tensors: Tensors = open_tensors(self.weights_path())
        if self.kind == "align" and (stored := tensors.get("temperature")):
            tensors = {**tensors, "logit_scale": LazyTensor.of(-stored.read().float().log())}
        if self.is_remote or self.kind in TUNED_TEXT or all(name in tensors for name in self.table.slots):
            return tensors
        return {**tensors, **self._renamed(tensors)}

    def _renamed(self, tensors: Tensors) -> Tensors:
        """transformers names some towers' weights otherwise in a file, and only its loader knows how."""
        skeleton: Any = self.at_own_size.skeleton()
        options = {"output_loading_info": True, "use_kernels": False, "ignore_mismatched_sizes": True}
        with console.without_logged_warnings():
            state = {name: lazy.read() for name, lazy in tensors.items()}
            model, report = type(skeleton).from_pretrained(
                None, config=skeleton.config, state_dict=state, **options
            )
        made_up = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
        return {
            name: LazyTensor.of(value) for name, value in model.state_dict().items() if name not in made_up
        }

    def weights_path(self) -> Path:
        """Downloads one set of weights, whatever other formats and precisions the repository holds."""
        wanted = self.config.pretrained or ""
        if Path(wanted).is_file():
            return Path(wanted)
        if wanted != "default" and not self.earlier:
            raise ConfigError(
                f"model.pretrained={wanted} is not found. Use a file, an earlier run, default or null."
            )
        root = self._fetch(SMALL_FILES)
        inner = _module_folder(root).relative_to(root)
        for name in (inner / f"{name}{end}" for name in _WEIGHT_FILES for end in ("", ".index.json")):
            if (path := self._fetch([str(name)]) / name).exists():
                if shards := read_json(path).get("weight_map") if path.suffix == ".json" else None:
                    self._fetch(sorted({str(inner / shard) for shard in shards.values()}))
                return path
        raise ConfigError(f"{self.config.name} holds no weights.\n{_ALTERNATIVES}")

    def write_config(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for path in files.small_files(self.folder):
            if self.is_remote or path.suffix != ".py":
                shutil.copyfile(path, folder / path.name)
        (folder / files.CONFIG).write_text(json.dumps(_as_float32(self.settings), indent=2))
        self.write_marks(folder)
        if self.kind in SIGLIPS:
            # SigLIP was trained without an attention mask, so its tokenizer must not return one.
            with files.editing(folder / files.TOKENIZER_CONFIG) as options:
                options["model_input_names"] = ["input_ids"]
        if self.is_remote and self.config.context_length:
            with files.editing(folder / files.TOKENIZER_CONFIG) as options:
                options["context_length"] = self.config.context_length
        if self.original != self.root:
            # Flattened, so that both transformers and sentence-transformers load the folder.
            module = json.loads((self.root / "modules.json").read_text())[0]
            (folder / "modules.json").write_text(json.dumps([module | {"path": ""}], indent=2))

    def write_model(self, folder: Path, weights: Tensors) -> None:
        if self.kind == "align":
            weights = dict(weights)
            weights["temperature"] = LazyTensor.of((-weights.pop("logit_scale").read()).exp())
        super().write_model(folder, weights)


def missing_kernels(settings: Any) -> dict[str, bool]:
    """The changes to a config that switch off the kernels which are not installed."""
    return {
        flag: False
        for flag, package in _OPTIONAL_KERNELS.items()
        if hasattr(settings, flag) and not importlib.util.find_spec(package)
    }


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
