"""Any two-tower module, from a factory that the user names. `docs/models.md` has an example."""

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
from torch import nn

from clipft.errors import ConfigError, first_line
from clipft.models.backends.transformers.inputs import CLIP_MEAN, CLIP_STD
from clipft.models.blocks import Stage
from clipft.models.encoder import Encoder
from clipft.models.layers import find_layers, under
from clipft.models.source import ModelSource
from clipft.models.towers import Pixels, Tower
from clipft.models.weights import overwrite
from clipft.util.preprocessing import ImageSpec, Preprocessing
from clipft.util.tensorfile import LazyTensor, Tensors, open_tensors, write_tensors

_REQUIRED = ("model", "image_tower", "text_tower", "tokenize", "image_size")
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
            made = factory()
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise ConfigError(
                f"The factory {self.config.name} raised {type(error).__name__} "
                f"at {place.filename}:{place.lineno}: {first_line(error)}"
            ) from None
        missing = [name for name in _REQUIRED if not isinstance(made, Mapping) or name not in made]
        if missing:
            raise ConfigError(
                f"The factory {self.config.name} must return a dict with: {', '.join(missing)}."
            )
        if not isinstance(made["model"], nn.Module):
            raise ConfigError("The factory's model must be a torch.nn.Module.")
        children = dict(made["model"].named_modules())
        for side in ("image_tower", "text_tower"):
            if not isinstance(made[side], str) or made[side] not in children:
                raise ConfigError(f"The factory's {side} must be the name of a submodule of its model.")
        return made

    @cached_property
    def recipe(self) -> dict[str, Any]:
        made = dict(self._call_factory())
        return made | {"model": None, "has_scale": hasattr(made["model"], "logit_scale")}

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
        # The factory may load weights of its own, which it could not do into shapes alone.
        model = self.build().float().cpu()
        for parameter in model.parameters():
            overwrite(parameter, parameter.detach().to("meta"))
        return model

    def wrap(self, model: nn.Module) -> Encoder:
        if self.config.patch_dropout:
            raise ConfigError("A custom model does its own patch dropout. Use model.patch_dropout=0.")
        image, text = self.recipe["image_tower"], self.recipe["text_tower"]
        pixels = Pixels(self.preprocessing.image)
        return Encoder(
            model,
            Tower(
                find_layers(model, under(f"{image}.")),
                model.get_submodule(image),
                lambda images, device: pixels(images, device).contiguous(),
            ),
            Tower(find_layers(model, under(f"{text}.")), model.get_submodule(text)),
        )

    def plain_towers(self, model: Any) -> tuple[Stage, Stage]:
        return model.get_submodule(self.recipe["image_tower"]), model.get_submodule(self.recipe["text_tower"])

    def describe_inputs(self) -> Preprocessing:
        recipe, size = self.recipe, self.recipe["image_size"]
        image = ImageSpec(
            (size, size) if isinstance(size, int) else (size[0], size[1]),
            tuple(recipe.get("mean", CLIP_MEAN)),
            tuple(recipe.get("std", CLIP_STD)),
        )
        length = np.asarray(recipe["tokenize"]([""])).shape[-1]

        def tokenize(captions: Sequence[str]) -> np.ndarray:
            tokens = np.asarray(
                recipe["tokenize"](list(captions)) if captions else np.zeros((0, length)), np.int64
            )
            if tokens.shape != (len(captions), length):
                raise ConfigError("The factory's tokenize must pad or cut every caption to one fixed length.")
            return tokens

        return Preprocessing(
            image, tokenize, lambda caption: int(np.count_nonzero(tokenize([caption]))), length
        )

    def pretrained_weights(self) -> Tensors:
        scale = LazyTensor.of(torch.tensor(_INITIAL_LOG_SCALE))
        return {"logit_scale": scale, **open_tensors(Path(self.config.pretrained or ""))}

    def write_config(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        spec = self.preprocessing.image
        described = {"factory": self.config.name, "image_size": spec.size, "mean": spec.mean, "std": spec.std}
        (folder / "custom_model.json").write_text(json.dumps(described, indent=2))

    def write_model(self, folder: Path, weights: Tensors) -> None:
        """A temperature that we added goes in the metadata, so the user's module loads strictly."""
        self.write_config(folder)
        own = {
            name: lazy for name, lazy in weights.items() if self.recipe["has_scale"] or name != "logit_scale"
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
