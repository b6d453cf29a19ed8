"""Zip and tar archives as folders: `pets.zip/cat/1.jpg` is a path to the functions here.

They pass any other path on to the file system. Nothing is extracted, so no member's name reaches the disk.
"""

import functools
import itertools
import os
import posixpath
import re
import stat
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple, cast

from clipft.data.sample import (
    DAMAGED_ZIP,
    MAX_IMAGE_BYTES,
    BadSample,
    ImageFile,
    Picture,
    reading,
    size_problem,
    with_retries,
)
from clipft.data.sources.encoding import NOT_UTF8, decode_text, guess_encoding, name_reader
from clipft.data.sources.storage.tar import (
    DamagedTar,
    decompressor,
    is_compressed,
    is_plain_tar,
    members,
    open_tar,
)
from clipft.errors import DataError, first_line
from clipft.util.units import format_bytes

MAX_EXPANSION = 100  # pictures hardly compress, and text by about ten
_ARCHIVE = re.compile(r"\.(zip|tar(\.(gz|bz2|xz))?|tgz|tbz2|txz)(?=/|$)", re.IGNORECASE)
_NAME_ENCODINGS = ("cp850", "cp866", "cp932", "gb18030", "big5", "cp949")  # those of DOS
_MOST_LINKS = 40  # in one path, as on Linux
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # a zip member's flags
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field

unpacked: dict[str, os.PathLike[str]] = {}  # the plain copy of each compressed tar that is in use
_readings: dict[str, "_Reading"] = {}  # by archive


class _Reading(NamedTuple):
    encoding: str | None = None  # of the names
    is_literal: bool = False  # a tar's names are escaped, and only its links to files are followed


class _Member(NamedTuple):
    offset: int
    size: int
    stored_size: int
    method: int = zipfile.ZIP_STORED
    crc: int | None = None  # a zip member has one, and a header at its offset


@dataclass(frozen=True, slots=True)
class ArchiveMember:
    """A worker reads it without listing the archive."""

    archive: str
    member: _Member
    name: str

    def open(self) -> IO[bytes]:
        info, file = zipfile.ZipInfo(), (decompressor(self.archive) or open)(self.archive, "rb")
        offset, info.file_size, info.compress_size, info.compress_type, crc = self.member
        info.CRC = cast(int, crc)  # None is not checked
        file.seek(offset)
        if crc is not None:
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size).ljust(30))), os.SEEK_CUR)
        return cast(IO[bytes], zipfile.ZipExtFile(file, "r", info, close_fileobj=True))

    def read(self) -> bytes:
        return with_retries(self._read, self.archive)

    def _read(self) -> bytes:
        if problem := size_problem(self.member.size):
            raise BadSample(problem)
        try:
            with self.open() as file:
                return file.read(self.member.size + 1)  # with no limit, zlib would inflate all that it finds
        except DAMAGED_ZIP as error:
            raise BadSample("the image is damaged in its archive") from error


class _Contents(NamedTuple):
    files: dict[str, _Member]
    folders: dict[str, set[str]]  # the names in each
    links: dict[str, str]
    notes: list[str]

    def real(self, inner: str) -> str:
        """With every link followed. One that leads to nothing in the archive stays the file that it is."""
        path = inner
        for _ in range(_MOST_LINKS if self.links else 0):
            steps = itertools.accumulate(path.split("/"), posixpath.join)
            if (link := next(filter(self.links.__contains__, steps), None)) is None:
                return path if path in self.files or path in self.folders else inner
            path = (self.links[link] + path[len(link) :]).lstrip("/")
        return inner


_Entry = tuple[str, _Member, str | None]  # with the path that it links to


def split(path: str) -> tuple[str, str] | None:
    """The archive that a path leads into, and the rest of it."""
    for match in _ARCHIVE.finditer(path):
        if os.path.isfile(path[: match.end()]):
            return path[: match.end()], path[match.end() + 1 :].rstrip("/")
    return None


def read_names_as(path: str, encoding: str | None, is_literal: bool = False) -> list[str]:
    """For the archive that a path may lead into. The notes tell of a guess."""
    if not (inside := split(path)):
        return []
    # Windows has these for the text in a file, and others for its name in a zip file.
    if (archive := inside[0]).lower().endswith(".zip") and re.search(r"125\d|8859|latin", encoding or ""):
        encoding = None
    _readings[archive] = _Reading(encoding, is_literal)
    return [f"In the names in {archive}, {note}" for note in _contents(archive).notes]


def on_disk(path: str) -> str:
    return (split(path) or (path,))[0]


def real_path(path: str) -> str:
    inside = split(path)
    return f"{inside[0]}/{_contents(inside[0]).real(inside[1])}" if inside else os.path.realpath(path)


def is_file(path: str) -> bool:
    return bool(_member_at(path)) if split(path) else os.path.isfile(path)


def is_dir(path: str) -> bool:
    if inside := split(path):
        return not inside[1] or (contents := _contents(inside[0])).real(inside[1]) in contents.folders
    return os.path.isdir(path)


