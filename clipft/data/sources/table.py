"""A table of images and captions. Rows that name one image make one sample."""

import ast
import contextlib
import functools
import io
import itertools
import os
import re
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.sample import MAX_CAPTION_CHARACTERS, picture_digest
from clipft.data.sources import splits
from clipft.data.sources.captions import (
    captions_in,
    group_in,
    labels_in,
    make_record,
    several_labels_note,
    texts_in,
    with_group,
)
from clipft.data.sources.cells import Row, image_in, names_an_image
from clipft.data.sources.columns import ColumnFinder, Columns, split_in
from clipft.data.sources.image_paths import ImageRoot, count_found, digest_of_file, find_root, nearby_folders
from clipft.data.sources.indexing import grouped, index_files
from clipft.data.sources.nested import flattened
from clipft.data.sources.rows import read_rows
from clipft.data.sources.splits import SplitMarks
from clipft.data.storage.index import Findings, IndexInfo, Record, file_stamp
from clipft.data.storage.part import Part
from clipft.errors import DataError
from clipft.util.files import atomically
from clipft.util.hashing import draw

_HEAD_ROWS = 100
_STRING = r"'(?:[^'\\]|\\.)*+'" + r'|"(?:[^"\\]|\\.)*+"'
_LIST_OF_STRINGS = re.compile(rf"\[(?:(?:{_STRING}|null|None|nan)[,\s]*+)++\]")
MAX_WATCHED = 20_000  # image files, and as many folders, that are checked for changes at each start


class _Entry(NamedTuple):
    """What one row says about its image."""

    key: str
    split: str
    location: Any  # a path that is yet to be checked, or a place among the copied pictures
    digest: int | None
    captions: Sequence[str] = ()
    labels: Sequence[str] = ()
    negatives: Sequence[str] = ()
    problem: str | None = None
    group: str = ""


def open_table(path: str, data: DataConfig, cache: CacheConfig) -> Part:
    def scan(info: IndexInfo, marks: SplitMarks, images: Path) -> Iterator[Record]:
        return Table(path, data).records(info, marks, images)

    return index_files("table", path, data, cache, scan, lambda info: file_stamp([path, *info.watched]))


