"""A model before it has weights. A new back end is one subclass, and one YAML in `conf/model`."""

import abc
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from clipft.config.schema import ModelConfig
from clipft.models.blocks import Stage
from clipft.models.encoder import Encoder
from clipft.models.weights import parameters_on_meta
from clipft.util.preprocessing import Preprocessing
from clipft.util.tensorfile import LazyTensor, Tensors, write_tensors


class ModelSource(abc.ABC):
    """`saved` is a folder from `write_config`; with it, only `base_weights` needs the original model."""

    weights_file: ClassVar[str] = "model.safetensors"
    tokenizer: Any = None  # the library's own, where there is one

    def __init__(self, config: ModelConfig, seed: int, saved: Path | None = None) -> None:
        self.config, self.seed, self.saved = config, seed, saved

    @abc.abstractmethod
    def build(self) -> nn.Module:
        """The library's own model, freshly initialised."""

    @abc.abstractmethod
    def wrap(self, model: nn.Module) -> Encoder: ...

    @abc.abstractmethod
    def plain_towers(self, model: Any) -> tuple[Stage, Stage]:
        """The library's own functions from pixels and from tokens to embeddings, with no shortcut."""

    @abc.abstractmethod
    def describe_inputs(self) -> Preprocessing: ...

    @abc.abstractmethod
    def pretrained_weights(self) -> Tensors:
        """Downloads them if it must. Raises ConfigError, naming the alternatives, if they cannot be had."""

    @abc.abstractmethod
    def write_config(self, folder: Path) -> None:
        """Everything but the weights that the library needs to load a folder."""

    @abc.abstractmethod
    def identity(self) -> str:
        """Differs between two sources that would compute differently from equal weights."""

    @cached_property
    def preprocessing(self) -> Preprocessing:
        return self.describe_inputs()

    @property
    def licence(self) -> str | None:
        """Where it is known to restrict use."""
        return None

    @property
    def has_stored_base(self) -> bool:
        """Whether the base weights lie in a file, so that checkpoints need not repeat the frozen ones."""
        return self.config.pretrained is not None

    def skeleton(self) -> nn.Module:
        with parameters_on_meta(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return self.build().float()

    def base_weights(self) -> Tensors:
        if self.has_stored_base:
            return self.pretrained_weights()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return {name: LazyTensor.of(tensor) for name, tensor in self.build().state_dict().items()}

    def write_model(self, folder: Path, weights: Tensors) -> None:
        self.write_config(folder)
        write_tensors(folder / self.weights_file, weights)
