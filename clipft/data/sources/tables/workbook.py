"""The sheets of .xlsx, .xls and .ods files, as the text that each cell shows. An error is none."""

import contextlib
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import ROUND_HALF_UP, Decimal
from typing import IO, Any
from xml.etree import ElementTree

from clipft.data.sources.cells import UNCALCULATED, Row, names_an_image
from clipft.data.sources.layout import TableFile
from clipft.data.sources.storage import archives
from clipft.errors import DataError, first_line
from clipft.util.units import MIB

ZIP, OLE = b"PK\3\4", b"\xd0\xcf\x11\xe0"  # how the files begin
_MOST_COLUMNS = 16_384
_LITERAL = r'(?:"[^"]*"|\\.|[$€£¥ ()-])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*)(0+)(?:\.(0+))?(%?)({_LITERAL})")
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_VALUE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value"
_STYLE_NAME = "{urn:oasis:names:tc:opendocument:xmlns:style:1.0}name"
_KIND = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"

Cells = tuple[int, list[str]]  # with the row's number
_Merge = tuple[int, int, int]  # that begins in a row: its first column from 0, its width and its height
_Rows = Iterator[tuple[int, list[str], list[_Merge]]]


def workbook_rows(file: TableFile) -> Iterator[Row]:
    """Several sheets are the splits of one table."""
    for sheet in (file, *file.more_sheets):
        rows = (
            row for name, own in sheets(file.path, file.marks_formulas) if name == sheet.sheet for row in own
        )
        for number, cells in rows:
            named = dict(zip(sheet.columns, itertools.chain(cells, itertools.repeat("")), strict=False))
            if number > sheet.header_line and not _is_header(named, number == sheet.header_line + 1):
                marks = {"split": sheet.sheet} if file.more_sheets else {}
                yield Row(f"sheet {sheet.sheet}, row {number}", marks | named)


def _is_header(cells: dict[str, str], is_next: bool) -> bool:
    """The header again, or its lower tier. A column with no name has a number, which a cell may equal."""
    same = [name for name, cell in cells.items() if cell.strip() == name]
    words = sum(not name.isdigit() for name in same)
    is_likely = words > 1 or (words == 1 and (is_next or len(same) == len(cells)))
    return is_likely and not any(map(names_an_image, cells.values()))


def sheets(path: str, marks_formulas: bool = True) -> Iterator[tuple[str, Iterator[Cells]]]:
    """Each visible sheet's name, and its rows that are not blank. Read those before the next sheet."""
    with _explained(path), archives.open_file(path) as file:
        for name, rows in _sheets_in(file, path, marks_formulas):
            yield name, _unmerged(rows, path)


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # the libraries raise whatever a damaged file makes them meet
        raise DataError(
            f"{path} is not a readable workbook: {first_line(error)}. Save it again, with no password."
        ) from None


def _sheets_in(file: IO[bytes], path: str, marks_formulas: bool) -> Iterator[tuple[str, _Rows]]:
    if file.read(4) == OLE:
        return _xls_sheets(OLE + file.read())
    archive = zipfile.ZipFile(file)
    archives.refuse_expansion(path, sum(info.file_size for info in archive.infolist()))
    if "content.xml" in archive.namelist():
        return _ods_sheets(archive.open("content.xml"))
    if "[Content_Types].xml" not in archive.namelist():
        raise DataError(f"{path} is a zip file. End its name in .zip, and use data=folder.")
    head = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/workbook.xml"))
    if b"purl.oclc.org/ooxml" in head:
        raise DataError(f"{path} is in Strict Open XML, which is not read. Save it as an Excel Workbook.")
    # A program that cannot calculate saves no result, or else 0 and a request to calculate.
    stand_ins = (None, "", "0") if re.search(rb'fullCalcOnLoad="(1|true)"', head) else (None, "")
    return _xlsx_sheets(file, stand_ins if marks_formulas else ())