class Table:
    """Its first rows decide how it is read. With `within`, it speaks for that folder."""

    def __init__(self, path: str, data: DataConfig, within: str | None = None) -> None:
        self.path, self.data, self.findings = path, data, Findings()
        with contextlib.closing(self._rows(is_nested=not data.is_version_1)) as rows:
            head = list(itertools.islice(rows, _HEAD_ROWS))
        if not any(row.cells for row in head):
            why = f" For {head[0].place}, {head[0].problem}." if head and head[0].problem else ""
            raise DataError(f"{path} has no rows that name an image and its caption.{why}")
        self._finder = ColumnFinder(path, head, data, self.findings)
        self._image = self._finder.image()
        self._split = self._finder.split(self._image)
        folders = os.path.relpath(os.path.dirname(path), within).split(os.sep) if within else ()
        self._named_split = splits.in_file_name(path) or splits.in_folders(folders)
        self._folder: str | None = None
        self.root: ImageRoot | None = None  # None where the table holds the pictures
        if not any(isinstance(image_in(row.cells.get(self._image)), bytes) for row in head):
            self._folder = self._folder_column(head)
            cells = [self._cell(row, self._folder) for row in head]
            self.root = find_root(path, cells, data, self.findings, within)

    @functools.cached_property
    def columns(self) -> Columns:
        return self._finder.annotations([self._image, self._split])

    def image_paths(self) -> Generator[str, None, None]:
        """Of the images that exist."""
        with contextlib.closing(self._rows(is_nested="." in self._image)) as rows:
            yield from filter(
                None, (self.root and self.root.find(self._cell(row, self._folder)) for row in rows)
            )

    def records(
        self, info: IndexInfo, marks: SplitMarks, images: Path, keeps: Callable[[str], bool] | None = None
    ) -> Iterator[Record]:
        """`keeps` takes an image's path. Pictures in the table are copied to `images`, where workers seek."""
        captions, label, flags, negatives, _ = self.columns
        used = {*filter(None, (self._image, self._split, self._folder, label, negatives)), *captions, *flags}
        rows = self._wanted(self._rows(is_nested=any("." in name for name in used)))
        entries = self._file_entries(rows, self.root) if self.root else self._stored_entries(rows, images)
        info.watched += [] if self.root else [str(images)]
        folders: set[str] = set()
        several_labels = 0
        for group in grouped(((name, tuple(entry)) for name, entry in entries), images.parent):
            entry = self._located(_merged([_Entry(*each) for each in group]))
            if self.root and entry.location:
                if keeps and not keeps(entry.location):
                    continue
                if len(info.watched) < MAX_WATCHED:
                    info.watched.append(entry.location)
                elif len(folders) < MAX_WATCHED:
                    folders.add(entry.location.rpartition(os.sep)[0])
            key, split, location, digest, texts, labels, wrong, problem, owner = entry
            if len(labels) > 1 and not (self.data.multi_label or flags):
                labels, several_labels = labels[:1], several_labels + 1
            marks.add(split)
            yield with_group(make_record(key, location, digest or 0, texts, labels, problem, wrong), owner)
        info.watched += sorted(folders)
        marks.are_stated |= bool(self._split)
        if several_labels:
            self.findings.note(several_labels_note(several_labels))
        self._report(info, used)

    def _report(self, info: IndexInfo, used: set[str]) -> None:
        self.findings.uses(*["data.caption_lines"] * bool(self.columns.captions))
        self.findings.uses(*["data.multi_label"] * bool(self.columns.label or self.columns.flags))
        if self._split:
            self.findings.state(f"split column: '{self._split}'")
        if self._folder:
            self.findings.state(f"each image's own folder: '{self._folder}'")
        if unused := [f"'{name[:60]}'" for name in self._finder.leaves if name not in used]:
            self.findings.state(f"unused columns ({len(unused)}): {', '.join(unused[:12])}")
        info.absorb(self.findings)
        for note in self.findings.notes:
            info.note(note)

    def _rows(self, is_nested: bool) -> Generator[Row, None, None]:
        with contextlib.closing(read_rows(self.path, self.data, self.findings)) as rows:
            yield from (row._replace(cells=flattened(row.cells)) for row in rows) if is_nested else rows

    def _wanted(self, rows: Iterable[Row]) -> Iterator[Row]:
        """img2dataset keeps a row, with its status, for each picture that it could not get."""
        for row in rows:
            is_absent = not (self.root or self.data.is_version_1 or row.cells.get(self._image))
            if is_absent and str(row.cells.get("status")).startswith("failed"):
                self.findings.pass_over("rows whose download had failed")
            elif row.cells.get("answer") in ("reject", "ignore") and not self.data.is_version_1:  # Prodigy
                self.findings.pass_over("rows that were rejected")
            else:
                yield row

    def _cell(self, row: Row, folder: str | None) -> str:
        cell = str(image_in(row.cells.get(self._image)))
        above = str(image_in(row.cells.get(folder))) if folder and cell else ""
        if above and folder == self._split and above not in self._nearby:  # a flag, or `val` for `valid/`
            above = self._split_folders.get(splits.kind_of(self._split_of(row)), above)
        return f"{above}/{cell}" if above else cell

    @functools.cached_property
    def _nearby(self) -> set[str]:
        return nearby_folders(self.path, self.data.image_root)

    @functools.cached_property
    def _split_folders(self) -> dict[str | None, str]:
        """By the kind of split, where only one folder is of that kind."""
        kinds = [(splits.kind_of(splits.in_paths([name])), name) for name in self._nearby]
        return {kind: name for kind, name in kinds if kind and [each for each, _ in kinds].count(kind) == 1}

    def _folder_column(self, head: Sequence[Row]) -> str | None:
        """The column that completes the paths, unless they are complete as they stand."""
        plain = [self._cell(row, None) for row in head]
        if all(map(ImageRoot(self.data.image_root or os.path.dirname(self.path)).find, filter(None, plain))):
            return None
        if not (candidates := self._finder.folders(self._image, self._split, self._nearby)):
            return None
        found = {
            name: count_found(self.path, [self._cell(row, name) for row in head], self.data.image_root)
            for name in (*candidates, None)
        }
        return max(found, key=lambda name: found[name]) if any(found.values()) else None

    def _file_entries(self, rows: Iterable[Row], root: ImageRoot) -> Iterator[tuple[str, _Entry]]:
        """An entry for each row, by its image's path. Files are looked up later, once for each image."""
        remarks, example = 0, ""
        split_of_folder = functools.lru_cache(1024)(self._split_of_folder)
        for row in rows:
            cell, annotations = self._cell(row, self._folder), annotations_in(row, self.columns, self.data)
            if not row.problem and not (any(annotations[:2]) or names_an_image(cell) or root.find(cell)):
                remarks, example = remarks + 1, example or row.place  # a footer or a comment
            elif cell:
                path = root.path(cell)
                split = self._split_of(row)
                if not (split or self._split or self.data.is_version_1):
                    split = split_of_folder(path.rpartition(os.sep)[0])
                yield (
                    f"{split}/{path}",
                    _Entry(
                        cell,
                        split,
                        path,
                        None,
                        *annotations,
                        None,
                        group_in(row.cells.get(self.data.group_key or "")),
                    ),
                )
            else:
                yield row.place, self._without_image(row)
        if remarks:
            self.findings.note(f"{remarks:,} rows, from {example}, have neither an image nor a caption.")

    def _stored_entries(self, rows: Iterable[Row], images: Path) -> Iterator[tuple[str, _Entry]]:
        with atomically(images, contested=True) as temporary, open(temporary, "wb") as file:
            for row in rows:
                cell = row.cells.get(self._image)
                if not isinstance(image := image_in(cell), bytes):
                    yield row.place, self._without_image(row)
                    continue
                key, split = (
                    str((isinstance(cell, dict) and cell.get("path")) or row.place),
                    self._split_of(row),
                )
                digest = picture_digest(io.BytesIO(image), 0, len(image), self.data.is_version_1)
                entry = _Entry(
                    key,
                    split,
                    [file.tell(), file.write(image)],
                    digest,
                    *annotations_in(row, self.columns, self.data),
                )
                yield f"{split}/{xxhash.xxh3_128_hexdigest(image)}", entry

    def _without_image(self, row: Row) -> _Entry:
        cell = row.cells.get(self._image)
        why = "the row has several images" if isinstance(cell, list) and cell else "the image cell is empty"
        # A row that cannot be read has no split, and must still be named and counted.
        split = self._split_of(row) or splits.EVERY_SPLIT
        return _Entry(row.place, split, "", draw(row.place), problem=row.problem or why)

    def _split_of(self, row: Row) -> str:
        if not self._split and row.cells.get("split") and not self.data.is_version_1:
            self._split = "split"  # JSON may mark only some rows, and none of the first
        return split_in(self._split, row.cells.get(self._split)) if self._split else self._named_split

    def _split_of_folder(self, folder: str) -> str:
        return splits.in_paths(os.path.relpath(folder or os.sep, os.path.dirname(self.path)).split(os.sep))

    def _located(self, entry: _Entry) -> _Entry:
        if entry.digest is not None or not self.root:
            return entry
        path, problem = entry.location, None
        if os.path.isfile(path) or (path := self.root.find(entry.key)):
            digest, problem = digest_of_file(path, self.data.is_version_1)
        else:
            path, digest = entry.location, draw(ascii(entry.key))
            problem = f"the image is not found at {path}"
        return _Entry(entry.key, entry.split, path, digest, *entry[4:7], problem, entry.group)


