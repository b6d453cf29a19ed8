"""Ask a feature cache which image files it holds. Data workers do so, so this imports no torch or numpy."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CachedImages:
    path: Path
    is_mixed: bool  # features from 16-bit arithmetic are kept apart from those from fp32

    def key(self, image_id: int) -> bytes:
        return image_id.to_bytes(8, "little") + bytes([self.is_mixed])

    @contextlib.contextmanager
    def lookup(self) -> Iterator[Callable[[int], bool]]:
        """Yields a test for an image id. A cache that cannot be read holds nothing."""
        database = None

        def holds(image_id: int) -> bool:
            with contextlib.suppress(sqlite3.Error):
                query = "SELECT 1 FROM features WHERE key = ?"
                return bool(database and database.execute(query, (self.key(image_id),)).fetchone())
            return False

        with contextlib.suppress(sqlite3.Error):
            database = sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=ro", uri=True)
        try:
            yield holds
        finally:
            if database:
                database.close()
