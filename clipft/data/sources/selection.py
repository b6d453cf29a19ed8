"""`data.exclude` and `data.split_file`, which go by a picture's path."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

from clipft.config.schema import DataConfig
from clipft.config.yaml_files import TextLoader
from clipft.data.images import is_image_name
from clipft.data.sample import reading
from clipft.data.sources import splits
from clipft.data.sources.cells import is_url, names_an_image, texts_in
from clipft.data.sources.entries import Entry
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.index import Findings
from clipft.data.sources.tables.rows import list_cells
from clipft.data.sources.text import text_lines
from clipft.errors import DataError, first_line

KEEP_ALL = "none"  # for `data.exclude`
DOCUMENTS = (".json", ".yaml", ".yml")
_MOST_MARKS, _MOST_NEIGHBOURS = 4, 50


def selected(entries: Iterable[Entry], root: str, data: DataConfig, findings: Findings) -> Iterator[Entry]:
    marks, is_listed = SplitLists(data.split_file), False
    for entry in entries:
        is_file = isinstance(entry.location, str) and entry.location and not is_url(entry.key)
        path = entry.location if is_file else entry.key
        if data.exclude and is_excluded(path.removeprefix(os.path.join(root, "")), data.exclude):
            findings.passed_over["excluded pictures"] += 1
            findings.uses("data.exclude")
            continue
        if data.split_file:
            is_listed |= bool(split := marks.find(path))
            entry = entry._replace(split=split or marks.rest)
        yield entry
    if data.exclude == (KEEP_ALL,):
        findings.uses("data.exclude")
    if is_listed:
        findings.state(f"splits: from {', '.join(data.split_file)}", "data.split_file")


def is_excluded(path: str, patterns: Sequence[str]) -> bool:
    """A pattern matches the name of the file or of any folder above it, or several such in a row."""
    bare = (re.sub(r"^(\*+/|\./)+", "", pattern).strip("/") for pattern in patterns if pattern != KEEP_ALL)
    return any(fnmatchcase(f"/{path.lower()}/", f"*/{pattern.lower()}/*") for pattern in bare)


def split_in_name(path: str) -> str:
    """`train` for `Flickr_8k.trainImages.txt` and `trainlist01.txt` too."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z]|list|set|ids)", "_", os.path.basename(path))
    return splits.in_file_name(re.sub("eval.partition", "", name))  # which lists every split


class SplitLists:
    """Files that name a picture on each line. A column gives its split, or else the file's name does."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._marks: dict[str, str] = {}
        for path in reversed(paths):
            marks = {_without_suffix(name): mark for name, mark in _marks_in(path)}
            self._marks |= _moved(marks) | marks
        kinds = set(map(splits.kind_of, set(self._marks.values())))
        self.rest = "test" if kinds == {"train"} else "unlisted" if kinds & {"train", None} else "train"

    def find(self, path: str) -> str | None:
        steps = _without_suffix(path).split("/")
        tails = ("/".join(steps[start:]) for start in range(len(steps)))
        return next(filter(None, map(self._marks.get, tails)), None)


def _moved(marks: dict[str, str]) -> dict[str, str]:
    """Without a start like `/home/ann/images/`, where the pictures were when they were listed."""
    start = os.path.commonprefix([name.split("/")[:-1] for name in marks if "/" in name])  # noqa: RUF071
    if len(start) < 2 or splits.in_paths(start):
        return {}
    return {name.removeprefix("/".join(start) + "/"): mark for name, mark in marks.items()}


def _marks_in(path: str) -> Iterator[tuple[str, str]]:
    if not archives.is_file(path):
        raise DataError(f"data.split_file: {path} is not a file.")
    named = split_in_name(path)
    if path.lower().endswith(DOCUMENTS):
        yield from _marks_below(_document(path), named)
        return
    rows = list(_rows(path))
    columns = [{row[at] for row in rows[1:] if len(row) > at} for at in range(len(rows[-1]) if rows else 0)]
    stated = [at for at, cells in enumerate(columns) if at and cells and all(map(splits.kind_of, cells))]
    few = [at for at, cells in enumerate(columns) if at and 1 < len(cells) <= _MOST_MARKS and not named]
    column = next(iter(stated or few), None)
    by_id = {} if any(map(_picture_in, rows)) else _pictures_by_id(path, {row[0] for row in rows})
    for row in rows:
        mark = row[column] if column and len(row) > column else named or Path(path).stem
        yield _picture_in(row) or by_id.get(row[0], row[0]), mark


def _document(path: str) -> object:
    with reading(path), archives.open_file(path) as file:
        try:
            return json.load(file) if path.lower().endswith(".json") else yaml.load(file, TextLoader)
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            raise DataError(f"data.split_file: {path} cannot be read: {first_line(error)}.") from None


def _marks_below(node: object, mark: str) -> Iterator[tuple[str, str]]:
    """Pictures under a split's name, or each with its split."""
    if isinstance(node, list):
        for item in node:
            yield from [(item, mark)] if isinstance(item, str) and mark else _marks_below(item, mark)
    elif isinstance(node, dict):
        mark = str(node.get("split", mark))
        for key, value in node.items():
            if isinstance(value, str) and splits.kind_of(value) and key != "split":
                yield str(key), value
            elif isinstance(value, list) and splits.kind_of(str(key)):
                yield from _marks_below([str(item) if isinstance(item, int) else item for item in value], key)
            else:
                yield from _marks_below(value, key if splits.kind_of(str(key)) else mark)
    elif isinstance(node, str) and mark and names_an_image(node):
        yield node, mark


def _pictures_by_id(path: str, ids: set[str]) -> dict[str, str]:
    """From a file beside this one that gives the picture of each id."""
    folder, suffix = os.path.dirname(path), os.path.splitext(path)[1]
    names = sorted(name for name, _ in archives.list_folder(folder) if name.endswith(suffix))
    for other in filter(archives.is_file, (os.path.join(folder, name) for name in names[:_MOST_NEIGHBOURS])):
        pairs = (re.split(r"[\s,;]+", " ".join(row), maxsplit=1) for row in _rows(other))
        pictures = {pair[0]: picture for pair in pairs if (picture := _picture_in(pair[1:]))}
        if 2 * len(ids & pictures.keys()) > len(ids):
            return pictures
    return {}


def _rows(path: str) -> Iterator[list[str]]:
    with reading(path):
        has_index = False  # pandas' own, which has no name
        for number, line in enumerate(text_lines(path, None, [])):
            if has_index := has_index or (not number and bool(re.match(r",\w", line))):
                line = line.partition(",")[2] + ","
            cells = re.split(r"[\t;,]", line) if re.search(r"[\t;,]", line) else list_cells(line)
            if len(cells) == 2 and "/" in cells[1] and line.split(None, 1)[0] == cells[0]:
                cells = re.split(r"\s+(?=\d+(?:\s|$))", line.strip())  # `grey heron/12 0` has no suffix
            elif len(cells) == 2 and " " in cells[1].strip() and not names_an_image(cells[1]):
                cells[1:] = cells[1].split()
            if cells := texts_in([cell.strip().strip('"') for cell in cells]):
                yield cells


def _picture_in(cells: Sequence[str]) -> str | None:
    return next(filter(names_an_image, cells), None)


def _without_suffix(path: str) -> str:
    path = path.replace("\\", "/").removeprefix("./").lstrip("/").casefold()
    return path.rpartition(".")[0] if is_image_name(path) else path
