"""CSV and TSV. `csv` splits each row, and is kept from letting a stray quote swallow the rows below."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from clipft.data.images import IMAGE_EXTENSIONS
from clipft.data.sample import MAX_TEXT_BYTES
from clipft.data.sources.cells import Row, names_an_image
from clipft.data.sources.layout import TableFile
from clipft.data.sources.text import text_lines

_MAX_CELL_LINES = 1000
_UNCLEAR_QUOTES = 'its quotes can be read in more than one way; inside a quoted cell, write " as ""'
_PATH_FIRST = re.compile(rf"(.+?\.(?:{'|'.join(IMAGE_EXTENSIONS)})(?:#\d+)?)(?:\s+(.*))?", re.IGNORECASE)

Line = tuple[int, str]


def delimited_rows(file: TableFile) -> Iterator[Row]:
    names, separator = list(file.columns), file.separator or " "
    lines = itertools.islice(enumerate(text_lines(file.path, file.encoding, []), 1), file.header_line, None)
    for number, cells in split_lines(lines, file):
        place = f"line {number}"
        if not cells:
            yield Row(place, {}, _UNCLEAR_QUOTES)
        elif len(cells) > len(names) and not file.ends_in_caption:
            fix = f"put the cell that holds {separator!r} in double quotes"
            yield Row(place, {}, f"it has {len(cells)} cells for {len(names)} columns; {fix}")
        elif [cell.strip() for cell in cells] != names:  # joined files repeat the header
            cells[len(names) - 1 :] = [separator.join(cells[len(names) - 1 :])]
            yield Row(place, dict(itertools.zip_longest(names, cells, fillvalue="")))


def split_lines(lines: Iterable[Line], file: TableFile) -> Iterator[tuple[int, list[str]]]:
    """Rows that are not blank, without their empty last cells. One whose quotes are unclear has none."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_TEXT_BYTES))
    lines = iter(lines)
    while line := next(lines, None):
        number, text = line
        cells = list_cells(text) if file.format == "list" else None
        if cells is None and '"' in text and not (cells := _first_row([text], file)[0]):
            lines, ahead = itertools.tee(lines)
            cells, used = _first_row(_up_to_the_next_row(itertools.chain([line], ahead), file), file)
            del ahead  # or `tee` would keep every later line for it
            for _ in range(used - 1):
                next(lines)
            cells = cells or _first_row([text.rstrip().replace('\\"', '""')], file)[0]
            if not cells and file.columns and _has_quoted_cell(text, file.separator):
                yield number, []
                continue
        cells = cells or text.rstrip("\n").split(file.separator or None)
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


def list_cells(line: str) -> list[str]:
    """A picture's path, which may hold spaces, and after it some numbers or one text."""
    match = _PATH_FIRST.fullmatch(line.strip())
    first, rest = match.groups("") if match else [*line.strip().split(None, 1), "", ""][:2]
    return [first, *rest.split()] if re.fullmatch(r"[-\d.\s]*", rest) else [first, rest]


def has_image(text: str, separator: str) -> bool:
    cells = text.split(separator)
    return len(cells) > 1 and any(names_an_image(_unquoted(cell.strip())) for cell in cells)


def _unquoted(cell: str) -> str:
    """A quote that only closes ends a cell of several lines, which may list pictures."""
    return cell.strip('"') if cell.startswith('"') else cell


def _up_to_the_next_row(lines: Iterator[Line], file: TableFile) -> Iterator[str]:
    rows = 0
    for _, text in itertools.islice(lines, _MAX_CELL_LINES + 1):
        is_wide = text.count(file.separator) + 1 >= (len(file.columns) or 2)
        rows += has_image(text, file.separator) if file.names_images else is_wide
        if rows > 1:
            return
        yield text


def _first_row(lines: Iterable[str], file: TableFile) -> tuple[list[str], int]:
    """Its cells and how many lines it takes. No cells, if it is not valid CSV or is too wide."""
    reader = csv.reader(lines, delimiter=file.separator, strict=True, skipinitialspace=True)
    with contextlib.suppress(csv.Error):
        cells = next(reader)
        if not (file.columns and any(cell.strip() for cell in cells[len(file.columns) :])):
            return cells, reader.line_num
    return [], 0


def _has_quoted_cell(text: str, separator: str) -> bool:
    """Whether a cell starts with a quote, and it or a later cell ends with another."""
    gap = re.escape(separator)
    opening = re.search(rf'(^|{gap}) *+"', text)
    return bool(opening and re.search(rf'" *+({gap}|$)', text[opening.end() :]))
