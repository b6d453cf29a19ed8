"""`data.exclude` and `data.split_file`, and the masks and lists of splits that stop a run to ask for them."""

import contextlib
import glob
import json
import os
import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import yaml
from PIL import Image

from clipft.config.schema import DataConfig
from clipft.config.yaml_files import TextLoader
from clipft.data.images import as_viewed, is_image_name, opened
from clipft.data.sample import BadSample, reading
from clipft.data.sources import splits
from clipft.data.sources.cells import is_url, names_an_image, texts_in
from clipft.data.sources.entries import Entry
from clipft.data.sources.layout import Context, Reading, TableLayout
from clipft.data.sources.paths import children, folders_above, start_of
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.index import Findings
from clipft.data.sources.tables.read import image_cell, root_of, rows_of
from clipft.data.sources.tables.rows import list_cells, text_lines
from clipft.errors import DataError, first_line
from clipft.util.locations import local_path
from clipft.util.units import MIB

KEEP_ALL = "none"  # for `data.exclude`
DOCUMENTS = (".json", ".yaml", ".yml")
_MOST_MARKS, _MOST_NEIGHBOURS = 4, 50
_SPLIT_WORDS = re.compile(r"split|partition|hold.?out|held.?out|train.*(test|val)", re.IGNORECASE)
_SPLIT_CELL = re.compile(r"(?im)[,;\t]\W?(train|test|val)[a-z]*\W?([,;\t]|$)")
_WORD = re.compile(r"(?i:ground.?truth)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # `SegmentationClass` has two
_MASK_WORDS = re.compile(
    r"(?i)(mask|seg(ment(ation|ed)?)?|label|gt|ground.?truth|annotation|trimap|matte|alpha|depth"
    r"|thumb(nail)?)s?"
)
_NO_LETTER, _LETTERS_AND_DIGITS = "[-_. 0-9]*", string.ascii_letters + string.digits
_LISTS = (".txt", ".csv", ".tsv", ".lst", ".list", "", *DOCUMENTS)
_LIST_FOLDER = re.compile(
    r"(?i)(meta(data)?|\w*?(split|list)|partition|imageset|eval|label|annotation|caption)s?"
)
_MOST_LISTS, _LARGEST_DOCUMENT, _PICTURES_OPENED = 50, 32 * MIB, 5

Pictures = Mapping[str, Sequence[str]]  # some of each folder's names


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


def may_list_splits(name: str) -> bool:
    suffix = os.path.splitext(name)[1].lower()
    return suffix in (".csv", ".tsv") or (suffix in _LISTS and _is_named_for_splits(name))


def _is_named_for_splits(path: str) -> bool:
    return bool(split_in_name(path) or _SPLIT_WORDS.search(os.path.basename(path)))


def lists_above(root: str) -> Iterator[str]:
    """Up to two folders above, and in folders there like `meta/` and `ImageSets/Main/`."""
    for above, beside in folders_above(root, _LIST_FOLDER.fullmatch):
        for folder in (above, *beside, *(inner for each in beside for inner in children(each, True)[:5])):
            yield from children(folder, False, may_list_splits)[:_MOST_LISTS]


def _may_divide(path: str, root: str) -> bool:
    is_named = _is_named_for_splits(path)
    if not archives.is_file(path):
        return False
    if (path.endswith(DOCUMENTS) or not is_named) and archives.size_of(path) > _LARGEST_DOCUMENT:
        return False
    if not is_named:
        return bool(_SPLIT_CELL.search(start_of(path)))
    # Beside `train/`, the ids in `test.csv` are those of `test/`.
    kind, beside = splits.kind_of(split_in_name(path)), next(folders_above(root, bool))[1]
    others = {splits.kind_of(os.path.basename(folder)) for folder in beside}
    return not (kind and kind in others and splits.kind_of(os.path.basename(root)))


def lists_beside(table: str, data: DataConfig) -> list[str]:
    """Near a table, or near the folder that is named for its pictures."""
    starts = table, *([os.path.join(local_path(data.image_root), "*")] if data.image_root else [])
    paths = dict.fromkeys(path for start in starts for path in lists_above(start))
    return [path for path in paths if path != table and _may_divide(path, table)]


def refuse_lists_beside(table: TableLayout, context: Context) -> None:
    data, path = context.data, table.file.path
    is_settled = data.split_file or context.splits == ("all",) or table.fields.split or table.named_split
    if (root := root_of(table)) and not is_settled:
        lists = [each for each in lists_beside(path, data) if each not in (*data.train, *data.val)]
        refuse_split_lists(
            path, lists, lambda: (root.path(image_cell(r, table)) for r in rows_of(table)), context
        )


def refuse_split_lists(
    root: str, files: Sequence[str], pictures: Callable[[], Iterable[str]], context: Context
) -> None:
    """Stops if a file that is named like a split, or has a column of them, divides the pictures."""
    dividing: dict[str, list[str]] = {}
    files = sorted(files, key=_is_named_for_splits, reverse=True)[:_MOST_LISTS]
    for path in (path for path in files if _may_divide(path, root)):
        with contextlib.suppress(DataError):
            lists = SplitLists([path])
            counts = Counter(map(lists.find, pictures()))
            marks = {mark or lists.rest for mark in counts}
            is_ours = splits.are_splits(marks) and 2 * counts[None] < counts.total()
            if len(marks) > 1 and (is_ours or _is_named_for_splits(path)):
                dividing[path] = sorted(marks)
    if not dividing:
        return
    key, kinds = context.role.split_key, [splits.kind_of(split_in_name(path)) for path in dividing]
    readings = []
    if all(kinds) and len(set(kinds)) == len(kinds):
        shown = " and ".join(map(os.path.basename, dividing))
        readings.append(Reading(None, f"that of {shown}", {"data.split_file": list(dividing)}))
    for path, found in {} if readings else dividing.items():
        name, naming = os.path.basename(path), {"data.split_file": path}
        if all(map(splits.kind_of, found)):
            readings.append(Reading(None, f"that of {name}", naming))
        else:
            readings += (
                Reading(None, f"the pictures marked {m} in {name}", naming | {key: m}) for m in found
            )
    readings.insert(min(len(readings), 7), Reading(None, "all the pictures", {key: "all"}))
    context.ask("split", readings, os.path.dirname(next(iter(dividing))))


def masks_among(root: str, pictures: Pictures, places: Mapping[str, object]) -> dict[str, str]:
    """The patterns of pictures that only go with others, each with a file. `places` are classes and splits.

    A folder, a word or an extension makes a kind. It is suspect on two of three signs: a name like `masks`,
    other pictures of the same names in its class, and a few flat colours where the others have many.
    """
    kinds: dict[str, dict[str, object]] = defaultdict(dict)  # by pattern: each path, and its twin's name
    paths: dict[object, set[str]] = defaultdict(set)
    for folder, names in pictures.items():
        for name in names:
            (stem, suffix), path = os.path.splitext(name), os.path.join(root, folder, name)
            paths[own := (places[folder], stem.lower())].add(path)
            for pattern in (*filter(None, glob.escape(folder).split("/")), f"*{suffix.lower()}"):
                kinds[pattern][path] = own
            for word in _WORD.finditer(stem):
                rest = (stem[: word.start()] or stem[word.end() :]).strip("-_. ").lower()
                before = "*" * bool(word.start()) + stem[: word.start()][-1:].strip(_LETTERS_AND_DIGITS)
                kinds[f"{before}{word[0].lower()}{_NO_LETTER}"][path] = places[folder], rest
    every, suspects = set[str]().union(*paths.values()), dict[frozenset[str], str]()
    for pattern, own_names in kinds.items():
        twins = sum(not paths.get(name, set()) <= own_names.keys() for name in own_names.values())
        signs = is_named_like_masks(pattern) + (2 * twins > len(own_names))
        is_a_part = signs and len(own_names) < len(every)
        if is_a_part and (signs > 1 or (_are_flat(own_names) and not _are_flat(every - own_names.keys()))):
            suspects.setdefault(frozenset(own_names), pattern)
    return {each: min(own) for own, each in suspects.items() if not any(own < other for other in suspects)}


def is_named_like_masks(name: str) -> bool:
    return any(_MASK_WORDS.fullmatch(word) for word in _WORD.findall(name))


def _are_flat(paths: Collection[str]) -> bool:
    some, flat = sorted(paths)[:: -(-len(paths) // _PICTURES_OPENED)], 0
    for path in some:
        with contextlib.suppress(BadSample, DataError), opened(archives.picture_at(path).read()) as image:
            small = as_viewed(image, "each").resize((64, 64), Image.Resampling.NEAREST)
            counts = sorted((count for count, _ in small.getcolors(64 * 64) or ()), reverse=True)
            flat += sum(counts[:12]) > 0.9 * sum(counts)
    return 2 * flat > len(some)
