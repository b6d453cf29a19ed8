"""Finds the files that a table's image cells name."""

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
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import numpy as np

from clipft.data.images import is_image_name
from clipft.data.sample import BadSample, picture_digest, reading, size_problem
from clipft.data.sources.cells import without_caption_number
from clipft.data.sources.listing import walk
from clipft.data.sources.storage import archives
from clipft.util.hashing import draw
from clipft.util.locations import local_path

_OMITTED_EXTENSIONS = (".jpg", ".png", ".jpeg", ".webp", ".JPG", ".JPEG", ".dcm")
# Label Studio names a file by the address that it serves it at, and puts a hash before an upload's name.
_SERVED = re.compile(r"(https?://[^/]+)?/data/(upload|local-files/\?d=)/?")
_UPLOAD_HASH = re.compile(r"[0-9a-f]{8}-")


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