def _unmerged(rows: _Rows, path: str) -> Iterator[Cells]:
    """Each part of a merged cell gets its text, unless it is a title that stands alone in its row."""
    covering: list[tuple[int, range, str]] = []  # the last row, the columns and the text
    with _explained(path):
        for number, cells, merges in rows:
            if not (filled := sum(bool(cell.strip()) for cell in cells)):
                continue
            covering = [merge for merge in covering if merge[0] >= number]
            for first, width, height in merges if filled > 1 or covering else ():
                columns = range(first, min(first + width, _MOST_COLUMNS))
                covering.append((number + height - 1, columns, "".join(cells[first : first + 1])))
            for _, columns, text in covering:
                cells += [""] * (columns.stop - len(cells))
                cells[columns.start : columns.stop] = [text] * len(columns)
            while cells and not cells[-1].strip():
                cells.pop()
            yield number, cells


def _shown(value: object, number_format: str) -> str:
    """Of the number formats, those with fixed digits. Any other number is written in full."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return "" if value is None else str(value).replace("_x000D_", "")  # Excel's carriage return
    plain = str(int(value)) if value == int(value) else f"{value:.15g}"
    first = re.sub(r'("[^"]*"|\\.)|[_*].|\[[^]]*]', r"\1", number_format.partition(";")[0])  # no padding
    if not (match := _NUMBER_FORMAT.fullmatch(first)) or abs(value) > 1e15:
        return plain
    before, optional, digits, decimals, percent, after = match.groups("")
    number = Decimal(plain) * (100 if percent else 1)
    number = abs(number.quantize(Decimal(1).scaleb(-len(decimals)), ROUND_HALF_UP))
    width = len(digits) + (len(decimals) + 1 if decimals else 0)
    text = f"{number:0{width}{',' if ',' in optional else ''}f}"
    before, after = (re.sub(r'"|\\(.)', r"\1", literal) for literal in (before, after))
    return f"{'-' if value < 0 else ''}{before}{text}{percent}{after}"


def _xlsx_sheets(file: IO[bytes], stand_ins: tuple[str | None, ...]) -> Iterator[tuple[str, _Rows]]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # of the features that it would lose in saving
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    yield from ((sheet.title, _xlsx_rows(sheet, stand_ins)) for sheet in visible)


def _xlsx_rows(sheet: Any, stand_ins: tuple[str | None, ...]) -> _Rows:
    """Through openpyxl's parser, since its sheets pad a row up to its last cell, and hide formulas."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.utils import range_boundaries
    from openpyxl.worksheet._reader import FORMULA_TAG, ROW_TAG, VALUE_TAG, WorkSheetParser, iterparse

    def shown(cell: Any, element: ElementTree.Element) -> str:
        is_formula = element.find(FORMULA_TAG) is not None and element.get("t") != "str"
        if is_formula and element.findtext(VALUE_TAG) in stand_ins:
            return UNCALCULATED
        number_format = cell.number_format if cell.data_type == "n" else ""
        return "" if cell.data_type == "e" else _shown(cell.value, number_format)

    merges, tail = defaultdict[int, set[_Merge]](set), b""
    with sheet._get_source() as source:  # they follow the rows, and a streamed sheet does not give them
        while block := source.read(MIB):
            for span in re.findall(rb'mergeCell ref="(\w+:\w+)"', tail + block):
                left, top, right, bottom = range_boundaries(span.decode())
                merges[top].add((left - 1, right - left + 1, bottom - top + 1))
            tail = block[-64:]
        source.seek(0)
        book = sheet.parent
        dates = book.epoch, book._date_formats, book._timedelta_formats
        parser = WorkSheetParser(source, sheet._shared_strings, True, *dates)
        for row in (element for _, element in iterparse(source) if element.tag == ROW_TAG):
            with warnings.catch_warnings(action="ignore"):  # of a date that cannot be
                number, parsed = parser.parse_row(row)
            cells: list[str] = []
            for cell, element in zip(parsed, row, strict=True):
                if (text := shown(ReadOnlyCell(sheet, **cell), element)).strip():
                    cells += [""] * (cell["column"] - len(cells))
                    cells[cell["column"] - 1] = text
            row.clear()
            yield number, cells, sorted(merges.get(number, ()))


