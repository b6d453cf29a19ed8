"""Writes Python objects to shards, in one pass and in their own order."""

import contextlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.images import is_image_name, opened
from clipft.data.pack import PackOptions, write_shards
from clipft.data.sample import AUGMENTED_COPY, BadSample
from clipft.data.sources.cells import Row, flattened, group_in_path, image_in, is_url
from clipft.data.sources.entries import Entry, count, entry_of, refuse_doubts, with_mates
from clipft.data.sources.layout import Context, Role, TableFile, TableLayout
from clipft.data.sources.objects import picture_bytes, rows_of
from clipft.data.sources.paths import ImageRoot
from clipft.data.sources.roles import columns_of, fields_of
from clipft.data.sources.shards.local import write_manifest
from clipft.data.sources.sidecars import packed_document
from clipft.data.sources.splits import chosen_splits
from clipft.data.sources.storage.downloads import PictureStore
from clipft.data.sources.storage.index import Findings
from clipft.data.sources.tables.read import picture_names, with_one_picture
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util import files
from clipft.util.locations import redact
from clipft.util.units import GIB, MIB

MOST_UNCOUNTED = 100_000  # items of an iterable with no length, unless the user gives a limit
_HEAD_ROWS, _URLS_AT_ONCE, _LEAST_FREE_DISK = 16, 1000, GIB
_SHARDS = PackOptions(shard_size=1000, shard_bytes=256 * MIB)
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}


def spool(items: Any, out: Path, data: DataConfig, role: Role, cache: CacheConfig) -> Findings:
    """A bad item keeps its place, with the reason, so that it is skipped and counted like any bad sample."""
    what, context, findings = "data=" if role.is_training else "val=", Context(data, role), Findings()
    items = _own_split(items, context, what, findings)
    if not (hasattr(items, "__iter__") or hasattr(items, "__getitem__")):
        raise DataError(
            f"{what} is a {type(items).__name__}. Give a path, or an iterable of (image, caption) pairs."
        )
    size, rows = len(items) if isinstance(items, Sized) else None, rows_of(items, what)
    limit = data.max_pictures if role.is_training else None
    if size is None:
        rows = itertools.islice(rows, limit) if limit else _unless_endless(items, rows, out, role)
    with files.replacing(out) as folder, console.progress(f"Storing {what}", size) as advance:
        folder.mkdir()
        samples = _samples(rows, context, what, findings, cache, advance)
        write_manifest(folder, write_shards(folder, samples, _SHARDS))
        refuse_doubts(findings, context, what)
    return findings


def _own_split(items: Any, context: Context, what: str, findings: Findings) -> Any:
    """`load_dataset` gives a dict of splits."""
    parts = items.values() if isinstance(items, Mapping) else ()
    if not (parts and all(hasattr(each, "features") for each in parts)):
        return items
    counts = dict.fromkeys(map(str, items), 1)
    name, *others = chosen_splits(counts, "data set", context, what, findings) - {""}
    if others:
        raise DataError(f"Give {what} one split, or join them with datasets.concatenate_datasets.")
    return items[name]


def _unless_endless(items: Any, rows: Iterator[Row], out: Path, role: Role) -> Iterator[Row]:
    fix = "'data.max_pictures=N', which takes the first N" if role.is_training else "itertools.islice"
    if isinstance(items, itertools.cycle):
        raise DataError(f"The iterable is endless. Limit it with {fix}.")
    for number, row in enumerate(rows):
        is_full = number % 100 == 99 and shutil.disk_usage(out.parent).free < _LEAST_FREE_DISK
        if is_full or number >= MOST_UNCOUNTED:
            disk = ", and the disk is nearly full" if is_full else ""
            state = f"has not ended after {number:,} items{disk}"
            raise DataError(f"The iterable {state}. It may be endless, so give a limit with {fix}.")
        yield row


