"""Index files, which list a source's samples on disk so that RAM does not grow with the data.

A file holds a fixed header, one JSON line per record, the lines' offsets, the pictures' digests, and the
`IndexInfo` as JSON. `IndexCache` keeps the files, and rebuilds one when its source changes.
"""

import json
import os
import struct
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock

from clipft.config.schema import CacheConfig
from clipft.data.io_errors import caching, with_retries
from clipft.data.sources.storage import archives
from clipft.errors import DataError
from clipft.util.files import atomically
from clipft.util.hashing import digest_of
from clipft.util.host import cache_root

INDEX_VERSION = 1
_MAGIC = b"clipftix"
_HEADER = struct.Struct("<8sIQQ16s")  # magic, version, samples, where the offsets start, content digest
_COUNTERS = ("passed_over", "labels", "joined_labels", "counts")
_SORTED_JSON = json.JSONEncoder(sort_keys=True)


class Record(NamedTuple):
    key: str
    location: Any  # a file's path, or [offset, size] in a shard, with any name after them
    digest: int  # of the picture; see `picture_digest`
    captions: Sequence[str] = ()
    label: str | None = None
    problem: str | None = None  # why the sample is skipped
    extras: Mapping[str, Any] | None = None  # JSON values, which become `Sample.extras`


@dataclass
class Findings:
    """How a source was read, for the user to check."""

    notes: list[str] = field(default_factory=list)  # shown as warnings
    facts: list[str] = field(default_factory=list)
    passed_over: Counter[str] = field(default_factory=Counter)  # how many of each kind of thing
    used_keys: list[str] = field(default_factory=list)  # the `data` keys that have an effect on it
    labels: Counter[str] = field(default_factory=Counter)
    joined_labels: Counter[str] = field(default_factory=Counter)  # cells that may list several
    counts: Counter[str] = field(default_factory=Counter)  # of usable samples; see `entries.py`
    ungrouped: str = ""  # the key of a sample that has no group
    class_list: str = ""  # a file that came with the data, and names its numbered classes
    odd_flag: list[str] = field(default_factory=list)  # the first; see `Entry`

    def __post_init__(self) -> None:
        for name in _COUNTERS:  # JSON gives plain mappings
            setattr(self, name, Counter(getattr(self, name)))

    def note(self, *texts: str) -> None:
        _add(self.notes, *texts)

    def state(self, fact: str, key: str | None = None) -> None:
        """`key` overrides the fact."""
        _add(self.facts, f"{fact} ({key})" if key else fact)
        if key:
            self.uses(key)

    def uses(self, *keys: str) -> None:
        _add(self.used_keys, *keys)

    def absorb(self, other: "Findings") -> None:
        """All but the notes, which need the name of their file."""
        _add(self.facts, *other.facts)
        self.uses(*other.used_keys)
        self.ungrouped = self.ungrouped or other.ungrouped
        self.class_list = self.class_list or other.class_list
        self.odd_flag = self.odd_flag or other.odd_flag
        for name in _COUNTERS:
            getattr(self, name).update(getattr(other, name))


def _add(known: list[str], *texts: str) -> None:
    known += [text for text in dict.fromkeys(texts) if text not in known]


@dataclass
class IndexInfo(Findings):
    """What an index stores about the source as a whole."""

    stamp: str = ""  # from `file_stamp`; the index is rebuilt when it changes
    layout: Any = None  # as JSON
    is_detected: bool = False  # from these very files, unlike a layout that a run had stored
    damage: str | None = None  # why a shard could not be read to its end
    splits: list[str] = field(default_factory=list)  # the names that the data gives them
    split_of_rows: str = ""  # see `SplitMarks`


