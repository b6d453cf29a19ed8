"""The splits that data marks itself, in a column or in the names of its folders and files."""

import base64
import os
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from clipft.data.sources.layout import Context, Reading, Role, choose
from clipft.data.sources.storage.index import Findings, IndexInfo, Part, Selection
from clipft.errors import DataError, did_you_mean

_KINDS = {
    **dict.fromkeys(("train", "training", "trainval", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = {"set", "split", "data", "dataset", "image", "images", "img", "imgs", "seg", "folder"}
SPLIT_FLAGS = {  # a column's split for false, and for true
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("test", "train")),
    **dict.fromkeys(("isval", "isvalid", "isvalidation"), ("train", "val")),
    "istest": ("train", "test"),
}
_MOST_SPLITS = 256
EVERY_SPLIT = "*"  # for a row that cannot be read


def kind_of(name: str) -> str | None:
    """`train`, `val` or `test`, for names like `train2014` and `Test Set`, but not `train station`."""
    words = [word for word in _words(name) if word not in _FILLERS]
    words = words or _words(name)
    return _KINDS.get(words[0].removesuffix("set")) if len(words) == 1 else None


def in_folders(names: Iterable[str]) -> str:
    return next(filter(kind_of, names), "")


def in_file_name(path: str) -> str:
    """`train` for `captions_train2017.json`."""
    words = [word for word in _words(os.path.basename(path)) if word in _KINDS]
    return words[0] if len({_KINDS[word] for word in words}) == 1 else ""


def in_paths(names: Sequence[str]) -> str:
    """As `in_folders`, and `train` for `flowers_train` too."""
    last_words = (word for name in names for word in _words(name)[-1:])
    return in_folders(names) or next((word for word in last_words if word in _KINDS), "")


def are_splits(names: Iterable[str]) -> bool:
    """Among folders and files, one such name alone may be chance: `train` is also a class of vehicle."""
    return len(set(map(kind_of, names)) - {None}) > 1


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", unicodedata.normalize("NFKC", name).lower())


class SplitMarks:
    """Each record's split, at a byte a record. One index then serves training and validation."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._rows = bytearray()
        self._are_stated = False

    def add(self, stated: str, suggested: str) -> None:
        """A column or a field states a split. The name of a file or a folder only suggests one."""
        name, self._are_stated = stated or suggested, self._are_stated or bool(stated)
        if name not in self._numbers and len(self._numbers) == _MOST_SPLITS:
            raise DataError(f"The data marks more splits than the limit of {_MOST_SPLITS}, like '{name}'.")
        self._rows.append(self._numbers.setdefault(name, len(self._numbers)))

    def store(self, info: IndexInfo) -> None:
        names = [name for name in self._numbers if name != EVERY_SPLIT]
        if any(names) and (self._are_stated or len(names) == 1 or are_splits(names)):
            info.splits = list(self._numbers)
            info.split_of_rows = base64.b64encode(zlib.compress(self._rows)).decode()


def select_rows(parts: list[Part], context: Context, where: str, found: Findings) -> list[Part]:
    marks = [_marks_of(part) for part in parts]
    counts: Counter[str] = Counter()
    for names, rows in marks:
        counts.update(dict(zip(names, np.bincount(rows, minlength=len(names)).tolist(), strict=True)))
    del counts[EVERY_SPLIT]
    chosen = chosen_splits(+counts, "samples", context, where, found) | {EVERY_SPLIT}
    if chosen >= set(+counts):
        return parts
    kept = (np.flatnonzero(np.array([name in chosen for name in names])[rows]) for names, rows in marks)
    return [Selection(part, part.picture_digests(), rows) for part, rows in zip(parts, kept, strict=True)]


def select_files(paths: list[str], context: Context, where: str, found: Findings) -> list[str]:
    """For shards and tables, which need not be opened if they belong to another split."""
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (commonpath would spoil a URL)
    tails = [path[start:].partition("?")[0] for path in paths]
    names = [in_folders(tail.split("/")[:-1]) or in_file_name(tail) for tail in tails]
    is_asked_for = set(names) & set(context.splits)
    if not (are_splits(names) or is_asked_for):
        return paths
    chosen = chosen_splits(Counter(names), "files", context, where, found)
    return [path for path, name in zip(paths, names, strict=True) if name in chosen]


def _marks_of(part: Part) -> tuple[list[str], np.ndarray]:
    if not (part.info and part.info.splits):
        return [""], np.zeros(part.count or 0 if part.info else 0, np.uint8)
    packed = base64.b64decode(part.info.split_of_rows)
    return part.info.splits, np.frombuffer(zlib.decompress(packed), np.uint8)


def chosen_splits(
    counts: Mapping[str, int], unit: str, context: Context, where: str, found: Findings
) -> set[str]:
    """The empty name stands for what no split claims."""
    names, asked, role = [name for name in counts if name], context.splits, context.role
    if not names:
        return set(counts)

    def reading(splits: Sequence[str]) -> Reading:
        shown = "all of it" if "" in splits else ", ".join(splits)
        return Reading(set(splits), shown, {role.split_key: ["all"] if "" in splits else splits})

    everything, kinds = reading([*names, ""]), ("train",) if role.is_training else ("val", "test")
    own = next(filter(None, ([name for name in names if kind_of(name) == kind] for kind in kinds)), [])
    own = [name for name in own if "trainval" not in name.lower()] or own  # it repeats train, and holds val
    if asked:
        matches = (name for word in asked for name in _matching(word, names, role, where))
        readings = [everything if asked == ("all",) else reading(list(dict.fromkeys(matches)))]
    elif own:
        is_mostly_unmarked = counts.get("", 0) > sum(counts[name] for name in names)
        readings = [reading(own), everything] if is_mostly_unmarked else [reading(own)]
    else:
        readings = [reading([name]) for name in names] + ([everything] if len(counts) > 1 else [])
    chosen: set[str] = choose("split", readings, where)
    found.state(f"split: {readings[0].meaning}", role.split_key)
    if role.is_training and not (asked or own) and any(map(kind_of, names)):
        found.note(f"{where} has only the split {names[0]}, which is trained on.")
    for name in (name for name in counts if name not in chosen):
        found.passed_over[f"{unit} of the split {name}" if name else f"{unit} in no split"] += counts[name]
    return chosen


def refuse_other_splits(names: Sequence[str], context: Context, where: str) -> None:
    """For a remote shard, whose samples were counted into the epoch before their splits could be known."""
    asked, role, names = context.splits, context.role, [name for name in names if name]
    wanted = asked or (("train",) if role.is_training else ("val", "test"))
    others = [name for name in names if _canonical(name) not in map(_canonical, wanted)]
    if others and asked != ("all",) and (asked or len(names) > 1 or kind_of(others[0])):
        found = f"{where} holds samples of the split {others[0]}, and a remote shard is used whole."
        advice = f"Download the shards to choose a split, or use every sample with {role.split_key}=all."
        context.doubt(DataError(f"{found}\n{advice}"))


def _canonical(name: str) -> str:
    return kind_of(name) or name.casefold()


def _matching(word: str, names: list[str], role: Role, where: str) -> list[str]:
    exact = [name for name in names if name.casefold() == word.casefold()]
    if matches := exact or [name for name in names if kind_of(name) == (kind_of(word) or word)]:
        return matches
    raise DataError(
        f"{role.split_key}={word} is not a split of {where}.{did_you_mean(word, names)}\n"
        f"Its splits are: {', '.join(names[:30])}."
    )
