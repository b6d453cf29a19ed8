"""Writes Python objects to shards, in one pass and in their own order."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from clipft.config.schema import DataConfig
from clipft.data.images import is_image_name, opened
from clipft.data.objects import picture_bytes, rows_of
from clipft.data.sample import BadSample
from clipft.data.sources.cells import Row
from clipft.data.sources.choice import Role
from clipft.data.sources.columns import ColumnFinder, Columns, split_in
from clipft.data.sources.companions import PACKED_FIELD, PACKED_VERSION
from clipft.data.sources.manifest import manifest_files
from clipft.data.sources.nested import flattened
from clipft.data.sources.splits import chosen_splits
from clipft.data.sources.table import annotations_in
from clipft.data.storage.index import Findings
from clipft.data.tools.pack import PackOptions, write_shard
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util import files
from clipft.util.units import GIB, MIB

MOST_UNCOUNTED = 100_000  # items of an iterable with no length, unless the user gives a limit
_HEAD_ROWS, _LEAST_FREE_DISK = 16, GIB
_SHARDS = PackOptions(shard_size=1000, shard_bytes=256 * MIB)
_CONTENT = "\0"  # before the name of a column, for the bytes of the file that it names
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}


def spool(items: Any, out: Path, data: DataConfig, role: Role) -> Findings:
    """A bad item keeps its place, with the reason, so that it is skipped and counted like any bad sample."""
    what, findings = "data=" if role.is_training else "val=", Findings()
    items = _own_split(items, data, role, what, findings)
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
        samples, shards = _samples(rows, data, what, findings, advance), {}
        for number, first in enumerate(samples):
            name = f"{number:06d}.tar"
            shards[name] = write_shard(folder / name, itertools.chain([first], samples), _SHARDS)
        for name, content in manifest_files(shards).items():
            (folder / name).write_text(json.dumps(content, indent=1) + "\n")
    return findings


def _own_split(items: Any, data: DataConfig, role: Role, what: str, findings: Findings) -> Any:
    """`load_dataset` gives a dict of splits."""
    if not (
        isinstance(items, Mapping) and items and all(hasattr(each, "features") for each in items.values())
    ):
        return items
    name, *others = chosen_splits(
        dict.fromkeys(map(str, items), 1), "data set", data, role, what, findings
    ) - {""}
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
            state = f"has not ended after {number:,} items{', and the disk is nearly full' * is_full}"
            raise DataError(f"The iterable {state}. It may be endless, so give a limit with {fix}.")
        yield row


def _samples(
    rows: Iterator[Row], data: DataConfig, what: str, findings: Findings, advance: Any
) -> Iterator[dict[str, bytes]]:
    rows = (row._replace(cells=flattened(row.cells)) for row in rows)
    head = [_with_files(row, data) for row in itertools.islice(rows, _HEAD_ROWS)]
    if not any(row.cells for row in head):
        raise DataError(
            f"{what} has no usable item: {head[0].problem}."
            if head
            else f"{what} is empty. A generator can be used only once."
        )
    finder = ColumnFinder(what, list(map(_without_failures, head)), data, findings)
    image = finder.image()
    split = finder.split(image)
    columns, problems = finder.annotations([image, split]), []
    for position, row in enumerate(_emptying(head, rows)):
        document: dict[str, Any] = {PACKED_FIELD: PACKED_VERSION}
        document |= {"split": split_in(split, row.cells.get(split))} if split else {}
        try:
            members = _picture(row, image, data)
            document |= _annotations(row, columns, data)
        except BadSample as reason:
            members, document["problem"] = {}, str(reason)
            problems += [str(reason)] * (position < _HEAD_ROWS)
            if len(problems) == _HEAD_ROWS:
                raise DataError(f"None of the first items of {what} can be used: {problems[0]}.") from None
        members["json"] = json.dumps(document).encode()
        yield {f"{position:09d}.{extension}": content for extension, content in members.items()}
        advance()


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


def _without_failures(row: Row) -> Row:
    return row._replace(
        cells={
            name: None if isinstance(c, BadSample) else c
            for name, c in row.cells.items()
            if not name.startswith(_CONTENT)
        }
    )


def _picture(row: Row, column: str, data: DataConfig) -> dict[str, bytes]:
    cell = row.cells.get(_CONTENT + column, row.cells.get(column))
    if row.problem or isinstance(cell, BadSample) or not cell:
        raise BadSample(row.problem or str(cell or "the image is missing"))
    with opened(content := picture_bytes(cell, data.image_root)) as image:
        return {_EXTENSIONS.get(image.format or "", (image.format or "").lower()): content}


def _annotations(row: Row, columns: Columns, data: DataConfig) -> dict[str, Any]:
    """They also stand under the names that the user's keys give, which go on to read the shards."""
    captions, labels, negatives = annotations_in(row, columns, data)
    named = {
        next(iter(data.caption_key), None): captions,
        data.label_key: labels,
        data.negative_key: negatives,
    }
    fields = {name.lower(): values for name, values in named.items() if name}
    return {
        name: values for name, values in ({"captions": captions, "label": labels} | fields).items() if values
    }
