"""CSV and TSV as spreadsheets and people save them."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence

from clipft.data.captions import caption_fields, plain_name
from clipft.data.limits import MAX_TEXT_BYTES
from clipft.data.sources.columns import Row, is_known_column, names_an_image
from clipft.data.text import text_lines
from clipft.errors import DataError
from clipft.schema.data import DataConfig

SEPARATORS = "\t;|,"  # the rarer in prose, the earlier
_HEAD_LINES = 200
_MAX_CELL_LINES = 1000

_Line = tuple[int, str]
_Cells = tuple[int, list[str]]


def delimited_rows(path: str, data: DataConfig, notes: list[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_TEXT_BYTES))
    lines = enumerate(text_lines(path, data.encoding, notes), 1)
    head = list(itertools.islice(lines, _HEAD_LINES))
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0][1], re.IGNORECASE) if head else None
    head = head[1:] if declared else head
    separator = _chosen_separator(data) or (declared[1] if declared else _detect_separator(head, data))
    first_rows = list(_Splitter(separator, head).records(head))
    if not first_rows:
        return
    header_line, names = _header(first_rows, data)
    if len(names) < 2:
        raise DataError(
            f"{path} has one column, and a table needs an image and a caption. "
            "If it has more, name what stands between them with data.separator."
        )
    # Someone who types a last column of prose does not quote its commas.
    ends_in_prose = bool(caption_fields(names[-1:])) or (
        len(names) == 2 and any(names_an_image(cells[0]) for _, cells in first_rows)
    )
    splitter = _Splitter(separator, head, len(names))
    for number, cells in splitter.records(
        line for line in itertools.chain(head, lines) if line[0] >= header_line
    ):
        if number == header_line or [cell.strip() for cell in cells] == names:  # joined files repeat it
            continue
        if len(cells) > len(names):
            if not ends_in_prose:
                raise DataError(
                    f"{path}, line {number:,}, has {len(cells)} cells for {len(names)} columns.\n"
                    f"Put the cell that holds {separator!r} in double quotes."
                )
            cells[len(names) - 1 :] = [separator.join(cells[len(names) - 1 :])]
        yield Row(f"line {number}", dict(itertools.zip_longest(names, cells, fillvalue="")))


class _Splitter:
    """`csv` alone lets one stray quote swallow every row up to the next."""

    def __init__(self, separator: str, head: Sequence[_Line], width: int | None = None) -> None:
        self.separator, self.width = separator, width
        self.has_image_names = any(self._names_an_image(text) for _, text in head)
        gap = re.escape(separator)
        end = rf" *+(?={gap}|\Z)"
        with_bare_quotes = rf'(?:[^"{gap}]|"(?!{end})|{gap}(?! *")){{0,2000}}+'
        self._cell = re.compile(rf' *+(?:"((?:[^"]|"")*+)"|"({with_bare_quotes})"){end}')

    def records(self, lines: Iterable[_Line]) -> Iterator[_Cells]:
        """Rows that are not blank, without their empty last cells."""
        remaining, ahead = iter(lines), deque[_Line]()
        while line := (ahead.popleft() if ahead else next(remaining, None)):
            number, text = line
            if '"' not in text:
                cells = text.rstrip("\n").split(self.separator)
            else:
                cells = self._strict(text) or self._spanning(text, ahead, remaining) or self._lenient(text)
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield number, cells

    def _strict(self, text: str) -> list[str] | None:
        try:
            (cells,) = csv.reader([text], delimiter=self.separator, strict=True, skipinitialspace=True)
        except (csv.Error, ValueError):
            return None
        return None if self.width and any(cell.strip() for cell in cells[self.width :]) else cells

    def _spanning(self, text: str, ahead: deque[_Line], remaining: Iterator[_Line]) -> list[str] | None:
        """A quoted cell with line breaks, unless the lines that it would take are rows themselves."""
        rows = int(self._is_row(text))
        for taken in range(_MAX_CELL_LINES if text.count('"') % 2 else 0):
            if taken == len(ahead):
                ahead.extend(itertools.islice(remaining, 1))
            if taken == len(ahead):
                break
            following = ahead[taken][1]
            text, rows = text + following, rows + self._is_row(following)
            if rows > 1 or len(text) > MAX_TEXT_BYTES:
                break
            if '"' in following and (cells := self._strict(text)):
                for _ in range(taken + 1):
                    ahead.popleft()
                return cells
        return None

    def _lenient(self, text: str) -> list[str]:
        """A quote that does not enclose a whole cell is a character like any other."""
        text, cells, start = text.rstrip("\n"), [], 0
        while start <= len(text):
            if quoted := self._cell.match(text, start):
                cells.append((quoted[1] or quoted[2] or "").replace('""', '"').replace('\\"', '"'))
                start = quoted.end() + 1
            else:
                end = text.find(self.separator, start)
                cells.append(text[start:] if end < 0 else text[start:end])
                start += len(cells[-1]) + 1
        return cells

    def _is_row(self, text: str) -> bool:
        if self.has_image_names:
            return self._names_an_image(text)
        return text.count(self.separator) + 1 >= (self.width or 2)

    def _names_an_image(self, text: str) -> bool:
        return self.separator in text and any(
            names_an_image(cell.strip().strip('"')) for cell in text.split(self.separator)
        )


def _chosen_separator(data: DataConfig) -> str | None:
    separator = "\t" if data.separator in ("tab", "\\t") else data.separator
    if separator and (len(separator) > 1 or separator in '"\r\n'):
        raise DataError(f"data.separator={separator} is not a separator. Give one character, or `tab`.")
    return separator


def _detect_separator(head: Sequence[_Line], data: DataConfig) -> str:
    def fit(separator: str) -> tuple[int, int, int]:
        rows = [cells for _, cells in _Splitter(separator, head).records(head) if len(cells) > 1]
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
        number: len({plain_name(c) for c in cells if is_known_column(c, data)}) for number, cells in above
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
