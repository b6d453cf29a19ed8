"""A table of images and captions. Rows that name one image make one sample."""

import contextlib
import functools
import io
import itertools
import marshal
import os
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from clipft.data.sample import picture_digest
from clipft.data.sources import splits
from clipft.data.sources.cells import (
    Row,
    group_in_path,
    image_in,
    is_url,
    names_an_image,
    pictures_in,
    refuse_uncalculated,
)
from clipft.data.sources.entries import Entry, entry_of, split_in, with_mates
from clipft.data.sources.layout import Fields, TableLayout
from clipft.data.sources.paths import ImageRoot, Subfolders, digest_of_file, names_in_folder
from clipft.data.sources.storage.downloads import PictureStore
from clipft.data.sources.storage.index import Findings
from clipft.data.sources.tables.rows import read_rows
from clipft.errors import DataError
from clipft.util.files import atomically
from clipft.util.hashing import draw
from clipft.util.locations import redact

_Rows = Iterator[tuple[Row, Entry]]
_Named = Iterator[tuple[str, Entry]]  # entries of one name make one sample


def read_table(
    layout: TableLayout, findings: Findings, pictures: Path, store: PictureStore
) -> Iterator[Entry]:
    """Pictures that the table holds itself are copied to `pictures`, where workers can seek."""
    numbered = ((row, Entry(captions=[str(number)])) for number, row in enumerate(rows_of(layout)))
    rows, root = numbered if layout.keeps_rows else _wanted_rows(layout, findings), root_of(layout)
    named = _file_entries(rows, layout, root, findings) if root else _stored_entries(rows, layout, pictures)
    is_fetched, apart = False, (entry for _, entry in named)
    for entry in apart if layout.keeps_rows else _by_picture(named, pictures.parent, layout.fields):
        if not (root and entry.location):
            yield entry
        elif not is_url(entry.location):
            yield _located(entry, root)
        else:
            if not is_fetched:
                store.fetch(urls_of(layout))
                findings.state(f"pictures by URL: downloaded to {store.folder}", "data.private_urls")
                is_fetched = True
            path, problem = store.look_up(entry.location)
            digest = draw(ascii(entry.key)) if problem else digest_of_file(path)[0]
            yield entry._replace(location=path, digest=digest, problem=problem or entry.problem)
    names_in_folder.cache_clear()


def root_of(layout: TableLayout) -> ImageRoot | None:
    if not layout.root:
        return None
    any_case = not layout.fields.is_literal
    anywhere = Subfolders.of(layout.root, any_case) if layout.anywhere else None
    return anywhere or ImageRoot(layout.root, layout.tail, any_case)


def rows_of(layout: TableLayout, are_whole: bool = False) -> Iterator[Row]:
    rows = read_rows(layout.file, any("." in name for name in (*layout.fields.names, layout.folder or "")))
    return rows if are_whole or layout.fields.is_literal else with_one_picture(rows, layout.fields)


def with_one_picture(rows: Iterable[Row], fields: Fields) -> Iterator[Row]:
    """A row whose cell lists several becomes a row for each. So does one that has other pictures."""
    column = fields.image or ""
    for row in rows:
        pictures = pictures_in(cell := row.cells.get(column))
        for name in fields.mates:
            query = row._replace(cells={**row.cells, column: pictures[0]})
            for mate in filter(None, pictures_in(row.cells.get(name))):
                yield row._replace(cells={**row.cells, column: mate}, mate_of=query)
        if pictures[0] is cell:
            yield row
            continue
        first = image_in(pictures[0]) or row.place
        gallery = xxhash.xxh3_64_hexdigest(first if isinstance(first, bytes) else ascii(first).encode())
        for picture in pictures:
            yield row._replace(cells={**row.cells, column: picture}, gallery=gallery if pictures[1:] else "")


def picture_names(layout: TableLayout) -> Callable[[Row], str]:
    """They go by a picture's content, since two tables may each have a `1.jpg`. A cell like `NA` has none."""
    root = root_of(layout)

    @functools.lru_cache(256)
    def of_cell(cell: str) -> str:
        if path := root and cell and not is_url(cell) and root.find(cell):
            return f"{digest_of_file(path)[0]:x}"
        return f"{draw(ascii(cell)):x}" if is_url(cell) or names_an_image(cell) else ""

    def name_of(row: Row) -> str:
        if isinstance(image := image_in(row.cells.get(layout.fields.image or "")), bytes):
            return f"{picture_digest(io.BytesIO(image), 0, len(image), False):x}"
        return of_cell(image_cell(row, layout))

    return name_of


def _group_of(row: Row, entry: Entry, path: str, layout: TableLayout) -> str:
    return entry.group or (group_in_path(path, p) if (p := layout.fields.group_pattern) else row.gallery)


