"""Shards behind a URL or a command, and data sets on the Hub. Before training, only listings are read."""

import contextlib
import functools
import glob
import itertools
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import psutil

from clipft.config.schema import CacheConfig
from clipft.data.sample import Sample
from clipft.data.sources import splits
from clipft.data.sources.entries import WRONG_ONLY, refuse_doubts
from clipft.data.sources.layout import ROLES, Context, Fields
from clipft.data.sources.shards.local import (
    MANIFEST,
    MANIFEST_FIELDS,
    SIZES,
    ManifestEntry,
    listed_shards,
    read_stats,
    unpack,
)
from clipft.data.sources.shards.members import scan_shard
from clipft.data.sources.storage import transport
from clipft.data.sources.storage.index import (
    AT_ONCE,
    FetchEvents,
    Findings,
    Index,
    IndexCache,
    IndexedPart,
    IndexInfo,
    Part,
)
from clipft.data.sources.storage.shard_cache import Lease, ShardCache
from clipft.data.sources.storage.tar import is_compressed, is_shard_name
from clipft.data.sources.storage.transport import is_http, join_url, split_url
from clipft.errors import ConfigError, DataError
from clipft.parallel.job import RENDEZVOUS_FILE
from clipft.reporting import console
from clipft.util.hashing import digest_of
from clipft.util.locations import HUB_DATA, is_command, natural_order, redact

_PARALLEL_REQUESTS = 16
_OPENINGS = itertools.count()
_Listing = Callable[[str, str], dict[str, ManifestEntry]]  # of a folder, with its query
_REVISION = r"refs/convert/[\w.-]+|refs/pr/\d+|[^/]+"  # any other slash in a revision is written %2F
_FOLDER = re.compile(rf"{HUB_DATA}([\w.-]+/[\w.-]+)(?:@({_REVISION}))?(?:/([^*?{{\[]*?))?/*")


class RemotePart(Part):
    staged = remote = True

    def __init__(self, url: str, entry: ManifestEntry, shards: "_RemoteShards") -> None:
        self._url, self.entry, self._shards, self.fields = url, entry, shards, shards.fields
        self.source, self.count, self.packed_as = redact(url), entry.samples, entry.digest
        self.name = re.split(r"[/\s]", self.source)[-1]
        self.identity = _identity(self.name, entry, self.fields)
        self._status = (None, _this_opening()) if is_command(url) else None
        self._is_inspected = False

    def sample(self, row: int) -> Sample:
        raise LookupError(f"{self.source} is read through the part that `open` gives.")

    def cached_count(self) -> int | None:
        if self.count is not None:
            return self.count
        index = self._shards.indexes.last_built(self._index_name(self.fields))
        return index.size if index and not index.info.damage else None

    def open(self, events: FetchEvents = AT_ONCE) -> Part:
        size, version = self._status or transport.status_of(self._url)
        if None not in (size, self.entry.size) and size != self.entry.size:
            raise self._mismatch(f"{size:,} bytes", f"{self.entry.size:,}")
        lease = self._fetch(size, version, events)

        def indexed(fields: Fields) -> Index:
            stamp = f"{version} {self.entry.digest} {os.path.getsize(lease)}"
            scan = functools.partial(scan_shard, lease.path, self.source, fields)
            return self._shards.indexes.get(self._index_name(fields), lambda _: stamp, scan)

        index = indexed(self.fields)
        listed = indexed(MANIFEST_FIELDS) if self.packed_as else index
        try:
            if index.info.damage or not self._is_inspected:
                self._shards.inspect(self.source, index.info)
                self._is_inspected = True
            if self.count is not None and index.info.passed_over[WRONG_ONLY]:
                raise DataError(
                    f"{self.source} holds pairs that are marked wrong, and a remote shard is used whole.\n"
                    "Download the shards to use data.relevance_key."
                )
            if self.count is not None and index.size != self.count:
                raise self._mismatch(f"{index.size:,} samples", f"{self.count:,}")
            if self.packed_as not in (None, listed.digest):
                raise self._mismatch("one set of samples", "another")
        except DataError:
            for path in (Path(lease), index.path, listed.path):  # so that the next run sees a mended upload
                path.unlink(missing_ok=True)
            raise
        return IndexedPart(index, self.source, lease)

    def _index_name(self, fields: Fields) -> object:
        return "remote shard", self._url, astuple(fields)

    def _fetch(self, size: int | None, version: str, events: FetchEvents) -> Lease:
        name, copies = (self._url, version, self.entry.digest), self._shards.copies
        if lease := copies.find(("unpacked", name)):
            return lease
        lease = copies.get(name, self.source, events, functools.partial(transport.download, self._url, size))
        if not is_compressed(lease.path):
            return lease
        plain = copies.get(("unpacked", name), self.source, events, functools.partial(unpack, lease.path))
        Path(lease).unlink(missing_ok=True)
        return plain

    def _mismatch(self, found: str, stated: str) -> DataError:
        return DataError(
            f"{self.source} has {found}, and the file that describes it says {stated}.\n"
            f"Upload the shard again, or mend the {MANIFEST}, {SIZES} or _stats.json beside it."
        )


