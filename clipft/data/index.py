"""A source's samples in one file on disk, read one at a time so that RAM does not grow with the data.

Layout: a fixed header, one JSON line a sample, the lines' offsets, the pictures' digests, and JSON facts.
"""

import contextlib
import json
import os
import struct
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock

from clipft.data.order import digest_of
from clipft.data.sample import with_retries
from clipft.errors import DataError
from clipft.host import cache_root
from clipft.reporting import console
from clipft.schema.data import CacheConfig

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
    with written_atomically(path) as file:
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


class IndexCache:
    """Indexes by name. One process builds an index while the others wait for it."""

    def __init__(self, cache: CacheConfig) -> None:
        self.folder = cache_root(cache.dir).absolute() / "indexes" / f"v{INDEX_VERSION}"

    def find(self, name: object, stamp: Callable[[Facts], str]) -> Index | None:
        index = read_index(self._path(name))
        return index if index and index.facts.stamp == stamp(index.facts) else None

    def get(
        self, name: object, stamp: Callable[[Facts], str], scan: Callable[[Facts], Iterable[Record]]
    ) -> Index:
        def scan_and_stamp(facts: Facts) -> Iterator[Record]:
            yield from scan(facts)
            facts.stamp = stamp(facts)

        if index := self.find(name, stamp):
            return index
        path, facts = self._path(name), Facts()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                return self.find(name, stamp) or write_index(path, scan_and_stamp(facts), facts)
        except OSError as error:
            raise cache_error(self.folder, error) from error

    def last_built(self, name: object) -> Index | None:
        """The index as it was, without a look at what it was built from."""
        return read_index(self._path(name))

    def companion(self, name: object) -> Path:
        """A place for bytes that an index points into."""
        return self._path(name).with_suffix(".bin")

    def _path(self, name: object) -> Path:
        return self.folder / f"{digest_of(name)}.idx"


def file_stamp(paths: Iterable[str]) -> str:
    """Changes when any of these files or folders does."""
    digest = xxhash.xxh3_128()
    for path in paths:
        try:
            status = os.stat(path)
            state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        except (OSError, ValueError):
            state = "missing"
        digest.update(f"{path!a} {state}".encode())
    return digest.hexdigest()


def cache_error(folder: Path, error: OSError) -> DataError:
    return DataError(
        f"Cannot write to the cache in {folder}: {error.strerror or error}.\n"
        "Set cache.dir to a writable folder with free space."
    )


def with_progress(path: str, records: Iterable[Record]) -> Iterator[Record]:
    with console.progress(f"Indexing {os.path.basename(path)}", None) as advance:
        for record in records:
            advance()
            yield record


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Turns an I/O error into a refusal that names the user's file."""
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def written_atomically(path: Path) -> Iterator[IO[bytes]]:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
