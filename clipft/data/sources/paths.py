"""Finds pictures on disk: the file that a cell names, or all of a folder in an order that never varies."""

import bisect
import contextlib
import errno
import functools
import io
import os
import re
import stat
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote

import numpy as np

from clipft.data.images import IMAGE_EXTENSIONS, is_dicom, is_image_name
from clipft.data.sample import DAMAGED_ZIP, BadSample, picture_digest, reading, size_problem
from clipft.data.sources.cells import without_caption_number
from clipft.data.sources.storage import archives
from clipft.util.hashing import draw
from clipft.util.locations import local_path, natural_order
from clipft.util.units import MIB

_OMITTED_EXTENSIONS = (".jpg", ".png", ".jpeg", ".webp", ".JPG", ".JPEG", ".dcm")
# Label Studio names a file by the address that it serves it at, and puts a hash before an upload's name.
_SERVED = re.compile(r"(https?://[^/]+)?/data/(upload|local-files/\?d=)/?")
_UPLOAD_HASH = re.compile(r"[0-9a-f]{8}-")
_TELLING_FOLDER = re.compile(
    r"(?i)(meta(data)?|\w*?(split|list)|partition|imageset|eval|label|annotation|caption)s?"
)
_TELLING_FILE = re.compile(
    r"(?i).*\.([ct]sv|tab|\w*jsonl?|parquet|xls\w?|ods|txt|li?st|token|xml|manifest|ya?ml|names|labels)|[^.]+"
)
_MOST_ABOVE, _CROWD = 100, 20
_BARE = re.compile(r"(?!DICOMDIR)[^.]+|.*\.\d+")


@dataclass(frozen=True)
class ImageRoot:
    folder: str
    tail: int = 0  # keep only this many components of a path from another machine; 0 keeps all
    any_case: bool = True  # as on Windows and macOS, where only one file fits

    def path(self, cell: str) -> str:
        written = as_path(cell)
        parts = written.split("/")[-self.tail :] if self.tail else [written]
        return os.path.normpath(os.path.join(self.folder, *parts))

    def find(self, cell: str) -> str | None:
        found = next(filter(archives.is_file, self._spellings(cell)), None)
        if found or not (self.any_case and cell):
            return found
        return next(filter(archives.is_file, filter(None, map(_in_any_case, self._spellings(cell)))), None)

    def _spellings(self, cell: str) -> Iterator[str]:
        yield (path := self.path(cell))
        if not path.isascii():  # macOS stores accents apart from their letters
            yield from (unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
        if not is_image_name(path) or path.endswith(".dcm"):  # converters write `a.dcm.png`
            yield from (path + extension for extension in _OMITTED_EXTENSIONS)
        if _SERVED.match(cell) and _UPLOAD_HASH.match(name := os.path.basename(path)):
            yield os.path.join(os.path.dirname(path), _UPLOAD_HASH.sub("", name, count=1))


@dataclass(frozen=True, eq=False, kw_only=True)
class Subfolders(ImageRoot):
    """For a table that leaves the folders out. It keeps hashes, so that RAM hardly grows with the images."""

    folders: Sequence[str]
    stems: np.ndarray  # sorted
    owners: np.ndarray

    @classmethod
    def of(cls, folder: str, any_case: bool) -> "Subfolders | None":
        """None where two images share a name, as pictures and their masks do."""
        folders: list[str] = []
        stems, owners = array("q"), array("I")
        for listing in walk(folder):
            stems.extend(_hash_of(name, any_case) for name in listing.images)
            owners.extend([len(folders)] * (len(stems) - len(owners)))
            folders.append(listing.path)
        distinct, firsts = np.unique(stems, return_index=True)
        if len(distinct) < len(stems) or len(set(owners)) < 2:
            return None
        return cls(folder, 0, any_case, folders=folders, stems=distinct, owners=np.asarray(owners)[firsts])

    def path(self, cell: str) -> str:
        name = as_path(cell)
        stem = _hash_of(name, self.any_case)
        at = min(int(self.stems.searchsorted(stem)), len(self.stems) - 1)
        return os.path.join(self.folders[self.owners[at]] if self.stems[at] == stem else self.folder, name)


def _hash_of(name: str, any_case: bool) -> int:
    stem = os.path.splitext(name)[0] if is_image_name(name) else name
    return hash(stem.casefold() if any_case else stem)


def _in_any_case(path: str) -> str | None:
    above, name = os.path.split(path)
    if not name or not (folder := above if archives.is_dir(above) else _in_any_case(above)):
        return None
    with contextlib.suppress(OSError):
        names = names_in_folder(folder, os.stat(archives.on_disk(folder)).st_mtime_ns)
        first = bisect.bisect_left(names, name.casefold(), key=str.casefold)
        alike = [each for each in names[first : first + 2] if each.casefold() == name.casefold()]
        return os.path.join(folder, alike[0]) if len(alike) == 1 else None
    return None


@functools.cache
def names_in_folder(folder: str, changed: int) -> list[str]:
    """Only a folder that lacks a picture is listed, and `read_table` clears this when it ends."""
    return sorted((name for name, _ in archives.list_folder(folder)), key=str.casefold)


def digest_of_file(path: str, is_probe: bool = False) -> tuple[int, str | None]:
    """An image file's digest, and the reason if it cannot be used."""
    try:
        if isinstance(member := archives.picture_at(path), archives.ArchiveMember):
            return picture_digest(io.BytesIO(data := member.read()), 0, len(data), is_probe), None
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return 0, "the image is not a regular file"
        with open(path, "rb", buffering=0) as file:
            return picture_digest(file, 0, status.st_size, is_probe), size_problem(status.st_size)
    except BadSample as reason:
        return draw(ascii(os.path.basename(path))), str(reason)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ELOOP):
            return draw(ascii(os.path.basename(path))), "the image is a link to a file that does not exist"
        with reading(path):
            raise


def as_path(cell: str) -> str:
    written = without_caption_number(cell) if "#" in cell else cell
    if "/data/" in written and (served := _SERVED.match(written)) and not os.path.exists(written):
        return "/" + unquote(written[served.end() :])
    return local_path(written) if written.startswith(("file://", "~/")) else written.replace("\\", "/")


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


def children(folder: str, are_folders: bool, is_wanted: Callable[[str], object] = bool) -> list[str]:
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
            [path for path in children(above, True, is_wanted) if not f"{root}/".startswith(f"{path}/")],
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


def start_of(path: str) -> str:
    path = path if archives.is_file(path) else os.devnull
    with contextlib.suppress(OSError, *DAMAGED_ZIP), archives.open_file(path) as file:
        return file.read(MIB).replace(b"\0", b"").decode(errors="replace")
    return ""


def pictures_under(folder: str) -> Iterator[str]:
    return (os.path.join(listing.path, name) for listing in walk(folder) for name in listing.images)


def files_above(root: str) -> list[str]:
    """Some of those up to two folders above, and in folders there like `meta/` and `ImageSets/Main/`."""
    found: list[str] = []
    for above, beside in folders_above(root, _TELLING_FOLDER.fullmatch):
        for folder in (above, *beside, *(inner for each in beside for inner in children(each, True)[:5])):
            paths = children(folder, False, _TELLING_FILE.fullmatch)
            # The files of single pictures must not crowd out a table or a list.
            kinds = Counter(os.path.splitext(path)[1] for path in paths)
            paths.sort(key=lambda path: sum(map(str.isdigit, path)))
            paths.sort(key=lambda path: kinds[os.path.splitext(path)[1]] > _CROWD)
            found += sorted(paths[:_MOST_ABOVE])
    return found
