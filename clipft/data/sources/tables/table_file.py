"""A table's format and encoding, and for delimited text its separator and its header."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from clipft.config.schema import DataConfig
from clipft.data.io_errors import reading
from clipft.data.sources.cells import (
    caption_stem,
    is_url,
    label_rank,
    names_an_image,
    normalized_name,
    texts_in,
)
from clipft.data.sources.choice import Reading, choose
from clipft.data.sources.layout import TableFile
from clipft.data.sources.splits import kind_of
from clipft.data.sources.storage import archives
from clipft.data.sources.tables import workbook
from clipft.data.sources.tables.columns import IMAGE_NAME
from clipft.data.sources.tables.delimited import Line, has_image, list_cells, split_lines
from clipft.data.sources.text import encoding_of, text_lines
from clipft.errors import DataError, did_you_mean

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_EXTENSIONS = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet", *_WORKBOOKS)
_UNREAD_FORMATS = {
    (b"version https://git-lfs",): "is a Git LFS pointer. Fetch the file with `git lfs pull`",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it first",
}
_SEPARATORS = "\t;|,"  # on a tie the earlier wins, because it is rarer in captions
_HEAD_LINES = 200


def is_table_name(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def detect_file(path: str, data: DataConfig, guesses: list[str]) -> TableFile:
    """The content decides the format, because extensions are often wrong."""
    with reading(path), archives.open_file(path) as raw:
        start = raw.read(4096)
    for marks, advice in _UNREAD_FORMATS.items():
        if start.startswith(marks):
            raise DataError(f"{path} {advice}.")
    if start.startswith((workbook.ZIP, workbook.OLE)):
        return _workbook(path, data)
    if start.startswith(b"PAR1"):
        return TableFile(path, "parquet")
    text = start.decode(json.detect_encoding(start), "replace").lstrip()
    extension = os.path.splitext(path)[1].lower()
    if text.count("\0") > 2 + len(text) // 500:  # a database may leave a stray zero byte in a caption
        raise DataError(f"{path} is not a table: CSV, TSV, a workbook, JSON Lines, JSON, XML or Parquet.")
    if extension == ".xml" or text.startswith("<?xml"):
        return TableFile(path, "xml")
    is_json = extension in (".json", ".jsonl", ".ndjson") or text.startswith(('{"', "[{"))
    if is_json and (text.startswith("[") or not _is_json_lines(path, data)):
        return TableFile(path, "json")
    encoding = data.encoding or encoding_of(path, guesses)
    file = TableFile(path, "json lines" if is_json else "delimited", encoding)
    return file if is_json else _delimited(file, data)


def _is_json_lines(path: str, data: DataConfig) -> bool:
    try:
        lines = filter(str.strip, text_lines(path, data.encoding, []))
        first = json.loads(next(lines, ""))
        if not isinstance(first, dict) or any(map(names_an_image, first)):
            return False
        if next(lines, None) is None and all(isinstance(value, dict | list) for value in first.values()):
            return False
        images = first.get("images")
        return not (isinstance(images, list) and any(isinstance(each, dict) for each in images))
    except (DataError, ValueError, RecursionError):
        return not path.lower().endswith(".json")


def _delimited(file: TableFile, data: DataConfig) -> TableFile:
    head = list(itertools.islice(enumerate(text_lines(file.path, file.encoding, []), 1), _HEAD_LINES))
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0][1], re.IGNORECASE) if head else None
    head = head[1:] if declared else head
    stated = "\t" if data.separator in ("tab", "\\t") else data.separator
    if stated and (len(stated) > 1 or stated in '"\r\n'):
        raise DataError(f"data.separator={stated} is not a separator. Give one character, or `tab`.")
    candidates = [
        replace(file, separator=each, names_images=any(has_image(text, each) for _, text in head))
        for each in stated or (declared[1] if declared else _SEPARATORS)
    ]
    file = max(candidates, key=lambda each: _fit(each, head, data))
    if not (stated or declared) and _is_list(head, file):
        file = replace(file, format="list", separator="")
    if not (rows := list(split_lines(head, file))):
        raise DataError(f"{file.path} has no rows that name an image and its caption.")
    header_line, names = _header(rows, data)
    if len(names) < 2:
        raise DataError(
            f"{file.path} has one column, and a table needs an image and a caption. "
            "If it has more, name what stands between them with data.separator."
        )
    ends_in_caption = (
        bool(caption_stem(names[-1]))
        or normalized_name(names[-1]) in map(normalized_name, data.caption_key)
        or (len(names) == 2 and any(names_an_image(cells[0]) for _, cells in rows))
    )
    return replace(file, header_line=header_line, columns=tuple(names), ends_in_caption=ends_in_caption)


def _is_list(head: Sequence[Line], file: TableFile) -> bool:
    """Lines like `images/1.jpg 3`, in which only a space follows the picture."""
    rows = [cells for _, cells in split_lines(head, file)]
    lists = [list_cells(text) for _, text in head if text.strip()]
    is_one_column = all(len(cells) < 2 for cells in rows)
    named = sum(len(cells) > 1 and (names_an_image(cells[0]) or is_one_column) for cells in lists)
    return not file.names_images and 2 * named > len(lists) and not _fit(file, head, DataConfig())[0]


def _workbook(path: str, data: DataConfig) -> TableFile:
    found: dict[str, tuple[TableFile, bool]] = {}
    names = []
    for name, own in workbook.sheets(path):
        names.append(name)
        rows = list(itertools.islice(own, _HEAD_LINES))
        line, columns = _header(rows, data) if rows else (0, [])
        below = [cells for number, cells in rows if number > line]
        pictures = sum(any(names_an_image(cell) or is_url(cell) for cell in cells) for cells in below)
        is_known = any(_is_image_column(each, data) for each in columns)
        if len(columns) > 1 and below:
            file = TableFile(path, "workbook", header_line=line, columns=tuple(columns), sheet=name)
            found[name] = replace(file, marks_formulas=True), is_known or 2 * pictures > len(below)
    chosen = [file for file, names_pictures in found.values() if names_pictures]
    chosen = chosen or [file for file, _ in found.values()]
    if data.sheet:
        if not (alike := [name for name in names if normalized_name(name) == normalized_name(data.sheet)]):
            raise DataError(
                f"data.sheet={data.sheet} is not a sheet of {path}.{did_you_mean(data.sheet, names)}\n"
                f"Its sheets are: {', '.join(names)}."
            )
        chosen = [
            found[name][0] for name in ([data.sheet] if data.sheet in alike else alike) if name in found
        ]
    if not chosen:
        raise DataError(f"{path} has no rows that name an image and its caption.")
    if len(chosen) > 1 and all(kind_of(file.sheet) for file in chosen):
        spellings = {normalized_name(name): name for name in chosen[0].columns}
        others = [
            replace(file, columns=tuple(spellings.get(normalized_name(name), name) for name in file.columns))
            for file in chosen[1:]
        ]
        return replace(chosen[0], more_sheets=tuple(others))
    return choose(
        "sheet", [Reading(file, repr(file.sheet), {"data.sheet": file.sheet}) for file in chosen], path
    )


def _is_known(name: str, data: DataConfig) -> bool:
    if len(name) > 60 or not (plain := normalized_name(name)):
        return False
    is_stated = plain in map(normalized_name, (data.image_key or "", *data.label_key, *data.caption_key))
    return (
        is_stated or bool(IMAGE_NAME.fullmatch(plain) or caption_stem(name)) or label_rank(name) is not None
    )


def _is_image_column(name: str, data: DataConfig) -> bool:
    plain = normalized_name(name)
    return (
        plain == normalized_name(data.image_key)
        if data.image_key
        else plain != "name" and bool(IMAGE_NAME.fullmatch(plain))
    )


def _fit(file: TableFile, head: Sequence[Line], data: DataConfig) -> tuple[bool, int, int]:
    """Prefers known column names, then image names in cells of their own, then rows of equal width."""
    rows = [cells for _, cells in split_lines(head, file) if len(cells) > 1]
    has_header = any(sum(_is_known(cell, data) for cell in cells) > 1 for cells in rows)
    commonest_width = max(Counter(map(len, rows)).values(), default=0)
    return has_header, sum(any(map(names_an_image, cells)) for cells in rows), commonest_width


def _header(rows: Sequence[tuple[int, list[str]]], data: DataConfig) -> tuple[int, list[str]]:
    """The line of the column names, and the names. Without any, the columns are numbered from 1."""
    has_images = [len(cells) > 1 and any(map(names_an_image, cells)) for _, cells in rows]
    first = has_images.index(True) if any(has_images) else None
    above = [row for row in rows[: 10 if first is None else first] if len(texts_in(row[1])) > 1]
    known = {at: len({normalized_name(c) for c in cells if _is_known(c, data)}) for at, cells in above}
    if any(known.values()):
        # An upper tier of merged cells repeats its words.
        line, cells = max(above, key=lambda row: (known[row[0]], len(row[1]), len(set(row[1])), -row[0]))
    elif above and not (first is None and any(map(is_url, above[0][1]))):
        line, cells = above[0 if first is None else -1]
    else:
        narrowest = min((len(cells) for _, cells in rows[first or 0 :] if len(cells) > 1), default=1)
        line, cells = rows[first or 0][0] - 1, [""] * narrowest
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        name = cell.strip().lstrip("# ") or str(number)
        names.append(f"{name} {number}" if name in names else name)
    return line, names
