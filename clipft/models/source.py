"""The base class of the back ends. To add one, subclass it and add a YAML file to `conf/model`."""

import abc
import contextlib
import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import nn

from clipft.checkpoint.format import BASE
from clipft.config.convert import from_plain
from clipft.config.model_folders import is_checkpoint
from clipft.config.schema import ModelConfig
from clipft.errors import ConfigError
from clipft.models import position_embeddings
from clipft.models.blocks import TensorFn
from clipft.models.encoder import Encoder, EncoderSettings
from clipft.models.weights import WeightTable, emptied, parameters_on_meta
from clipft.util.files import read_json
from clipft.util.preprocessing import PIXEL_RANGE, PixelRange, Preprocessing
from clipft.util.tensorfile import LazyTensor, Tensors, write_tensors

TUNED = "clipft_tuned"  # in a config file: these weights have trained on pictures that it does not name
_CONFIG_FILES = ("open_clip_config.json", "config.json", "custom_model.json")


class ModelSource(abc.ABC):
    """Describes one model: how to build it, how to prepare its inputs, and where its weights are.

    `saved` is a folder that `write_config` wrote. With it, only `base_weights` needs the original model.
    """

    weights_file: ClassVar[str] = "model.safetensors"
    tokenizer: Any = None  # the library's own, where there is one

    def __init__(self, config: ModelConfig, seed: int, saved: Path | None = None) -> None:
        self.config, self.seed, self.saved = config, seed, saved

    @abc.abstractmethod
    def build(self) -> nn.Module:
        """The library's own model, freshly initialised."""

    @abc.abstractmethod
    def wrap(self, model: nn.Module, settings: EncoderSettings) -> Encoder: ...

    @abc.abstractmethod
    def library_towers(self, model: Any) -> tuple[TensorFn, TensorFn]:
        """The library's own image and text encoders, without clipft's optimisations."""

    @abc.abstractmethod
    def library_preprocessing(self) -> Preprocessing: ...

    @cached_property
    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """The model's config file, with what `write_marks` has left there."""

    @cached_property
    def preprocessing(self) -> Preprocessing:
        inputs = self.library_preprocessing()
        return replace(inputs, image=replace(inputs.image, pixel_range=self.pixel_range))

    @cached_property
    def pixel_range(self) -> PixelRange:
        stored = {"pixel_range": self.settings.get(PIXEL_RANGE)}
        return self.config.pixel_range or from_plain(ModelConfig, stored).pixel_range

    def write_marks(self, folder: Path, is_tuned: bool = False) -> None:
        """Into the config file of any back end, so that they stay with the weights on the Hub too."""
        marks = {PIXEL_RANGE: self.pixel_range, TUNED: is_tuned or self.settings.get(TUNED)}
        marks = {name: mark for name, mark in marks.items() if mark and mark != "full"}
        for path in filter(Path.is_file, (folder / name for name in _CONFIG_FILES if marks)):
            path.write_text(json.dumps(read_json(path) | marks, indent=2))

    @abc.abstractmethod
    def pretrained_weights(self) -> Tensors:
        """Downloads them if it must. Raises ConfigError, naming the alternatives, if they cannot be had."""

    @abc.abstractmethod
    def write_config(self, folder: Path) -> None:
        """Everything but the weights that the library needs to load a folder."""

    @abc.abstractmethod
    def identity(self) -> str:
        """A key for the feature cache. It differs if two models give different outputs from equal weights."""

    @cached_property
    def table(self) -> WeightTable:
        """The names, shapes and dtypes of the model's tensors."""
        return WeightTable(self.skeleton())

    @property
    def earlier(self) -> Path | None:
        """If `model.pretrained` is a checkpoint or a model's folder, the files there that describe it."""
        path = Path(self.config.pretrained or "")
        if not (path.is_absolute() and path.is_dir()):
            return None
        return path / BASE if is_checkpoint(path) else path

    @cached_property
    def at_own_size(self) -> Self:
        """For the shapes of the stored weights, which do not depend on the file that they are in."""
        pretrained = None if Path(self.config.pretrained or "").is_file() else self.config.pretrained
        config = replace(self.config, image_size=None, context_length=None, pretrained=pretrained)
        return type(self)(config, self.seed) if self.config.is_resized else self

    @property
    def pools_last_position(self) -> bool:
        """Whether a caption's embedding comes from the end of its padding."""
        return False

    @property
    def is_remote(self) -> bool:
        """Whether it is a transformers model that comes with its own code."""
        return False

    @property
    def licence(self) -> str | None:
        """The licence, if it is known to restrict use."""
        return None

    @property
    def has_stored_base(self) -> bool:
        """Whether the base weights are in a file, so that checkpoints can leave out the frozen ones."""
        return self.config.pretrained is not None

    def skeleton(self) -> nn.Module:
        """The model with its parameters on the meta device."""
        # Some constructors run their layers to learn a shape, and some compute a buffer beside a weight.
        with contextlib.suppress(ConfigError, RuntimeError), parameters_on_meta():
            model = self._build_seeded().float()
            if not any(buffer.is_meta for buffer in model.buffers()):
                return model
        return emptied(self._build_seeded())

    def check_size(self) -> None:
        """Refuses a size that the weights cannot be brought to, before they are downloaded."""
        if self.config.is_resized and self.has_stored_base and not self.saved:
            position_embeddings.refuse_other_changes(self.at_own_size.table, self.table, self.config)

    def base_weights(self) -> Tensors:
        if not self.has_stored_base:
            return {name: LazyTensor.of(tensor) for name, tensor in self._build_seeded().state_dict().items()}
        return self.resized(self.pretrained_weights())

    def resized(self, tensors: Tensors) -> Tensors:
        if not self.config.is_resized:
            return tensors
        return position_embeddings.resized(tensors, self.table, self.config, self.pools_last_position)

    def _build_seeded(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return self.build()

    def write_model(self, folder: Path, weights: Tensors) -> None:
        self.write_config(folder)
        write_tensors(folder / self.weights_file, weights)


def height_and_width(size: Any) -> tuple[int, int]:
    """Configs give an image size as one number, a pair or a dict."""
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
