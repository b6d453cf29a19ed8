"""Shards behind a URL or a command. Before training starts, only their manifest is read."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.sample import Sample
from clipft.data.sources.choice import Role
from clipft.data.sources.companions import MANIFEST_OPTIONS, Options
from clipft.data.sources.manifest import MANIFEST, SIZES, ManifestEntry, listed_shards, read_stats
from clipft.data.sources.members import scan_shard
from clipft.data.sources.shards import unpack
from clipft.data.sources.splits import are_splits, select_files
from clipft.data.sources.tar import is_compressed, is_shard_name
from clipft.data.storage import transport
from clipft.data.storage.index import Findings, Index, IndexCache
from clipft.data.storage.part import FetchEvents, IndexedPart, Part, Source
from clipft.data.storage.shard_cache import Lease, ShardCache
from clipft.data.storage.transport import Status, is_http, join_url, split_url
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.hashing import digest_of
from clipft.util.locations import is_command, natural_order, redact

_PARALLEL_REQUESTS = 16
_MIXED_SPLITS = "its samples mark several splits, and all are used. Download the shards to use only one."

_ManifestOf = Callable[[str, str], dict[str, ManifestEntry]]


class RemotePart(Part):
    staged = remote = True

    def __init__(
        self,
        url: str,
        entry: ManifestEntry,
        data: DataConfig,
        shard_cache: ShardCache,
        indexes: IndexCache,
        said: set[str],
    ) -> None:
        self._url, self._entry, self._shard_cache, self._indexes = url, entry, shard_cache, indexes
        self._options, self._partial = Options.from_config(data), data.partial_shards
        self._reported, self._said = False, said  # the notes that any shard of the set has given
        self.source, self.count = redact(url), entry.samples
        self._digest = entry.digest if self._options._replace(is_version_1=True) == MANIFEST_OPTIONS else None
        name = re.split(r"[/\s]", self.source)[-1]
        self.identity = self._digest or digest_of(name, entry, self._options.identity)

    def sample(self, row: int) -> Sample:
        raise LookupError(f"{self.source} is read through the part that `open` gives.")

    def cached_count(self) -> int | None:
        if self.count is not None:
            return self.count
        index = self._indexes.last_built(self._index_name(self._options))
        return index.size if index and (self._partial or not index.info.damage) else None

    def open(self, events: FetchEvents) -> Part:
        status = Status(None, _this_launch()) if is_command(self._url) else transport.status_of(self._url)
        if None not in (status.size, self._entry.size) and status.size != self._entry.size:
            raise self._mismatch(f"{status.size:,} bytes", f"{self._entry.size:,}")
        lease = self._fetch(status, events)
        index = self._index(lease, status, self._options)
        listed = self._index(lease, status, MANIFEST_OPTIONS) if self._digest else index
        try:
            self._check(index, listed.digest)
        except DataError:
            Path(lease).unlink(missing_ok=True)  # so that the next run sees a mended upload
            index.path.unlink(missing_ok=True)
            listed.path.unlink(missing_ok=True)
            raise
        return IndexedPart(index, self.source, lease)

    def _index_name(self, options: Options) -> object:
        return "remote shard", self._url, options.identity

    def _index(self, lease: Lease, status: Status, options: Options) -> Index:
        return self._indexes.get(
            self._index_name(options),
            lambda _: f"{status.version} {self._entry.digest} {os.path.getsize(lease.path)}",
            lambda info: scan_shard(lease.path, self.source, options, info),
        )

    def _fetch(self, status: Status, events: FetchEvents) -> Lease:
        name = (self._url, status.version, self._entry.digest)
        if lease := self._shard_cache.find(("unpacked", name)):
            return lease
        download = functools.partial(transport.download, self._url, status.size)
        lease = self._shard_cache.get(name, self.source, events, download)
        if not is_compressed(lease.path):
            return lease
        decompress = functools.partial(unpack, lease.path)
        plain = self._shard_cache.get(("unpacked", name), self.source, events, decompress)
        Path(lease).unlink(missing_ok=True)
        return plain

    def _check(self, index: Index, digest: str) -> None:
        if index.info.damage and not self._partial:
            raise DataError(
                f"Cannot use {self.source}: {index.info.damage}.\n"
                "Upload it again, or start a run on what is whole with data.partial_shards=true."
            )
        if self.count is not None and index.size != self.count:
            raise self._mismatch(f"{index.size:,} samples", f"{self.count:,}")
        if self._digest and digest != self._digest:
            raise self._mismatch("one set of samples", "another")
        if not self._reported:  # the dataset's notes were printed before this shard was fetched
            self._reported = True
            if index.info.damage:
                console.warn(f"{self.source}: {index.info.damage}; only what is whole is used.")
            for note in (*index.info.notes, *[_MIXED_SPLITS] * are_splits(index.info.splits)):
                if note not in self._said:
                    self._said.add(note)
                    console.warn(f"{self.source}: {note}")

    def _mismatch(self, found: str, stated: str) -> DataError:
        return DataError(
            f"{self.source} has {found}, and the file that describes it says {stated}.\n"
            f"Upload the shard again, or mend the {MANIFEST}, {SIZES} or _stats.json beside it."
        )


def open_remote_shards(locations: Sequence[str], data: DataConfig, cache: CacheConfig, role: Role) -> Source:
    manifest_of = functools.cache(_manifest_of)
    urls = [url for location in locations for url in _shards_at(location, manifest_of)]
    # What the shards hold is not known yet, so any key that can apply to one may do so.
    keys = (
        "image_key",
        "caption_key",
        "caption_lines",
        "label_key",
        "multi_label",
        "template",
        "class_names",
    )
    findings, said = Findings(used_keys=[f"data.{key}" for key in keys]), set[str]()
    urls = select_files(urls, data, role, redact(locations[0]), findings)
    entries = [ManifestEntry()] * len(urls) if is_command(urls[0]) else _entries_of(urls, manifest_of)
    shard_cache, indexes = ShardCache(cache), IndexCache(cache)
    pairs = zip(urls, entries, strict=True)
    return Source([RemotePart(*pair, data, shard_cache, indexes, said) for pair in pairs], findings=findings)


def _manifest_of(folder: str, query: str) -> dict[str, ManifestEntry]:
    return listed_shards(
        redact(folder), lambda name: transport.read_if_present(join_url(folder, name, query))
    )


def _shards_at(location: str, manifest_of: _ManifestOf) -> list[str]:
    folder, name, query = split_url(location)
    if is_command(location):
        return [location]
    if not is_http(location) and re.search(r"[*?\[]", location):
        return _shards_matching(location)
    if is_shard_name(name):
        return [location]
    folder = join_url(folder, name, "").rstrip("/")
    if listed := [join_url(folder, shard, query) for shard in manifest_of(folder, query)]:
        return listed
    if not is_http(location):
        return _shards_matching(f"{folder}/*")
    if name:  # a download link need not end in .tar
        return [location]
    raise DataError(
        f"{redact(location)} has no {MANIFEST} or {SIZES} that lists its shards. "
        "Name them with a range, like {000..009}.tar."
    )


def _entries_of(urls: Sequence[str], manifest_of: _ManifestOf) -> list[ManifestEntry]:
    entries = [
        manifest_of(folder, query).get(name, ManifestEntry()) for folder, name, query in map(split_url, urls)
    ]
    if any(entry.samples for entry in entries) or _from_stats(urls[0]).samples is None:
        return entries
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
        return list(threads.map(_from_stats, urls))


def _shards_matching(pattern: str) -> list[str]:
    if urls := sorted(filter(is_shard_name, transport.matching(pattern)), key=natural_order):
        return urls
    raise DataError(f"No shards are found at {redact(pattern)}. Check the address and your credentials.")


def _from_stats(url: str) -> ManifestEntry:
    folder, name, query = split_url(url)
    return read_stats(name, lambda stats: transport.read_if_present(join_url(folder, stats, query)))


def _this_launch() -> str:
    """Names this launch, on every rank. A command's output can change, so it is cached for one launch."""
    launcher = psutil.Process(os.getppid() if "LOCAL_RANK" in os.environ else None)
    return f"{launcher.pid} {launcher.create_time()}"
