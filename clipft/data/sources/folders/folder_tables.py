"""Which of the tables in and above a folder hold the captions of its images."""

import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from clipft.data.images import IMAGE_EXTENSIONS
from clipft.data.sample import DAMAGED_ZIP
from clipft.data.sources.cells import Row, normalized_name
from clipft.data.sources.choice import Context
from clipft.data.sources.entries import entry_of
from clipft.data.sources.folders.read import is_inside
from clipft.data.sources.labels import class_of
from clipft.data.sources.layout import TableLayout
from clipft.data.sources.listing import entries, folders_above
from clipft.data.sources.splits import kind_of
from clipft.data.sources.storage import archives
from clipft.data.sources.tables.detect import TableFinder, detect_file, is_table_name
from clipft.data.sources.tables.read import image_cell, root_of, rows_of
from clipft.errors import AmbiguousData, DataError, first_line
from clipft.util.units import MIB

_TABLE_FOLDERS = ("annotations", "captions", "metadata", "labels")
_MOST_OPENED = 50
_SELDOM_TABLES = (".json", ".txt", ".token", ".xml", ".manifest")
_NO_TABLE = re.compile(r"skipped\.jsonl$|~\$")  # the second marks a workbook as open
_AN_IMAGE = re.compile(rf"\.({'|'.join(IMAGE_EXTENSIONS)})\b|\"(caption|label)s?\"\s*:", re.IGNORECASE)
_PREDICTIONS = re.compile(r"image,label,confidence\r\n[^\r]*,\d\.\d{4}\r\n")  # as `classify` writes them


def is_metadata(path: str) -> bool:
    return os.path.basename(path) in ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # Hugging Face's


def may_be_table(name: str) -> bool:
    return (is_table_name(name) or name.lower().endswith(_SELDOM_TABLES)) and not _NO_TABLE.match(name)


def tables_above(root: str) -> Iterator[str]:
    for above, beside in folders_above(root, _TABLE_FOLDERS.__contains__):
        for paths in (entries(folder, False, may_be_table) for folder in (above, *beside)):
            yield from sorted(paths, key=lambda path: path.lower().endswith(_SELDOM_TABLES))[:_MOST_OPENED]


def holds_boxes(table: TableLayout) -> bool:
    return table.file.format == "json" and "bbox" in table.unused and not table.fields.captions


def caption_tables(
    root: str,
    paths: Sequence[str],
    context: Context,
    remarks: list[str],
    has_classes: bool,
    is_usable: Callable[[TableLayout], bool],
) -> tuple[list[TableLayout], bool]:
    """Those of the best kind, and whether their captions are a guess. Metadata goes first, and boxes last."""
    ranked: list[tuple[int, TableLayout, bool]] = []
    is_ours = is_inside(root)
    for path in paths:
        if _PREDICTIONS.match(start_of(path)):
            remarks.append(f"{path} is not used: it holds a model's guesses. data=table would train on them.")
            continue
        is_own = path.startswith(os.path.join(root, ""))
        is_covering = is_own and is_metadata(path)
        try:
            columns = detect_file(path, context.data, []).columns
            if {"suggestion", "action"} <= set(map(normalized_name, columns)):
                continue  # an audit's issues.csv, which only `data.corrections` applies
            table = TableFinder(path, context, root)
            if has_classes and table.located.file.format == "list":  # its numbers would replace their names
                continue
            is_covering = is_covering or any(is_ours(image) for image, _ in images_of(table.located))
            if is_covering:
                layout, is_guess = table.layout(), table.is_guess
                if is_usable(layout):
                    rank = 0 if is_metadata(path) else 3 if holds_boxes(layout) else 1 + is_guess
                    ranked.append((rank, layout, is_guess))
            elif is_own:
                remarks.append(f"{path} is not used: it names none of these images.")
        except DataError as error:
            is_ambiguous = isinstance(error, AmbiguousData)
            if (is_own and is_metadata(path)) or (is_ambiguous and (is_own or is_covering)):
                raise
            if is_own or is_covering or is_ambiguous:
                remarks.append(f"{path} is not used. {first_line(error)}")
    best = min((rank for rank, _, _ in ranked), default=0)
    remarks += (f"{table.file.path} is not used: another goes first." for n, table, _ in ranked if n > best)
    tables = [table for rank, table, _ in ranked if rank == best]
    if embedding := [table for table in tables[1:] if not table.root]:
        raise DataError(f"{embedding[0].file.path} holds its own pictures. Name it with data=table.")
    return tables, next((is_guess for rank, _, is_guess in ranked if rank == best), False)


