"""A disk cache of the outputs of frozen layers, keyed by their weights and their input."""

import contextlib
import math
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from clipft.config.schema import CacheConfig
from clipft.util.devices import to_device
from clipft.util.host import cache_root
from clipft.util.preprocessing import LazyImages
from clipft.util.tensorfile import raw_bytes

FORMAT = 3
ROWS_AT_ONCE = 640  # with fewer, a CPU spends much of a product on fetching the weights
MOST_AT_ONCE = 8

Compute = Callable[[Any], Sequence[Tensor]]
_ignores_place: dict[tuple[str, bool], bool] = {}  # by cache and precision


def group_size(rows: int) -> int:
    """How many samples of so many tokens a CPU computes together."""
    return min(MOST_AT_ONCE, math.ceil(ROWS_AT_ONCE / max(1, rows)))


class FeatureCache:
    """One SQLite file for each set of frozen layers. After any error, the features are computed again."""

    def __init__(self, config: CacheConfig, identity: str) -> None:
        folder = cache_root(config.dir) / "features"
        self.path = folder / f"features-{xxhash.xxh3_128_hexdigest(f'{FORMAT}{identity}'.encode())}.sqlite"
        self.limit = config.features
        self.has_room = True
        self.database: sqlite3.Connection | None = None
        with contextlib.suppress(OSError, sqlite3.Error):
            folder.mkdir(parents=True, exist_ok=True)
            self.path.touch()  # marks it as recently used
            database = sqlite3.connect(self.path, timeout=60, check_same_thread=False)  # the loader asks too
            # A write-ahead log maps a file, which gives SIGBUS if it is cut short. Rows have checksums.
            self.path.with_suffix(".sqlite-journal").touch()
            database.executescript(
                "PRAGMA page_size=32768; PRAGMA journal_mode=TRUNCATE; PRAGMA synchronous=OFF;"
                "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, rows INT, sum BLOB, data BLOB);"
            )
            self.database = database

    def rows(
        self,
        inputs: Any,
        compute: Compute,
        device: torch.device,
        at_once: int | None = 1,
    ) -> Tensor:
        """Each sample's [rows, width] features, concatenated. Missing ones are computed and stored.

        On a CPU they are computed `at_once` at a time, unless that is None.
        """
        is_mixed = torch.is_autocast_enabled(device.type)  # scoring runs in fp32, whatever training does
        if isinstance(inputs, LazyImages):
            keys = [_key(image_id, is_mixed) for image_id in inputs.ids.tolist()]
        else:
            keys = [xxhash.xxh3_128_digest(row.data, is_mixed) for row in np.ascontiguousarray(inputs)]
        places = {key: index for index, key in enumerate(keys)}
        found = {key: stored for key in places if (stored := self._read(key)) is not None}
        missing = [key for key in places if key not in found]
        if missing:
            with torch.no_grad():
                wanted = inputs[[places[key] for key in missing]]
                if at_once and device.type == "cpu":
                    computed = self._in_groups(np.asarray(wanted), compute, at_once)
                else:
                    computed = list(compute(wanted))
            on_host = torch.cat(computed).float().cpu()  # one device sync for them all
            found |= zip(missing, on_host.split([len(part) for part in computed]), strict=True)
        self._write({key: found[key] for key in missing})
        return to_device(torch.cat([found[key] for key in keys]), device)

    def holds(self, image_id: int, is_mixed: bool = False) -> bool:
        with contextlib.suppress(sqlite3.Error):
            query, key = "SELECT 1 FROM features WHERE key = ?", _key(image_id, is_mixed)
            return bool(self.database and self.database.execute(query, (key,)).fetchone())
        return False

    def close(self) -> None:
        if self.database:
            with contextlib.suppress(sqlite3.Error):
                self.database.execute("PRAGMA journal_mode=DELETE")
            self.database.close()
            self.database = None

    def _in_groups(self, inputs: np.ndarray, compute: Compute, size: int) -> list[Tensor]:
        """A sample's features depend on no other sample, so a resume is exact even if the cache is lost.

        Rounding follows the batch's shape, so every group is filled up to one size. Where it also follows the
        place in the batch, the samples go one at a time.
        """
        features: list[Tensor] = []
        if size > 1 and (key := (self.path.name, torch.is_autocast_enabled("cpu"))) not in _ignores_place:
            first, *copies = compute(inputs[[0] * size])
            _ignores_place[key] = all(map(first.equal, copies))
            features += [first] if _ignores_place[key] else []
        size = size if size > 1 and _ignores_place[key] else 1
        for start in range(len(features), len(inputs), size):
            rows = np.arange(start, min(start + size, len(inputs)))
            features += compute(inputs[np.resize(rows, size)])[: len(rows)]
        return features

    def _read(self, key: bytes) -> Tensor | None:
        with contextlib.suppress(sqlite3.Error):
            query = "SELECT rows, sum, data FROM features WHERE key = ?"
            row = self.database and self.database.execute(query, (key,)).fetchone()
            if row and xxhash.xxh3_64_digest(row[2]) == row[1]:
                return torch.frombuffer(bytearray(row[2]), dtype=torch.float32).view(row[0], -1)
        return None

    def _write(self, features: dict[bytes, Tensor]) -> None:
        if not (features and self.database and self.has_room):
            return
        try:
            # A full cache stops growing. Each epoch reads every sample, so eviction would leave no hits.
            self.has_room = self._make_room(sum(tensor.nbytes for tensor in features.values()))
            with self.database:
                for key, tensor in features.items() if self.has_room else ():
                    data = raw_bytes(tensor)
                    row = (key, len(tensor), xxhash.xxh3_64_digest(data), data)
                    self.database.execute("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", row)
        except (OSError, sqlite3.Error):
            self.has_room = False

    def _make_room(self, wanted: int) -> bool:
        """Drop the caches of other weights, the least recently used first."""
        files = {path: path.stat() for path in self.path.parent.glob("features-*.sqlite*")}
        used = sum(stat.st_size for stat in files.values())
        for path in sorted(files, key=lambda path: files[path].st_mtime):
            # A journal beside a file means that some run has it open.
            idle = path.suffix == ".sqlite" and not path.with_suffix(".sqlite-journal").exists()
            if used + wanted > self.limit and idle and path != self.path:
                path.unlink(missing_ok=True)
                used -= files[path].st_size
        return used + wanted <= self.limit


def _key(image_id: int, is_mixed: bool) -> bytes:
    return image_id.to_bytes(8, "little") + bytes([is_mixed])
