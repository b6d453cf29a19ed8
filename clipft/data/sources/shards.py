"""Local webdataset shards, written by any tool."""

import contextlib
import os
from collections.abc import Sequence

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.batch import Skip
from clipft.data.io_errors import reading
from clipft.data.sources.choice import Role
from clipft.data.sources.companions import Options
from clipft.data.sources.listing import walk
from clipft.data.sources.manifest import local_manifest
from clipft.data.sources.members import scan_shard
from clipft.data.sources.splits import select_files
from clipft.data.sources.tar import DamagedTar, is_compressed, is_shard_name, open_tar
from clipft.data.storage.index import Findings, Index, IndexCache, file_stamp
from clipft.data.storage.part import FetchEvents, IndexedPart, Part, Source
from clipft.data.storage.shard_cache import CacheWriter, ShardCache
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.locations import natural_order
from clipft.util.units import MIB

_MAX_NAMED = 5


class CompressedPart(IndexedPart):
    """A compressed local shard. It is indexed as it is, and unpacked when its pictures are needed."""

    staged = True

    def __init__(self, index: Index, path: str, cache: ShardCache) -> None:
        super().__init__(index, path)
        self._cache = cache

    def open(self, events: FetchEvents) -> Part:
        name = ("unpacked", self.index.info.stamp)
        lease = self._cache.get(name, self.source, events, lambda writer: unpack(self.source, writer))
        return IndexedPart(self.index, self.source, lease)


def unpack(path: str, writer: CacheWriter) -> None:
    """Stops without an error at damage, which indexing reports."""
    with contextlib.suppress(DamagedTar), reading(path), open_tar(path) as file:
        while block := file.read1(MIB):  # type: ignore[attr-defined]
            writer.write(block)


def shards_in(folder: str) -> list[str]:
    """The folder's shards, with any that its manifest names but that are missing."""
    with reading(folder):
        names = {name for name in os.listdir(folder) if is_shard_name(name) and not name.startswith(".")}
        names.update(local_manifest(folder))
    return [os.path.join(folder, name) for name in sorted(names, key=natural_order)]


def shards_under(folder: str) -> list[str]:
    """The folder's own shards. If it has none, and no images, those of the folders in it."""
    if found := shards_in(folder):
        return found
    for listing in walk(folder):
        if listing.images:
            return []
        found += shards_in(listing.path) if any(map(is_shard_name, listing.files)) else []
    return found


def index_shard(path: str, options: Options, indexes: IndexCache) -> Index:
    return indexes.get(
        ("shard", path, options.identity),
        lambda _: file_stamp([path]),
        lambda info: scan_shard(path, path, options, info),
    )


def open_shards(locations: Sequence[str], data: DataConfig, cache: CacheConfig, role: Role) -> Source:
    """Local shards are indexed here, so that a damaged one is refused before the first step."""
    if any(map(is_shard_name, locations)):  # a glob also matches the files that describe the shards
        locations = [path for path in locations if not path.endswith((".json", ".parquet"))]
    paths = [shard for path in locations for shard in (shards_under(path) if os.path.isdir(path) else [path])]
    findings = Findings()
    paths = select_files(paths, data, role, os.path.commonpath(locations), findings)
    options, indexes, shard_cache = Options.from_config(data), IndexCache(cache), ShardCache(cache)
    damaged = [Skip("*", path, "it is missing") for path in paths if not os.path.isfile(path)]
    _refuse_damage(damaged, data)
    parts: list[Part] = []
    with console.progress("Indexing shards", len(paths)) as advance:
        for path in filter(os.path.isfile, paths):
            index = index_shard(path, options, indexes)
            if index.info.damage:
                damaged.append(Skip("*", path, index.info.damage))
            with reading(path):
                compressed = is_compressed(path)
            parts.append(
                CompressedPart(index, path, shard_cache) if compressed else IndexedPart(index, path, path)
            )
            advance()
    _refuse_damage(damaged, data)
    return Source(parts, damaged, findings)


def _refuse_damage(damaged: Sequence[Skip], data: DataConfig) -> None:
    if damaged and not data.partial_shards:
        lines = [f"Cannot use {skip.source}: {skip.reason}." for skip in damaged[:_MAX_NAMED]]
        if len(damaged) > _MAX_NAMED:
            lines.append(f"There are {len(damaged) - _MAX_NAMED:,} more such shards.")
        raise DataError(
            "\n".join(lines) + "\nFetch or write the data again, or train on what is whole with "
            "data.partial_shards=true. A resume also needs data.allow_changes=true."
        )