def urls_of(layout: TableLayout) -> Iterator[str]:
    if root := root_of(layout):
        cells = (image_cell(row, layout) for row in rows_of(layout))
        yield from (cell for cell in cells if _is_download(cell, layout, root))


def image_cell(row: Row, layout: TableLayout) -> str:
    cell = str(image_in(row.cells.get(layout.fields.image or "")))
    if not (cell and layout.folder and (above := str(image_in(row.cells.get(layout.folder))))):
        return cell
    if layout.folder == layout.fields.split:  # a flag, or `val` for `valid/`
        above = layout.split_folders.get(splits.kind_of(split_in(row.cells, layout.folder)) or "", above)
    return f"{above}/{cell}"


def _wanted_rows(layout: TableLayout, findings: Findings) -> _Rows:
    named_split = "" if layout.fields.split else layout.named_split
    shared = _texts_of_groups(layout) if layout.shares_text else {}
    name_of = layout.fields.mates and picture_names(layout)
    for row in rows_of(layout):
        if layout.file.marks_formulas:
            refuse_uncalculated(layout.file.path, row, (*layout.fields.names, layout.folder))
        entry = entry_of(row.cells, layout.fields)
        if row.gallery:
            findings.state("the pictures that one cell lists are a group")
        if entry.group in shared and row.cells.get(layout.fields.image or ""):
            entry = shared[entry.group]._replace(split=entry.split or shared[entry.group].split)
            findings.state("a row with no text takes that of its group")
        if name_of:
            entry = with_mates(entry, row, layout.fields, name_of)
        is_absent = not (layout.root or row.cells.get(layout.fields.image or ""))
        if not layout.obeys_marks:
            yield row, entry._replace(split="")
        elif is_absent and str(row.cells.get("status")).startswith("failed"):  # img2dataset
            findings.passed_over["rows whose download had failed"] += 1
        elif row.cells.get("answer") in ("reject", "ignore"):  # Prodigy
            findings.passed_over["rows that were rejected"] += 1
        else:
            yield row, entry._replace(named_split=named_split) if named_split else entry


def _texts_of_groups(layout: TableLayout) -> dict[str, Entry]:
    """For groups with blank rows. Empty if any group has text on two rows, since it is then a picture's."""
    texts: dict[str, Entry] = {}
    blank: set[str] = set()
    for row in rows_of(layout, are_whole=True):
        if not (entry := entry_of(row.cells, layout.fields)).group:
            continue
        if not entry.has_text:
            blank.add(entry.group)
        elif texts.setdefault(entry.group, entry) is not entry:
            return {}
    return {group: texts[group] for group in blank & texts.keys()}


def _is_download(cell: str, layout: TableLayout, root: ImageRoot) -> bool:
    """A labelling tool's address may stand for a file that is here."""
    return layout.downloads and is_url(cell) and not ("/data/" in cell and root.find(cell))


def _file_entries(rows: _Rows, layout: TableLayout, root: ImageRoot, findings: Findings) -> _Named:
    @functools.lru_cache(1024)
    def split_of(folder: str) -> str:
        steps = os.path.relpath(folder or os.sep, os.path.dirname(layout.file.path)).split(os.sep)
        return splits.in_paths(steps) if layout.obeys_marks and not layout.fields.split else ""

    for row, entry in rows:
        key = path = cell = image_cell(row, layout)
        named = entry.named_split
        if _is_download(cell, layout, root):
            # A query can hold a secret, and also be all that tells two addresses apart.
            key = cell if redact(cell) == cell else f"{redact(cell)} ({row.place})"
        elif not (row.problem or entry.captions or entry.labels or names_an_image(cell) or root.find(cell)):
            findings.passed_over["rows with neither an image nor a caption"] += 1  # a footer or a comment
            continue
        elif cell:
            path = root.path(cell)
        else:
            yield row.place, _without_image(row, entry, layout)
            continue
        query = image_cell(row.mate_of, layout) if row.mate_of else cell  # a pair stays in one split
        if query and not (named or _is_download(query, layout, root)):
            named = split_of((root.path(query) if row.mate_of else path).rpartition(os.sep)[0])
        group = _group_of(row, entry, cell, layout)
        entry = entry._replace(key=key, location=path, named_split=named, group=group)
        yield f"{entry.split or named}/{path}", entry


def _stored_entries(rows: _Rows, layout: TableLayout, pictures: Path) -> _Named:
    with atomically(pictures, contested=True) as temporary, open(temporary, "wb") as file:
        for row, entry in rows:
            cell = row.cells.get(layout.fields.image or "")
            if not isinstance(image := image_in(cell), bytes):
                yield row.place, _without_image(row, entry, layout)
                continue
            key = str((isinstance(cell, dict) and cell.get("path")) or row.place)
            digest = picture_digest(io.BytesIO(image), 0, len(image), False)
            location, group = [file.tell(), file.write(image)], _group_of(row, entry, key, layout)
            entry = entry._replace(key=key, location=location, digest=digest, group=group)
            yield f"{entry.split or entry.named_split}/{xxhash.xxh3_128_hexdigest(image)}", entry


