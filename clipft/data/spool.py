"""Writes Python objects to shards, in one pass and in their own order."""

import contextlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.images import is_image_name, opened
from clipft.data.pack import PackOptions, write_shards
from clipft.data.sample import AUGMENTED_COPY, BadSample
from clipft.data.sources.cells import Row, flattened, group_in_path, image_in, is_url
from clipft.data.sources.entries import Entry, count, entry_of, refuse_doubts, with_mates
from clipft.data.sources.layout import Context, Role
from clipft.data.sources.objects import picture_bytes, rows_of
from clipft.data.sources.paths import ImageRoot
from clipft.data.sources.roles import columns_of, fields_of, no_such_column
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
_CONTENT = "\0"  # before the name of a column, for the bytes of the file that it names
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
        samples = _samples(rows, context, what, findings, advance, cache)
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
    advance: Callable[[], None],
    cache: CacheConfig,
) -> Iterator[dict[str, bytes]]:
    data = context.data
    rows = (row._replace(cells=flattened(row.cells)) for row in rows)
    head = [_with_files(row, data) for row in itertools.islice(rows, _HEAD_ROWS)]
    if not head:
        raise DataError(f"{what} is empty. A generator can be used only once.")
    if not any(row.cells for row in head):
        raise DataError(f"{what} has no usable item: {head[0].problem}.")
    plain, stated, bad = list(map(_without_failures, head)), context.stated(), 0
    columns = columns_of(plain, bool(data.class_names), len(head) < _HEAD_ROWS)
    fields = fields_of(columns, plain, stated, what, findings.notes)
    for role in ("group", "relevance") if context.role.is_training and not fields.group_pattern else ():
        if stated.columns(role) and not fields.columns(role):
            raise no_such_column(role, stated.columns(role)[0], columns, what)
    del plain
    fields.describe_columns(findings)
    pattern, column = fields.group_pattern or AUGMENTED_COPY.pattern, fields.image or ""
    rows = with_one_picture(_emptying(head, rows), fields)
    rows = (row._replace(cells=_without_contents(row)) if row.is_mate else row for row in rows)
    for position, row in enumerate(_with_downloads(rows, column, data, cache)):
        entry, cell = entry_of(_without_failures(row).cells, fields), row.cells.get(column)
        if fields.mates:
            entry = with_mates(entry, row, fields, picture_names(ImageRoot(data.image_root or os.getcwd())))
        path = cell.get("path") if isinstance(cell, dict) else cell
        group = entry.group or group_in_path(path if isinstance(path, str) else "", pattern) or row.gallery
        entry = entry._replace(key=row.place, group=group)
        try:
            members = _picture(row, column, data)
            if not entry.is_wrong:
                count(entry, findings)
        except BadSample as reason:
            members, entry = {}, Entry(group=group, split=entry.split, problem=str(reason))
            bad += 1
            if bad == position + 1 == _HEAD_ROWS:
                raise DataError(f"None of the first items of {what} can be used: {reason}.") from None
        name = _name(path, data) or f"{what[:-1]}[{row.place.removeprefix('item ')}]"
        members["json"] = json.dumps(packed_document(entry, name=name)).encode()
        yield members
        advance()


def _name(path: object, data: DataConfig) -> str | None:
    if not (isinstance(path, str) and path):
        return None
    return redact(path) if is_url(path) else os.path.abspath(ImageRoot(data.image_root or "").path(path))


def _with_downloads(rows: Iterator[Row], column: str, data: DataConfig, cache: CacheConfig) -> Iterator[Row]:
    """Rows that name a URL are taken many at a time. Any other is used before the next is made."""

    def url_in(row: Row) -> str:
        return cell if isinstance(cell := image_in(row.cells.get(column)), str) and is_url(cell) else ""

    began, firsts = time.time(), PictureStore(data, cache)
    for has_urls, run in itertools.groupby(rows, lambda row: bool(url_in(row))):
        if not has_urls:
            yield from run
        while some := list(itertools.islice(run, _URLS_AT_ONCE)):
            firsts.fetch(urls := list(map(url_in, some)))
            store = PictureStore(data, cache, firsts.refresh(urls.copy, began))
            for row in some:
                path, problem = store.look_up(url_in(row))
                content = BadSample(problem) if problem else path
                yield row._replace(cells={**row.cells, _CONTENT + column: content})


def _emptying(head: list[Row], rest: Iterable[Row]) -> Iterator[Row]:
    while head:
        yield head.pop(0)
    yield from rest


def _with_files(row: Row, data: DataConfig) -> Row:
    """A generator may write every picture to one file, so a row that waits must keep its own."""
    contents = {}
    for name, cell in row.cells.items():
        if isinstance(cell, str) and (name == "image" or is_image_name(cell)):
            with contextlib.suppress(BadSample):
                contents[_CONTENT + name] = picture_bytes(cell, data.image_root)
    return row._replace(cells={**row.cells, **contents})


def _without_contents(row: Row) -> dict[str, object]:
    return {name: cell for name, cell in row.cells.items() if not name.startswith(_CONTENT)}


def _without_failures(row: Row) -> Row:
    own = _without_contents(row)
    return row._replace(cells=own | {name: None for name, cell in own.items() if isinstance(cell, BadSample)})


def _picture(row: Row, column: str, data: DataConfig) -> dict[str, bytes]:
    cell = row.cells.get(_CONTENT + column, row.cells.get(column))
    if row.problem or isinstance(cell, BadSample) or not cell:
        raise BadSample(row.problem or str(cell or "the image is missing"))
    with opened(content := picture_bytes(cell, data.image_root)) as image:
        return {_EXTENSIONS.get(image.format or "", (image.format or "").lower()): content}