def _xls_sheets(content: bytes) -> Iterator[tuple[str, _Rows]]:
    import xlrd

    book = xlrd.open_workbook(file_contents=content, formatting_info=True, logfile=io.StringIO())

    def shown(cell: Any) -> str:
        if cell.ctype == xlrd.XL_CELL_DATE:
            return _shown(xlrd.xldate_as_datetime(cell.value, book.datemode), "")
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return ""
        number_format = book.format_map[book.xf_list[cell.xf_index].format_key].format_str or ""
        return _shown(bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value, number_format)

    def rows(sheet: Any) -> _Rows:
        merges = defaultdict[int, list[_Merge]](list)
        for top, bottom, left, right in sheet.merged_cells:
            merges[top].append((left, right - left, bottom - top))
        return (
            (at + 1, list(map(shown, row)), merges.get(at, [])) for at, row in enumerate(sheet.get_rows())
        )

    return ((sheet.name, rows(sheet)) for sheet in book.sheets() if not sheet.visibility)


def _ods_sheets(content: IO[bytes]) -> Iterator[tuple[str, _Rows]]:
    """The file holds the text that each cell shows. Its libraries load all of it, or lose that text."""
    for (_, name), rows in itertools.groupby(_ods_row_elements(content), lambda pair: pair[0]):
        yield name, _ods_rows(row for _, row in rows)


def _ods_row_elements(content: IO[bytes]) -> Iterator[tuple[tuple[int, str], ElementTree.Element]]:
    parents: list[ElementTree.Element] = []
    sheet, hiding, is_hidden = (0, ""), set(), False
    for event, element in ElementTree.iterparse(content, ("start", "end")):
        if event == "start":
            if element.get(f"{_TABLE}display") == "false":
                hiding.add(parents[-1].get(_STYLE_NAME, ""))
            parents.append(element)
            if element.tag == f"{_TABLE}table":
                sheet = sheet[0] + 1, element.get(f"{_TABLE}name", "")
                is_hidden = element.get(f"{_TABLE}style-name") in hiding
        elif parents.pop().tag == f"{_TABLE}table-row":
            if not is_hidden:
                yield sheet, element
            parents[-1].remove(element)


def _ods_rows(rows: Iterable[ElementTree.Element]) -> _Rows:
    def count(element: ElementTree.Element, what: str) -> int:
        return int(element.get(f"{_TABLE}number-{what}", 1))

    number = 1
    for row in rows:
        cells: list[str] = []
        merges: list[_Merge] = []
        column = 0
        for cell in row:
            if (size := (count(cell, "columns-spanned"), count(cell, "rows-spanned"))) != (1, 1):
                merges.append((column, *size))
            start, column = column, min(column + count(cell, "columns-repeated"), _MOST_COLUMNS)
            if text := _ods_text(cell):
                cells += [""] * (start - len(cells)) + [text] * (column - start)
        yield number, cells, merges  # a row that repeats says nothing new
        number += count(row, "rows-repeated")


def _ods_text(cell: ElementTree.Element) -> str:
    if cell.get(_KIND) == "error":
        return ""
    for gap in cell.iter():
        gap.text = {f"{_TEXT}s": " ", f"{_TEXT}tab": " ", f"{_TEXT}line-break": "\n"}.get(gap.tag, gap.text)
    text = "\n".join("".join(line.itertext()) for line in cell.iterfind(f"{_TEXT}p"))
    value = cell.get(_VALUE, "")
    return value.removesuffix(".0") if text in ("", value) else text  # pandas writes 7.0 where 7 is shown
