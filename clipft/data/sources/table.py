"""A table of image paths and captions. Rows that name one image make one sample."""

import ast
import contextlib
import io
import itertools
import json
import os
import tempfile
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.sample import MAX_CAPTION_CHARACTERS, probe_digest
from clipft.data.sources.captions import labels_in, make_record, several_labels_note, texts_in
from clipft.data.sources.columns import Columns, Row, choose_columns, image_in, names_an_image
from clipft.data.sources.image_paths import ImageRoot, find_root, probe_image_file
from clipft.data.sources.rows import read_rows
from clipft.data.storage.index import IndexCache, IndexInfo, Record, file_stamp
from clipft.data.storage.part import IndexedPart, Part
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.files import atomically
from clipft.util.hashing import draw

_HEAD_ROWS = 100
MAX_WATCHED = 20_000  # image files, and as many folders, that are checked for changes at each start

_Annotate = Callable[[Row], tuple[list[str], list[str], list[str]]]


class _Entry(NamedTuple):
    """What one row says about its image."""

    key: str
    location: Any
    digest: int
    captions: Sequence[str] = ()
    labels: Sequence[str] = ()
    negatives: Sequence[str] = ()
    problem: str | None = None


def open_table(path: str, data: DataConfig, cache: CacheConfig) -> Part:
    return index_files("table", path, data, cache, scan_table, lambda info: file_stamp([path, *info.watched]))


def index_files(
    kind: str,
    path: str,
    data: DataConfig,
    cache: CacheConfig,
    scan: Callable[[str, DataConfig, IndexInfo, Path], Iterator[Record]],
    stamp: Callable[[IndexInfo], str],
) -> Part:
    """Index a table or a folder. There is one index for each setting of the keys that affect it."""
    root = data.image_root and os.path.abspath(data.image_root)
    keys: list[object] = [
        data.image_key,
        data.caption_key,
        data.label_key,
        root,
        data.separator,
        data.encoding,
    ]
    if data.multi_label or data.negative_key:  # without them, a stored index keeps its name
        keys += [data.multi_label, data.negative_key]
    indexes, name = IndexCache(cache), (kind, path, keys)
    images = indexes.images_path(name)

    def scan_with_progress(info: IndexInfo) -> Iterator[Record]:
        with console.progress(f"Indexing {os.path.basename(path)}", None) as advance:
            for record in scan(path, data, info, images):
                advance()
                yield record

    return IndexedPart(indexes.get(name, stamp, scan_with_progress), path, images)


def scan_table(path: str, data: DataConfig, info: IndexInfo, images: Path) -> Iterator[Record]:
    """Images stored in the table itself are copied to the file `images`, so that workers can seek."""
    rows = read_rows(path, data, info.notes)
    head = list(itertools.islice(rows, _HEAD_ROWS))
    if not any(row.cells for row in head):
        raise DataError(f"{path} has no rows that name an image and its caption.")
    columns = choose_columns(path, head, data)
    cells = [image_in(row.cells.get(columns.image)) for row in head]
    rows, annotate = itertools.chain(head, rows), partial(_annotations, columns, data.multi_label)
    if any(isinstance(cell, bytes) for cell in cells):
        root, records = None, _stored_records(rows, columns.image, annotate, images)
        info.watched.append(str(images))
    else:
        root = find_root(path, [str(cell) for cell in cells], data.image_root)
        records = _file_records(rows, columns.image, annotate, root, info)
    folders: set[str] = set()
    several_labels = 0
    for group in _grouped(records, images.parent):
        first = group[0]
        captions = list(dict.fromkeys(caption for entry in group for caption in entry.captions))
        labels = list(dict.fromkeys(label for entry in group for label in entry.labels))
        negatives = list(dict.fromkeys(caption for entry in group for caption in entry.negatives))
        if len(labels) > 1 and not data.multi_label:
            labels, several_labels = labels[:1], several_labels + 1
        location, digest, problem = first.location, first.digest, first.problem
        if root and location is None:
            location, digest, problem = _locate(first.key, root)
            if len(info.watched) < MAX_WATCHED:
                info.watched.append(location)
            elif len(folders) < MAX_WATCHED:
                folders.add(os.path.dirname(location))
        yield make_record(first.key, location, digest, captions, labels, problem, negatives)
    info.watched += sorted(folders)
    if several_labels:
        info.notes.append(several_labels_note(several_labels))


