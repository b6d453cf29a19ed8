"""A part is one shard, table or folder. Its index lists its samples on disk, so that RAM stays flat.

An index file holds a fixed header, one JSON line per record, the lines' offsets, the pictures' digests, and
the `IndexInfo` as JSON. `IndexCache` keeps the files, and rebuilds one when its source changes.
"""

import contextlib
import json
import os
import sqlite3
import struct
import threading
from abc import ABC, abstractmethod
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
from clipft.data.sample import Picture, Sample, ShardMember, Skip, caching, with_retries
from clipft.data.sources.storage import archives
from clipft.errors import DataError
from clipft.util.files import atomically
from clipft.util.hashing import digest_of
from clipft.util.host import cache_root

INDEX_VERSION = 1
_MAGIC = b"clipftix"
_HEADER = struct.Struct("<8sIQQ16s")  # magic, version, samples, where the offsets start, content digest
_COUNTERS = ("passed_over", "labels", "joined_labels", "counts")
_DAMAGE = (ValueError, TypeError, OverflowError, struct.error)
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
        except _DAMAGE as error:
            raise DataError(f"The index {self.path} is damaged. Delete it, and it is rebuilt.") from error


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


def cache_folder(cache: CacheConfig, name: str) -> Path:
    return cache_root(cache.dir).absolute() / name


