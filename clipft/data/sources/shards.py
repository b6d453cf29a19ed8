"""Sets of webdataset shards, from any tool."""

import os
from collections.abc import Sequence
from pathlib import Path

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.batch import Skip
from clipft.data.io_errors import reading
from clipft.data.sources.contents import Choices
from clipft.data.sources.found import Found
from clipft.data.sources.manifest import MANIFEST, read_manifest
from clipft.data.sources.members import scan_shard
from clipft.data.sources.staged import CompressedPart
from clipft.data.sources.tar import is_compressed, is_shard_name
from clipft.data.storage.index import Index
from clipft.data.storage.index_cache import IndexCache, file_stamp
from clipft.data.storage.part import IndexedPart
from clipft.data.storage.shard_cache import ShardCache
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.locations import is_remote, natural_order

_MAX_NAMED = 5


def shards_in(folder: str) -> list[str]:
    """Those that are there, and those that a manifest says should be."""
    with reading(folder):
        names = {name for name in os.listdir(folder) if is_shard_name(name) and not name.startswith(".")}
        manifest = Path(folder, MANIFEST)
        names.update(read_manifest(folder, manifest.read_bytes()) if manifest.is_file() else ())
    return [os.path.join(folder, name) for name in sorted(names, key=natural_order)]


def index_shard(path: str, choices: Choices, indexes: IndexCache) -> Index:
    return indexes.get(
        ("shard", path, choices),
        lambda _: file_stamp([path]),
        lambda facts: scan_shard(path, path, choices, facts),
    )


def open_shards(locations: Sequence[str], data: DataConfig, cache: CacheConfig) -> Found:
    """Local shards are indexed here, so that a damaged one is refused before the first step."""
    if is_remote(locations[0]):
        from clipft.data.sources.remote import open_remote_shards

        return open_remote_shards(locations, data, cache)
    if any(map(is_shard_name, locations)):  # a glob also matches the files that describe the shards
        locations = [path for path in locations if not path.endswith((".json", ".parquet"))]
    paths = [shard for path in locations for shard in (shards_in(path) if os.path.isdir(path) else [path])]
    choices, indexes, copies = Choices.from_config(data), IndexCache(cache), ShardCache(cache)
    found = Found(skipped=[Skip("*", path, "it is missing") for path in paths if not os.path.isfile(path)])
    _refuse_damage(found.skipped, data)
    with console.progress("Indexing shards", len(paths)) as advance:
        for path in filter(os.path.isfile, paths):
            index = index_shard(path, choices, indexes)
            if index.facts.damage:
                found.skipped.append(Skip("*", path, index.facts.damage))
            with reading(path):
                compressed = is_compressed(path)
            found.parts.append(
                CompressedPart(index, path, copies) if compressed else IndexedPart(index, path, path)
            )
            advance()
    _refuse_damage(found.skipped, data)
    found.notes = [f"{skip.source}: {skip.reason}; only what is whole is used." for skip in found.skipped]
    return found


def _refuse_damage(damaged: Sequence[Skip], data: DataConfig) -> None:
    if damaged and not data.partial_shards:
        lines = [f"Cannot use {skip.source}: {skip.reason}." for skip in damaged[:_MAX_NAMED]]
        if len(damaged) > _MAX_NAMED:
            lines.append(f"There are {len(damaged) - _MAX_NAMED:,} more such shards.")
        raise DataError(
            "\n".join(lines) + "\nFetch or write the data again, or train on what is whole with "
            "data.partial_shards=true."
        )
