"""Download some files of a repository on the Hugging Face Hub."""

import inspect
import time
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from huggingface_hub.utils import filter_repo_objects, tqdm

from clipft.errors import ConfigError, first_line

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.py")
_SILENT_SECONDS = 3.0


class _DelayedProgressBar(tqdm):
    """Appears only after a few seconds, because the hub also draws bars for cached files."""

    monitor_interval = 0  # its thread would outlive the download

    def __init__(self, *args: Any, **options: Any) -> None:
        self._shown_from = time.monotonic() + _SILENT_SECONDS
        super().__init__(*args, **options | {"delay": _SILENT_SECONDS})

    def display(self, *args: Any, **options: Any) -> bool:
        return time.monotonic() >= self._shown_from and super().display(*args, **options)


@cache
def snapshot(name: str, patterns: tuple[str, ...], revision: str | None, kind: str = "model") -> Path:
    """Cached, so that a run keeps to one revision and does not wait for the hub at every save."""
    try:
        if kind == "model" and (folder := _file_by_file(name, patterns, revision)):
            return folder
        return Path(
            huggingface_hub.snapshot_download(
                name,
                repo_type=kind,
                revision=revision,
                allow_patterns=list(patterns),
                tqdm_class=_DelayedProgressBar,
            )
        )
    except Exception as error:  # the client's errors share no base class across versions
        raise ConfigError(reason_of(error)) from None


def reason_of(error: BaseException) -> str:
    """One line with what the Hub said. The client's own first line has only the status."""
    answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if isinstance(answer, GatedRepoError):
        return "The repository is gated. Accept its terms on the Hub, and log in with `hf auth login`."
    if isinstance(answer, HfHubHTTPError) and answer.server_message:
        return f"The Hub answered {answer.response.status_code}: {' '.join(answer.server_message.split())}"
    return first_line(error)


def _file_by_file(name: str, patterns: tuple[str, ...], revision: str | None) -> Path | None:
    """Some mirrors serve a model's files, but not the listing that `snapshot_download` asks for."""
    try:
        info = huggingface_hub.model_info(name, revision=revision)
    except Exception:  # `snapshot_download` then uses an earlier download, or gives the reason
        return None
    download, folder = huggingface_hub.hf_hub_download, None
    takes_bar = "tqdm_class" in inspect.signature(download).parameters  # not under transformers 4
    bar: dict[str, Any] = {"tqdm_class": _DelayedProgressBar} if takes_bar else {}
    for file in filter_repo_objects(
        [each.rfilename for each in info.siblings or ()], allow_patterns=list(patterns)
    ):
        # A download asks the hub about each file, even one that is cached at the newest commit.
        path = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
        if not (isinstance(path, str) and Path(path).parents[file.count("/")].name == info.sha):
            path = download(name, file, revision=revision, **bar)
        folder = Path(path).parents[file.count("/")]
    return folder
