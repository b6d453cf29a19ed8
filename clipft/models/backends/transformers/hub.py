"""Files from the Hugging Face hub."""

import functools
import time
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import tqdm

_SILENT_SECONDS = 3.0


class _LateBar(tqdm):
    """The hub draws its bars even for files that are already in its cache."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._shown_from = time.monotonic() + _SILENT_SECONDS
        super().__init__(*args, **options | {"delay": _SILENT_SECONDS})

    def display(self, *args: Any, **options: Any) -> bool:
        return time.monotonic() >= self._shown_from and super().display(*args, **options)


@functools.cache
def snapshot(name: str, patterns: tuple[str, ...]) -> Path:
    """Asked once, so that a run keeps to one revision and does not wait for the hub at every save."""
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), tqdm_class=_LateBar))