def _file_records(
    rows: Iterable[Row], column: str, annotate: _Annotate, root: ImageRoot, info: IndexInfo
) -> Iterator[tuple[str, _Entry]]:
    """An entry for each row, by its image's path. Files are looked up later, once for each image."""
    remarks, example = 0, ""
    for row in rows:
        cell = str(image_in(row.cells.get(column)))
        captions, labels, negatives = annotate(row)
        if not row.problem and not (captions or labels or names_an_image(cell) or root.find(cell)):
            remarks, example = remarks + 1, example or row.place  # a footer or a comment
        elif cell:
            yield root.path(cell), _Entry(cell, None, 0, captions, labels, negatives)
        else:
            yield row.place, _without_image(row)
    if remarks:
        info.notes.append(f"{remarks:,} rows, from {example}, have neither an image nor a caption.")


def _stored_records(
    rows: Iterable[Row], column: str, annotate: _Annotate, images: Path
) -> Iterator[tuple[str, _Entry]]:
    with atomically(images, contested=True) as temporary, open(temporary, "wb") as file:
        for row in rows:
            cell = row.cells.get(column)
            if not isinstance(image := image_in(cell), bytes):
                yield row.place, _without_image(row)
                continue
            key = str((isinstance(cell, dict) and cell.get("path")) or row.place)
            location = [file.tell(), file.write(image)]
            digest = probe_digest(io.BytesIO(image), 0, len(image))
            yield xxhash.xxh3_128_hexdigest(image), _Entry(key, location, digest, *annotate(row))


def _without_image(row: Row) -> _Entry:
    return _Entry(row.place, "", draw(row.place), problem=row.problem or "the image cell is empty")


def _locate(cell: str, root: ImageRoot) -> tuple[str, int, str | None]:
    if path := root.find(cell):
        return path, *probe_image_file(path)
    return root.path(cell), draw(ascii(cell)), f"the image is not found at {root.path(cell)}"


def _annotations(columns: Columns, multi_label: bool, row: Row) -> tuple[list[str], list[str], list[str]]:
    """The captions, the labels and the wrong captions."""
    captions = [text for name in columns.captions for text in texts_in(_parse_list(row.cells.get(name)))]
    negatives = texts_in(_parse_list(row.cells.get(columns.negatives), "[")) if columns.negatives else []
    label = row.cells.get(columns.label) if columns.label else None
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    elif multi_label:
        label = _parse_list(label, "[")
    return captions, labels_in(label, multi_label), negatives


def _parse_list(cell: object, opening: str | tuple[str, ...] = ("['", '["')) -> object:
    """pandas writes a list of captions into one cell as `['a dog', 'a puppy']`."""
    if isinstance(cell, str) and cell.startswith(opening) and len(cell) <= MAX_CAPTION_CHARACTERS:
        unreadable = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
        with contextlib.suppress(*unreadable), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(cell)
    return cell


def _grouped(rows: Iterable[tuple[str, _Entry]], scratch: Path) -> Iterator[list[_Entry]]:
    """Group entries by name, in order of first appearance. They wait on disk, to keep RAM flat."""
    offsets, digests = array("Q", [0]), array("Q")
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for name, value in rows:
            digests.append(xxhash.xxh3_64_intdigest(name.encode("utf-8", "surrogatepass")))
            offsets.append(offsets[-1] + spool.write(json.dumps([name, value]).encode()))
        _, first_rows, owners = np.unique(digests, return_index=True, return_inverse=True)
        owners = first_rows[owners]
        del digests, first_rows
        groups: dict[str, list[_Entry]] = {}  # more than one only if digests collide
        latest = None
        for row in np.argsort(owners, kind="stable"):
            if owners[row] != latest:
                yield from groups.values()
                groups, latest = {}, owners[row]
            spool.seek(offsets[row])
            name, value = json.loads(spool.read(offsets[row + 1] - offsets[row]))
            groups.setdefault(name, []).append(_Entry(*value))
        yield from groups.values()
