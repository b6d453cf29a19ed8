"""The rows of a table, one at a time, whatever its format."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import ijson

from clipft.config.schema import DataConfig
from clipft.data.io_errors import reading
from clipft.data.sources.columns import Row, names_an_image
from clipft.data.sources.delimited import delimited_rows
from clipft.data.sources.text import file_encoding, text_lines, unicode_encoding
from clipft.errors import DataError, first_line, require

TABLE_EXTENSIONS = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx", ".xls", ".ods")
_UNREAD_FORMATS = {
    (b"PK\3\4", b"\xd0\xcf\x11\xe0"): "is a workbook or a zip file. Save the sheet as CSV, or unpack it",
    (b"version https://git-lfs",): "is a Git LFS pointer. Fetch the file with `git lfs pull`",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it first",
}
_REMARKS = ("#", "//", "```")
_PARQUET_BATCH_ROWS = 256  # few, because a row may hold a whole image


def is_table_name(name: str) -> bool:
    return name.lower().endswith(TABLE_EXTENSIONS)


def read_rows(path: str, data: DataConfig, notes: list[str]) -> Iterator[Row]:
    """A guess at the encoding is added to `notes`."""
    with reading(path):
        yield from _rows_by_format(path, data, notes)


def _rows_by_format(path: str, data: DataConfig, notes: list[str]) -> Iterator[Row]:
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
        raise DataError(f"{path} is not a table. clipft reads CSV, TSV, JSON Lines, JSON and Parquet.")
    extension = os.path.splitext(path)[1].lower()
    if extension not in (".json", ".jsonl", ".ndjson") and not text.startswith(('{"', "[{")):
        return delimited_rows(path, data, notes)
    if text.startswith("[") or (text and not _is_json_lines(path, data)):
        return _document_rows(path, is_list=text.startswith("["))
    return _json_lines(path, data, notes)


def _is_json_lines(path: str, data: DataConfig) -> bool:
    try:
        first = json.loads(next(filter(str.strip, text_lines(path, data.encoding, [])), ""))
        if isinstance(first, dict) and not any(map(names_an_image, first)):
            return not isinstance(first.get("images"), list)
        return False
    except (DataError, ValueError, RecursionError):
        return not path.lower().endswith(".json")


def _json_lines(path: str, data: DataConfig, notes: list[str]) -> Iterator[Row]:
    for number, line in enumerate(text_lines(path, data.encoding, notes), 1):
        if line.strip(", \t\n") and not line.lstrip().startswith(_REMARKS):
            try:
                value = json.loads(line.rstrip().removesuffix(","), strict=False)
            except (ValueError, RecursionError):
                value = None
            yield _row(f"line {number}", value)


def _row(place: str, value: object) -> Row:
    return Row(place, value) if isinstance(value, dict) else Row(place, {}, "it is not a JSON object")


def _document_rows(path: str, is_list: bool) -> Iterator[Row]:
    """A list of objects, COCO's captions, or an object that maps each image to its captions."""
    try:
        if is_list:
            values = _items(path, "item")
        elif next(_items(path, "images.item"), None) is not None:
            values = _coco_values(path)
        else:
            values = _mapping_values(path)
        for number, value in enumerate(values, 1):
            yield _row(f"entry {number}", value)
    except (ijson.JSONError, UnicodeError) as error:
        raise DataError(
            f"{path} is not valid JSON: {first_line(error).rstrip('.')}. Mend it, and save it as UTF-8."
        ) from error


def _coco_values(path: str) -> Iterator[object]:
    names, captioned = {}, set()
    for image in _items(path, "images.item"):
        if isinstance(image, dict) and "id" in image and "file_name" in image:
            names[str(image["id"])] = image["file_name"]
        else:  # Karpathy's splits keep the sentences with the image
            yield image
    for annotation in _items(path, "annotations.item") if names else ():
        if not isinstance(annotation, dict) or ("category_id" in annotation and "caption" not in annotation):
            raise DataError(f"{path} has annotations without a caption. Use COCO's captions_*.json file.")
        image_id = str(annotation.get("image_id"))
        captioned.add(image_id)
        yield {"file_name": names.get(image_id, f"image_id {image_id}"), "caption": annotation.get("caption")}
    yield from ({"file_name": name, "caption": ""} for key, name in names.items() if key not in captioned)


def _mapping_values(path: str) -> Iterator[object]:
    with _as_utf8(path) as file:
        for name, value in ijson.kvitems(file, "", use_float=True):
            if isinstance(value, list) and value and isinstance(value[0], dict):
                yield from value
            elif isinstance(value, dict):
                yield {"image": name, **value}
            else:
                yield {"image": name, "caption": value}


def _items(path: str, prefix: str) -> Iterator[Any]:
    with _as_utf8(path) as file:
        yield from ijson.items(file, prefix, use_float=True)


@contextlib.contextmanager
def _as_utf8(path: str) -> Iterator[Any]:
    """A reader for ijson, which takes only UTF-8 with no byte order mark."""
    with open(path, encoding=file_encoding(path)) as text:
        yield SimpleNamespace(read=lambda size: text.read(size // 4).encode())  # a character is up to 4 bytes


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
    except arrow.ArrowException as error:
        raise DataError(f"{path} is not a readable Parquet file: {first_line(error)}") from error


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Hugging Face stores a class as a number, and the names in the file's metadata."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: dict(enumerate(kind["names"])) for name, kind in features.items() if "names" in kind}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}
