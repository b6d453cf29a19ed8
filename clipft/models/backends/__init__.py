"""The back ends by name. Each is imported on use: their libraries are slow and large."""

import importlib
import pkgutil
from pathlib import Path

import torch

from clipft.config.schema import ModelConfig
from clipft.errors import hidden
from clipft.models.source import ModelSource

_SOURCES = {
    "open_clip": "open_clip.source:OpenClipSource",
    "transformers": "transformers.source:TransformersSource",
    "custom": "custom:CustomSource",
}


def open_source(config: ModelConfig, seed: int, saved: Path | None = None) -> ModelSource:
    if not torch.accelerator.is_available():
        with hidden("triton"):  # the libraries import torch's compiler, and it would load 80 MiB for GPUs
            importlib.import_module("torch._dynamo")
    return pkgutil.resolve_name(f"{__name__}.{_SOURCES[config.backend]}")(config, seed, saved)
