"""Indexes kept in the cache, and built again when the files behind them change."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import xxhash
from filelock import FileLock

from clipft.config.schema import CacheConfig
from clipft.data.io_errors import caching
from clipft.data.storage.index import INDEX_VERSION, Facts, Index, Record, read_index, write_index
from clipft.reporting import console
from clipft.util.hashing import digest_of
from clipft.util.host import cache_root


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
        with caching(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                return self.find(name, stamp) or write_index(path, scan_and_stamp(facts), facts)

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


def with_progress(path: str, records: Iterable[Record]) -> Iterator[Record]:
    with console.progress(f"Indexing {os.path.basename(path)}", None) as advance:
        for record in records:
            advance()
            yield record
