"""Files that go with a folder's pictures and are easily missed: lists of splits, masks, and texts apart."""

import contextlib
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from PIL import Image

from clipft.data import splits
from clipft.data.choice import Context, Reading, choose
from clipft.data.images import as_viewed, is_deep, opened
from clipft.data.layouts.folder_tables import holds_words
from clipft.data.readers.selection import KEEP_ALL, SplitLists, split_in_name
from clipft.data.sample import BadSample
from clipft.data.storage import archives
from clipft.errors import DataError

_SPLIT_WORDS = re.compile(r"split|partition|hold.?out|held.?out|train.*(test|val)", re.IGNORECASE)
_MASK_WORDS = re.compile(
    r"(?<![a-z])(mask|seg(ment(ation|ed)?)?|label|gt|ground.?truth|annotation|trimap|matte|alpha|depth"
    r"|thumb(nail)?)s?(?![a-z])"
)
_ENDING = re.compile(r"(.+?)([-_. ][a-z]+)([-_ ]?\d{1,2})?")  # `scan_mask_1`
_LISTS = (".txt", ".csv", ".tsv", ".lst")
_MOST_LISTS, _PICTURES_OPENED = 50, 5


def refuse_split_lists(files: Sequence[str], pictures: Callable[[], Iterable[str]], context: Context) -> None:
    """Stops if a file that is named like a split sorts the pictures into several."""
    dividing: dict[str, list[str]] = {}
    named = (path for path in files if split_in_name(path) or _SPLIT_WORDS.search(os.path.basename(path)))
    for path in itertools.islice((path for path in named if path.lower().endswith(_LISTS)), _MOST_LISTS):
        with contextlib.suppress(DataError):
            lists = SplitLists([path])
            if len(marks := {lists.find(picture) or lists.rest for picture in pictures()}) > 1:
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


def refuse_masks(root: str, pictures: Mapping[str, Sequence[str]], classes: Mapping[str, object]) -> None:
    """`pictures` holds some of each folder's names.

    A kind of file is suspect on two of three signs: a name like `masks`, another picture of the same name in
    its class, and a few flat colours where the other pictures have many.
    """
    kinds: dict[str, list[str]] = defaultdict(list)  # paths, by the pattern that excludes them
    twins: Counter[str] = Counter()
    files = [(folder, name) for folder, names in pictures.items() for name in names]
    stems = Counter((classes.get(folder), _stem(name)) for folder, name in files)
    for folder, name in files:
        label, stem = classes.get(folder), _stem(name)
        has_twin = dict.fromkeys(filter(None, folder.lower().split("/")), stems[label, stem] > 1)
        if ending := _ENDING.fullmatch(stem):
            has_twin[f"*{ending[2]}[-_. 0-9]*"] = (label, ending[1]) in stems
        for pattern, is_twin in has_twin.items():
            kinds[pattern].append(os.path.join(root, folder, name))
            twins[pattern] += is_twin
    everything = {os.path.join(root, folder, name) for folder, name in files}
    suspects: list[str] = []
    for pattern, paths in kinds.items():
        signs = bool(_MASK_WORDS.search(pattern)) + (2 * twins[pattern] > len(paths))
        if not signs or len(paths) == len(everything):
            continue
        if signs > 1 or (_are_flat(paths) and not _are_flat(sorted(everything - set(paths)))):
            suspects.append(pattern)
    suspects = [each for each in suspects if not any(set(kinds[each]) < set(kinds[o]) for o in suspects)]
    if suspects:
        shown = ", ".join(f"{each}/" if "*" not in each else each.partition("[")[0] for each in suspects)
        readings = [
            Reading(None, "masks or other companions, to leave out", {"data.exclude": suspects}),
            Reading(None, "pictures to train on", {"data.exclude": KEEP_ALL}),
        ]
        choose(f"files in {shown}, like {os.path.relpath(kinds[suspects[0]][0], root)},", readings, root)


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


def texts_beside(root: str, pictures: Mapping[str, Sequence[str]]) -> str | None:
    """A text that bears a picture's name in a folder beside `root`, as `text/` lies beside `images/`."""
    folder, names = next(iter(pictures.items()), ("", ()))
    stems, parent = [os.path.splitext(name)[0] for name in names[:3]], os.path.dirname(root)
    with contextlib.suppress(OSError):
        others = (name for name, is_dir in archives.list_folder(parent) if is_dir)
        for other in (name for name in others if re.search(r"te?xt|caption|descr", name.lower())):
            if texts := list(filter(holds_words, _texts(os.path.join(parent, other, folder), stems))):
                return texts[0]
    return None


def _texts(folder: str, stems: Iterable[str]) -> Iterator[str]:
    return filter(archives.is_file, (os.path.join(folder, f"{stem}.txt") for stem in stems))


def _stem(name: str) -> str:
    return os.path.splitext(name)[0].lower()
