"""CSV and TSV as spreadsheets and people save them."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from clipft.config.schema import DataConfig
from clipft.data.sample import MAX_TEXT_BYTES
from clipft.data.sources.captions import caption_fields, normalized_name
from clipft.data.sources.cells import Row, names_an_image
from clipft.data.sources.columns import is_known_column
from clipft.data.sources.text import text_lines
from clipft.data.storage.index import Findings
from clipft.errors import DataError

SEPARATORS = "\t;|,"  # on a tie the earlier wins, because it is rarer in captions
_HEAD_LINES = 200
_MAX_CELL_LINES = 1000
_UNCLEAR_QUOTES = 'its quotes can be read in more than one way; inside a quoted cell, write " as ""'

_Line = tuple[int, str]
_Cells = tuple[int, list[str]]


def delimited_rows(path: str, data: DataConfig, findings: Findings) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_TEXT_BYTES))
    lines = enumerate(text_lines(path, data.encoding, findings.notes), 1)
    head = list(itertools.islice(lines, _HEAD_LINES))
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0][1], re.IGNORECASE) if head else None
    head = head[1:] if declared else head
    separator = _chosen_separator(data) or (declared[1] if declared else _detect_separator(head, data))
    first_rows = list(_records(head, separator, head))
    if not first_rows:
        return
    header_line, names = _header(first_rows, data)
    if len(names) < 2:
        raise DataError(
            f"{path} has one column, and a table needs an image and a caption. "
            "If it has more, name what stands between them with data.separator."
        )
    findings.uses("data.separator")
    findings.state(f"separator: {'tab' if separator == chr(9) else repr(separator)} (data.separator)")
    # People who type captions into the last column do not quote their commas.
    ends_in_caption = (
        bool(caption_fields(names[-1:]))
        or normalized_name(names[-1]) in map(normalized_name, data.caption_key)
        or (len(names) == 2 and any(names_an_image(cells[0]) for _, cells in first_rows))
    )
    body = (line for line in itertools.chain(head, lines) if line[0] >= header_line)
    unclear = _as_version_1 if data.is_version_1 else _no_cells
    for number, cells in _records(body, separator, head, len(names), unclear):
        if number == header_line or [cell.strip() for cell in cells] == names:  # joined files repeat it
            continue
        if not cells:
            yield Row(f"line {number}", {}, _UNCLEAR_QUOTES)
            continue
        if len(cells) > len(names):
            if not ends_in_caption:
                fix = f"put the cell that holds {separator!r} in double quotes"
                yield Row(f"line {number}", {}, f"it has {len(cells)} cells for {len(names)} columns; {fix}")
                continue
            cells[len(names) - 1 :] = [separator.join(cells[len(names) - 1 :])]
        yield Row(f"line {number}", dict(itertools.zip_longest(names, cells, fillvalue="")))


def _records(
    lines: Iterable[_Line],
    separator: str,
    head: Sequence[_Line],
    width: int = 0,
    unclear: Callable[[str, str], list[str]] | None = None,
) -> Iterator[_Cells]:
    """Rows that are not blank, without their empty last cells. `unclear` reads a line with bad quotes."""
    has_images = any(_has_image(text, separator) for _, text in head)

    def one_row(lines: Iterator[_Line]) -> Iterator[str]:
        """The lines up to the next that looks like a row, so that a stray quote cannot swallow it."""
        rows = 0
        for _, text in itertools.islice(lines, _MAX_CELL_LINES + 1):
            rows += _has_image(text, separator) if has_images else text.count(separator) + 1 >= (width or 2)
            if rows > 1:
                return
            yield text

    lines = iter(lines)
    while line := next(lines, None):
        number, text = line
        cells = None
        if '"' in text and not (cells := _quoted([text], separator, width)[0]):
            lines, ahead = itertools.tee(lines)
            cells, used = _quoted(one_row(itertools.chain([line], ahead)), separator, width)
            del ahead  # or `tee` would keep every later line for it
            for _ in range(used - 1):
                next(lines)
            cells = cells or _quoted([text.rstrip().replace('\\"', '""')], separator, width)[0]
            if not cells and unclear and _has_quoted_cell(text, separator):
                yield number, unclear(text, separator)
                continue
        cells = cells or text.rstrip("\n").split(separator)
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


def _quoted(lines: Iterable[str], separator: str, width: int) -> tuple[list[str], int]:
    """The first row and how many lines it takes. No cells, if it is not valid CSV or is too wide."""
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    with contextlib.suppress(csv.Error):
        cells = next(reader)
        if not (width and any(cell.strip() for cell in cells[width:])):
            return cells, reader.line_num
    return [], 0


def _no_cells(text: str, separator: str) -> list[str]:
    return []


def _as_version_1(text: str, separator: str) -> list[str]:
    """A quote that does not enclose a whole cell was a character like any other."""
    gap = re.escape(separator)
    end = rf" *+(?={gap}|\Z)"
    with_bare_quotes = rf'(?:[^"{gap}]|"(?!{end})|{gap}(?! *")){{0,2000}}+'
    cell = rf'(?:\A|{gap})(?: *+(?:"((?:[^"]|"")*+)"|"({with_bare_quotes})"){end}|([^{gap}]*))'
    found = re.findall(cell, text.rstrip("\n" + separator))
    return [plain or (quoted or bare).replace('""', '"').replace('\\"', '"') for quoted, bare, plain in found]


def _has_quoted_cell(text: str, separator: str) -> bool:
    """Whether a cell starts with a quote, and it or a later cell ends with another."""
    gap = re.escape(separator)
    opening = re.search(rf'(^|{gap}) *+"', text)
    return bool(opening and re.search(rf'" *+({gap}|$)', text[opening.end() :]))


def _has_image(text: str, separator: str) -> bool:
    cells = text.split(separator)
    return len(cells) > 1 and any(names_an_image(cell.strip().strip('"')) for cell in cells)


def _chosen_separator(data: DataConfig) -> str | None:
    separator = "\t" if data.separator in ("tab", "\\t") else data.separator
    if separator and (len(separator) > 1 or separator in '"\r\n'):
        raise DataError(f"data.separator={separator} is not a separator. Give one character, or `tab`.")
    return separator


def _detect_separator(head: Sequence[_Line], data: DataConfig) -> str:
    """Prefers known column names, then image names in cells of their own, then rows of equal width."""

    def fit(separator: str) -> tuple[int, int, int]:
        rows = [cells for _, cells in _records(head, separator, head) if len(cells) > 1]
        known = max((sum(is_known_column(cell, data) for cell in cells) for cells in rows), default=0)
        commonest_width = max(Counter(map(len, rows)).values(), default=0)
        return min(known, 2) // 2, sum(any(map(names_an_image, cells)) for cells in rows), commonest_width

    return max(SEPARATORS, key=fit)


def _header(rows: Sequence[_Cells], data: DataConfig) -> tuple[int, list[str]]:
    """The line of the column names, and the names. Without any, the columns are numbered from 1."""
    first = next(
        (at for at, (_, cells) in enumerate(rows) if len(cells) > 1 and any(map(names_an_image, cells))), None
    )
    above = [
        row for row in rows[: 10 if first is None else first] if sum(bool(c.strip()) for c in row[1]) > 1
    ]
    known = {
        number: len({normalized_name(c) for c in cells if is_known_column(c, data)})
        for number, cells in above
    }
    widths = Counter(len(cells) for _, cells in rows[first or 0 :])
    if any(known.values()):
        line, cells = max(above, key=lambda row: (known[row[0]], len(row[1]), -row[0]))
    elif above:
        line, cells = above[0 if first is None else -1]
    else:
        narrowest = min((width for width in widths if width > 1), default=1)
        line, cells = rows[first or 0][0] - 1, [""] * narrowest
    names: list[str] = []
    for number, cell in enumerate(cells, 1):
        name = cell.strip().lstrip("# ") or str(number)
        names.append(f"{name} {number}" if name in names else name)
    return line, names
