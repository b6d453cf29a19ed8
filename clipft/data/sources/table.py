"""A table of image paths and captions. Rows that name one image make one sample."""

import ast
import contextlib
import io
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.io_errors import reading
from clipft.data.limits import MAX_CAPTION_CHARACTERS
from clipft.data.sample import probe_digest
from clipft.data.sources.captions import make_record, texts_in
from clipft.data.sources.columns import Columns, Row, choose_columns, image_in, names_an_image
from clipft.data.sources.grouping import grouped
from clipft.data.sources.image_paths import ImageRoot, examine, find_root
from clipft.data.sources.rows import read_rows
from clipft.data.storage.index import Facts, Record
from clipft.data.storage.index_cache import IndexCache, file_stamp, with_progress
from clipft.data.storage.part import IndexedPart, Part
from clipft.errors import DataError
from clipft.util.files import atomically
from clipft.util.hashing import draw

_HEAD_ROWS = 100
MAX_WATCHED = 20_000  # image files, and as many folders, that are checked for changes at each start


class _Entry(NamedTuple):
    key: str
    where: Any
    digest: int | None  # known only for an image that is stored in the table
    captions: list[str]
    label: str | None
    problem: str | None


def open_table(path: str, data: DataConfig, cache: CacheConfig) -> Part:
    indexes, name = IndexCache(cache), ("table", path, table_choices(data))
    images = indexes.companion(name)
    index = indexes.get(
        name,
        lambda facts: file_stamp([path, *facts.watched]),
        lambda facts: with_progress(path, scan_table(path, data, facts, images)),
    )
    return IndexedPart(index, path, str(images))


def table_choices(data: DataConfig) -> tuple[object, ...]:
    """The `data` keys that decide what a table's index holds."""
    root = data.image_root and os.path.abspath(data.image_root)
    return data.image_key, data.caption_key, data.label_key, root, data.separator, data.encoding


def scan_table(path: str, data: DataConfig, facts: Facts, images: Path) -> Iterator[Record]:
    """Images that the table itself holds are copied to the file `images`, where workers can seek."""
    rows = _rows(path, data, facts.notes)
    head = list(itertools.islice(rows, _HEAD_ROWS))
    if not any(row.cells for row in head):
        raise DataError(f"{path} has no rows that name an image and its caption.")
    columns = choose_columns(path, head, data)
    cells = [image_in(row.cells.get(columns.image)) for row in head]
    rows = itertools.chain(head, rows)
    if any(isinstance(cell, bytes) for cell in cells):
        root, entries = None, _stored_entries(rows, columns, images)
        facts.watched.append(str(images))
    else:
        root = find_root(path, [str(cell) for cell in cells], data.image_root)
        entries = _file_entries(rows, columns, root, facts)
    folders: set[str] = set()
    several_labels = 0
    for group in grouped(entries, images.parent):
        first, *_ = same = [_Entry(*values) for values in group]
        labels = list(dict.fromkeys(entry.label for entry in same if entry.label))
        several_labels += len(labels) > 1
        where, digest, problem = first.where, first.digest, first.problem
        if root and digest is None:
            where, digest, problem = _locate(first.key, root)
            if len(facts.watched) < MAX_WATCHED:
                facts.watched.append(where)
            elif len(folders) < MAX_WATCHED:
                folders.add(os.path.dirname(where))
        captions = list(dict.fromkeys(caption for entry in same for caption in entry.captions))
        yield make_record(first.key, where, digest or 0, captions, labels[0] if labels else None, problem)
    facts.watched += sorted(folders)
    if several_labels:
        facts.notes.append(f"{several_labels:,} images have several labels; the first of each is used.")


def _rows(path: str, data: DataConfig, notes: list[str]) -> Iterator[Row]:
    with reading(path):
        yield from read_rows(path, data, notes)


def _file_entries(
    rows: Iterable[Row], columns: Columns, root: ImageRoot, facts: Facts
) -> Iterator[tuple[str, _Entry]]:
    remarks, example = 0, ""
    for row in rows:
        cell, (captions, label) = (
            str(image_in(row.cells.get(columns.image))),
            _captions_and_label(row, columns),
        )
        if not row.problem and not (captions or label or names_an_image(cell) or root.find(cell)):
            remarks, example = remarks + 1, example or row.place  # a footer or a comment
        elif cell:
            yield root.path(cell), _Entry(cell, None, None, captions, label, None)
        else:
            yield row.place, _without_image(row)
    if remarks:
        facts.notes.append(f"{remarks:,} rows, from {example}, have neither an image nor a caption.")


def _stored_entries(rows: Iterable[Row], columns: Columns, images: Path) -> Iterator[tuple[str, _Entry]]:
    with atomically(images, contested=True) as temporary, open(temporary, "wb") as file:
        for row in rows:
            cell = row.cells.get(columns.image)
            if not isinstance(image := image_in(cell), bytes):
                yield row.place, _without_image(row)
                continue
            key = str((isinstance(cell, dict) and cell.get("path")) or row.place)
            where, digest = [file.tell(), file.write(image)], probe_digest(io.BytesIO(image), 0, len(image))
            yield (
                xxhash.xxh3_128_hexdigest(image),
                _Entry(key, where, digest, *_captions_and_label(row, columns), None),
            )


def _without_image(row: Row) -> _Entry:
    return _Entry(row.place, "", draw(row.place), [], None, row.problem or "the image cell is empty")


def _locate(cell: str, root: ImageRoot) -> tuple[str, int, str | None]:
    if path := root.find(cell):
        return path, *examine(path)
    return root.path(cell), draw(ascii(cell)), f"the image is not found at {root.path(cell)}"


def _captions_and_label(row: Row, columns: Columns) -> tuple[list[str], str | None]:
    captions = [text for name in columns.captions for text in texts_in(_unlisted(row.cells.get(name)))]
    label = row.cells.get(columns.label) if columns.label else None
    labels = texts_in(int(label) if isinstance(label, float) and label.is_integer() else label)
    return captions, labels[0] if labels else None


def _unlisted(cell: object) -> object:
    """pandas writes a list of captions into one cell as `['a dog', 'a puppy']`."""
    if isinstance(cell, str) and cell.startswith(("['", '["')) and len(cell) <= MAX_CAPTION_CHARACTERS:
        unreadable = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
        with contextlib.suppress(*unreadable), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(cell)
    return cell
