"""Shards behind a URL or a command. Only the files that state their sizes are read before training."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.sample import Sample
from clipft.data.sources.contents import Choices
from clipft.data.sources.found import Found
from clipft.data.sources.manifest import MANIFEST, SIZES, Stated, read_stats, stated_shards, stats_name
from clipft.data.sources.members import scan_shard
from clipft.data.sources.staged import LeasedPart, unpack
from clipft.data.sources.tar import is_compressed, is_shard_name
from clipft.data.sources.text import is_about_encoding
from clipft.data.storage import transport
from clipft.data.storage.index import Index
from clipft.data.storage.index_cache import IndexCache
from clipft.data.storage.part import Demand, Part
from clipft.data.storage.shard_cache import Lease, ShardCache
from clipft.data.storage.transport import Status, is_http, join_url, split_url
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.hashing import digest_of
from clipft.util.locations import is_command, natural_order, redact

_PARALLEL_REQUESTS = 16

_StatedIn = Callable[[str, str], dict[str, Stated]]


class RemotePart(Part):
    staged = remote = True

    def __init__(
        self, url: str, stated: Stated, data: DataConfig, copies: ShardCache, indexes: IndexCache
    ) -> None:
        self._url, self._stated, self._copies, self._indexes = url, stated, copies, indexes
        self._choices, self._partial = Choices.from_config(data), data.partial_shards
        self._index_name = ("remote shard", url, self._choices)
        self._reported = False
        self.source, self.count = redact(url), stated.samples
        self._digest = stated.digest if self._choices == Choices() else None
        self.identity = self._digest or digest_of(re.split(r"[/\s]", self.source)[-1], stated, self._choices)

    def sample(self, row: int) -> Sample:
        raise LookupError(f"{self.source} is read through the part that `open` gives.")

    def recall_count(self) -> int | None:
        if self.count is not None:
            return self.count
        index = self._indexes.last_built(self._index_name)
        return index.size if index and (self._partial or not index.facts.damage) else None

    def open(self, demand: Demand) -> Part:
        status = Status(None, _this_launch()) if is_command(self._url) else transport.status_of(self._url)
        if None not in (status.size, self._stated.size) and status.size != self._stated.size:
            raise self._not_as_stated(f"{status.size:,} bytes", f"{self._stated.size:,}")
        lease = self._fetch(status, demand)
        index = self._indexes.get(
            self._index_name,
            lambda _: f"{status.version} {self._stated.digest} {os.path.getsize(lease.path)}",
            lambda facts: scan_shard(lease.path, self.source, self._choices, facts),
        )
        try:
            self._check(index)
        except DataError:
            self._copies.discard(lease)  # so that the next run sees a mended upload
            index.path.unlink(missing_ok=True)
            raise
        return LeasedPart(index, self.source, lease)

    def _fetch(self, status: Status, demand: Demand) -> Lease:
        name = (self._url, status.version, self._stated.digest)
        if lease := self._copies.find(("unpacked", name)):
            return lease
        download = functools.partial(transport.download, self._url, status.size)
        lease = self._copies.get(name, self.source, demand, download)
        if not is_compressed(lease.path):
            return lease
        plain = self._copies.get(
            ("unpacked", name), self.source, demand, functools.partial(unpack, lease.path)
        )
        self._copies.discard(lease)
        return plain

    def _check(self, index: Index) -> None:
        if index.facts.damage and not self._partial:
            raise DataError(
                f"Cannot use {self.source}: {index.facts.damage}.\n"
                "Upload it again, or start a run on what is whole with data.partial_shards=true."
            )
        if self.count is not None and index.size != self.count:
            raise self._not_as_stated(f"{index.size:,} samples", f"{self.count:,}")
        if self._digest and index.digest != self._digest:
            raise self._not_as_stated("one set of samples", "another")
        if not self._reported:  # the dataset's notes were printed before this shard was fetched
            self._reported = True
            if index.facts.damage:
                console.warn(f"{self.source}: {index.facts.damage}; only what is whole is used.")
            for note in filter(is_about_encoding, index.facts.notes):
                console.warn(f"{self.source}: {note}")

    def _not_as_stated(self, found: str, stated: str) -> DataError:
        return DataError(
            f"{self.source} has {found}, and the file that describes it says {stated}.\n"
            f"Upload the shard again, or mend the {MANIFEST}, {SIZES} or _stats.json beside it."
        )


def open_remote_shards(locations: Sequence[str], data: DataConfig, cache: CacheConfig) -> Found:
    stated_in = functools.cache(_stated_in)
    urls = [url for location in locations for url in _shards_at(location, stated_in)]
    stated = [Stated()] * len(urls) if is_command(urls[0]) else _stated_of(urls, stated_in)
    copies, indexes = ShardCache(cache), IndexCache(cache)
    return Found(
        [RemotePart(url, entry, data, copies, indexes) for url, entry in zip(urls, stated, strict=True)]
    )


def _stated_in(folder: str, query: str) -> dict[str, Stated]:
    return stated_shards(
        redact(folder), lambda name: transport.read_if_present(join_url(folder, name, query))
    )


def _shards_at(location: str, stated_in: _StatedIn) -> list[str]:
    folder, name, query = split_url(location)
    if is_command(location):
        return [location]
    if not is_http(location) and re.search(r"[*?\[]", location):
        return _shards_matching(location)
    if is_shard_name(name):
        return [location]
    folder = join_url(folder, name, "").rstrip("/")
    if listed := [join_url(folder, shard, query) for shard in stated_in(folder, query)]:
        return listed
    if not is_http(location):
        return _shards_matching(f"{folder}/*")
    if name:  # a download link need not end in .tar
        return [location]
    raise DataError(
        f"{redact(location)} has no {MANIFEST} or {SIZES} that lists its shards. "
        "Name them with a range, like {000..009}.tar."
    )


def _stated_of(urls: Sequence[str], stated_in: _StatedIn) -> list[Stated]:
    stated = [stated_in(folder, query).get(name, Stated()) for folder, name, query in map(split_url, urls)]
    if any(entry.samples for entry in stated) or _from_stats(urls[0]).samples is None:
        return stated
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
        return list(threads.map(_from_stats, urls))


def _shards_matching(pattern: str) -> list[str]:
    if urls := sorted(filter(is_shard_name, transport.matching(pattern)), key=natural_order):
        return urls
    raise DataError(f"No shards are found at {redact(pattern)}. Check the address and your credentials.")


def _from_stats(url: str) -> Stated:
    folder, name, query = split_url(url)
    return read_stats(transport.read_if_present(join_url(folder, stats_name(name), query)))


def _this_launch() -> str:
    """A command's output may change at any time, so it is kept for one launch, whose ranks share it."""
    launcher = psutil.Process(os.getppid() if "LOCAL_RANK" in os.environ else None)
    return f"{launcher.pid} {launcher.create_time()}"