def _samples(
    rows: Iterator[Row],
    context: Context,
    what: str,
    findings: Findings,
    cache: CacheConfig,
    advance: Callable[[], None],
) -> Iterator[dict[str, bytes]]:
    data, head, kept, bad = context.data, list[Row](), dict[tuple[str, str], bytes](), 0
    rows = (row._replace(cells=flattened(row.cells)) for row in rows)
    for row in itertools.islice(rows, _HEAD_ROWS):
        head.append(row)
        # A generator may write every picture to one file, so a row that waits must keep its own.
        for name, cell in row.cells.items():
            if isinstance(cell, str) and (name == "image" or is_image_name(cell)):
                with contextlib.suppress(BadSample):
                    kept[row.place, cell.strip()] = picture_bytes(cell, data.image_root)
    if not head:
        raise DataError(f"{what} is empty. A generator can be used only once.")
    if not any(row.cells for row in head):
        raise DataError(f"{what} has no usable item: {head[0].problem}.")
    columns = columns_of(head, bool(data.class_names), len(head) < _HEAD_ROWS)
    needs = ("group", "relevance") if context.role.is_training else ()
    fields = fields_of(columns, head[0], context.stated(), what, findings.notes, needs)
    fields.describe_columns(findings)
    root, pattern = ImageRoot(data.image_root or os.getcwd()), fields.group_pattern or AUGMENTED_COPY.pattern
    column, layout = fields.image or "", TableLayout(TableFile(what, "json"), fields, root.folder)

    def name_of(row: Row) -> str:
        """With no cache, since the next row may write the same file again."""
        content = kept.get((row.place, str(image_in(row.cells.get(column)))))
        return picture_names(layout)(row._replace(cells={column: content}) if content else row)

    rows = with_one_picture(itertools.chain(head, rows), fields)
    for position, (row, picture) in enumerate(_with_pictures(rows, column, data, cache)):
        entry, cell = entry_of(row.cells, fields), row.cells.get(column)
        entry = with_mates(entry, row, fields, name_of) if fields.mates else entry
        path = path if isinstance(path := cell.get("path") if isinstance(cell, dict) else cell, str) else ""
        group = entry.group or group_in_path(path, pattern) or row.gallery
        entry = entry._replace(key=row.place, group=group)
        try:
            if row.problem or isinstance(picture, BadSample) or not picture:
                raise BadSample(row.problem or str(picture or "the image is missing"))
            content = kept.get((row.place, path.strip())) or picture_bytes(picture, data.image_root)
            with opened(content) as image:
                members = {_EXTENSIONS.get(image.format or "", (image.format or "").lower()): content}
            if not entry.is_wrong:
                count(entry, findings)
        except BadSample as reason:
            members, entry = {}, Entry(group=group, split=entry.split, problem=str(reason))
            if (bad := bad + 1) == position + 1 == _HEAD_ROWS:
                raise DataError(f"None of the first items of {what} can be used: {reason}.") from None
        name = redact(path) if is_url(path) else path and os.path.abspath(root.path(path))
        name = name or f"{what[:-1]}[{row.place.removeprefix('item ')}]"
        yield members | {"json": json.dumps(packed_document(entry, name=name)).encode()}
        advance()


def _with_pictures(
    rows: Iterator[Row], column: str, data: DataConfig, cache: CacheConfig
) -> Iterator[tuple[Row, object]]:
    """Rows that name a URL are taken many at a time. Any other is used before the next is made."""

    def url_in(row: Row) -> str:
        return cell if isinstance(cell := image_in(row.cells.get(column)), str) and is_url(cell) else ""

    began, firsts = time.time(), PictureStore(data, cache)
    for has_urls, run in itertools.groupby(rows, lambda row: bool(url_in(row))):
        if not has_urls:
            yield from ((row, row.cells.get(column)) for row in run)
        while some := list(itertools.islice(run, _URLS_AT_ONCE)):
            firsts.fetch(urls := list(map(url_in, some)))
            store = PictureStore(data, cache, firsts.refresh(urls.copy, began))
            for row, (path, problem) in zip(some, map(store.look_up, urls), strict=True):
                yield row, BadSample(problem) if problem else path
