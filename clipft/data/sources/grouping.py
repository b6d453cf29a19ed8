"""Brings together the rows that name one image, with the rows on disk."""

import json
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash


def grouped(rows: Iterable[tuple[str, Any]], scratch: Path) -> Iterator[list[Any]]:
    """The JSON values that share each name, in the order of the names' first rows."""
    offsets, digests = array("Q", [0]), array("Q")
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for name, value in rows:
            digests.append(xxhash.xxh3_64_intdigest(name.encode("utf-8", "surrogatepass")))
            offsets.append(offsets[-1] + spool.write(json.dumps([name, value]).encode()))
        _, first_rows, owners = np.unique(digests, return_index=True, return_inverse=True)
        owners = first_rows[owners]
        del digests, first_rows
        groups: dict[str, list[Any]] = {}  # more than one only where digests collide
        latest = None
        for row in np.argsort(owners, kind="stable"):
            if owners[row] != latest:
                yield from groups.values()
                groups, latest = {}, owners[row]
            spool.seek(offsets[row])
            name, value = json.loads(spool.read(offsets[row + 1] - offsets[row]))
            groups.setdefault(name, []).append(value)
        yield from groups.values()
