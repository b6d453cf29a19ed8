"""The back ends by name. Each is imported on use: their libraries are slow and large."""

import importlib
from pathlib import Path

from clipft.models.source import ModelSource
from clipft.schema import ModelConfig

_SOURCES = {"open_clip": "OpenClipSource", "transformers": "TransformersSource", "custom": "CustomSource"}


def open_source(config: ModelConfig, seed: int, saved: Path | None = None) -> ModelSource:
    module = importlib.import_module(f"clipft.models.{config.backend}_backend")
    return getattr(module, _SOURCES[config.backend])(config, seed, saved)
