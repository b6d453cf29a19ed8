"""The rows of a table, one at a time. Each format has one function."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any
from xml.etree import ElementTree

from clipft.data.images import IMAGE_EXTENSIONS
from clipft.data.sample import MAX_TEXT_BYTES, reading
from clipft.data.sources.cells import Row, flattened, names_an_image
from clipft.data.sources.encoding import NOT_UTF8, decode_text, errors_for, guess_encoding, without_cut_letter
from clipft.data.sources.layout import TableFile
from clipft.data.sources.splits import kind_of
from clipft.data.sources.storage import archives
from clipft.data.sources.tables.workbook import workbook_rows
from clipft.errors import DataError, first_line, require
from clipft.util.host import available_memory

_REMARKS = ("#", "//", "```")
_RAM_FOR_A_JSON_BYTE = 8
_PARQUET_BATCH_ROWS = 256  # few, because a row may hold a whole image
_MAX_CELL_LINES = 1000
_UNCLEAR_QUOTES = 'its quotes can be read in more than one way; inside a quoted cell, write " as ""'
_PATH_FIRST = re.compile(rf"(.+?\.(?:{'|'.join(IMAGE_EXTENSIONS)})(?:#\d+)?)(?:\s+(.*))?", re.IGNORECASE)

Line = tuple[int, str]
_SAMPLE_LINES = 2000


def read_rows(file: TableFile, is_nested: bool = False) -> Generator[Row, None, None]:
    """With `is_nested`, the values inside a cell are cells too."""
    readers = {"workbook": workbook_rows, "json lines": _json_lines, "json": _json_document}
    readers |= {"xml": _xml_rows, "parquet": _parquet_rows}
    with reading(file.path):
        for row in readers.get(file.format, _delimited_rows)(file):
            yield row._replace(cells=flattened(row.cells)) if is_nested else row


def _json_lines(file: TableFile) -> Iterator[Row]:
    for number, line in enumerate(text_lines(file.path, file.encoding, []), 1):
        if line.strip(", \t\n") and not line.lstrip().startswith(_REMARKS):
            try:
                value = json.loads(line.rstrip().removesuffix(","), strict=False)
            except (ValueError, RecursionError):
                value = None
            yield _json_row(f"line {number}", value)


def _json_row(place: str, value: object) -> Row:
    return Row(place, value) if isinstance(value, dict) else Row(place, {}, "it is not a JSON object")


def _json_document(file: TableFile) -> Iterator[Row]:
    """A list of objects, COCO's annotations, Karpathy's splits, or a mapping from images to captions."""
    if archives.size_of(file.path) * _RAM_FOR_A_JSON_BYTE > available_memory():
        raise DataError(f"{file.path} is too large to read at once in the free RAM. Save it as JSON Lines.")
    try:
        with archives.open_file(file.path) as source:  # Python writes NaN for an empty cell
            document = json.load(source, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{file.path} is not valid JSON: {first_line(error)}. Mend it, and save it as UTF-8."
        ) from None
    values: Iterable[object] = _as_list(document)
    if isinstance(document, dict):
        values = _coco(document) if _as_list(document.get("images")) else _mapping(document)
    return (_json_row(f"entry {number}", value) for number, value in enumerate(values, 1))


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _coco(document: dict[str, Any]) -> Iterator[object]:
    images, captioned, annotations = {}, set[str](), _as_list(document.get("annotations"))
    listed = (each for each in _as_list(document.get("categories")) if isinstance(each, dict))
    classes = {str(each.get("id")): each.get("name") for each in listed}
    for image in document["images"]:
        if annotations and isinstance(image, dict) and "id" in image and "file_name" in image:
            images[str(image["id"])] = {name: image[name] for name in ("file_name", "split") if name in image}
        else:  # Karpathy's splits keep the sentences with the image
            yield image
    for annotation in annotations if images else ():
        if not isinstance(annotation, dict):
            yield annotation
        elif "category_id" in annotation and "caption" not in annotation:
            key, kind = str(annotation.get("image_id")), str(annotation["category_id"])
            box = {"category": classes.get(kind, kind), "bbox": annotation.get("bbox")}
            yield images.get(key, {"file_name": f"image_id {key}"}) | box
            captioned = captioned or set(images)  # a picture with no boxes is a background
        else:
            captioned.add(key := str(annotation.get("image_id")))
            said: dict[str, Any] = {name: cell for name, cell in annotation.items() if isinstance(cell, bool)}
            said["caption"] = annotation.get("caption")
            yield images.get(key, {"file_name": f"image_id {key}"}) | said
    yield from (image | {"caption": ""} for key, image in images.items() if key not in captioned)


def _mapping(document: dict[str, Any]) -> Iterator[object]:
    for name, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            own = {"split": name} if kind_of(name) else {"image": name} if names_an_image(name) else {}
            yield from (own | row if isinstance(row, dict) else row for row in value)
        else:
            yield {"image": name} | (value if isinstance(value, dict) else {"caption": value})


def _xml_rows(file: TableFile) -> Iterator[Row]:
    """Each `<image>` element, as CVAT writes them, with its tags and their attributes."""
    try:
        for element in _elements(file.path):
            if element.tag == "image":
                cells: dict[str, Any] = {"label": [tag.get("label") for tag in element.iterfind("tag")]}
                cells |= {each.get("name", ""): each.text for each in element.iterfind("tag/attribute")}
                yield Row(f"image {element.get('id')}", cells | {"image": element.get("name")})
                element.clear()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise DataError(f"{file.path} is not valid XML: {first_line(error)}.") from error


def _elements(path: str) -> Iterator[ElementTree.Element]:
    with archives.open_file(path) as source:
        yield from (element for _, element in ElementTree.iterparse(source))


def _parquet_rows(file: TableFile) -> Iterator[Row]:
    arrow = require("pyarrow", "parquet", "A Parquet table")
    parquet = require("pyarrow.parquet", "parquet", "A Parquet table")
    try:
        with (
            archives.open_file(file.path) as source,
            parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as table,
        ):
            class_names = _class_names(table.schema_arrow.metadata or {})
            batches = table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
            for number, cells in enumerate(itertools.chain.from_iterable(b.to_pylist() for b in batches), 1):
                for column, names in class_names.items():
                    if isinstance(cells.get(column), int):
                        cells[column] = names.get(cells[column])
                yield Row(f"row {number}", cells)
    except (arrow.ArrowException, UnicodeError, OverflowError) as error:
        raise DataError(f"{file.path} is not a readable Parquet file: {first_line(error)}") from error


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Hugging Face stores a class as a number, and the names in the file's metadata."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: dict(enumerate(kind["names"])) for name, kind in features.items() if "names" in kind}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}


def _delimited_rows(file: TableFile) -> Iterator[Row]:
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
    """Rows that are not blank, without their empty last cells. One whose quotes are unclear has none.

    `csv` splits each row, and is kept from letting a stray quote swallow the rows below.
    """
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
    """A quote that only closes a cell may end a list of pictures on several lines, so it does not count."""
    cells = [cell.strip('"') if cell[:1] == '"' else cell for cell in map(str.strip, text.split(separator))]
    return len(cells) > 1 and any(map(names_an_image, cells))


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


def text_lines(path: str, encoding: str | None, notes: list[str]) -> Iterator[str]:
    """A file's lines, with their ends. Joined files can mix encodings, and keep their byte order marks."""
    for line in _lines(path):
        if not line.isascii() and NOT_UTF8.search(line):
            encoding = encoding or (None if without_cut_letter(line) else encoding_of(path, notes))
            line = decode_text(line.encode("utf-8", "surrogateescape"), encoding, notes)
        yield line.lstrip("\ufeff")


def encoding_of(path: str, notes: list[str]) -> str | None:
    """Of the lines that are not UTF-8, which may be too few or too late for chardet to find."""
    lines = (line for line in _lines(path) if NOT_UTF8.search(line) and not without_cut_letter(line))
    sample = "".join(line[:1000] for line in itertools.islice(lines, _SAMPLE_LINES))
    return guess_encoding(sample.encode("utf-8", "surrogateescape"), notes) if sample else None


def _lines(path: str) -> Iterator[str]:
    with archives.open_file(path) as start:
        encoding = json.detect_encoding(start.read(4))
    with io.TextIOWrapper(archives.open_file(path), encoding, errors_for(encoding)) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_BYTES + 1), ""), 1):
            if len(line) > MAX_TEXT_BYTES:
                raise DataError(
                    f"{path}, line {number:,}, is past the limit of {MAX_TEXT_BYTES:,} characters."
                )
            yield line
