"""The classes that the names of a folder's subfolders suggest."""

import itertools
import re
from collections.abc import Collection

from clipft.data.sources import splits

Folder = tuple[str, ...]  # the names that lead to it from the root

_NOT_CLASSES = {"train", "training", "val", "valid", "validation", "test", "dev"}
_NOT_CLASSES |= {"images", "image", "imgs", "img", "photos", "pictures", "data"}
_CONTAINER = re.compile(
    r"(part|batch|chunk|shard|folder|images?|imgs?|masks?|labels?|photos)[\W_]*\d*|\d{4,}.*"
)
_REPEATS = re.compile(r"\d{1,4}_(?=\D)")  # kohya's `10_sks dog`


def splits_of(folders: Collection[Folder]) -> dict[Folder, str]:
    names = {folder: splits.in_folders(folder) for folder in folders}
    loose = {folder: names[folder] or max(map(splits.in_file_name, folder), default="") for folder in folders}
    if all(loose.values()) and splits.are_splits(loose.values()):  # like `flowers_train` and `test_public`
        return loose
    return names if splits.are_splits(names.values()) or len(set(names.values())) == 1 else {}


def classes_of(folders: Collection[Folder], split_of: dict[Folder, str]) -> dict[Folder, str]:
    """Within a split, classes begin at the first level where the images' paths differ."""
    classes: dict[Folder, str] = {}
    for split in set(split_of.values()) or {""}:
        own = [folder for folder in folders if split_of.get(folder, "") == split]
        depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*own, strict=False))))
        found = {folder: folder[depth] for folder in own if len(folder) > depth}
        if len(set(found.values())) > 1:
            classes |= found
        elif len(own) == 1 and depth and own[0][-1].lower() not in _NOT_CLASSES and own[0][-1] != split:
            classes[own[0]] = own[0][-1]
    return classes


def concepts_of(folders: Collection[Folder]) -> dict[Folder, str]:
    """Where every folder's name starts with a count, the rest of each name."""
    if not all(folder and _REPEATS.match(folder[-1]) for folder in folders):
        return {}
    return {folder: folder[-1].partition("_")[2] for folder in folders}


def is_container(name: str) -> bool:
    return bool(_CONTAINER.fullmatch(name.lower()))
