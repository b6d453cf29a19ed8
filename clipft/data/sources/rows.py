"""The rows of a table, one at a time, whatever its format."""

import itertools
import json
import os
from collections.abc import Generator, Iterator
from typing import Any
from xml.etree import ElementTree

from clipft.config.schema import DataConfig
from clipft.data.io_errors import reading
from clipft.data.sample import MAX_NESTING
from clipft.data.sources.cells import Row
from clipft.data.sources.delimited import delimited_rows
from clipft.data.sources.json_rows import json_rows
from clipft.data.sources.text import unicode_encoding
from clipft.data.storage.index import Findings
from clipft.errors import DataError, first_line, require

TABLE_EXTENSIONS = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx", ".xls", ".ods")
_UNREAD_FORMATS = {
    (b"PK\3\4", b"\xd0\xcf\x11\xe0"): "is a workbook or a zip file. Save the sheet as CSV, or unpack it",
    (b"version https://git-lfs",): "is a Git LFS pointer. Fetch the file with `git lfs pull`",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it first",
}
_PARQUET_BATCH_ROWS = 256  # few, because a row may hold a whole image


def is_table_name(name: str) -> bool:
    return name.lower().endswith(TABLE_EXTENSIONS)


def read_rows(path: str, data: DataConfig, findings: Findings) -> Generator[Row, None, None]:
    with reading(path):
        yield from _rows_by_format(path, data, findings)


def _rows_by_format(path: str, data: DataConfig, findings: Findings) -> Iterator[Row]:
    """The content decides the format, because extensions are often wrong."""
    with open(path, "rb") as file:
        start = file.read(4096)
    for marks, advice in _UNREAD_FORMATS.items():
        if start.startswith(marks):
            raise DataError(f"{path} {advice}.")
    if start.startswith(b"PAR1"):
        return _parquet_rows(path)
    text = start.decode(unicode_encoding(start), "replace").lstrip()
    if text.count("\0") > 2 + len(text) // 500:  # a database may leave a stray zero byte in a caption
        raise DataError(f"{path} is not a table. clipft reads CSV, TSV, JSON Lines, JSON, XML and Parquet.")
    extension = os.path.splitext(path)[1].lower()
    if extension == ".xml" or text.startswith("<?xml"):
        return _xml_rows(path)
    if extension not in (".json", ".jsonl", ".ndjson") and not text.startswith(('{"', "[{")):
        return delimited_rows(path, data, findings)
    return json_rows(path, text, data, findings.notes)


def _xml_rows(path: str) -> Iterator[Row]:
    """Each `<image>` element, as CVAT writes them, with its tags and their attributes."""
    around: list[ElementTree.Element] = []
    try:
        for event, element in ElementTree.iterparse(path, ("start", "end")):
            if event == "start":
                around.append(element)
                if len(around) > MAX_NESTING:
                    raise DataError(f"{path} is nested deeper than the limit of {MAX_NESTING} levels.")
            elif around.pop().tag == "image" and around:
                cells: dict[str, Any] = {"label": [tag.get("label") for tag in element.iterfind("tag")]}
                cells |= {each.get("name", ""): each.text for each in element.iterfind("tag/attribute")}
                yield Row(f"image {element.get('id')}", cells | {"image": element.get("name")})
                del around[-1][:]
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise DataError(f"{path} is not valid XML: {first_line(error)}.") from error


def _parquet_rows(path: str) -> Iterator[Row]:
    arrow = require("pyarrow", "parquet", "A Parquet table")
    parquet = require("pyarrow.parquet", "parquet", "A Parquet table")
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            class_names = _class_names(file.schema_arrow.metadata or {})
            batches = file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
            for number, cells in enumerate(itertools.chain.from_iterable(b.to_pylist() for b in batches), 1):
                for column, names in class_names.items():
                    if isinstance(cells.get(column), int):
                        cells[column] = names.get(cells[column])
                yield Row(f"row {number}", cells)
    except (arrow.ArrowException, UnicodeError, OverflowError) as error:
        raise DataError(f"{path} is not a readable Parquet file: {first_line(error)}") from error


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Hugging Face stores a class as a number, and the names in the file's metadata."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: dict(enumerate(kind["names"])) for name, kind in features.items() if "names" in kind}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}