def _without_image(row: Row, entry: Entry, layout: TableLayout) -> Entry:
    cell = row.cells.get(layout.fields.image or "")
    why = "the row has several images" if isinstance(cell, list) and cell else "the image cell is empty"
    # A row that cannot be read has no split, and must still be named and counted.
    named, problem = entry.named_split or splits.EVERY_SPLIT, row.problem or why
    return Entry(row.place, "", draw(row.place), split=entry.split, named_split=named, problem=problem)


def _by_picture(named: _Named, scratch: Path, fields: Fields) -> Iterator[Entry]:
    """In order of first appearance. The entries wait on disk, to keep RAM flat."""
    offsets, digests = array("Q", [0]), array("Q")
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for name, entry in named:
            digests.append(xxhash.xxh3_64_intdigest(name.encode("utf-8", "surrogatepass")))
            offsets.append(offsets[-1] + spool.write(marshal.dumps([*entry])))
        _, first_rows, owners = np.unique(digests, return_index=True, return_inverse=True)
        owners = first_rows[owners]
        del digests, first_rows

        def load(number: int) -> Entry:
            spool.seek(offsets[number])
            return Entry._make(marshal.loads(spool.read(offsets[number + 1] - offsets[number])))

        def pictures(numbers: np.ndarray) -> Iterator[list[Entry]]:
            return ([*map(load, own)] for _, own in itertools.groupby(numbers.data, owners.data.__getitem__))

        order = np.argsort(owners, kind="stable")
        joins = fields.group and not fields.is_literal
        repeated = order[np.bincount(owners)[owners[order]] > 1] if joins else order[:0]
        groups = _joined([each.group for each in own] for own in pictures(repeated))
        for entries in _by_item(pictures(order)) if fields.has_items else pictures(order):
            entry = _merged(entries, fields)
            yield entry._replace(group=groups(entry.group)) if fields.group else entry


def _by_item(pictures: Iterable[list[Entry]]) -> Iterator[list[Entry]]:
    """A picture of several items is a sample in each, so that they keep the names that other tables know."""
    for entries in pictures:
        items = defaultdict(list)
        for entry in entries:
            items[entry.matching.get("item")].append(entry)
        rest = items.pop(None, [])
        yield from [own + rest for own in items.values()] or [rest]


def _joined(pictures: Iterable[list[str]]) -> Callable[[str], str]:
    """Groups that share a picture are one, as the queries of a click log are."""
    heads: dict[str, str] = {}

    def head(group: str) -> str:
        while group in heads:
            heads[group] = heads.get(heads[group], heads[group])
            group = heads[group]
        return group

    for names in pictures:
        groups = sorted({head(name) for name in names if name})
        heads.update((group, groups[0]) for group in groups[1:])
    return head


def _merged(entries: list[Entry], fields: Fields) -> Entry:
    first = entries[0]
    if len(entries) == 1 and max(len(first.captions), len(first.labels), len(first.negatives)) < 2:
        return first
    every: Any = Entry._make(zip(*entries, strict=True))  # each field holds the values of all
    groups, matching = set(every.group) - {""}, dict[str, Any]()
    for name, value in (pair for each in entries for pair in each.matching.items()):
        known = matching.get(name, value)
        matching[name] = sorted({*known, *value}) if name == "wrong" else max(known, value)
    return first._replace(
        captions=list(dict.fromkeys(itertools.chain(*every.captions))),
        labels=list(dict.fromkeys(itertools.chain(*every.labels))),
        negatives=list(dict.fromkeys(itertools.chain(*every.negatives))),
        matching=matching,
        group=min(groups, default=""),
        joined_labels=max(every.joined_labels),
        problem="its rows name several groups" if len(groups) > 1 and fields.is_literal else first.problem,
        is_wrong=all(every.is_wrong),
        has_no_class=not any(every.labels) and any(every.has_no_class),
        odd_flag=max(every.odd_flag, key=len),
    )


def _located(entry: Entry, root: ImageRoot) -> Entry:
    with contextlib.suppress(DataError, ValueError):  # most are where the cell says, so they are not sought
        digest, problem = digest_of_file(entry.location)
        if not problem:
            return entry._replace(digest=digest)
    if not (path := root.find(entry.key)):
        missing = f"the image is not found at {entry.location}"
        return entry._replace(digest=draw(ascii(entry.key)), problem=missing)
    digest, problem = digest_of_file(path)
    return entry._replace(location=path, digest=digest, problem=problem or entry.problem)