def annotations_in(row: Row, columns: Columns, data: DataConfig) -> tuple[list[str], list[str], list[str]]:
    """The captions, the labels and the wrong captions."""
    cells = row.cells
    lists = ("['", '["') if data.is_version_1 else ("['", '["', '{"text"', '{"caption"', '{"choices"')
    listed = (
        cells.get(name) if data.is_version_1 else _as_python(cells.get(name)) for name in columns.captions
    )
    parsed = (_parse_list(cell, lists) for cell in listed)
    captions = [text for cell in parsed for text in captions_in(cell, data.caption_lines)]
    negatives = texts_in(_parse_list(cells.get(columns.negatives), "[")) if columns.negatives else []
    if not columns.label:
        return (
            captions,
            [name for name in columns.flags if str(cells.get(name)).strip() == "1"],
            negatives,
        )
    label = cells.get(columns.label)
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    elif data.multi_label or not data.is_version_1:
        label = _parse_list(label, ("[", *lists) if data.multi_label else lists)
    return captions, labels_in(label, data.multi_label), negatives


def _merged(group: list[_Entry]) -> _Entry:
    first = group[0]
    if len(group) == 1 and max(map(len, first[4:7])) < 2:
        return first
    captions, labels, negatives = (
        list(dict.fromkeys(text for entry in group for text in getattr(entry, field)))
        for field in ("captions", "labels", "negatives")
    )
    return first._replace(captions=captions, labels=labels, negatives=negatives)


def _as_python(cell: object) -> object:
    """numpy leaves the commas out of a list, and Python would join its strings. JSON writes `null`."""
    if isinstance(cell, str) and cell.startswith("[") and _LIST_OF_STRINGS.fullmatch(cell):
        return f"[{', '.join(re.findall(_STRING, cell))}]"
    return cell


def _parse_list(cell: object, opening: str | tuple[str, ...]) -> object:
    """pandas writes a list of captions into one cell as `['a dog', 'a puppy']`."""
    if isinstance(cell, str) and cell.startswith(opening) and len(cell) <= MAX_CAPTION_CHARACTERS:
        unreadable = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
        with contextlib.suppress(*unreadable), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(cell)
    return cell
