"""Files that go with a folder's pictures and are easily missed: lists of splits, masks, and namesakes."""

import contextlib
import glob
import mimetypes
import os
import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from PIL import Image

from clipft.config.schema import DataConfig
from clipft.data.images import as_viewed, opened
from clipft.data.sample import BadSample
from clipft.data.sources import splits
from clipft.data.sources.choice import Context, Reading
from clipft.data.sources.folders.boxes import stem_of
from clipft.data.sources.folders.folder_tables import holds_words, start_of
from clipft.data.sources.layout import TableLayout
from clipft.data.sources.listing import entries, folders_above, walk
from clipft.data.sources.selection import DOCUMENTS, SplitLists, split_in_name
from clipft.data.sources.storage import archives
from clipft.data.sources.tables.read import image_cell, root_of, rows_of
from clipft.errors import DataError
from clipft.util.locations import local_path
from clipft.util.units import MIB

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
_MIRROR = re.compile(
    r"(?i)([a-z]+[-_ ])?(te?xt|caption|description|prompt|annotation|label)s?([-_ ]\w{1,5})?"
)
_MOST_LISTS, _LARGEST_DOCUMENT, _PICTURES_OPENED = 50, 32 * MIB, 5

Pictures = Mapping[str, Sequence[str]]  # some of each folder's names


def may_list_splits(name: str) -> bool:
    suffix = os.path.splitext(name)[1].lower()
    return suffix in (".csv", ".tsv") or (suffix in _LISTS and _is_named_for_splits(name))


def _is_named_for_splits(path: str) -> bool:
    return bool(split_in_name(path) or _SPLIT_WORDS.search(os.path.basename(path)))


def lists_above(root: str) -> Iterator[str]:
    """Up to two folders above, and in folders there like `meta/` and `ImageSets/Main/`."""
    for above, beside in folders_above(root, _LIST_FOLDER.fullmatch):
        for folder in (above, *beside, *(inner for each in beside for inner in entries(each, True)[:5])):
            yield from entries(folder, False, may_list_splits)[:_MOST_LISTS]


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


def files_beside(root: str) -> Iterator[str]:
    """Those in a folder like `labels/`, which mirrors `root` from one or two folders above."""
    (_, beside), (_, outer) = folders_above(root, _MIRROR.fullmatch)
    for folder in filter(archives.is_dir, (*beside, *(f"{each}/{os.path.basename(root)}" for each in outer))):
        with contextlib.suppress(DataError):
            listings = (listing for listing in walk(folder) if not listing.images)
            yield from (os.path.join(each.path, name) for each in listings for name in each.files)


def namesakes(
    root: str, pictures: Pictures, files: Iterable[str], are_wanted: Callable[[list[str], int], bool]
) -> dict[str, str]:
    """For each folder of pictures, where the files that bear their names are, like `labels/train/*.txt`.

    `are_wanted` gets the files of one such place, and how many pictures were tried.
    """
    by_stem: dict[str, list[str]] = defaultdict(list)
    for path in files:
        by_stem[stem_of(path)].append(path)
    found, steps = dict[str, str](), {step for folder in pictures for step in folder.split("/")}
    for folder, names in pictures.items():
        own, matches, likeness = set(folder.split("/")), defaultdict(list), {}
        for path in (path for name in names for path in by_stem.get(stem_of(name), ())):
            matches[f"{os.path.dirname(path)}/*{os.path.splitext(path)[1].lower()}"].append(path)
        for place, paths in ((os.path.relpath(place, root), paths) for place, paths in matches.items()):
            above = set(os.path.dirname(place).split("/"))
            if above & steps <= own and are_wanted(paths, len(names)):  # `labels/train` is not for `val`
                likeness[place] = len(above & own)
        if len(best := [place for place in likeness if likeness[place] == max(likeness.values())]) > 1:
            raise DataError(
                f"In {root}, the pictures of {folder}/ could go with {best[0]} or with {best[1]}.\n"
                "Leave one out with data.exclude=PATTERN."
            )
        found |= {folder: best[0]} if best else {}
    return found


def what_is(path: str) -> str:
    """A sentence about a file that has no role."""
    if holds_words(path):
        return f"{path} may be a caption. If so, put each such file beside its picture."
    text = " ".join(start_of(path)[:200].split())
    if text and text.isprintable() and "\ufffd" not in text:
        return f"{path} is no caption, and no file of boxes that clipft reads: it begins {text[:60]!r}."
    kind = mimetypes.guess_type(path)[0] or "a binary file"
    return f"{path} is {kind}, which clipft does not read. If it is a picture, save it as PNG or TIFF."
