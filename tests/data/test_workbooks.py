"""A workbook reads like the same table saved as CSV."""

import datetime
import re
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import openpyxl
import pytest
import xlwt

from clipft.data.sources.tables import workbook
from clipft.data.sources.tables.workbook import sheets
from clipft.errors import AmbiguousData, DataError
from data.kit import captions, picture, samples, zip_bytes
from data.layouts import as_csv, put

HEADER = ["Image", "Caption", "Price"]
ROWS = [[7 + n, text, 9.5] for n, text in enumerate(["a <b> tile", "None", "café, crème", "007"])]


def as_xlsx(path, book, merged):
    file = openpyxl.Workbook()
    for name, rows in book.items():
        sheet = file.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for top, left, height, width in merged:
            sheet.merge_cells(None, top + 1, left + 1, top + height, left + width)
    file.save(path)


def as_xls(path, book, merged):
    file = xlwt.Workbook()
    for name, rows in book.items():
        sheet = file.add_sheet(name, cell_overwrite_ok=True)
        for top, left, height, width in merged:
            sheet.merge(top, top + height - 1, left, left + width - 1)
        for down, row in enumerate(rows):
            for across, value in enumerate(row):
                sheet.write(down, across, value)
    file.save(path)


def as_ods(path, book, merged):
    """As LibreOffice does, it pads a sheet with a million blank rows."""
    spans = {(top, left): (height, width) for top, left, height, width in merged}

    def cell(place, value):
        size = 'table:number-rows-spanned="{}" table:number-columns-spanned="{}"'.format(
            *spans.get(place, (1, 1))
        )
        text = escape(str(value or "")).replace(" ", "<text:s/>")
        if isinstance(value, int):  # as pandas writes a number
            size, text = f'{size} office:value="{value}.0"', f"{value}.0"
        note = "<office:annotation><text:p>a remark</text:p></office:annotation>"
        return f"<table:table-cell {size}>{note}<text:p>{text}</text:p></table:table-cell>"

    def table(name, rows):
        blank = '<table:table-cell table:number-columns-repeated="16000"/>'
        lines = ("".join(cell((y, x), value) for x, value in enumerate(row)) for y, row in enumerate(rows))
        body = "".join(f"<table:table-row>{line}{blank}</table:table-row>" for line in lines)
        body += f'<table:table-row table:number-rows-repeated="1000000">{blank}</table:table-row>'
        return f'<table:table table:name="{name}">{body}</table:table>'

    spaces = (
        f'xmlns:{x}="urn:oasis:names:tc:opendocument:xmlns:{x}:1.0"' for x in ("office", "table", "text")
    )
    tables = "".join(table(*sheet) for sheet in book.items())
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("content.xml", f"<office:body {' '.join(spaces)}>{tables}</office:body>")


@pytest.fixture(params=[as_xlsx, as_xls, as_ods])
def save(request, tmp_path):
    def save(book, merged=()):
        request.param(path := tmp_path / request.param.__name__.replace("as_", "shop."), book, merged)
        return path

    for number in range(7, 11):
        put(f"images/{number}.jpg", picture(number))
    return save


