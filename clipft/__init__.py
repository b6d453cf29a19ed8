"""Fine-tune CLIP-family models on your own image-caption pairs. This is the whole Python API."""

import importlib
from typing import TYPE_CHECKING, Any

from clipft.errors import ClipftError, ConfigError, DataError, DivergedError, DoesNotFitError, Interrupted
from clipft.version import __version__

if TYPE_CHECKING:
    from clipft.api import audit, evaluate, export, fit, load, load_config, resume, train

__all__ = [
    "ClipftError",
    "ConfigError",
    "DataError",
    "DivergedError",
    "DoesNotFitError",
    "Interrupted",
    "__version__",
    "audit",
    "evaluate",
    "export",
    "fit",
    "load",
    "load_config",
    "resume",
    "train",
]


def __getattr__(name: str) -> Any:
    """Imported on use, so that the data workers and `clipft --help` stay small and quick."""
    if name in __all__:
        return getattr(importlib.import_module("clipft.api"), name)
    raise AttributeError(f"module 'clipft' has no attribute '{name}'")
