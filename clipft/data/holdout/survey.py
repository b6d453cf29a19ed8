"""One pass over the samples, which notes what `kinship` needs. Each file is decoded once."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence

import numpy as np

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.holdout.copies import SIGNATURE, signature
from clipft.data.holdout.near_copies import DETAIL, detail
from clipft.data.io_errors import caching
from clipft.data.sample import Sample
from clipft.data.sources.labels import Labeller, class_of
from clipft.data.sources.storage.part import Part
from clipft.data.stream.decode import thumbnails
from clipft.data.stream.order import Collection, Slot
from clipft.data.stream.scan import scan_pictures, scan_workers
from clipft.errors import DataError
from clipft.reporting import console
from clipft.util.hashing import draw
from clipft.util.host import cache_root

# A group, a label and an item are hashes, and 0 is none. A digest of 0 is a sample that is skipped.
_LOOKS = [("signature", SIGNATURE), ("detail", DETAIL)]
ROW = np.dtype(
    [*((name, "<u8") for name in ("digest", "group", "label", "item")), ("is_decoded", "?"), *_LOOKS]
)
_WORTH_WORKERS, _SAVED_AT_ONCE = 200, 1000


def survey(parts: Sequence[Part], data: DataConfig, config: CacheConfig) -> tuple[np.ndarray, list[int]]:
    """A `ROW` for each sample, and the number of samples in each part. Remote shards are downloaded."""
    dataset, counts, table = Collection(parts, Labeller("{}")), [], bytearray()
    decodes = data.find_copies is not False
    with (
        _open_cache(config) as cache,
        console.progress("Looking for copies", dataset.size) as advance,
    ):

        def not_in_cache() -> Iterator[Slot]:
            for part in parts:
                counts.append(0)
                previous = None  # a table lists a picture's captions row after row
                for slot in Collection([part], dataset.labeller).in_order():
                    sample = dataset.sample(slot)
                    table.extend(_row(sample))
                    counts[-1] += 1
                    advance()
                    is_file = sample.digest and not sample.problem
                    if (
                        decodes
                        and is_file
                        and sample.digest != previous
                        and not _cached(cache, sample.digest)
                    ):
                        previous = sample.digest
                        yield slot

        workers = scan_workers(data) if (dataset.size or np.inf) > _WORTH_WORKERS else 0
        decoded, damaged = [], []
        for _, sample, result in scan_pictures(dataset, not_in_cache(), workers, thumbnails):
            if isinstance(result, str):
                damaged.append(sample.digest)
            else:
                decoded.append((_key(sample.digest), looks(*result)))
            if len(decoded) == _SAVED_AT_ONCE:
                _save(cache, decoded)
        _save(cache, decoded)

        rows = np.frombuffer(table, ROW)
        rows["digest"][np.isin(rows["digest"], np.array(damaged, np.uint64))] = 0
        for row in rows if decodes else ():
            if found := _cached(cache, int(row["digest"])):
                own = np.frombuffer(found, _LOOKS)[0]
                row["is_decoded"], row["signature"], row["detail"] = True, own["signature"], own["detail"]
    return rows, counts


def looks(fine: bytes, grey: bytes, colour: bytes) -> bytes:
    """The last fields of a `ROW`, from the result of `thumbnails`."""
    return signature(grey, colour) + detail(fine)


def _row(sample: Sample) -> bytes:
    digest = 0 if sample.problem else sample.digest or draw(sample.key)  # generated pictures have none
    names = sample.group, class_of(sample.label or ""), sample.matching.item
    hashes = (draw(name) if name else 0 for name in names)
    return np.array([digest, *hashes], "<u8").tobytes().ljust(ROW.itemsize, b"\0")


@contextlib.contextmanager
def _open_cache(config: CacheConfig) -> Iterator[sqlite3.Connection]:
    """Signatures by digest."""
    with caching(folder := cache_root(config.dir) / "signatures"):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(folder / "v3.sqlite", timeout=60)) as cache:
            cache.execute("CREATE TABLE IF NOT EXISTS signatures (digest INTEGER PRIMARY KEY, data BLOB)")
            yield cache
    except sqlite3.Error as error:
        raise DataError(f"Cannot use the cache in {folder}: {error}. Delete it, or set cache.dir.") from None


def _key(digest: int) -> int:
    return digest - 2**63  # SQLite's integers are signed


def _cached(cache: sqlite3.Connection, digest: int) -> bytes | None:
    found = cache.execute("SELECT data FROM signatures WHERE digest = ?", (_key(digest),)).fetchone()
    return found[0] if found else None


def _save(cache: sqlite3.Connection, decoded: list[tuple[int, bytes]]) -> None:
    with cache:
        cache.executemany("INSERT OR REPLACE INTO signatures VALUES (?, ?)", decoded)
    decoded.clear()
