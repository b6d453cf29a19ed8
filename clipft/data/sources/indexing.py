"""Turns a table, a folder or remote shards into parts. An index keeps the layout that it was read by."""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO

from filelock import FileLock
from pydantic import TypeAdapter

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.sources import migration, splits
from clipft.data.sources.choice import Context
from clipft.data.sources.doubts import refuse_doubts
from clipft.data.sources.entries import records_of
from clipft.data.sources.folders.companions import lists_above
from clipft.data.sources.folders.detect import detect_folder
from clipft.data.sources.folders.folder_tables import tables_above
from clipft.data.sources.folders.read import files_on_disk, read_folder
from clipft.data.sources.layout import Fields, FolderLayout, Layout
from clipft.data.sources.selection import selected
from clipft.data.sources.shards.remote import RemoteListing, RemotePart
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.downloads import PictureStore, Snapshot
from clipft.data.sources.storage.index import Findings, IndexCache, IndexInfo, Record, file_stamp
from clipft.data.sources.storage.part import IndexedPart, Part
from clipft.data.sources.storage.shard_cache import ShardCache
from clipft.data.sources.tables.detect import detect_table
from clipft.data.sources.tables.read import read_table, urls_of
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.hashing import digest_of
from clipft.util.locations import local_path, redact

_LAYOUT: TypeAdapter[Layout] = TypeAdapter(Layout)


def detect(path: str, context: Context) -> Layout:
    if context.is_first_release:
        return migration.first_layout(path, context)
    return detect_folder(path, context) if archives.is_dir(path) else detect_table(path, context)


def read(
    layout: Layout, info: IndexInfo, pictures: Path, data: DataConfig, store: PictureStore
) -> Iterator[Record]:
    layout.describe(info)
    if isinstance(layout, FolderLayout):
        fields, root = layout.tables[0].fields if layout.tables else layout.fields, layout.path
        entries = read_folder(layout, info, pictures, store)
    else:
        fields, root, entries = layout.fields, layout.root or "", read_table(layout, info, pictures, store)
    return records_of(selected(entries, root, data, info), fields, info)


def open_indexed(
    path: str,
    context: Context,
    cache: CacheConfig,
    layouts: dict[str, Layout],
    downloads: dict[str, Snapshot],
) -> Part:
    """A table or a folder, by its entries in `layouts` and `downloads`. If it has none, they are added."""
    data = context.data
    keys = Fields.of_members(data), data.image_root and local_path(data.image_root), data.separator
    newer = (data.sheet, data.label_separator, data.exclude) if context.is_current else ()
    name = digest_of(path, repr(keys), context.asks, context.is_first_release, *newer)
    known = layouts.get(name)
    part = _indexed(path, name, context, cache, known, downloads.get(name) if known else None)
    layouts[name] = layout = _LAYOUT.validate_python(part.index.info.layout)
    if known or "data.private_urls" not in part.index.info.used_keys:
        return part
    tables = layout.tables if isinstance(layout, FolderLayout) else [layout]
    with FileLock(part.index.path.with_suffix(".lock")):  # one rank asks, and the others find its answers
        downloads[name] = PictureStore(data, cache).refresh(
            lambda: itertools.chain(*map(urls_of, tables)), context.began
        )
    return _indexed(path, name, context, cache, layout, downloads[name])


def _indexed(
    path: str,
    name: str,
    context: Context,
    cache: CacheConfig,
    known: Layout | None,
    snapshot: Snapshot | None,
) -> IndexedPart:
    data, indexes = context.data, IndexCache(cache)
    # These decide no layout, but what is doubted and what is read.
    settles = bool(data.class_names), context.splits == ("all",), context.version, repr(snapshot)
    index_name = name, context.is_current, data.split_file, data.private_urls, settles
    pictures, watched = indexes.side_file(index_name, ".bin"), indexes.side_file(index_name, ".paths")

    def scan(info: IndexInfo) -> Iterator[Record]:
        layout = known or detect(path, context)
        info.layout, info.is_detected = asdict(layout), not known
        names_paths = not isinstance(layout, FolderLayout) or layout.tables
        records = read(layout, info, pictures, data, PictureStore(data, cache, snapshot))
        first = list(itertools.islice(records, 1))  # downloads come before it, and have their own bar
        with _open(watched, "w") as file, console.progress(f"Indexing {Path(path).name}", None) as advance:
            for record in itertools.chain(first, records):
                if names_paths and record.location and isinstance(record.location, str):
                    file.write(_path_to_watch(record) + "\n")
                advance()
                yield record

    def stamp(info: IndexInfo) -> str:
        if not (known == _LAYOUT.validate_python(info.layout) if known else info.is_detected):
            return "another layout"
        above = [*tables_above(path), *lists_above(path)] if archives.is_dir(path) else ()
        others = [str(pictures), *data.split_file]
        return "".join(map(file_stamp, (files_on_disk(path), above, others, _paths_in(watched))))

    return IndexedPart(indexes.get(index_name, stamp, scan), path, pictures)


def _path_to_watch(record: Record) -> str:
    """A missing picture may turn up under another extension, which changes its folder."""
    is_missing = record.problem and not os.path.exists(record.location)
    return os.path.dirname(record.location) if is_missing else record.location


def _paths_in(watched: Path) -> Iterator[str]:
    if watched.exists():
        with _open(watched, "r") as file:
            yield from (line[:-1] for line in file)


def _open(watched: Path, mode: str) -> IO[str]:
    return watched.open(mode, encoding="utf-8", errors="surrogatepass", newline="\n")


def open_remote(places: Sequence[str], context: Context, cache: CacheConfig, found: Findings) -> list[Part]:
    data, role, listing = context.data, context.role, RemoteListing()
    urls = [url for place in places for url in listing.shards_at(place)]
    urls = splits.select_files(urls, context, redact(places[0]), found)
    # What the shards hold is not known yet, so any key that can apply to one may do so.
    found.uses(role.split_key, "data.image_key", "data.caption_key", "data.caption_lines")
    found.uses(
        "data.label_key", "data.multi_label", "data.label_separator", "data.template", "data.class_names"
    )
    said, lock = set[str](), threading.Lock()

    def inspect(shard: str, info: IndexInfo) -> None:
        if info.damage and not data.partial_shards:
            raise DataError(
                f"Cannot use {shard}: {info.damage}.\n"
                "Upload it again, or start a run on what is whole with data.partial_shards=true."
            )
        if context.asks:
            splits.refuse_other_splits(info.splits, context, shard)
        with lock:  # shards are fetched in threads
            found.absorb(info)
            refuse_doubts(found, context, shard)
        damage = [f"{info.damage}; only what is whole is used."] if info.damage else []
        for note in (note for note in (*damage, *info.notes) if note not in said):
            said.add(note)
            console.warn(f"{shard}: {note}")

    fields, copies, indexes = Fields.of_members(data), ShardCache(cache), IndexCache(cache)
    shards = zip(urls, listing.entries_of(urls), strict=True)
    return [RemotePart(url, entry, fields, copies, indexes, inspect) for url, entry in shards]
