"""The back ends by name. Each is imported on use: their libraries are slow and large."""

import pkgutil
from pathlib import Path

from clipft.config.schema import ModelConfig
from clipft.models.source import ModelSource

_SOURCES = {
    "open_clip": "open_clip.source:OpenClipSource",
    "transformers": "transformers.source:TransformersSource",
    "custom": "custom:CustomSource",
}


def open_source(config: ModelConfig, seed: int, saved: Path | None = None) -> ModelSource:
    return pkgutil.resolve_name(f"{__name__}.{_SOURCES[config.backend]}")(config, seed, saved)
