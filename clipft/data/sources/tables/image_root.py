"""The folder that a table's image paths start from."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from clipft.data.sources import splits
from clipft.data.sources.choice import Context, Reading, choose
from clipft.data.sources.paths import ImageRoot, Subfolders, as_path
from clipft.data.sources.storage import archives
from clipft.errors import DataError
from clipft.util.locations import local_path, redact

_MAX_SUBFOLDERS = 100
_IMAGE_FOLDERS = ("images", "imgs", "img", "photos", "pictures", "data")


class RootFinder:
    def __init__(self, table: str, context: Context, addresses: Sequence[str] = ()) -> None:
        self._addresses = addresses  # the table's columns of URLs
        self._any_case = not context.stated().is_literal
        self.table, self.context, self.is_stated = table, context, bool(context.data.image_root)
        self.home = local_path(context.data.image_root or os.path.dirname(table))

    def root(self, cells: Sequence[str], within: str | None) -> ImageRoot:
        """The folder nearest the table in which most of these paths exist. `within` settles a tie."""
        cells = list(dict.fromkeys(filter(None, cells)))
        best, most = self.best_roots(cells)
        is_bare = bool(cells) and not any("/" in as_path(cell) for cell in cells)
        is_below = all(root.folder.startswith(self.home + os.sep) for root in best)
        if is_bare and is_below and (best or self.is_stated or within):
            top = self.home if best or self.is_stated else within or self.home
            anywhere = Subfolders.of(top, self._any_case)
            if anywhere and max(1, most) <= _hits(anywhere, cells):
                return anywhere
        if not best:
            raise self._not_found(cells)
        if settled := [root for root in best if root.folder == within]:
            return settled[0]
        root: ImageRoot = choose("image folder", _readings(best), self.table)
        self.context.ask("image folder", _readings([root, *self._rivals(root, cells, is_bare)]), self.table)
        return root

    def best_roots(self, cells: Sequence[str]) -> tuple[list[ImageRoot], int]:
        best: list[ImageRoot] = []
        most = 0
        for tail in (0, 3, 2, 1) if any(re.match(r"/|[A-Za-z]:", as_path(cell)) for cell in cells) else (0,):
            for tier in self._candidates():
                roots = (ImageRoot(folder, tail, self._any_case) for folder in tier)
                hits = {root: _hits(root, cells) for root in roots}
                if (top := max(hits.values(), default=0)) > most:
                    best, most = [root for root in hits if hits[root] == top], top
                if 2 * most > len(cells):
                    return best, most
        return best, most

    def nearby_names(self) -> set[str]:
        """Of the folders that a column could name."""
        near = [*_subfolders(self.home), *_subfolders(os.path.dirname(self.home))]
        holders = (folder for folder in near if os.path.basename(folder).lower() in _IMAGE_FOLDERS)
        inner = (path for folder in holders for path in _subfolders(folder))
        return set(map(os.path.basename, (*near, *inner)))

    def _candidates(self) -> Iterator[list[str]]:
        """In tiers, the likeliest first."""
        yield from ([folder] for folder in (self.home, *self._outer_folders()))
        for folder in (self.home,) if self.is_stated else (self.home, os.path.dirname(self.home)):
            near = _subfolders(folder)
            yield [path for path in near if os.path.basename(path) in os.path.basename(self.table)]
            yield list(filter(self._is_named_alike, near))
            yield near
        zipped = list(_archives(self.home))
        for tier in (zipped, [path for archive in zipped for path in _subfolders(archive)]):
            yield list(filter(self._is_named_alike, tier))
            yield tier

    def _outer_folders(self) -> list[str]:
        parent = os.path.dirname(self.home)
        return [] if self.is_stated else [parent, os.path.dirname(parent), os.getcwd()]

    def _rivals(self, root: ImageRoot, cells: Sequence[str], is_bare: bool) -> Iterator[ImageRoot]:
        """Other folders in which the same cells name other files. The table's own folder has no rival."""
        if root.folder == self.home:
            return
        others: list[ImageRoot | None] = []
        if root.folder in self._outer_folders():
            folders = *self._outer_folders(), *_subfolders(self.home)
            others += (ImageRoot(folder, root.tail, False) for folder in folders)
            others += [Subfolders.of(self.home, False)] if is_bare else []
        elif not self._is_named_alike(root.folder):
            beside = _subfolders(os.path.dirname(root.folder))
            others += (ImageRoot(folder, root.tail, False) for folder in beside)
        for other in filter(None, others):
            found = ((root.find(cell), other.find(cell)) for cell in cells)
            if any(ours and theirs and not _is_same(ours, theirs) for ours, theirs in found):
                yield other

    def _is_named_alike(self, folder: str) -> bool:
        """COCO keeps captions_val2017.json near val2017/, and others valid.csv beside val_images/."""
        name = os.path.basename(folder).removesuffix(".zip")
        kind = splits.kind_of(splits.in_file_name(self.table))
        is_same_split = kind is not None and kind == splits.kind_of(splits.in_paths([name]))
        return is_same_split or name in os.path.basename(self.table)

    def _not_found(self, cells: Sequence[str]) -> DataError:
        example = f", like '{redact(cells[0])[:200]}'," if cells else ""
        download = "".join(f" To download them, add data.image_key={name}." for name in self._addresses[:1])
        return DataError(
            f"The images that {self.table} names{example} are not found from {self.home}.\n"
            f"Name their folder with data.image_root, or their column with data.image_key.{download}"
        )


def _readings(roots: Sequence[ImageRoot]) -> list[Reading]:
    distinct: dict[str, ImageRoot] = {}
    for root in roots:
        distinct.setdefault(os.path.realpath(root.folder), root)
    return [Reading(root, root.folder, {"data.image_root": root.folder}) for root in distinct.values()]


def _hits(root: ImageRoot, cells: Sequence[str]) -> int:
    return sum(root.find(cell) is not None for cell in cells)


def _subfolders(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        names = sorted(name for name, is_dir in archives.list_folder(folder) if is_dir)
        return [os.path.join(folder, name) for name in names[:_MAX_SUBFOLDERS]]
    return []


def _archives(folder: str) -> Iterator[str]:
    """The zip files that can be read."""
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        with contextlib.suppress(DataError):
            if name.lower().endswith(".zip") and list(archives.list_folder(os.path.join(folder, name))):
                yield os.path.join(folder, name)


def _is_same(one: str, other: str) -> bool:
    return one == other if archives.split(one) or archives.split(other) else os.path.samefile(one, other)