@dataclass(frozen=True)
class Index:
    path: Path
    size: int
    digest: str  # of the records without their locations, so moving the data does not change it
    info: IndexInfo
    _header: bytes
    _offsets_at: int

    def record(self, row: int) -> Record:
        def read(file: int) -> Record:
            start, end = struct.unpack("<QQ", os.pread(file, 16, self._offsets_at + 8 * row))
            return Record(*json.loads(os.pread(file, end - start, start).decode()))

        return self._reading(read)

    def picture_digests(self) -> np.ndarray:
        def read(file: int) -> np.ndarray:
            with open(file, "rb", closefd=False) as stream:
                return np.fromfile(stream, "<u8", self.size, offset=self._offsets_at + 8 * (self.size + 1))

        return self._reading(read)

    def _reading(self, read: Callable[[int], Any]) -> Any:
        def attempt() -> Any:
            file = os.open(self.path, os.O_RDONLY)  # a file object would cost more than the reading
            try:
                if os.pread(file, _HEADER.size, 0) == self._header:
                    return read(file)
            finally:
                os.close(file)
            raise DataError("The data changed, and was indexed again, while it was being read. Start again.")

        try:
            return with_retries(attempt, str(self.path))
        except (ValueError, TypeError, OverflowError, struct.error) as error:
            raise DataError(f"The index {self.path} is damaged. Delete it, and it is rebuilt.") from error


def read_index(path: Path) -> Index | None:
    """None if the file is missing, cut short or of another version, so that the caller rebuilds it."""
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER.size)
            magic, version, size, offsets_at, digest = _HEADER.unpack(header)
            if (magic, version) != (_MAGIC, INDEX_VERSION):
                return None
            file.seek(offsets_at + 16 * size + 8)
            return Index(path, size, digest.hex(), IndexInfo(**json.load(file)), header, offsets_at)
    except (OSError, ValueError, TypeError, OverflowError, struct.error):
        return None


def write_index(path: Path, records: Iterable[Record], info: IndexInfo) -> Index:
    """`info` is written last, so the code that yields `records` may still add to it."""
    offsets, digests, content = array("Q", [_HEADER.size]), array("Q"), xxhash.xxh3_128()
    with atomically(path, contested=True) as temporary, open(temporary, "wb") as file:
        file.seek(_HEADER.size)
        for record in records:
            # Empty extras are left out, so that such data keeps the digest that checkpoints have recorded.
            *fields, extras = record
            optional = [extras] if extras else []
            offsets.append(offsets[-1] + file.write(json.dumps(fields + optional).encode() + b"\n"))
            digests.append(record.digest)
            identity = [record.key, record.digest, record.captions, record.label, bool(record.problem)]
            content.update(_SORTED_JSON.encode(identity + optional).encode())
        for column in (offsets, digests):
            file.write(np.asarray(column, "<u8").data)
        file.write(json.dumps({name: value for name, value in vars(info).items() if value}).encode())
        header = _HEADER.pack(_MAGIC, INDEX_VERSION, len(digests), offsets[-1], content.digest())
        file.seek(0)
        file.write(header)
    return Index(path, len(digests), content.hexdigest(), info, header, offsets[-1])


class IndexCache:
    """Indexes by name. One process builds an index while the others wait for it."""

    def __init__(self, cache: CacheConfig) -> None:
        self.folder = cache_root(cache.dir).absolute() / "indexes" / f"v{INDEX_VERSION}"

    def _current(self, name: object, stamp: Callable[[IndexInfo], str]) -> Index | None:
        index = self.last_built(name)
        return index if index and index.info.stamp == stamp(index.info) else None

    def get(
        self, name: object, stamp: Callable[[IndexInfo], str], scan: Callable[[IndexInfo], Iterable[Record]]
    ) -> Index:
        def scan_and_stamp(info: IndexInfo) -> Iterator[Record]:
            yield from scan(info)
            info.stamp = stamp(info)

        if index := self._current(name, stamp):
            return index
        path, info = self._path(name), IndexInfo()
        with caching(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                return self._current(name, stamp) or write_index(path, scan_and_stamp(info), info)

    def last_built(self, name: object) -> Index | None:
        """The stored index, without checking whether its source has changed since."""
        return read_index(self._path(name))

    def side_file(self, name: object, suffix: str) -> Path:
        return self._path(name).with_suffix(suffix)

    def _path(self, name: object) -> Path:
        return self.folder / f"{digest_of(name)}.idx"


def file_stamp(paths: Iterable[str]) -> str:
    """A digest of these paths' sizes and modification times."""
    digest = xxhash.xxh3_128()
    for path in paths:
        try:
            status = os.stat(archives.on_disk(path))
            state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        except (OSError, ValueError):
            state = "missing"
        digest.update(f"{path!a} {state}".encode())
    return digest.hexdigest()
