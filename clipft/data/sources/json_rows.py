"""The rows of JSON Lines and of a JSON document, within the limits on nesting and on a cell's size."""

import contextlib
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

import ijson
import numpy as np

from clipft.config.schema import DataConfig
from clipft.data.sample import MAX_CELL_BYTES, MAX_NESTING
from clipft.data.sources.cells import Row, names_an_image
from clipft.data.sources.splits import kind_of
from clipft.data.sources.text import file_encoding, text_lines
from clipft.errors import DataError, first_line
from clipft.util.units import format_bytes

_REMARKS = ("#", "//", "```")
_TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_NOT_A_NUMBER = re.compile(rb"NaN|-?Infinity")  # Python writes these, though JSON has none
# The second half of an emoji, alone. Its first half could lie before the start of a read.
_HALF_A_PAIR = re.compile(rb"\\u[dD][c-fC-F]..(?<=.{12})(?<!\\u[dD][89abAB].{8})(?<!\\.{6})", re.DOTALL)
_CUT_TOKEN = re.compile(r"([-NI][afinty]{0,7}|-I[finty]{0,7}|\\)\Z")


def json_rows(path: str, start: str, data: DataConfig, notes: list[str]) -> Iterator[Row]:
    """`start` is the beginning of the text."""
    if start.startswith("[") or (start and not _is_json_lines(path, data)):
        return _document_rows(path, start, data.is_version_1)
    return _json_lines(path, data, notes)


def _is_json_lines(path: str, data: DataConfig) -> bool:
    try:
        lines = filter(str.strip, text_lines(path, data.encoding, []))
        first = json.loads(next(lines, ""))
        if not isinstance(first, dict) or any(map(names_an_image, first)):
            return False
        if next(lines, None) is None and all(isinstance(value, dict | list) for value in first.values()):
            return data.is_version_1 and "images" not in first
        return not any(isinstance(image, dict) for image in _as_list(first.get("images")))
    except (DataError, ValueError, RecursionError):
        return not path.lower().endswith(".json")


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _json_lines(path: str, data: DataConfig, notes: list[str]) -> Iterator[Row]:
    for number, line in enumerate(text_lines(path, data.encoding, notes), 1):
        if line.strip(", \t\n") and not line.lstrip().startswith(_REMARKS):
            try:
                yield _row(f"line {number}", json.loads(line.rstrip().removesuffix(","), strict=False))
            except ValueError:
                yield _row(f"line {number}", None)
            except RecursionError:
                yield Row(f"line {number}", {}, f"it {_TOO_DEEP}")


def _row(place: str, value: object) -> Row:
    return Row(place, value) if isinstance(value, dict) else Row(place, {}, "it is not a JSON object")


def _document_rows(path: str, start: str, is_version_1: bool) -> Iterator[Row]:
    """A list of objects, COCO's captions, or an object that maps each image to its captions."""
    try:
        if start.startswith("["):
            values = _items(path, "item")
        elif not names_an_image([*start.split('"'), ""][1]) and any(
            True for _ in _items(path, "images.item")
        ):
            values = _coco_values(path, is_version_1)
        else:
            values = _mapping_values(path, is_version_1)
        for number, value in enumerate(values, 1):
            if isinstance(value, dict):  # ijson's own floats cannot be had together with large integers
                value = {
                    name: float(cell) if isinstance(cell, Decimal) else cell for name, cell in value.items()
                }
            yield _row(f"entry {number}", value)
    except (ijson.JSONError, UnicodeError) as error:
        raise DataError(
            f"{path} is not valid JSON: {first_line(error).rstrip('.')}. Mend it, and save it as UTF-8."
        ) from error


