"""Uncompressed local copies of remote and compressed shards, shared by every process of a machine.

A file in use holds a shared `flock`, which the system drops when its process dies. Eviction takes the
least recently used of the files that it can lock.
"""

import contextlib
import fcntl
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from filelock import FileLock

from clipft.config.schema import CacheConfig
from clipft.data.sample import caching
from clipft.data.sources.storage.index import FetchEvents, cache_folder
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.hashing import digest_of
from clipft.util.units import MIB, format_bytes

CACHE_VERSION = 1
_POLL_SECONDS = 0.25

Fill = Callable[["CacheWriter"], None]


class Cancelled(Exception):
    """Nobody waits for this shard any more."""


class NoRoom(Exception):
    """Every file in the cache is in use, and this shard is not needed yet."""


class Lease:
    """Keeps a file in the cache for as long as it is referred to."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = str(path)
        weakref.finalize(self, os.close, descriptor)

    def __fspath__(self) -> str:
        return self.path


class CacheWriter:
    """Reserves space before writing by extending the file, so that other processes count it."""

    def __init__(self, cache: "ShardCache", file: IO[bytes], source: str, events: FetchEvents) -> None:
        self._cache, self._file, self._source, self._events = cache, file, source, events
        self._claimed = 0

    @property
    def written(self) -> int:
        return self._file.tell()

    def expect(self, size: int) -> None:
        if size > self._cache.limit:
            raise DataError(
                f"{self._source} is larger than the shard cache, {format_bytes(self._cache.limit)}. "
                "Raise cache.shards."
            )
        if size > self._claimed:
            with self._cache.locked():
                if not self._cache.make_room(size - self._claimed):
                    if not self._events.needed.is_set():
                        raise NoRoom(size)
                    self._cache.warn_of_overflow()
                self._file.truncate(size)
            self._claimed = size

    def write(self, data: bytes) -> None:
        if self._events.cancelled.is_set():
            raise Cancelled
        if (end := self.written + len(data)) > self._claimed:
            self.expect(max(end, min(end + min(end // 8, 64 * MIB), self._cache.limit)))
        with caching(self._cache.folder):
            self._file.write(data)

    def restart(self) -> None:
        self._file.seek(0)


class ShardCache:
    def __init__(self, cache: CacheConfig) -> None:
        self.folder = cache_folder(cache, f"shards/v{CACHE_VERSION}")
        self.limit = cache.shards
        self._warned = False

    def find(self, name: object) -> Lease | None:
        path = self._path(name)
        with self.locked():
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                return None
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            with contextlib.suppress(PermissionError):
                os.utime(path)
            return Lease(path, descriptor)

    def get(self, name: object, source: str, events: FetchEvents, fill: Fill) -> Lease:
        """One process fills the file while the others wait. A prefetch also waits for free space."""
        while True:
            try:
                return self.find(name) or self._add(name, source, events, fill)
            except NoRoom as shortage:
                wanted = shortage.args[0]
            while not events.needed.wait(_POLL_SECONDS):
                if events.cancelled.is_set():
                    raise Cancelled
                with self.locked():
                    if self.make_room(wanted):
                        break

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with caching(self.folder), FileLock(self.folder / "room.lock"):
            yield

    def make_room(self, size: int) -> bool:
        """Evict unused files until `size` more bytes fit, and say whether they do. Needs `locked`."""
        files = {}
        for path in self.folder.iterdir():
            if path.suffix in (".tar", ".part"):
                with contextlib.suppress(FileNotFoundError):
                    files[path] = path.stat()
        excess = sum(status.st_size for status in files.values()) + size - self.limit
        for path in sorted(files, key=lambda path: (path.suffix != ".part", files[path].st_mtime_ns)):
            if excess <= 0:
                break
            with contextlib.suppress(BlockingIOError, FileNotFoundError), open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                excess -= files[path].st_size
        return excess <= 0

    def warn_of_overflow(self) -> None:
        if not self._warned:
            self._warned = True
            console.warn(
                f"The shards being read need more than cache.shards, {format_bytes(self.limit)}, so the "
                "cache is past it for now. Raise cache.shards, or lower data.shuffle_shards in a new run."
            )

    def _add(self, name: object, source: str, events: FetchEvents, fill: Fill) -> Lease:
        path = self._path(name)
        partial = path.with_suffix(".part")
        with caching(self.folder), FileLock(path.with_suffix(".lock")):
            if lease := self.find(name):
                return lease
            with self.locked():
                descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
                lease = Lease(path, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            try:
                with open(descriptor, "wb", closefd=False) as file:
                    fill(CacheWriter(self, file, source, events))
                    file.truncate()
                os.fsync(descriptor)
                with self.locked():
                    partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            return lease

    def _path(self, name: object) -> Path:
        return self.folder / f"{digest_of(name)}.tar"
