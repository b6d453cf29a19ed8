"""Finds the files that a table's image cells name."""

import contextlib
import errno
import os
import re
import stat
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import numpy as np

from clipft.config.schema import DataConfig
from clipft.data.images import is_image_name
from clipft.data.io_errors import reading
from clipft.data.sample import picture_digest, size_problem
from clipft.data.sources import splits
from clipft.data.sources.cells import is_url, without_caption_number
from clipft.data.sources.choice import Reading, choose
from clipft.data.sources.listing import walk
from clipft.data.storage.index import Findings
from clipft.errors import DataError
from clipft.util.hashing import draw
from clipft.util.locations import local_path, redact

_OMITTED_EXTENSIONS = (".jpg", ".png", ".jpeg", ".webp", ".JPG", ".JPEG")
_MAX_SUBFOLDERS = 100
_IMAGE_FOLDERS = ("images", "imgs", "img", "photos", "pictures", "data")
# Label Studio names a file by the address that it serves it at, and puts a hash before an upload's name.
_SERVED = re.compile(r"(https?://[^/]+)?/data/(upload|local-files/\?d=)/?")
_UPLOAD_HASH = re.compile(r"[0-9a-f]{8}-")


@dataclass(frozen=True)
class ImageRoot:
    folder: str
    tail: int = 0  # keep only this many components of a path from another machine; 0 keeps all

    def path(self, cell: str) -> str:
        written = _as_path(cell)
        parts = written.split("/")[-self.tail :] if self.tail else [written]
        return os.path.normpath(os.path.join(self.folder, *parts))

    def find(self, cell: str) -> str | None:
        return next(filter(os.path.isfile, self._spellings(cell)), None)

    def _spellings(self, cell: str) -> Iterator[str]:
        yield (path := self.path(cell))
        if not path.isascii():  # macOS stores accents apart from their letters
            yield from (unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
        if not is_image_name(path):
            yield from (path + extension for extension in _OMITTED_EXTENSIONS)
        if _SERVED.match(cell) and _UPLOAD_HASH.match(name := os.path.basename(path)):
            yield os.path.join(os.path.dirname(path), _UPLOAD_HASH.sub("", name, count=1))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Subfolders(ImageRoot):
    """For a table that leaves the folders out. It keeps hashes, so that RAM hardly grows with the images."""

    folders: Sequence[str]
    stems: np.ndarray  # sorted
    owners: np.ndarray

    @classmethod
    def of(cls, folder: str) -> "_Subfolders | None":
        """None where two images share a name, as pictures and their masks do."""
        folders: list[str] = []
        stems, owners = array("q"), array("I")
        for listing in walk(folder):
            stems.extend(hash(os.path.splitext(name)[0]) for name in listing.images)
            owners.extend([len(folders)] * (len(stems) - len(owners)))
            folders.append(listing.path)
        distinct, firsts = np.unique(stems, return_index=True)
        if len(distinct) < len(stems) or len(set(owners)) < 2:
            return None
        return cls(folder, folders=folders, stems=distinct, owners=np.asarray(owners)[firsts])

    def path(self, cell: str) -> str:
        name = _as_path(cell)
        stem = hash(os.path.splitext(name)[0] if is_image_name(name) else name)
        at = min(int(self.stems.searchsorted(stem)), len(self.stems) - 1)
        return os.path.join(self.folders[self.owners[at]] if self.stems[at] == stem else self.folder, name)


def find_root(
    table: str, cells: Sequence[str], data: DataConfig, findings: Findings, within: str | None = None
) -> ImageRoot:
    """The folder nearest the table in which most of these paths exist. `within` settles a tie."""
    cells, chosen = list(dict.fromkeys(filter(None, cells))), data.image_root
    home = local_path(chosen) if chosen else os.path.dirname(table)
    best, most = _best_roots(table, cells, chosen)
    findings.uses("data.image_root")
    is_below = all(root.folder.startswith(home + os.sep) for root in best)
    is_bare = bool(cells) and not any("/" in _as_path(cell) for cell in cells)
    if is_below and is_bare and not data.is_version_1 and (best or chosen or within):
        anywhere = _Subfolders.of(home if best or chosen else within or home)
        if anywhere and max(1, most) <= _hits(anywhere, cells):
            findings.state(f"image folder: any below {anywhere.folder} (data.image_root)")
            return anywhere
    if not best:
        raise _not_found(table, cells, home)
    distinct = {os.path.realpath(root.folder): root for root in reversed(best)}.values()
    roots = [root for root in distinct if root.folder == within] or list(distinct)[::-1]
    readings = [Reading(root, root.folder, {"data.image_root": root.folder}) for root in roots]
    is_elsewhere = not os.path.join(roots[0].folder, "").startswith(os.path.join(home, ""))
    is_doubtful = is_elsewhere or (roots[0].folder != home and _has_namesakes(roots[0], table, cells))
    return choose("image folder", readings, table, findings, is_doubtful=is_doubtful)


def nearby_folders(table: str, chosen: str | None) -> set[str]:
    """The names of the folders that a column could name."""
    home = local_path(chosen) if chosen else os.path.dirname(table)
    near = [*_subfolders(home), *_subfolders(os.path.dirname(home))]
    inner = (
        path
        for folder in near
        if os.path.basename(folder).lower() in _IMAGE_FOLDERS
        for path in _subfolders(folder)
    )
    return set(map(os.path.basename, (*near, *inner)))


def _has_namesakes(root: ImageRoot, table: str, cells: Sequence[str]) -> bool:
    """The first rows chose this folder, and later ones may mean the same names in another."""
    others = set(_subfolders(os.path.dirname(root.folder))) - {root.folder}
    return not _is_named_alike(root.folder, table) and any(
        _hits(ImageRoot(path, root.tail), cells) for path in others
    )


def _is_named_alike(folder: str, table: str) -> bool:
    """COCO keeps captions_val2017.json near val2017/, and others valid.csv beside val_images/."""
    name, kind = os.path.basename(folder), splits.kind_of(splits.in_file_name(table))
    return name in os.path.basename(table) or bool(kind and kind == splits.kind_of(splits.in_paths([name])))


def count_found(table: str, cells: Sequence[str], chosen: str | None) -> int:
    return _best_roots(table, list(dict.fromkeys(cells)), chosen)[1]


def digest_of_file(path: str, is_probe: bool = False) -> tuple[int, str | None]:
    """An image file's digest, and the reason if it cannot be used."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return 0, "the image is not a regular file"
        with open(path, "rb", buffering=0) as file:
            return picture_digest(file, 0, status.st_size, is_probe), size_problem(status.st_size)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ELOOP):
            return draw(ascii(os.path.basename(path))), "the image is a link to a file that does not exist"
        with reading(path):
            raise


def _as_path(cell: str) -> str:
    written = without_caption_number(cell) if "#" in cell else cell
    if "/data/" in written and (served := _SERVED.match(written)) and not os.path.exists(written):
        return "/" + unquote(written[served.end() :])
    return local_path(written) if written.startswith(("file://", "~/")) else written.replace("\\", "/")


def _hits(root: ImageRoot, cells: Sequence[str]) -> int:
    return sum(root.find(cell) is not None for cell in cells)


def _best_roots(table: str, cells: Sequence[str], chosen: str | None) -> tuple[list[ImageRoot], int]:
    best: list[ImageRoot] = []
    most = 0
    for tier in _candidates(table, chosen, any(re.match(r"/|[A-Za-z]:", _as_path(cell)) for cell in cells)):
        hits = {root: _hits(root, cells) for root in tier}
        if (top := max(hits.values(), default=0)) > most:
            best, most = [root for root in hits if hits[root] == top], top
        if 2 * most > len(cells):
            break
    return best, most


def _not_found(table: str, cells: Sequence[str], home: str) -> DataError:
    if cells and is_url(cells[0]):
        return DataError(
            f"{table} names its images by address, like {redact(cells[0])}.\n"
            "Download them to shards with img2dataset, and use data=shards."
        )
    example = f", like '{cells[0][:200]}'," if cells else ""
    return DataError(
        f"The images that {table} names{example} are not found from {home}.\n"
        "Name their folder with data.image_root, or their column with data.image_key."
    )


def _candidates(table: str, chosen: str | None, absolute: bool) -> Iterator[list[ImageRoot]]:
    home = local_path(chosen) if chosen else os.path.dirname(table)
    parent = os.path.dirname(home)
    for tail in (0, 3, 2, 1) if absolute else (0,):
        yield [ImageRoot(home, tail)]
        if not chosen:
            yield from (
                [ImageRoot(folder, tail)] for folder in (parent, os.path.dirname(parent), os.getcwd())
            )
        for folder in (home,) if chosen else (home, parent):
            near = _subfolders(folder)
            named = [path for path in near if os.path.basename(path) in os.path.basename(table)]
            alike = [path for path in near if _is_named_alike(path, table)]
            yield from ([ImageRoot(path, tail) for path in paths] for paths in (named, alike, near))


def _subfolders(folder: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sorted(entry.path for entry in entries if entry.is_dir())[:_MAX_SUBFOLDERS]
    return []
