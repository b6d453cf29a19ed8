"""Local shards, written by any tool, and their manifests, which may name no paths, URLs or commands."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.sample import Skip, reading
from clipft.data.sources.layout import Fields
from clipft.data.sources.paths import walk
from clipft.data.sources.shards.members import scan_shard
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.index import (
    AT_ONCE,
    FetchEvents,
    Index,
    IndexCache,
    IndexedPart,
    Part,
    Source,
    file_stamp,
)
from clipft.data.sources.storage.shard_cache import CacheWriter, ShardCache
from clipft.data.sources.storage.tar import DamagedTar, is_compressed, is_shard_name, open_tar
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.files import write_json
from clipft.util.locations import natural_order
from clipft.util.units import MIB

MANIFEST, SIZES = "manifest.json", "sizes.json"
MANIFEST_FORMAT, MANIFEST_VERSION = "clipft-shards", 1
MANIFEST_FIELDS = Fields(multi_label=False, probe=True)  # a manifest's digests are those of this reading
_MAX_NAMED = 5


class ManifestEntry(NamedTuple):
    samples: int | None = None
    size: int | None = None
    digest: str | None = None  # of the shard's index


def write_manifest(folder: Path, shards: dict[str, ManifestEntry]) -> None:
    """`sizes.json` is for open_clip's trainer."""
    entries = [
        {"name": name, "samples": entry.samples, "bytes": entry.size, "digest": entry.digest}
        for name, entry in shards.items()
    ]
    write_json(folder / SIZES, {name: entry.samples for name, entry in shards.items()})
    write_json(folder / MANIFEST, {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION, "shards": entries})


def listed_shards(folder: str, read: Callable[[str], bytes | None]) -> dict[str, ManifestEntry]:
    """From a manifest, else from `sizes.json`. `read` gives the file of that name, if there is one."""
    if shards := _read_manifest(folder, read(MANIFEST)):
        return shards
    sizes = _parsed(read(SIZES))
    names = sorted((name for name in sizes if _is_shard_file_name(name)), key=natural_order)
    return {name: ManifestEntry(_count(sizes[name])) for name in names}


def local_manifest(folder: str) -> dict[str, ManifestEntry]:
    path = Path(folder, MANIFEST)
    return _read_manifest(folder, path.read_bytes()) if path.is_file() else {}


def _read_manifest(folder: str, content: bytes | None) -> dict[str, ManifestEntry]:
    """Empty for another tool's manifest."""
    manifest = _parsed(content)
    if manifest.get("format") != MANIFEST_FORMAT:
        return {}
    if manifest.get("version") != MANIFEST_VERSION:
        raise DataError(f"The {MANIFEST} in {folder} has version {manifest.get('version')}. Upgrade clipft.")
    entries = manifest.get("shards")
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and _is_shard_file_name(entry.get("name")) for entry in entries
    ):
        raise DataError(
            f"The {MANIFEST} in {folder} names something other than shard files beside it. "
            "Delete it, or pack again."
        )
    return {
        entry["name"]: ManifestEntry(
            _count(entry.get("samples")), _count(entry.get("bytes")), entry.get("digest")
        )
        for entry in entries
    }


def read_stats(shard: str, read: Callable[[str], bytes | None]) -> ManifestEntry:
    """img2dataset writes `00000_stats.json` beside `00000.tar`."""
    stats = _parsed(read(f"{shard.partition('.')[0]}_stats.json"))
    return ManifestEntry(_count(stats.get("successes")))


def _parsed(content: bytes | None) -> dict[str, object]:
    try:
        value = json.loads(content or b"")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _count(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"[0-9]{1,15}", str(value)) else None


def _is_shard_file_name(name: object) -> bool:
    return isinstance(name, str) and is_shard_name(name) and not re.search(r"[/\\:\x00-\x1f]", name)


class CompressedPart(IndexedPart):
    """A compressed local shard. It is indexed as it is, and unpacked when its pictures are needed."""

    staged = True

    def __init__(self, index: Index, path: str, cache: ShardCache) -> None:
        super().__init__(index, path)
        self._cache = cache

    def open(self, events: FetchEvents = AT_ONCE) -> Part:
        name = ("unpacked", self.index.info.stamp)
        lease = self._cache.get(name, self.source, events, lambda writer: unpack(self.source, writer))
        return IndexedPart(self.index, self.source, lease)


def unpack(path: str, writer: CacheWriter) -> None:
    """Stops without an error at damage, which indexing reports."""
    with contextlib.suppress(DamagedTar), reading(path), open_tar(path) as file:
        while block := file.read1(MIB):  # type: ignore[attr-defined]
            writer.write(block)


def unpack_archive(location: str, cache: CacheConfig) -> None:
    """If the location leads into a compressed tar, that gets a plain copy in which readers can seek."""
    path = archives.on_disk(location)
    if not (is_shard_name(path) and os.path.isfile(path) and is_compressed(path)):
        return

    def fill(writer: CacheWriter) -> None:
        with reading(path), open_tar(path) as file:
            while block := file.read(MIB):
                writer.write(block)
                archives.refuse_expansion(path, writer.written)

    try:
        archives.unpacked[path] = ShardCache(cache).get(("archive", file_stamp([path])), path, AT_ONCE, fill)
    except DamagedTar as damage:
        raise DataError(f"Cannot use {path}: {damage}. Fetch or write it again.") from None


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


def index_shard(path: str, fields: Fields, cache: CacheConfig) -> Index:
    name, scan = ("named shard", path, astuple(fields)), functools.partial(scan_shard, path, path, fields)
    return IndexCache(cache).get(name, lambda _: file_stamp([path]), scan)


def open_shards(paths: Sequence[str], fields: Fields, data: DataConfig, cache: CacheConfig) -> Source:
    """Local shards are indexed here, so that a damaged one is refused before the first step."""
    copies, manifest_of = ShardCache(cache), functools.cache(local_manifest)
    damaged = [Skip("*", path, "it is missing") for path in paths if not os.path.isfile(path)]
    _refuse_damage(damaged, data)
    parts: list[Part] = []
    with console.progress("Indexing shards", len(paths)) as advance:
        for path in filter(os.path.isfile, paths):
            index = index_shard(path, fields, cache)
            if index.info.damage:
                damaged.append(Skip("*", path, index.info.damage))
            with reading(path):
                is_plain = not is_compressed(path)
                part = IndexedPart(index, path, path) if is_plain else CompressedPart(index, path, copies)
                listed = manifest_of(os.path.dirname(path)).get(os.path.basename(path), ManifestEntry())
                if (listed.samples, listed.size) == (index.size, os.path.getsize(path)):
                    part.packed_as = listed.digest
            parts.append(part)
            advance()
    _refuse_damage(damaged, data)
    return Source(parts, damaged)


def _refuse_damage(damaged: Sequence[Skip], data: DataConfig) -> None:
    if damaged and not data.partial_shards:
        lines = [f"Cannot use {skip.source}: {skip.reason}." for skip in damaged[:_MAX_NAMED]]
        if len(damaged) > _MAX_NAMED:
            lines.append(f"There are {len(damaged) - _MAX_NAMED:,} more such shards.")
        raise DataError(
            "\n".join(lines) + "\nFetch or write the data again, or train on what is whole with "
            "data.partial_shards=true. A resume also needs data.allow_changes=true."
        )