UNTIDY = {  # the rows, and the merged cells by their top, left, height and width
    "clean": ([HEADER, *ROWS], []),
    "a title and empty rows": ([["Photos"], [], HEADER, [], *ROWS[:2], [], [], *ROWS[2:]], [(0, 0, 1, 3)]),
    "another case": ([[" IMAGE", "caption ", "price"], *ROWS], []),
    "two tiers": ([["Image", "Details"], [None, "Caption", "Price"], *ROWS], [(0, 0, 2, 1), (0, 1, 1, 2)]),
    "one tall header": ([HEADER, [None, None, "in euro"], *ROWS], [(0, 0, 2, 1), (0, 1, 2, 1)]),
    "a wide header": ([["Image", "Caption"], *([n, None, text] for n, text, _ in ROWS)], [(0, 1, 1, 2)]),
    "sections": ([HEADER, *ROWS[:2], ["Kitchen"], HEADER, *ROWS[2:]], [(3, 0, 1, 3)]),
    "known words above": (
        [
            ["Picture", None, "Text"],
            ["Image", "Width", "Caption", "Lang"],
            *([n, 4, t, "en"] for n, t, _ in ROWS),
        ],
        [(0, 0, 1, 2), (0, 2, 1, 2)],
    ),
    "row numbers": ([[None, *HEADER], *([n, *row] for n, row in enumerate(ROWS, 1))], []),
    "a margin": ([[None, *row] for row in (HEADER, *ROWS)], []),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_sheet_gives_the_samples_of_a_clean_csv(name, save, load):
    rows, merged = UNTIDY[name]
    path = save({"Notes": [["Prices exclude tax."]], "Spring": rows}, merged)
    assert load(path).fingerprint == load(Path(put("t.csv", as_csv(HEADER, ROWS))).absolute()).fingerprint


def test_a_label_that_is_merged_down_belongs_to_each_row(save, load):
    rows = [["class", "file"], ["cat", 7], [None, 8], ["dog", 9], [None, 10]]
    found = samples(load(save({"A": rows}, [(1, 0, 2, 1), (3, 0, 2, 1)])))
    assert [each.label for each in found] == ["cat", "cat", "dog", "dog"]


def test_several_sheets_stop_for_a_choice_unless_they_are_splits(save, load):
    path = save(
        {"Spring": [HEADER, *ROWS[:3]], "Fall": [HEADER, ROWS[3]], "Tax": [["kind", "rate"], ["a", 1]]}
    )
    with pytest.raises(AmbiguousData, match=r"(?s)'Spring' or 'Fall'\. .*data\.sheet=Fall"):
        load(path)
    assert captions(load(path, sheet="fall")) == {"10": ["007"]}
    with pytest.raises(DataError, match="Did you mean 'Spring'"):
        load(path, sheet="Sprung")
    path = save({"Test": [HEADER, ROWS[3]], "Train": [["Title"], ["image", "caption"], *ROWS[:3]]})
    assert (list(captions(load(path))), list(captions(load(path, split=("test",))))) == (
        ["7", "8", "9"],
        ["10"],
    )


SHOWN = [
    (7.0, "General", "7"),
    (7, "000", "007"),
    (7, '"IMG_"0000', "IMG_0007"),
    (4006381333931, "General", "4006381333931"),
    (0.1 + 0.2, "General", "0.3"),
    (2.5, "0.00", "2.50"),
    (1234.5, "#,##0_);(#,##0)", "1,235"),
    (0.25, "0%", "25%"),
    (True, "General", "TRUE"),
    (datetime.datetime(2024, 3, 1), "yyyy-mm-dd", "2024-03-01"),
]


def test_a_number_stays_as_it_is_shown():
    new, old = openpyxl.Workbook(), xlwt.Workbook()
    sheet = old.add_sheet("A")
    for column, (value, number_format, _) in enumerate(SHOWN):
        new.active.cell(1, column + 1, value).number_format = number_format
        sheet.write(0, column, value, xlwt.easyxf(num_format_str=number_format))
    for book, path in ((new, "a.xlsx"), (old, "a.xls")):
        book.save(path)
        assert [list(rows) for _, rows in sheets(path)] == [[(1, [text for _, _, text in SHOWN])]]


def test_cells_that_equal_their_columns_numbers_are_no_header(save, load):
    rows = [["image", "0", "1"], *([n, str(n % 2), str(1 - n % 2)] for n in range(7, 11))]
    assert [each.label for each in samples(load(save({"A": rows})))] == ["0", "1", "0", "1"]


def test_an_error_and_a_carriage_return_are_no_text():
    as_xlsx("a.xlsx", {"A": [["a tile_x000D_\nin blue", "#N/A", "x"]]}, [])
    assert [list(rows) for _, rows in sheets("a.xlsx")][-1:] == [[(1, ["a tile\nin blue", "", "x"])]]


def test_a_hidden_sheet_of_libreoffice_is_passed_over():
    as_ods("a.ods", {"Old": [HEADER], "New": [HEADER]}, [])
    with zipfile.ZipFile("a.ods") as file:
        content = file.read("content.xml").decode()
    style = '<s:style xmlns:s="urn:oasis:names:tc:opendocument:xmlns:style:1.0" s:name="ta2">'
    style += '<s:table-properties table:display="false"/></s:style>'
    with zipfile.ZipFile("a.ods", "w") as file:
        file.writestr(
            "content.xml", content.replace("<table:table ", f'{style}<table:table table:style-name="ta2" ', 1)
        )
    assert [name for name, _ in sheets("a.ods")] == ["New"]


def edited(rows, *changes):
    """An .xlsx file of these rows, with some of its XML replaced."""
    for number in range(7, 11):
        put(f"images/{number}.jpg", picture(number))
    as_xlsx("a.xlsx", {"A": rows}, [])
    with zipfile.ZipFile("a.xlsx") as file:
        parts = {name: file.read(name).decode() for name in file.namelist()}
    for old, new in changes:
        parts = {name: re.sub(old, new, text) for name, text in parts.items()}
    return Path(put("a.xlsx", zip_bytes(parts.items()))).absolute()


def test_an_empty_cell_in_the_last_column_costs_nothing(load, monkeypatch):
    calls, shown = [], workbook._shown
    monkeypatch.setattr(workbook, "_shown", lambda *cell: calls.append(cell) or shown(*cell))
    path = edited([HEADER, *ROWS], (r'(<row r="(\d+)".*?)</row>', r'\1<c r="XFD\2" s="0"/></row>'))
    assert captions(load(path)) == {str(number): [text] for number, text, _ in ROWS}
    assert len(calls) < 1000


@pytest.mark.filterwarnings("error")
def test_a_drop_down_list_is_read_quietly(load):
    lists = '<extLst><ext uri="{CCE6A557-97BC-4b89-ADB6-D9C93CAAB3DF}"/></extLst>'
    assert len(captions(load(edited([HEADER, *ROWS], ("</worksheet>", f"{lists}</worksheet>"))))) == 4


@pytest.mark.parametrize("result", ["<v/>", "<v>0</v>"], ids=["openpyxl", "XlsxWriter"])
def test_a_formula_with_no_result_stops_the_run_if_its_column_is_read(result, load):
    def with_formulas(header, column, first=0):
        rows = [
            [*row[:column], "=1+1" if n >= first else row[column], *row[column + 1 :]]
            for n, row in enumerate(ROWS)
        ]
        return edited([header, *rows], (r"<v ?/>|<v></v>", result))

    for header, column, first in (
        (HEADER, 0, 0),
        (HEADER, 1, 3),
        (["Image", "Title"], 1, 0),
        (["Image", "Blurb"], 1, 0),
    ):
        with pytest.raises(
            DataError, match=f"row {first + 2}, the formula under '{header[column]}' has never"
        ):
            load(with_formulas(header, column, first))
    assert len(captions(load(with_formulas(HEADER, 2)))) == 4


def test_a_formula_that_was_calculated_gives_its_result(load):
    rows = [["Image", "Label"], [7, "=1-1"], [8, 1]]
    path = edited(rows, (r"<v ?/>|<v></v>", "<v>0</v>"), ('fullCalcOnLoad="1"', ""))
    assert [each.label for each in samples(load(path))] == ["0", "1"]


def test_strict_open_xml_is_named(load):
    strict = "schemas.openxmlformats.org/spreadsheetml/2006/main", "purl.oclc.org/ooxml/spreadsheetml/main"
    with pytest.raises(DataError, match=r"Strict Open XML.*Save it as"):
        load(edited([HEADER, *ROWS], strict))
