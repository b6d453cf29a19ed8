"""A data set on the Hugging Face Hub. Its shards are streamed, and any other files are downloaded."""

import contextlib
import functools
import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from clipft.data.sources.storage.tar import is_shard_name
from clipft.errors import ConfigError, DataError
from clipft.util.locations import HUB_DATA, natural_order

_REVISION = r"refs/convert/[\w.-]+|refs/pr/\d+|[^/]+"  # any other slash in a revision is written %2F
_FOLDER = re.compile(rf"{HUB_DATA}([\w.-]+/[\w.-]+)(?:@({_REVISION}))?(?:/([^*?{{\[]*?))?/*")


@dataclass(frozen=True)
class HubFolder:
    repo: str
    revision: str | None
    inner: str
    url: str  # of the repository

    @classmethod
    def at(cls, location: str, is_any: bool = False) -> "HubFolder | None":
        """None for a range, a glob and, unless `is_any`, tar files, which are read like any remote shards."""
        if not (match := _FOLDER.fullmatch(location)) or (is_shard_name(location) and not is_any):
            return None
        url = location[: match.end(2 if match[2] else 1)] + "/"
        folder = cls(match[1], match[2] and unquote(match[2]), match[3] or "", url)
        if not folder.names:
            raise DataError(f"Nothing is found at {location}. Check the path.")
        holds_shards = any(
            is_shard_name(name) and name.rpartition("/")[0] == folder.inner for name in folder.names
        )
        return None if holds_shards and not is_any else folder

    @property
    def names(self) -> list[str]:
        everything = _names(self.repo, self.revision)
        return [name for name in everything if f"{name}/".startswith(f"{self.inner}/".lstrip("/"))]

    def download(self, names: Sequence[str] | None = None) -> Path:
        """By default all of it, with the tables above it. Returns the copy of the repository."""
        from clipft.util.hub import snapshot

        inner = glob.escape(self.inner)
        patterns = map(glob.escape, names) if names else (f"{inner}/*".lstrip("/"), inner, "metadata.*")
        try:
            return snapshot(self.repo, tuple(filter(None, patterns)), self.revision, "dataset")
        except ConfigError as error:
            raise DataError(f"{self.repo} could not be downloaded: {error}") from None


@functools.cache
def _names(repo: str, revision: str | None) -> list[str]:
    import huggingface_hub as hub

    from clipft.util.hub import reason_of

    try:
        return sorted(hub.list_repo_files(repo, repo_type="dataset", revision=revision), key=natural_order)
    except Exception as error:
        # The whole listing is needed, or the one split that was downloaded would serve as any other.
        with contextlib.suppress(Exception):
            cached = hub.get_cached_repo_tree(repo, repo_type="dataset", revision=revision)
            return sorted((file.path for file in cached), key=natural_order)
        raise DataError(
            f"{repo} is neither a path here nor a data set that the Hub gives: {reason_of(error)}\n"
            "Check the name and the network. A private or gated set needs `hf auth login`."
        ) from None
