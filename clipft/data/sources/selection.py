"""`data.exclude` and `data.split_file`, and the masks and lists of splits that stop a run to ask for them."""

import contextlib
import glob
import itertools
import json
import os
import re
import string
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
from clipft.data.sources.paths import files_above, folders_above, pictures_under, start_of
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
_MOST_LISTS, _LARGEST_DOCUMENT, _PICTURES_OPENED = 50, 32 * MIB, 5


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
            if entry.matching.keys() & {"is_match", "alias"}:
                raise DataError("data.split_file could part a row's pictures. Give the rows a split column.")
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


def may_list_splits(path: str) -> bool:
    """By its name, or by a column of splits."""
    suffix = os.path.splitext(path)[1].lower()
    is_named = suffix in _LISTS and (split_in_name(path) or _SPLIT_WORDS.search(os.path.basename(path)))
    if not ((is_named or suffix in (".csv", ".tsv")) and archives.is_file(path)):
        return False
    is_small = archives.size_of(path) <= _LARGEST_DOCUMENT
    if is_named:
        return is_small or suffix not in DOCUMENTS
    return is_small and bool(_SPLIT_CELL.search(start_of(path)))


def lists_beside(table: str, data: DataConfig) -> list[str]:
    """Near a table, or near the folder that is named for its pictures."""
    starts = table, *([os.path.join(local_path(data.image_root), "*")] if data.image_root else [])
    paths = dict.fromkeys(path for start in starts for path in files_above(start) if path != table)
    return list(filter(may_list_splits, paths))


def refuse_split_lists(
    where: str, files: Iterable[str], tables: Sequence[TableLayout], context: Context
) -> None:
    """Stops if one of these files divides the pictures of these tables, or else of the folder `where`."""
    data, is_marked = context.data, any(each.fields.split or each.named_split for each in tables)
    if is_marked or data.split_file or context.splits == ("all",):
        return

    def pictures() -> Iterator[str]:
        for table, root in ((each, root) for each in tables if (root := root_of(each))):
            yield from (root.path(image_cell(row, table)) for row in rows_of(table))
        yield from () if tables else pictures_under(where)

    # Beside `train/`, the ids in `test.csv` are those of `test/`.
    beside = next(folders_above(where, splits.kind_of))[1] if splits.kind_of(os.path.basename(where)) else []
    elsewhere, key = {splits.kind_of(os.path.basename(each)) for each in beside}, context.role.split_key
    used = {*data.train, *data.val, *(each.file.path for each in tables)}
    kinds, readings = {}, list[Reading]()
    for path in itertools.islice((f for f in files if f not in used and may_list_splits(f)), _MOST_LISTS):
        with contextlib.suppress(DataError):
            lists, kind = SplitLists([path]), splits.kind_of(split_in_name(path))
            marks = sorted({lists.find(each) or lists.rest for each in pictures()})
            if kind not in elsewhere and marks[1:]:
                kinds[path], name = kind, os.path.basename(path)
                own = {f"the pictures marked {mark} in {name}": {key: mark} for mark in marks}
                own = {f"that of {name}": {}} if all(map(splits.kind_of, marks)) else own
                readings += (Reading(None, what, {"data.split_file": path} | own[what]) for what in own)
    if kinds and len(set(kinds.values()) - {None}) == len(kinds):  # each is the list of one split
        shown = " and ".join(map(os.path.basename, kinds))
        readings = [Reading(None, f"that of {shown}", {"data.split_file": list(kinds)})]
    context.ask("split", [*readings[:7], Reading(None, "all the pictures", {key: "all"})], where)


def refuse_masks(
    root: str, pictures: Mapping[str, list[str]], places: Mapping[str, object], context: Context
) -> None:
    """Stops for pictures that only go with others. Each folder has some `pictures`, and a class and a split.

    A folder, a word or an extension makes a kind. It is suspect on two of three signs: a name like `masks`,
    other pictures of the same names in its class, and a few flat colours where the others have many.
    """
    if KEEP_ALL in (excluded := context.data.exclude):
        return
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
    if masks := {each: own for own, each in suspects.items() if not any(own < other for other in suspects)}:
        readings = [
            Reading(None, "masks or the like, to leave out", {"data.exclude": [*excluded, *masks]}),
            Reading(None, "pictures to train on", {"data.exclude": [*excluded, KEEP_ALL]}),
        ]
        context.ask(f"files like {os.path.relpath(min(map(min, masks.values())), root)}", readings, root)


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