def _coco_values(path: str, is_version_1: bool) -> Iterator[object]:
    names, captioned = {}, set()
    splits: dict[str, dict[str, object]] = {}
    is_annotated = is_version_1 or any(True for _ in _items(path, "annotations.item"))
    for image in _items(path, "images.item"):
        if is_annotated and isinstance(image, dict) and "id" in image and "file_name" in image:
            names[key := str(image["id"])] = image["file_name"]
            splits |= {key: {"split": image["split"]}} if "split" in image and not is_version_1 else {}
        else:  # Karpathy's splits keep the sentences with the image
            yield image

    def row(key: str, caption: object) -> dict[str, object]:
        return {"file_name": names.get(key, f"image_id {key}"), "caption": caption} | splits.get(key, {})

    for annotation in _items(path, "annotations.item") if names else ():
        if not isinstance(annotation, dict):
            yield annotation
        elif "category_id" in annotation and "caption" not in annotation:
            raise DataError(f"{path} has annotations without a caption. Use COCO's captions_*.json file.")
        else:
            captioned.add(key := str(annotation.get("image_id")))
            yield row(key, annotation.get("caption"))
    yield from (row(key, "") for key in names if key not in captioned)


def _mapping_values(path: str, is_version_1: bool) -> Iterator[object]:
    with _as_utf8(path) as file:
        for name, value in ijson.kvitems(file, ""):
            if isinstance(value, list) and value and isinstance(value[0], dict):
                own = {"split": name} if kind_of(name) else {"image": name} if names_an_image(name) else {}
                yield from (own | row if isinstance(row, dict) and not is_version_1 else row for row in value)
            elif isinstance(value, dict):
                yield {"image": name, **value}
            else:
                yield {"image": name, "caption": value}


def _items(path: str, prefix: str) -> Iterator[Any]:
    with _as_utf8(path) as file:
        yield from ijson.items(file, prefix)


@contextlib.contextmanager
def _as_utf8(path: str) -> Iterator["_BoundedReader"]:
    with open(path, encoding=file_encoding(path)) as text:
        yield _BoundedReader(text, path)


class _BoundedReader:
    """Feeds ijson, which takes only UTF-8, and needs quadratic memory for depth and time for a long value."""

    def __init__(self, text: IO[str], path: str) -> None:
        self.text, self.path = text, path
        self.depth, self.is_in_string = 0, False
        self.unfinished = 0  # bytes of a value that has not ended yet

    def read(self, size: int) -> bytes:
        # ijson scans an unfinished value again after each read, so the reads double while it lasts.
        text = self.text.read(max(size, self.unfinished)) if size else ""
        for _ in range(len("-Infinity")):
            text += self.text.read(1) if _CUT_TOKEN.search(text[-10:]) and not text.endswith("\\") else ""
        if (len(text) - len(text.rstrip("\\"))) % 2:
            text += self.text.read(1)
        chunk = _HALF_A_PAIR.sub(rb"\\ufffd", text.encode()) if "\\u" in text else text.encode()
        pieces = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__").split(b'"')
        first = int(self.is_in_string)
        self._check(pieces, structure := b" ".join(pieces[first::2]))
        return _with_nulls(chunk, pieces, first) if _NOT_A_NUMBER.search(structure) else chunk

    def _check(self, pieces: list[bytes], structure: bytes) -> None:
        depths = self.depth + np.cumsum(_DEPTH_CHANGE[np.frombuffer(structure + b" ", np.uint8)])
        if depths.max() > MAX_NESTING:
            raise DataError(f"{self.path} {_TOO_DEEP}.")
        goes_on = len(pieces) == 1 and (self.is_in_string or b"," not in structure)
        if self.unfinished + (len(pieces[0]) if goes_on or self.is_in_string else 0) > MAX_CELL_BYTES:
            raise DataError(f"{self.path} has a value past the limit of {format_bytes(MAX_CELL_BYTES)}.")
        self.depth, self.is_in_string = int(depths[-1]), self.is_in_string ^ (len(pieces) % 2 == 0)
        tail = len(pieces[-1]) if self.is_in_string else 0
        self.unfinished = self.unfinished + len(pieces[0]) if goes_on else tail


def _with_nulls(chunk: bytes, pieces: list[bytes], first: int) -> bytes:
    """`pieces` are what lies between the quotes, and every second one from `first` is outside a string."""
    mended, start = [], 0
    for number, piece in enumerate(pieces):
        own = chunk[start : start + len(piece)]
        mended.append(_NOT_A_NUMBER.sub(b"null", own) if number % 2 == first else own)
        start += len(piece) + 1
    return b'"'.join(mended)
