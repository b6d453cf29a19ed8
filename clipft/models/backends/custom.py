"""Any two-tower module, from a factory that the user names. `docs/custom-models.md` has an example."""

import importlib
import importlib.util
import json
import math
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import nn

from clipft.errors import ConfigError, first_line
from clipft.models.backends.transformers.files import CLIP_MEAN, CLIP_STD
from clipft.models.blocks import TensorFn
from clipft.models.encoder import Encoder, EncoderSettings
from clipft.models.layers import find_layers, under
from clipft.models.source import ModelSource, height_and_width
from clipft.models.towers import Pixels, Tower
from clipft.models.weights import emptied
from clipft.util.files import read_json
from clipft.util.preprocessing import ImageSpec, Preprocessing
from clipft.util.tensorfile import LazyTensor, Tensors, open_tensors, write_tensors

_CONFIG_FILE = "custom_model.json"
_TOWERS = ("image_tower", "text_tower")
_REQUIRED = ("model", *_TOWERS, "tokenize", "image_size")
_INITIAL_LOG_SCALE = math.log(1 / 0.07)


class CustomSource(ModelSource):
    @cached_property
    def factory(self) -> Callable[[], Mapping[str, Any]]:
        place, _, function = (self.config.name or "").rpartition(":")
        if not place:
            raise ConfigError("model=custom needs model.name=module:function or model.name=file.py:function.")
        try:
            return getattr(_import(place), function)
        except Exception as error:  # the user's code can raise anything
            raise ConfigError(
                f"The factory {self.config.name} cannot be imported: {first_line(error)}"
            ) from None

    def _call_factory(self) -> Mapping[str, Any]:
        factory = self.factory
        try:
            result = factory()
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise ConfigError(
                f"The factory {self.config.name} raised {type(error).__name__} "
                f"at {place.filename}:{place.lineno}: {first_line(error)}"
            ) from None
        missing = [name for name in _REQUIRED if not isinstance(result, Mapping) or name not in result]
        if missing:
            raise ConfigError(
                f"The factory {self.config.name} must return a dict with: {', '.join(missing)}."
            )
        if not isinstance(result["model"], nn.Module):
            raise ConfigError("The factory's model must be a torch.nn.Module.")
        children = dict(result["model"].named_modules())
        for side in _TOWERS:
            if not isinstance(result[side], str) or result[side] not in children:
                raise ConfigError(f"The factory's {side} must be the name of a submodule of its model.")
        return result

    @cached_property
    def described(self) -> dict[str, Any]:
        result = dict(self._call_factory())
        return result | {"model": None, "has_scale": hasattr(result["model"], "logit_scale")}

    @cached_property
    def settings(self) -> dict[str, Any]:
        folder = self.saved or self.earlier or Path(self.config.pretrained or "").parent
        return read_json(folder / _CONFIG_FILE) if folder.is_absolute() else {}

    @property
    def has_stored_base(self) -> bool:
        return self.config.pretrained not in (None, "default")

    def identity(self) -> str:
        code = getattr(sys.modules.get(self.factory.__module__), "__file__", None)
        return f"{self.config.name}{self.preprocessing.image}{Path(code).read_text() if code else ''}"

    def build(self) -> nn.Module:
        model = self._call_factory()["model"]
        if not hasattr(model, "logit_scale"):
            model.logit_scale = nn.Parameter(torch.tensor(_INITIAL_LOG_SCALE))
        return model

    def skeleton(self) -> nn.Module:
        # The factory may load weights itself, which fails on the meta device, so they move there afterwards.
        return emptied(self.build())

    def check_size(self) -> None:
        if self.config.is_resized:
            raise ConfigError(
                "The factory sets a custom model's image size and context length. Change it there."
            )

    def wrap(self, model: nn.Module, settings: EncoderSettings) -> Encoder:
        if self.config.patch_dropout:
            raise ConfigError("A custom model does its own patch dropout. Use model.patch_dropout=0.")
        image, text = (find_layers(model, under(f"{self.described[side]}.")) for side in _TOWERS)
        encode_image, encode_text = self.library_towers(model)
        pixels, device = Pixels(self.preprocessing.image), settings.device
        image_tower = Tower(image, device, encode_image, lambda *inputs: pixels(*inputs).contiguous())
        return Encoder(model, image_tower, Tower(text, device, encode_text), settings)

    def library_towers(self, model: Any) -> tuple[TensorFn, TensorFn]:
        image, text = (model.get_submodule(self.described[side]) for side in _TOWERS)
        return image, text

    def library_preprocessing(self) -> Preprocessing:
        settings = self.described
        image = ImageSpec(
            height_and_width(settings["image_size"]),
            tuple(settings.get("mean", CLIP_MEAN)),
            tuple(settings.get("std", CLIP_STD)),
        )
        length = np.asarray(settings["tokenize"]([""])).shape[-1]

        def tokenize(captions: Sequence[str]) -> np.ndarray:
            tokens = np.asarray(
                settings["tokenize"](list(captions)) if captions else np.zeros((0, length)), np.int64
            )
            if tokens.shape != (len(captions), length):
                raise ConfigError("The factory's tokenize must pad or cut every caption to one fixed length.")
            return tokens

        return Preprocessing(
            image, tokenize, lambda caption: int(np.count_nonzero(tokenize([caption]))), length
        )

    def pretrained_weights(self) -> Tensors:
        path = self.earlier / self.weights_file if self.earlier else Path(self.config.pretrained or "")
        tensors = open_tensors(path)
        metadata = safe_open(path, "pt").metadata() if path.suffix == ".safetensors" else None
        scale = float((metadata or {}).get("logit_scale", _INITIAL_LOG_SCALE))
        return {"logit_scale": LazyTensor.of(torch.tensor(scale)), **tensors}

    def write_config(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        image = self.preprocessing.image
        config = {"factory": self.config.name, "image_size": image.size, "mean": image.mean, "std": image.std}
        (folder / _CONFIG_FILE).write_text(json.dumps(config, indent=2))
        self.write_marks(folder)

    def write_model(self, folder: Path, weights: Tensors) -> None:
        """If clipft added the logit scale, it goes only in the metadata, so that a strict load works."""
        self.write_config(folder)
        own = {
            name: lazy
            for name, lazy in weights.items()
            if self.described["has_scale"] or name != "logit_scale"
        }
        write_tensors(
            folder / self.weights_file, own, {"logit_scale": str(weights["logit_scale"].read().item())}
        )


def _import(place: str) -> Any:
    if not place.endswith(".py"):
        sys.path.append(str(Path.cwd()))  # a console script does not look in the working directory
        try:
            return importlib.import_module(place)
        finally:
            sys.path.pop()
    spec = importlib.util.spec_from_file_location(f"clipft_factory_{Path(place).stem}", place)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
