"""The rows of an `issues.csv`, as an audit or a run writes them and as a spreadsheet saves them."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from clipft.config.schema import DataConfig
from clipft.data.sources.cells import normalized_name, texts_in
from clipft.data.sources.tables.detect import detect_file
from clipft.data.sources.tables.rows import read_rows
from clipft.errors import DataError
from clipft.reporting.console import escape
from clipft.util.hashing import digest_of

COLUMNS = ("image", "kind", "score", "label", "suggestion", "other", "action", "digest")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_GUARDED = re.compile(r"""'(?='*[=+\-@])(.*)|="(.*)\"""", re.DOTALL)  # to keep it text in a spreadsheet
_DIGEST = re.compile(r"xxh3-([0-9a-f]{16})-(\d+)-[0-9a-f]{4}")  # see `digest_cell`


class Correction(NamedTuple):
    file: str
    place: str
    image: str
    action: str
    label: str  # the label or caption that `relabel` replaces
    suggestion: str
    digest: int  # 0 in a row that was added by hand, or that an earlier release wrote
    depth: int  # how many last steps of the name tell the picture from files with the same bytes

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}"

    def row(self) -> dict[str, str]:
        cells = {name: getattr(self, name) for name in ("image", "label", "suggestion", "action")}
        return cells | {"digest": digest_cell(self.digest, self.depth, self.image)}


def digest_cell(digest: int, depth: int, image: str) -> str:
    """The hash of the name voids it in a row that was copied or edited to mean another picture."""
    return f"xxh3-{digest:016x}-{depth}-{digest_of(image)[:4]}"


def write_rows(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {name: as_text(cell) if isinstance(cell, str) else cell for name, cell in row.items()}
            )


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula. An apostrophe keeps it text."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def read_corrections(path: str) -> Iterator[Correction]:
    if not os.path.isfile(path):
        raise DataError(
            f"data.corrections: {path} is not a file. Name the edited issues.csv, or null for none."
        )
    for row in read_rows(detect_file(path, DataConfig(), [])):
        where, cells = f"{path}, {row.place}", {normalized_name(name): row.cells[name] for name in row.cells}
        if row.problem or not {"image", "action"} <= cells.keys():
            raise DataError(f"{where}: {row.problem or 'corrections need the columns image and action'}.")
        image = spelt_name(_unguarded(str(cells["image"] or "").strip()))
        action, label, suggestion, digest = (
            _unguarded("".join(texts_in(cells.get(name))))
            for name in ("action", "label", "suggestion", "digest")
        )
        if (action := action.lower()) not in ("", "drop", "relabel"):
            raise DataError(f"{where}: '{action}' is not an action. Write drop or relabel, or nothing.")
        if action == "relabel" and not suggestion:
            raise DataError(f"{where}: relabel needs a suggestion. Write the right label or caption there.")
        if not (found := _DIGEST.fullmatch(digest)) and digest:
            raise DataError(f"{where}: '{digest}' is not a digest. Leave that column as it was, or empty it.")
        content = (int(found[1], 16), int(found[2])) if found else (0, 0)
        content = content if digest == digest_cell(*content, image) else (0, 0)
        yield Correction(path, row.place, image, action, label, suggestion, *content)


def _unguarded(cell: str) -> str:
    return (match[1] or match[2] or "") if (match := _GUARDED.fullmatch(cell)) else cell


def spelt_name(name: str) -> str:
    return unicodedata.normalize("NFC", escape(name)).replace("\\", "/")
