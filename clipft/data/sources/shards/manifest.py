"""Manifests and size files beside shards. They may name only files, never paths, URLs or commands."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from clipft.data.sources.layout import Fields
from clipft.data.sources.storage.tar import is_shard_name
from clipft.errors import DataError
from clipft.util.files import write_json
from clipft.util.locations import natural_order

MANIFEST, SIZES = "manifest.json", "sizes.json"
MANIFEST_FORMAT, MANIFEST_VERSION = "clipft-shards", 1
MANIFEST_FIELDS = Fields(multi_label=False, probe=True)  # a manifest's digests are those of this reading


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