@contextlib.contextmanager
def database(folder: Path, name: str = "") -> Iterator[sqlite3.Connection]:
    """In a folder of the cache. One with no name is temporary."""
    with caching(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(name and folder / name, timeout=60)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise DataError(f"Cannot use the cache in {folder}: {error}. Delete it, or set cache.dir.") from None


class IndexCache:
    """Indexes by name. One process builds an index while the others wait for it."""

    def __init__(self, cache: CacheConfig) -> None:
        self.folder = cache_folder(cache, f"indexes/v{INDEX_VERSION}")

    def get(
        self, name: object, stamp: Callable[[IndexInfo], str], scan: Callable[[IndexInfo], Iterable[Record]]
    ) -> Index:
        def current() -> Index | None:
            index = self.last_built(name)
            return index if index and index.info.stamp == stamp(index.info) else None

        def scan_and_stamp(info: IndexInfo) -> Iterator[Record]:
            yield from scan(info)
            info.stamp = stamp(info)

        if found := current():
            return found
        with caching(self.folder), FileLock(self.side_file(name, ".lock")):
            path, info = self.side_file(name, ".idx"), IndexInfo()
            return current() or write_index(path, scan_and_stamp(info), info)

    def last_built(self, name: object) -> Index | None:
        """Its source may have changed since. None if it is missing, cut short or of another version."""
        with contextlib.suppress(OSError, *_DAMAGE), open(path := self.side_file(name, ".idx"), "rb") as file:
            magic, version, size, offsets_at, digest = _HEADER.unpack(header := file.read(_HEADER.size))
            if (magic, version) == (_MAGIC, INDEX_VERSION):
                file.seek(offsets_at + 16 * size + 8)
                return Index(path, size, digest.hex(), IndexInfo(**json.load(file)), header, offsets_at)
        return None

    def side_file(self, name: object, suffix: str) -> Path:
        return self.folder / f"{digest_of(name)}{suffix}"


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


@dataclass
class FetchEvents:
    """How the reader tells a background fetch that it now waits for the shard, or no longer wants it."""

    needed: threading.Event = field(default_factory=threading.Event)
    cancelled: threading.Event = field(default_factory=threading.Event)


AT_ONCE = FetchEvents()  # for a shard that is waited for from the start
AT_ONCE.needed.set()


class Part(ABC):
    source: str  # shown to the user, so free of credentials
    identity: str  # a digest of the content, which moving the files does not change
    count: int | None
    info: IndexInfo | None = None  # where it has an index of its own
    staged = False  # its pictures can be read only after `open` has put it in the shard cache
    remote = False  # its keys and captions, too, can be read only after `open`
    packed_as: str | None = None  # the digest that a manifest gives it, on disk and behind a URL alike
    was_staged: bool | None = None  # when the run began, which decided how many parts shuffle together
    has_several_labels = False  # for some picture, as far as is known without a download
    has_matching = False  # likewise

    @abstractmethod
    def sample(self, row: int) -> Sample: ...

    def open(self, events: FetchEvents = AT_ONCE) -> "Part":
        """Fetch the part if it is staged. The copy stays in the cache while the result is referred to."""
        return self

    def cached_count(self) -> int | None:
        """The count, if it is known without a download."""
        return self.count

    def picture_digests(self) -> np.ndarray:
        raise DataError(
            f"data.val_fraction cannot split {self.source} without reading all of it first.\n"
            "Name the validation data with data.val instead."
        )


class IndexedPart(Part):
    """Samples listed in an index. Their pictures are files, or byte ranges of the file `shard`."""

    def __init__(self, index: Index, source: str, shard: str | os.PathLike[str] = "") -> None:
        self.index, self.source, self.shard = index, source, shard
        self.identity, self.count, self.info = index.digest, index.size, index.info
        self.has_several_labels = bool(index.info.counts["several labels"])
        self.has_matching = bool(index.info.counts["matching"])

    def sample(self, row: int) -> Sample:
        key, location, digest, captions, label, problem, extras = self.index.record(row)
        picture: Picture
        if isinstance(location, str):
            picture = archives.picture_at(location)
        else:
            offset, size, *name = location
            picture = ShardMember(os.fspath(self.shard), offset, size, digest, *name)
        return Sample(key, self.source, picture, tuple(captions), label, problem, extras or {}, digest)

    def picture_digests(self) -> np.ndarray:
        return self.index.picture_digests()


class Derived(Part):
    """The samples of another part, each put through `change`."""

    def __init__(
        self, whole: Part, change: Callable[[Sample], Sample] = lambda sample: sample, identity: str = ""
    ) -> None:
        self.whole, self.change = whole, change
        self.source, self.identity, self.count = whole.source, identity or whole.identity, whole.count
        self.staged, self.remote, self.was_staged = whole.staged, whole.remote, whole.was_staged
        self.has_several_labels, self.has_matching = whole.has_several_labels, whole.has_matching

    def sample(self, row: int) -> Sample:
        return self.change(self.whole.sample(row))

    def open(self, events: FetchEvents = AT_ONCE) -> Part:
        return Derived(self.whole.open(events), self.change) if self.staged else self

    def cached_count(self) -> int | None:
        return self.whole.cached_count() if self.count is None else self.count

    def picture_digests(self) -> np.ndarray:
        return self.whole.picture_digests()


class Selection(Derived):
    """Some rows of another part, whose pictures have `digests`."""

    def __init__(self, whole: Part, digests: np.ndarray, rows: np.ndarray) -> None:
        super().__init__(whole)
        self.digests, self.rows, self.count = digests, rows, len(rows)
        self.identity = digest_of(whole.identity, xxhash.xxh3_64_hexdigest(rows.astype("<u8").tobytes()))

    def sample(self, row: int) -> Sample:
        return self.whole.sample(int(self.rows[row]))

    def open(self, events: FetchEvents = AT_ONCE) -> Part:
        return Selection(self.whole.open(events), self.digests, self.rows) if self.staged else self

    def picture_digests(self) -> np.ndarray:
        return self.digests[self.rows]


@dataclass
class Source:
    """What one location holds."""

    parts: list[Part]
    skipped: Sequence[Skip] = ()  # shards that are missing or damaged
    findings: Findings = field(default_factory=Findings)
    description: str = ""
    classes: Sequence[str] = ()
    corrections: Sequence[Mapping[str, str]] = ()  # those of all the run's data, as rows with digests
