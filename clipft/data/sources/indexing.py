"""Indexes a table or a folder, and gathers the rows that name one image."""

import marshal
import os
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.sources.captions import note_label
from clipft.data.sources.splits import SplitMarks
from clipft.data.storage.index import IndexCache, IndexInfo, Record
from clipft.data.storage.part import IndexedPart, Part
from clipft.reporting import console

Scan = Callable[[IndexInfo, SplitMarks, Path], Iterator[Record]]
"""Marks each record that it yields. Pictures that a table holds itself are copied to the path."""

_AT_ONCE = 4096


def index_files(
    kind: str, path: str, data: DataConfig, cache: CacheConfig, scan: Scan, stamp: Callable[[IndexInfo], str]
) -> Part:
    """There is one index for each setting of the keys that affect it."""
    root = data.image_root and os.path.abspath(data.image_root)
    keys = [data.image_key, data.caption_key, data.label_key, root, data.separator, data.encoding]
    added = [data.multi_label, data.negative_key, data.caption_lines, not data.is_version_1]
    added += [data.group_key] if data.group_key else []
    indexes, name = IndexCache(cache), (kind, path, [*keys, *added] if any(added) else keys)
    images = indexes.images_path(name)

    def scan_with_progress(info: IndexInfo) -> Iterator[Record]:
        marks = SplitMarks()
        with console.progress(f"Indexing {os.path.basename(path)}", None) as advance:
            for record in scan(info, marks, images):
                advance()
                note_label(record, info)
                yield record
        if not data.is_version_1:
            marks.store(info)

    part = IndexedPart(indexes.get(name, stamp, scan_with_progress), path, images)
    part.reads_heic = not data.is_version_1
    return part


def grouped(rows: Iterable[tuple[str, tuple[Any, ...]]], scratch: Path) -> Iterator[list[tuple[Any, ...]]]:
    """Group plain tuples by name, in order of first appearance. They wait on disk, to keep RAM flat."""
    offsets, digests = array("Q", [0]), array("Q")
    with tempfile.TemporaryFile(dir=scratch) as spool:
        for row in rows:
            digests.append(xxhash.xxh3_64_intdigest(row[0].encode("utf-8", "surrogatepass")))
            offsets.append(offsets[-1] + spool.write(marshal.dumps(row)))
        _, first_rows, owners = np.unique(digests, return_index=True, return_inverse=True)
        owners = first_rows[owners]
        del digests, first_rows
        groups: dict[str, list[tuple[Any, ...]]] = {}  # more than one only if digests collide
        latest, order = None, np.argsort(owners, kind="stable")
        for block in (order[start : start + _AT_ONCE] for start in range(0, len(order), _AT_ONCE)):
            for number, owner in zip(block.tolist(), owners[block].tolist(), strict=True):
                if owner != latest:
                    yield from groups.values()
                    groups, latest = {}, owner
                spool.seek(offsets[number])
                name, value = marshal.loads(spool.read(offsets[number + 1] - offsets[number]))
                groups.setdefault(name, []).append(value)
        yield from groups.values()
