"""Which of the tables in and above a folder hold the captions of its images."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Sequence

import numpy as np

from clipft.config.schema import DataConfig
from clipft.data.images import IMAGE_EXTENSIONS
from clipft.data.io_errors import reading
from clipft.data.sources.rows import is_table_name
from clipft.data.sources.table import Table
from clipft.data.storage.index import Findings
from clipft.errors import AmbiguousData, DataError, first_line
from clipft.util.units import MIB

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # Hugging Face's
_TABLE_FOLDERS = ("annotations", "captions", "metadata", "labels")
_LEVELS_ABOVE, _MOST_ABOVE, _MOST_NAMED = 2, 50, 3
# Files of these kinds are tables only now and then.
_SELDOM_TABLES = (".json", ".txt", ".token", ".xml", ".manifest")
_AN_IMAGE = re.compile(rf"\.({'|'.join(IMAGE_EXTENSIONS)})\b".encode(), re.IGNORECASE)


def may_be_table(name: str) -> bool:
    return (is_table_name(name) or name.lower().endswith(_SELDOM_TABLES)) and name != "skipped.jsonl"


def tables_above(start: str) -> list[str]:
    root, found = start, list[str]()
    for _ in range(_LEVELS_ABOVE):
        root = os.path.dirname(root)
        found += _tables_in(root)
        beside = (os.path.join(root, name) for name in _TABLE_FOLDERS)
        found += (
            path
            for folder in beside
            if not f"{start}/".startswith(f"{folder}/")
            for path in _tables_in(folder)
        )
    return found


def _tables_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        paths = [each.path for each in entries if may_be_table(each.name) and each.name[0] != "."]
        # A table is far likelier among these, and no more than so many files are opened.
        paths.sort(key=lambda path: (path.lower().endswith(_SELDOM_TABLES), path))
        return list(filter(os.path.isfile, paths[:_MOST_ABOVE]))
    return []


def is_inside(root: str) -> Callable[[str], bool]:
    starts = os.path.join(root, ""), os.path.join(os.path.realpath(root), "")
    real = functools.lru_cache(1024)(lambda folder: os.path.realpath(folder.replace("\0", "")))
    return lambda path: path.startswith(starts) or (real(os.path.dirname(path)) + os.sep).startswith(starts)


def caption_tables(root: str, inside: Sequence[str], data: DataConfig, findings: Findings) -> list[Table]:
    """Those of the best kind. Metadata goes before a named caption column, and that before a guess."""
    ranked: list[tuple[int, Table]] = []
    unused: list[str] = []
    for path in filter(_mentions_an_image, (*inside, *tables_above(root))):
        is_own, is_covering = path.startswith(os.path.join(root, "")), False
        is_metadata = os.path.basename(path) in METADATA_NAMES
        try:
            table = Table(path, data, root)
            with contextlib.closing(table.image_paths()) as paths:
                is_covering = (is_own and is_metadata) or any(map(is_inside(root), paths))
            if is_covering:
                ranked.append((0 if is_metadata else 1 + table.columns.is_guess, table))
            elif is_own:
                unused.append(f"{path} is not used: it names none of these images.")
        except DataError as error:
            if (is_own and is_metadata) or (isinstance(error, AmbiguousData) and (is_own or is_covering)):
                raise
            if is_own or is_covering or isinstance(error, AmbiguousData):
                unused.append(f"{os.path.basename(path)} is not used. {first_line(error)}")
    best = min((rank for rank, _ in ranked), default=0)
    unused += [
        f"{table.path} is not used, since another table has the captions." for n, table in ranked if n > best
    ]
    for text in unused[:_MOST_NAMED]:
        (findings.state if ranked else findings.note)(text)
    return [table for rank, table in ranked if rank == best]


def rivals_among(tables: Sequence[Table]) -> list[Table]:
    """The tables that mostly name the same images as others. The rest complete each other."""
    if len(tables) < 2:
        return []
    named = [np.unique(np.fromiter(map(hash, table.image_paths()), np.int64)) for table in tables]
    images, counts = np.unique(np.concatenate(named), return_counts=True)
    shared = [counts[images.searchsorted(own)] > 1 for own in named]
    if not any(2 * each.sum() > len(each) for each in shared):
        return []
    return [table for table, each in zip(tables, shared, strict=True) if each.any()]


def _mentions_an_image(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    if not path.lower().endswith(_SELDOM_TABLES):
        return True
    with contextlib.suppress(DataError), reading(path), open(path, "rb") as file:
        start = file.read(MIB).replace(b"\0", b"")
        return bool(_AN_IMAGE.search(start) or re.search(rb'"(caption|label)s?"\s*:', start))
    return False