def exists(path: str) -> bool:
    return os.path.exists(path) or is_file(path) or is_dir(path)


def size_of(path: str) -> int:
    member = _member_at(path)
    return member.member.size if member else os.path.getsize(path)


def list_folder(path: str) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is a folder's. An archive in a folder is a file."""
    if not (inside := split(path)):
        with os.scandir(path) as entries:
            for entry in entries:
                yield entry.name, os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
        return
    folder = (contents := _contents(inside[0])).real(inside[1])
    for name in contents.folders.get(folder, ()):
        yield name, contents.real(posixpath.join(folder, name)) in contents.folders


def open_file(path: str) -> IO[bytes]:
    member = _member_at(path)
    return member.open() if member else open(path, "rb")


def picture_at(path: str) -> Picture:
    if (member := _member_at(path)) and member.member.crc is None and is_compressed(member.archive):
        raise DataError(f"{member.archive} is a compressed tar. Name it with data.train or data.image_root.")
    return member or ImageFile(path)


def _member_at(path: str) -> ArchiveMember | None:
    archive, inner = split(path) or ("", "")
    member = (contents := _contents(archive)).files.get(contents.real(inner)) if inner else None
    return ArchiveMember(os.fspath(unpacked.get(archive, archive)), member, path) if member else None


def refuse_expansion(path: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES and size > MAX_EXPANSION * size_of(path):
        raise DataError(
            f"{path} expands to {format_bytes(size)} or more, which is past the limit of {MAX_EXPANSION} "
            "times its size. If you trust it, unpack it yourself."
        )


def _contents(path: str) -> _Contents:
    with reading(path):
        status = os.stat(path)
        return _listed(path, _readings.get(path, _Reading()), status.st_size, status.st_ctime_ns)


@functools.lru_cache(64)
def _listed(path: str, how: _Reading, *version: int) -> _Contents:
    found = _Contents({}, {}, {}, [])
    is_zip = zipfile.is_zipfile(path) and not is_plain_tar(path)  # its last member may be a workbook
    for name, member, link in (_zip_members if is_zip else _tar)(path, how, found.notes):
        found.files[name := _inner_path(name)] = member
        if link is not None:
            found.links[name] = _inner_path(link)
        while name:
            name, _, last = name.rpartition("/")
            found.folders.setdefault(name, set()).add(last)
    if how.is_literal:
        files = {name: found.files.get(link, found.files[name]) for name, link in found.links.items()}
        return found._replace(files=found.files | ({} if is_zip else files), links={})
    return found


def _inner_path(name: str) -> str:
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _zip_members(path: str, how: _Reading, notes: list[str]) -> Iterator[_Entry]:
    with zipfile.ZipFile(path) as archive:
        infos = [info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))]
    refuse_expansion(path, sum(info.file_size for info in infos))
    for info, name in zip(infos, _zip_names(infos, how.encoding, notes), strict=True):
        is_locked = info.flag_bits & _ENCRYPTED
        if is_locked or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            why = "needs a password" if is_locked else "is not compressed with Deflate"
            raise DataError(f"{path} {why}. Unpack it, and name the folder.")
        member = _Member(info.header_offset, info.file_size, info.compress_size, info.compress_type, info.CRC)
        link = None
        if stat.S_ISLNK(info.external_attr >> 16):
            with ArchiveMember(path, member, name).open() as file:
                link = posixpath.join(posixpath.dirname(name), os.fsdecode(file.read(4096)))
        yield name, member, link


def _zip_names(infos: list[zipfile.ZipInfo], encoding: str | None, notes: list[str]) -> Iterator[str]:
    """macOS and Windows do not mark a name's encoding, and `zipfile` takes it for that of DOS."""
    unmarked = {info.orig_filename: None for info in infos if not info.flag_bits & _UTF8_NAME}
    joined = "\n".join(name for name in unmarked if not name.isascii() and "\n" not in name)
    if NOT_UTF8.search((raw := joined.encode("cp437")).decode(errors="surrogateescape")):
        encoding = encoding or guess_encoding(raw, notes, _NAME_ENCODINGS)
    decoded = decode_text(raw, encoding, notes).split("\n")
    meant = dict(zip(joined.split("\n"), decoded, strict=False))
    return (meant.get(info.filename, info.filename) for info in infos)


def _tar(path: str, how: _Reading, notes: list[str]) -> Iterator[_Entry]:
    found = []
    try:
        with open_tar(os.fspath(unpacked.get(path, path))) as file:
            for member in members(file, "backslashreplace" if how.is_literal else "surrogateescape"):
                refuse_expansion(path, member.offset + member.size)
                found.append(member)
    except DamagedTar as damage:
        why = "it is cut short, or is no zip file" if path.lower().endswith(".zip") else first_line(damage)
        raise DataError(f"Cannot use {path}: {why}. Fetch or write it again.") from None
    as_text = name_reader((member.name for member in found), how.encoding, notes)
    for name, _, offset, size, link, is_symbolic in found:
        target = link and as_text(posixpath.join(posixpath.dirname(name) if is_symbolic else "", link))
        yield as_text(name), _Member(offset, size, size), target
