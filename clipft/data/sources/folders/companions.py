"""Files that go with a folder's pictures and are easily missed: lists of splits, masks, and texts apart."""

import contextlib
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from PIL import Image

from clipft.data.images import as_viewed, is_deep, opened
from clipft.data.sample import BadSample
from clipft.data.sources import splits
from clipft.data.sources.choice import Context, Reading, choose
from clipft.data.sources.folders.folder_tables import holds_words, start_of
from clipft.data.sources.listing import is_hidden, walk
from clipft.data.sources.selection import DOCUMENTS, KEEP_ALL, SplitLists, is_excluded, split_in_name
from clipft.data.sources.storage import archives
from clipft.errors import DataError
from clipft.util.units import MIB

_SPLIT_WORDS = re.compile(r"split|partition|hold.?out|held.?out|train.*(test|val)", re.IGNORECASE)
_SPLIT_CELL = re.compile(r"(?im)[,;\t]\W?(train|test|val)[a-z]*\W?([,;\t]|$)")
_MASK_WORDS = re.compile(
    r"(?<![a-z])(mask|seg(ment(ation|ed)?)?|label|gt|ground.?truth|annotation|trimap|matte|alpha|depth"
    r"|thumb(nail)?)s?(?![a-z])"
)
_NO_LETTER = "[-_. 0-9]*"  # ends a word in a pattern
_ENDING = re.compile(r"(.+?)([-_. ][a-z]+)([-_ ]?\d{1,2})?")  # `scan_mask_1`
_LISTS = (".txt", ".csv", ".tsv", ".lst", ".list", "", *DOCUMENTS)
_LIST_FOLDER = re.compile(
    r"(?i)(meta(data)?|\w*?(split|list)|partition|imageset|eval|label|annotation|caption)s?"
)
_TEXT_FOLDER = re.compile(r"(?i)([a-z]+[-_ ])?(te?xt|caption|description|prompt|annotation)s?([-_ ]\w{1,5})?")
_MOST_LISTS, _LARGEST_DOCUMENT, _PICTURES_OPENED = 50, 32 * MIB, 5


def may_list_splits(name: str) -> bool:
    suffix = os.path.splitext(name)[1].lower()
    return suffix in (".csv", ".tsv") or (suffix in _LISTS and _is_named_for_splits(name))


def _is_named_for_splits(path: str) -> bool:
    return bool(split_in_name(path) or _SPLIT_WORDS.search(os.path.basename(path)))


def lists_above(root: str) -> Iterator[str]:
    """Up to two folders above, and in folders there like `meta/` and `ImageSets/Main/`."""
    for above in (parent := os.path.dirname(root), os.path.dirname(parent)):
        beside = _folders_in(above, _LIST_FOLDER, root)
        for folder in (above, *beside, *(inner for each in beside for inner in _folders_in(each)[:5])):
            with contextlib.suppress(OSError):
                names = (
                    name for name, is_dir in archives.list_folder(folder) if not (is_dir or is_hidden(name))
                )
                yield from (
                    os.path.join(folder, n) for n in sorted(filter(may_list_splits, names))[:_MOST_LISTS]
                )


def _folders_in(folder: str, like: re.Pattern[str] | None = None, root: str = "") -> list[str]:
    """Without the one that leads to `root`."""
    with contextlib.suppress(OSError):
        names = (
            name
            for name, is_dir in archives.list_folder(folder)
            if is_dir and (not like or like.fullmatch(name))
        )
        paths = (os.path.join(folder, name) for name in sorted(names))
        return [path for path in paths if not f"{root}/".startswith(f"{path}/")]
    return []


def _may_divide(path: str, root: str) -> bool:
    is_named = _is_named_for_splits(path)
    if not archives.is_file(path):
        return False
    if (path.endswith(DOCUMENTS) or not is_named) and archives.size_of(path) > _LARGEST_DOCUMENT:
        return False
    if not is_named:
        return bool(_SPLIT_CELL.search(start_of(path)))
    # Beside `train/`, the ids in `test.csv` are those of `test/`.
    kind, beside = splits.kind_of(split_in_name(path)), _folders_in(os.path.dirname(root), root=root)
    others = {splits.kind_of(os.path.basename(folder)) for folder in beside}
    return not (kind and kind in others and splits.kind_of(os.path.basename(root)))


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


