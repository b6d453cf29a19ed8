"""Walks a folder of data, in an order that is the same on every file system."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from clipft.data.images import IMAGE_EXTENSIONS, is_dicom, is_image_name
from clipft.data.sample import reading
from clipft.data.sources.storage import archives
from clipft.util.locations import natural_order

_BARE = re.compile(r"(?!DICOMDIR)[^.]+|.*\.\d+")


@dataclass(frozen=True)
class Listing:
    path: str
    parents: tuple[str, ...]  # the folders that lead here from the root
    files: list[str]

    @functools.cached_property
    def images(self) -> list[str]:
        return [name for name in self.files if is_image_name(name) or self._is_bare_dicom(name)]

    def _is_bare_dicom(self, name: str) -> bool:
        """Scanners name their files like `IM0001`, or by a number with many dots."""
        if not (_BARE.fullmatch(name) and archives.is_file(path := os.path.join(self.path, name))):
            return False
        with reading(path), archives.open_file(path) as file:
            return is_dicom(file.read(132))

    @property
    def folder(self) -> str:
        return "/".join(self.parents)

    def beside(self, with_dicom: bool) -> dict[str, dict[str, str]]:
        """For each image, the other files that bear its name, by what follows it in lower case."""
        images = (name for name in self.images if with_dicom or not is_scan_name(name))
        files: dict[str, dict[str, str]] = {image: {} for image in images}
        owners: dict[str, list[str]] = {}
        for image in files:
            for stem in (image, os.path.splitext(image)[0]):
                owners.setdefault(stem, []).append(image)
        # `a.jpg.txt` goes before `a.txt`, and `.txt` before `.TXT`.
        for name in sorted((name for name in self.files if name not in files), key=len):
            stem = name.rpartition(".")[0]
            while stem and stem not in owners:
                stem = stem.rpartition(".")[0]
            for image in owners.get(stem, ()):
                files[image][name[len(stem) + 1 :].lower()] = name
        return files


def is_scan_name(image: str) -> bool:
    return image.rpartition(".")[2].lower() not in IMAGE_EXTENSIONS


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def entries(folder: str, are_folders: bool, is_wanted: Callable[[str], object] = bool) -> list[str]:
    """The paths of its files or of its folders, by their names. There are none if it cannot be listed."""
    with contextlib.suppress(OSError):
        names = sorted(name for name, is_dir in archives.list_folder(folder) if is_dir == are_folders)
        return [os.path.join(folder, name) for name in names if is_wanted(name) and not is_hidden(name)]
    return []


def folders_above(root: str, is_wanted: Callable[[str], object]) -> Iterator[tuple[str, list[str]]]:
    """The two folders above `root`, each with the wanted folders in it that do not lead to `root`."""
    for above in (parent := os.path.dirname(root), os.path.dirname(parent)):
        yield (
            above,
            [path for path in entries(above, True, is_wanted) if not f"{root}/".startswith(f"{path}/")],
        )


def walk(root: str) -> Iterator[Listing]:
    """Links are followed, except back to a folder above. clipft's own runs are not data."""
    pending = [(Listing(root, (), []), frozenset[str]())]
    while pending:
        listing, above = pending.pop()
        if (real := archives.real_path(listing.path)) in above:
            continue
        files: list[str] = []
        folders: list[str] = []
        with reading(listing.path):
            for name, is_folder in archives.list_folder(listing.path):
                if not is_hidden(name):
                    (folders if is_folder else files).append(name)
        is_run = {"run.json", "config.yaml"} <= set(files) and not any(map(is_image_name, files))
        if is_run and listing.parents:
            continue
        yield replace(listing, files=sorted(files))
        for name in sorted(folders, key=natural_order, reverse=True):
            inner = Listing(os.path.join(listing.path, name), (*listing.parents, name), [])
            pending.append((inner, above | {real}))
