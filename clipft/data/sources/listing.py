"""Walks a folder of data, in an order that is the same on every file system."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from clipft.data.images import is_image_name
from clipft.data.io_errors import reading
from clipft.data.sources.storage import archives
from clipft.util.locations import natural_order


@dataclass(frozen=True)
class Listing:
    path: str
    parents: tuple[str, ...]  # the folders that lead here from the root
    files: list[str]

    @property
    def images(self) -> list[str]:
        return list(filter(is_image_name, self.files))

    @property
    def folder(self) -> str:
        return "/".join(self.parents)

    def beside(self) -> dict[str, dict[str, str]]:
        """For each image, the other files that bear its name, by what follows it in lower case."""
        files: dict[str, dict[str, str]] = {image: {} for image in self.images}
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


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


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
