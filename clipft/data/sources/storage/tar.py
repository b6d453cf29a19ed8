"""Walks a tar file's headers. Nothing is extracted, so a member's name is never used as a path.

`tarfile`'s own iteration stops without an error at a truncation, at a damaged header and between two
joined archives, which would lose samples.
"""

import bz2
import contextlib
import gzip
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from clipft.data.sample import MAX_TEXT_BYTES

BLOCK = tarfile.BLOCKSIZE
_MOST_PADDING = 2**25
_SHARD_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2|txz)$", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "it is compressed with Zstandard; unpack it with `zstd -d`",
    b"PK\3\4": "it is a zip file; end its name in .zip, and use data=folder",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
}
_EXTENDED_HEADERS = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)


class DamagedTar(Exception):
    """The rest of the file cannot be read; the message says why."""


class Member(NamedTuple):
    name: str
    archive: int  # counts the archives joined in this file
    offset: int
    size: int
    link: str | None = None  # the target of a link
    symbolic: bool = False


def is_shard_name(name: str) -> bool:
    return bool(_SHARD_NAME.search(name))


def looks_like_shard(path: str) -> bool:
    return is_plain_tar(path) or is_compressed(path)


def is_plain_tar(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(BLOCK)[257:262] == b"ustar"


def is_compressed(path: str) -> bool:
    return decompressor(path) is not None


@contextlib.contextmanager
def open_tar(path: str) -> Iterator[IO[bytes]]:
    """The tar, decompressed if its first bytes call for it. Seeking backwards in that is slow."""
    opener = decompressor(path)
    try:
        with (opener or open)(path, "rb") as file:
            yield file
    except EOFError as error:
        raise DamagedTar("its compressed data is cut short") from error
    except (OSError, zlib.error, lzma.LZMAError) as error:
        if not opener or getattr(error, "errno", None):
            raise
        raise DamagedTar(f"its compressed data is damaged ({error})") from error


def members(file: IO[bytes], errors: str = "backslashreplace") -> Iterator[Member]:
    """Files and links. The caller may read a member's bytes before it asks for the next.

    `errors` says what becomes of a name that is not UTF-8.
    """
    offset, archive, ended, last_end = 0, 0, False, 0
    extended: dict[str, str] = {}
    while True:
        file.seek(offset)
        block = file.read(BLOCK)
        if not block and ended:
            return
        if not any(block) and (len(block) == BLOCK or ended):
            offset, archive, ended = offset + BLOCK, archive + (not ended), True
            if offset - last_end > _MOST_PADDING:  # gigabytes of zeros compress to almost nothing
                raise DamagedTar(f"it has nothing but zeros after byte {last_end:,}")
            continue
        header = _parse_header(block, offset, errors)
        offset, ended = offset + BLOCK, False
        if header.type in _EXTENDED_HEADERS:
            extended |= _read_extension(file, header, errors)
            size = header.size
        else:
            name, is_link = extended.get("path", header.name), header.islnk() or header.issym()
            size = 0 if header.isdir() or is_link else header.size
            size = int(extended["size"]) if re.fullmatch(r"[0-9]{1,15}", extended.get("size", "")) else size
            if is_link:
                yield Member(
                    name, archive, offset, 0, extended.get("linkpath", header.linkname), header.issym()
                )
            elif header.isreg():
                yield Member(name, archive, offset, size)
            extended = {}
        offset += -(-size // BLOCK) * BLOCK
        last_end = offset


def _parse_header(block: bytes, offset: int, errors: str) -> tarfile.TarInfo:
    with contextlib.suppress(tarfile.HeaderError):
        if 0 <= (header := tarfile.TarInfo.frombuf(block, "utf-8", errors)).size < 2**40:
            return header
    if not offset:
        known = (why for magic, why in _OTHER_FORMATS.items() if block.startswith(magic))
        raise DamagedTar(next(known, "it is not a tar file" if block else "it is empty"))
    raise DamagedTar("it is cut short" if len(block) < BLOCK else f"its header at byte {offset:,} is damaged")


def _read_extension(file: IO[bytes], header: tarfile.TarInfo, errors: str) -> dict[str, str]:
    """The long names and sizes that GNU and pax headers give the next member."""
    if header.size > MAX_TEXT_BYTES:
        raise DamagedTar(f"it has an extended header of {header.size:,} bytes")
    data = file.read(header.size)
    if header.type in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
        field = "path" if header.type == tarfile.GNUTYPE_LONGNAME else "linkpath"
        return {field: data.rstrip(b"\0").decode("utf-8", errors)}
    fields, start = {}, 0
    while header.type == tarfile.XHDTYPE and (
        length := re.match(rb"([1-9][0-9]{0,8}) ", data[start : start + 10])
    ):
        entry = data[start + length.end() : start + int(length[1]) - 1].decode("utf-8", errors)
        field, _, value = entry.partition("=")
        fields[field] = value
        start += int(length[1])
    return fields


def decompressor(path: str) -> Any:
    with open(path, "rb") as file:
        start = file.read(BLOCK)
    if start[257:262] == b"ustar":  # a plain tar's first member may be named BZh…
        return None
    return next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