def may_name_images(path: str) -> bool:
    is_likely = not path.lower().endswith(_SELDOM_TABLES)
    return archives.is_file(path) and (is_likely or bool(_AN_IMAGE.search(start_of(path))))


def rivals(tables: Sequence[TableLayout]) -> list[TableLayout]:
    """The tables that mostly name the same images as others. The rest complete each other."""
    if len(tables) < 2:
        return []
    named = [
        np.unique(np.fromiter((hash(path) for path, _ in images_of(table)), np.int64)) for table in tables
    ]
    images, counts = np.unique(np.concatenate(named), return_counts=True)
    shared = [counts[images.searchsorted(own)] > 1 for own in named]
    if not any(2 * each.sum() > len(each) for each in shared):
        return []
    return [table for table, each in zip(tables, shared, strict=True) if each.any()]


def labels_by_folder(tables: Sequence[TableLayout], root: str) -> tuple[int, dict[str, set[str]]]:
    """How many of the folder's images are named, and each subfolder's labels if there are no captions."""
    named, labels, inside = set(), defaultdict[str, set[str]](set), is_inside(root)
    for table in tables:
        for path, row in images_of(table):
            if inside(path):
                named.add(hash(path))
                own = labels[os.path.dirname(path)]
                own.update(() if table.fields.captions else entry_of(row.cells, table.fields).labels)
    return len(named), {os.path.relpath(folder, root): own for folder, own in labels.items()}


def disagree(pairs: Collection[tuple[str, str]]) -> bool:
    """Whether folders and labels seem to be the same classes, and yet sort the pictures differently."""
    pairs = {(class_of(folder), class_of(label)) for folder, label in pairs}
    folders, labels = {folder for folder, _ in pairs}, {label for _, label in pairs}
    if folders & labels:
        return any(folder != label for folder, label in pairs)
    return len(folders) == len(labels) < len(pairs)


def holds_words(path: str) -> bool:
    """Whether a file may be a caption. A detector's labels are mostly numbers."""
    text, suffix = start_of(path).strip(), os.path.splitext(path)[1].lower()
    if suffix == ".json":
        return bool(re.search(r'"(caption|prompt|text)s?"\s*:', text))
    numbers = len(re.findall(r"(?<![^\s,])-?[\d.]+(?![^\s,])", text))
    return suffix in (".txt", ".caption") and 2 * numbers < len(text.split()) + 1 and bool(text)


def holds_only_splits(table: TableLayout) -> bool:
    some = (entry_of(row.cells, table.fields) for row in itertools.islice(rows_of(table), _MOST_OPENED))
    captions = {caption for entry in some for caption in entry.captions}
    return bool(captions) and all(map(kind_of, captions))


def first_that_names(images: set[str], paths: Sequence[str]) -> str | None:
    for path in paths[:_MOST_OPENED]:
        text = start_of(path)
        is_ours = re.match(r".*suggestion.*action", text) or _PREDICTIONS.match(text)
        is_boxes = all(re.search(r"([\s,]+[\d.]+){4}\s*$", line) for line in text.splitlines()[:20])
        if not (is_boxes or is_ours) and len(images & set(re.split(r"[\s,;|\"'/\\<>]+", text))) > 1:
            return path
    return None


def images_of(table: TableLayout) -> Iterator[tuple[str, Row]]:
    """The images that exist, each with a row that names it."""
    if root := root_of(table):
        yield from ((path, row) for row in rows_of(table) if (path := root.find(image_cell(row, table))))


def start_of(path: str) -> str:
    path = path if archives.is_file(path) else os.devnull
    with contextlib.suppress(OSError, *DAMAGED_ZIP), archives.open_file(path) as file:
        return file.read(MIB).replace(b"\0", b"").decode(errors="replace")
    return ""
