"""A source's samples in one file on disk, read one at a time so that RAM does not grow with the data.

Layout: a fixed header, one JSON line a sample, the lines' offsets, the pictures' digests, and JSON facts.
"""

import json
import struct
from array import array
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from clipft.data.io_errors import with_retries
from clipft.errors import DataError
from clipft.util.files import atomically

INDEX_VERSION = 1
_MAGIC = b"clipftix"
_HEADER = struct.Struct("<8sIQQ16s")  # magic, version, samples, where the offsets start, content digest


class Record(NamedTuple):
    key: str
    where: Any  # a file's path, or [offset, size] in a shard
    digest: int
    captions: list[str]
    label: str | None
    problem: str | None


@dataclass
class Facts:
    """What indexing learnt beside the samples."""

    stamp: str = ""  # the state of the files that were read
    watched: list[str] = field(default_factory=list)  # more paths that the stamp covers
    notes: list[str] = field(default_factory=list)
    damage: str | None = None


@dataclass(frozen=True)
class Index:
    path: Path
    size: int
    digest: str  # of keys, pictures and words; not of where they lie
    facts: Facts
    _header: bytes
    _offsets_at: int

    def record(self, row: int) -> Record:
        def read(file: IO[bytes]) -> Record:
            file.seek(self._offsets_at + 8 * row)
            start, end = struct.unpack("<QQ", file.read(16))
            file.seek(start)
            return Record(*json.loads(file.read(end - start)))

        return self._reading(read)

    def picture_digests(self) -> np.ndarray:
        def read(file: IO[bytes]) -> np.ndarray:
            file.seek(self._offsets_at + 8 * (self.size + 1))
            return np.fromfile(file, "<u8", self.size)

        return self._reading(read)

    def _reading(self, read: Callable[[IO[bytes]], Any]) -> Any:
        def attempt() -> Any:
            with open(self.path, "rb", buffering=0) as file:
                if file.read(_HEADER.size) == self._header:
                    return read(file)
            raise DataError("The data changed, and was indexed again, while it was being read. Start again.")

        try:
            return with_retries(attempt, str(self.path))
        except (ValueError, TypeError, struct.error) as error:
            raise DataError(f"The index {self.path} is damaged. Delete it, and it is rebuilt.") from error


def read_index(path: Path) -> Index | None:
    """None where the file is missing, cut short or of another version: an index can always be rebuilt."""
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER.size)
            magic, version, size, offsets_at, digest = _HEADER.unpack(header)
            if (magic, version) != (_MAGIC, INDEX_VERSION):
                return None
            file.seek(offsets_at + 16 * size + 8)
            return Index(path, size, digest.hex(), Facts(**json.load(file)), header, offsets_at)
    except (OSError, ValueError, TypeError, OverflowError, struct.error):
        return None


def write_index(path: Path, records: Iterable[Record], facts: Facts) -> Index:
    """`facts` is stored after `records` is used up, so the code that yields them may add to it."""
    offsets, digests, content = array("Q", [_HEADER.size]), array("Q"), xxhash.xxh3_128()
    with atomically(path, contested=True) as temporary, open(temporary, "wb") as file:
        file.seek(_HEADER.size)
        for record in records:
            offsets.append(offsets[-1] + file.write(json.dumps(record).encode() + b"\n"))
            digests.append(record.digest)
            identity = (record.key, record.digest, record.captions, record.label, bool(record.problem))
            content.update(json.dumps(identity).encode())
        for column in (offsets, digests):
            file.write(np.asarray(column, "<u8").data)
        file.write(json.dumps(asdict(facts)).encode())
        header = _HEADER.pack(_MAGIC, INDEX_VERSION, len(digests), offsets[-1], content.digest())
        file.seek(0)
        file.write(header)
    return Index(path, len(digests), content.hexdigest(), facts, header, offsets[-1])