class _RemoteShards:
    """What the shards of one location share."""

    def __init__(self, context: Context, cache: CacheConfig, found: Findings) -> None:
        self.context, self.found, self.fields = context, found, context.stated(of_members=True)
        self.copies, self.indexes = ShardCache(cache), IndexCache(cache)
        self._said, self._lock = set[str](), threading.Lock()

    def inspect(self, shard: str, info: IndexInfo) -> None:
        """A shard may be refused when it first arrives."""
        if info.damage and not self.context.data.partial_shards:
            raise DataError(
                f"Cannot use {shard}: {info.damage}.\n"
                "Upload it again, or start a run on what is whole with data.partial_shards=true."
            )
        splits.refuse_other_splits(info.splits, self.context, shard)
        with self._lock:  # shards are fetched in threads
            self.found.absorb(info)
            refuse_doubts(self.found, self.context, shard)
        damage = [f"{info.damage}; only what is whole is used."] if info.damage else []
        for note in (note for note in (*damage, *info.notes) if note not in self._said):
            self._said.add(note)
            console.warn(f"{shard}: {note}")


def open_remote(places: Sequence[str], context: Context, cache: CacheConfig, found: Findings) -> list[Part]:
    @functools.cache
    def listed(folder: str, query: str) -> dict[str, ManifestEntry]:
        return listed_shards(redact(folder), _reader(folder, query))

    urls = [url for place in places for url in ([place] if is_command(place) else _shards_at(place, listed))]
    urls = splits.select_files(urls, context, redact(places[0]), found)
    # What the shards hold is not known yet, so any key that can apply to one may do so.
    found.uses(*(f"data.{each}_key" for each in ROLES), context.role.split_key)
    found.uses("data.caption_lines", "data.keep_markup")
    found.uses("data.multi_label", "data.label_separator", "data.template", "data.class_names")
    entries = [ManifestEntry()] * len(urls) if is_command(urls[0]) else _entries_of(urls, listed)
    shards = _RemoteShards(context, cache, found)
    return [RemotePart(url, entry, shards) for url, entry in zip(urls, entries, strict=True)]


def _reader(folder: str, query: str) -> Callable[[str], bytes | None]:
    return lambda name: transport.read_if_present(join_url(folder, name, query))


def _shards_at(location: str, listed: _Listing) -> list[str]:
    (folder, name, query), pattern = split_url(location), location
    if is_http(location) or not re.search(r"[*?\[]", location):
        if is_shard_name(name):
            return [location]
        folder = join_url(folder, name, "").rstrip("/")
        if urls := [join_url(folder, shard, query) for shard in listed(folder, query)]:
            return urls
        pattern = f"{folder}/*"
    if not is_http(location):
        if urls := sorted(filter(is_shard_name, transport.matching(pattern)), key=natural_order):
            return urls
        raise DataError(f"No shards are found at {redact(pattern)}. Check the address and your credentials.")
    if name:  # a download link need not end in .tar
        return [location]
    raise DataError(
        f"{redact(location)} has no {MANIFEST} or {SIZES} that lists its shards. "
        "Name them with a range, like {000..009}.tar."
    )


def _entries_of(urls: Sequence[str], listed: _Listing) -> list[ManifestEntry]:
    def from_stats(url: str) -> ManifestEntry:
        folder, name, query = split_url(url)
        return read_stats(name, _reader(folder, query))

    places = map(split_url, urls)
    entries = [listed(folder, query).get(name, ManifestEntry()) for folder, name, query in places]
    if any(entry.samples for entry in entries) or from_stats(urls[0]).samples is None:
        return entries
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
        return list(threads.map(from_stats, urls))


def _identity(name: str, entry: ManifestEntry, fields: Fields) -> str:
    """Stored runs hold these digests, so their ingredients cannot change."""
    plain = replace(fields, multi_label=bool(fields.multi_label), probe=True, is_literal=False)
    if entry.digest and plain == MANIFEST_FIELDS:
        return entry.digest
    keys = fields.image, fields.captions, fields.label, fields.encoding, bool(fields.multi_label)
    unusual = [fields.label_separator] if fields.label_separator else []
    newer = fields.flags, fields.relevance, fields.split, fields.off, fields.flag_values, fields.keeps_markup
    unusual += [] if fields.is_literal or not any(newer) else [repr(newer)]
    return digest_of(name, entry, [*keys, fields.negatives, fields.lines, fields.group or False, *unusual])


def _this_opening() -> str:
    """The same on every rank. A command's output can change, so it is cached only until it is opened anew."""
    launcher = psutil.Process(os.getppid() if "LOCAL_RANK" in os.environ else None)
    return f"{launcher.pid} {launcher.create_time()} {os.environ.get(RENDEZVOUS_FILE)} {next(_OPENINGS)}"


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