def refuse_masks(
    root: str, pictures: Mapping[str, Sequence[str]], classes: Mapping[str, object], excluded: Sequence[str]
) -> None:
    """`pictures` holds some of each folder's names.

    A kind of file is suspect on two of three signs: a name like `masks`, a picture of another kind and the
    same name in its class, and a few flat colours where the other pictures have many.
    """
    files = {
        os.path.join(root, folder, name): (folder, name)
        for folder, names in pictures.items()
        for name in names
    }
    stems = {path: (classes.get(folder), _stem(name)) for path, (folder, name) in files.items()}
    uses, uses_in_folder = Counter(stems.values()), Counter((f, _stem(name)) for f, name in files.values())
    kinds: dict[str, list[str]] = defaultdict(list)  # paths, by the pattern that excludes them
    named, extended = set[str](), Counter[str]()  # the second counts names like `a_mask` beside `a`
    for path, (folder, name) in files.items():
        patterns = {step.lower(): step for step in folder.split("/") if step}  # with the words in each
        if ending := _ENDING.fullmatch(_stem(name)):
            patterns[pattern := f"*{ending[2]}{_NO_LETTER}"] = ending[2]
            extended[pattern] += (classes.get(folder), ending[1]) in uses
        if word := _MASK_WORDS.search(_words(name)):
            before = _words(name)[: word.start()]
            patterns[("*" if before else "") + before[-1:].strip("/0123456789") + word[0] + _NO_LETTER] = (
                word[0]
            )
        if uses_in_folder[folder, _stem(name)] > 1:
            patterns[f"*{os.path.splitext(name)[1].lower()}"] = ""
        for pattern, words in patterns.items():
            kinds[pattern].append(path)
            named.update([pattern] if is_named_like_masks(words) else [])
    suspects: list[str] = []
    for pattern, paths in kinds.items():
        own = Counter(stems[path] for path in paths)
        twins = extended[pattern] + sum(count for stem, count in own.items() if count < uses[stem])
        signs = (pattern in named) + (2 * twins > len(paths))
        if not signs or len(paths) == len(files):
            continue
        if signs > 1 or (_are_flat(paths) and not _are_flat(sorted(files.keys() - paths))):
            suspects.append(pattern)
    suspects = [each for each in suspects if not any(set(kinds[each]) < set(kinds[o]) for o in suspects)]
    if suspects:
        shown = ", ".join(f"{each}/" if "*" not in each else each.partition("[")[0] for each in suspects)
        readings = [
            Reading(
                None, "masks or other companions, to leave out", {"data.exclude": [*excluded, *suspects]}
            ),
            Reading(None, "pictures to train on", {"data.exclude": [*excluded, KEEP_ALL]}),
        ]
        choose(f"files in {shown}, like {os.path.relpath(kinds[suspects[0]][0], root)},", readings, root)


def is_named_like_masks(name: str) -> bool:
    return bool(_MASK_WORDS.search(_words(name)))


def _words(name: str) -> str:
    """In lower case, with a slash where `SegmentationClass` has a capital."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "/", name).lower()


def _are_flat(paths: Sequence[str]) -> bool:
    some = paths[:: -(-len(paths) // _PICTURES_OPENED)]
    return 2 * sum(map(_is_flat, some)) > len(some)


def _is_flat(path: str) -> bool:
    with contextlib.suppress(BadSample, DataError), opened(archives.picture_at(path).read()) as image:
        small = as_viewed(image, "each" if is_deep(image) else None).resize(
            (64, 64), Image.Resampling.NEAREST
        )
        counts = sorted((count for count, _ in small.getcolors(64 * 64) or ()), reverse=True)
        return sum(counts[:12]) > 0.9 * sum(counts)
    return False


def parallel_texts(root: str, pictures: Mapping[str, Sequence[str]], files: Iterable[str]) -> dict[str, str]:
    """For each folder of pictures, the folder whose `.txt` files bear their names. Both go from `root`."""
    holders: dict[str, list[str]] = defaultdict(list)
    for folder, name in map(os.path.split, files):
        if name.endswith(".txt"):
            holders[name.removesuffix(".txt")].append(folder)
    found = {}
    for folder, names in pictures.items():
        stems = [os.path.splitext(name)[0] for name in names]
        counts = Counter(holder for stem in stems for holder in holders.get(stem, ()))
        likeness = {
            os.path.relpath(holder, root): len(set(folder.split("/")) & set(holder[len(root) :].split("/")))
            for holder, count in counts.items()
            if 2 * count > len(stems) and holds_words(next(_texts(holder, stems)))
        }
        best = [holder for holder in likeness if likeness[holder] == max(likeness.values())]
        if len(best) > 1:
            raise DataError(
                f"In {root}, the captions of {folder}/ could be in {best[0]}/ or in {best[1]}/.\n"
                "Leave one out with data.exclude=FOLDER."
            )
        if best:
            found[folder] = best[0]
    return found


def stray_text(root: str, pictures: Mapping[str, Sequence[str]], excluded: Sequence[str]) -> str | None:
    """A text that bears a picture's name, in a folder like `text/` that lies in `root` or beside it."""
    names = {each for own in pictures.values() for name in own for each in (name.lower(), _stem(name))}
    for folder in (*_folders_in(root, _TEXT_FOLDER), *_folders_in(os.path.dirname(root), _TEXT_FOLDER, root)):
        with contextlib.suppress(DataError):
            listings = (each for each in itertools.islice(walk(folder), _MOST_LISTS) if not each.images)
            paths = (os.path.join(each.path, n) for each in listings for n in each.files if _stem(n) in names)
            kept = (path for path in paths if not is_excluded(os.path.relpath(path, root), excluded))
            found = list(itertools.islice(kept, _PICTURES_OPENED))
            if len(found) > 1 and (text := next(filter(holds_words, found), None)):
                return text
    return None


def _texts(folder: str, stems: Iterable[str]) -> Iterator[str]:
    return filter(archives.is_file, (os.path.join(folder, f"{stem}.txt") for stem in stems))


def _stem(name: str) -> str:
    return os.path.splitext(name)[0].lower()
