"""A table's layout, which its first rows decide: its format, its header, its columns and its pictures."""

import contextlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from clipft.config.schema import OFF, DataConfig
from clipft.data.sample import reading
from clipft.data.sources import splits
from clipft.data.sources.cells import (
    Row,
    caption_stem,
    group_in,
    image_in,
    is_url,
    label_rank,
    names_an_image,
    normalized_name,
    refuse_uncalculated,
    texts_in,
)
from clipft.data.sources.entries import entry_of
from clipft.data.sources.layout import Context, Fields, Reading, TableFile, TableLayout, choose
from clipft.data.sources.paths import ImageRoot, Subfolders, as_path, children
from clipft.data.sources.roles import IMAGE_NAME, UNNAMED, Holds, columns_of, fields_of
from clipft.data.sources.splits import kind_of
from clipft.data.sources.storage import archives
from clipft.data.sources.tables import workbook
from clipft.data.sources.tables.read import image_cell, with_one_picture
from clipft.data.sources.tables.rows import (
    Line,
    encoding_of,
    has_image,
    list_cells,
    read_rows,
    split_lines,
    text_lines,
)
from clipft.errors import DataError, did_you_mean
from clipft.util.locations import local_path, redact

_FOLDER_NAME = re.compile(r"(image|img|file)?(sub)?(path|folder|dir|directory)(name)?")
_HEAD_ROWS = 100
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_EXTENSIONS = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet", *WORKBOOKS)
_UNREAD_FORMATS = {
    (b"version https://git-lfs",): "is a Git LFS pointer. Fetch the file with `git lfs pull`",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd"): "is compressed. Unpack it first",
}
_SEPARATORS = "\t;|,"  # on a tie the earlier wins, because it is rarer in captions
_HEAD_LINES = 200
_MAX_SUBFOLDERS = 100
_IMAGE_FOLDERS = ("images", "imgs", "img", "photos", "pictures", "data")


def detect_table(path: str, context: Context) -> TableLayout:
    return TableFinder(path, context).layout()


class TableFinder:
    """Finds the pictures first, so that the folder `within` can tell whether the table is about its own."""

    def __init__(self, path: str, context: Context, within: str | None = None) -> None:
        self._path, self._context, self._within, self._guesses = path, context, within, list[str]()
        self._is_rooted, self._stated = bool(context.data.image_root), context.stated()
        self._home = local_path(context.data.image_root or os.path.dirname(path))
        parent = os.path.dirname(self._home)
        self._outer = [] if self._is_rooted else [parent, os.path.dirname(parent), os.getcwd()]
        file = detect_file(path, context.data, self._guesses)
        with contextlib.closing(read_rows(file, is_nested=True)) as rows:
            self._head = head = list(itertools.islice(rows, _HEAD_ROWS))
        if not any(row.cells for row in head):
            why = f" For {head[0].place}, {head[0].problem}." if head and head[0].problem else ""
            raise DataError(f"{path} has no rows that name an image.{why}")
        self._columns = columns_of(head, bool(context.data.class_names), len(head) < _HEAD_ROWS)
        self._urls = [each.name for each in self._columns if each.holds is Holds.PICTURE_URLS]
        # Beside addresses, a column `name` is a product's, unless the pictures are here under those names.
        for name in (name for name, *_ in self._columns if self._urls and normalized_name(name) == "name"):
            if not self._stated.image and self.roots([str(image_in(row.cells.get(name))) for row in head]):
                self._stated = replace(self._stated, image=name)
        found = fields_of(self._columns, head[0], self._stated, path, [], ["image"])
        refuse_uncalculated(path, head[0], [found.image])
        folders = os.path.relpath(os.path.dirname(path), within).split(os.sep) if within else ()
        split = splits.in_folders([file.sheet]) or splits.in_file_name(path) or splits.in_folders(folders)
        self.located = TableLayout(file, Fields(found.image, split=found.split), named_split=split)
        head = list(with_one_picture(head, self.located.fields))
        if not any(isinstance(image_in(row.cells.get(found.image or "")), bytes) for row in head):
            self.located = self._rooted(replace(self.located, downloads=True), head)

    def layout(self) -> TableLayout:
        stated, needs = self._stated, ["group"] if self._context.role.is_training and not self._within else []
        fields = fields_of(self._columns, self._head[0], stated, self._path, self._guesses, needs)
        own = [each for each in self._columns if each.name in fields.captions and not stated.captions]
        self.is_guess = any(each.ranks["caption"] >= UNNAMED for each in own)
        used = {*fields.names, self.located.folder}
        used.update(name.partition(".")[0] for name, *_ in self._columns if "." in name)
        unused = [name for name, *_ in self._columns if name not in used]
        if not (fields.group or fields.group_pattern or "group" in fields.off):
            fields = replace(fields, group=self._continued_by(unused, fields))
        layout = replace(self.located, fields=fields, shares_text=bool(fields.group))
        unused = [name for name in unused if name != fields.group]
        return replace(layout, unused=tuple(unused), guesses=tuple(self._guesses))

    def _continued_by(self, names: Sequence[str], fields: Fields) -> str | None:
        """The column by which rows with no text belong to one that has it, as in a shop's export."""
        rows = [(row, entry_of(row.cells, fields)) for row in self._head if row.cells.get(fields.image or "")]
        blank = [row for row, entry in rows if not (entry.has_text or entry.is_wrong)]
        for name in names:
            owners = [group_in(row.cells.get(name)) for row, entry in rows if entry.has_text]
            others = {group_in(row.cells.get(name)) for row in blank}
            is_unique = all(owners) and len(set(owners)) == len(owners)
            if is_unique and len(others) > 1 and others <= set(owners) and not owners[0].isdigit():
                return name
        return None

    def _rooted(self, table: TableLayout, head: Sequence[Row]) -> TableLayout:
        """With its image folder. The same names in another folder are a second reading."""
        if any(map(is_url, cells := _cells(table, head))) and not self.roots(cells):
            return replace(table, root=self._home, is_all_remote=True)
        if not all(map(ImageRoot(self._home).find, cells)):
            cells = _cells(table := self._with_folder_column(table, head), head)
        if not (roots := self._with_subfolders(self.roots(cells), cells)):
            example = f", like '{redact(cells[0])[:200]}'," if cells else ""
            download = "".join(f" To download them, add data.image_key={name}." for name in self._urls[:1])
            raise DataError(
                f"The images that {self._path} names{example} are not found from {self._home}.\n"
                f"Name their folder with data.image_root, or their column with data.image_key.{download}"
            )
        root, *others = roots[:1] if roots[0].folder == self._within else roots
        rivals = (each for each in others if self._likeness(each) >= self._likeness(root))
        rivals = (each for each in rivals if any(_differ(root.find(c), each.find(c)) for c in cells))
        readings = [Reading(None, each.folder, {"data.image_root": each.folder}) for each in (root, *rivals)]
        self._context.ask("image folder", readings, self._path)
        if not Path(root.folder).is_relative_to(self._home):
            self._guesses.append(f"its images are taken to be in {root.folder}. See data.image_root.")
        return replace(table, root=root.folder, tail=root.tail, anywhere=isinstance(root, Subfolders))

    def roots(self, cells: Sequence[str]) -> dict[ImageRoot, int]:
        """The nearest folders that have most of these paths, with their counts. The likeliest is first."""

        def likelihood(root: ImageRoot) -> tuple[bool, int, int, bool]:
            likeness = self._likeness(root) if 2 * hits[root] > len(cells) else 0
            return likeness < 0, likeness, hits[root], root.folder == self._within

        best: dict[ImageRoot, int] = {}
        for tail in (0, 3, 2, 1) if any(re.match(r"/|[A-Za-z]:", as_path(cell)) for cell in cells) else (0,):
            for tier in self._tiers():
                hits = {(root := ImageRoot(folder, tail)): _hits(root, cells) for folder in tier}
                if max(hits.values(), default=0) > max(best.values(), default=0):
                    best = {one: hits[one] for one in sorted(hits, key=likelihood, reverse=True) if hits[one]}
                if 2 * max(best.values(), default=0) > len(cells):
                    return best
        return best

    def _tiers(self) -> Iterator[list[str]]:
        yield [self._home]
        yield self._outer + _folders(self._home)
        yield _folders(self._outer[0]) if self._outer else []
        zipped = children(self._home, False, lambda name: name.lower().endswith(".zip"))
        yield [path for path in zipped if _folders(path) or _folders(path, False)]
        yield [path for archive in zipped for path in _folders(archive)]

    def _with_subfolders(self, roots: dict[ImageRoot, int], cells: Sequence[str]) -> list[ImageRoot]:
        """Bare names may be spread over the folders below."""
        below = [root for root in roots if root.folder.startswith(self._home + os.sep)]
        top = self._home if below or self._is_rooted else self._within
        if top and (below or not roots) and not any("/" in as_path(cell) for cell in cells):
            anywhere = Subfolders.of(top, any_case=True)
            if anywhere and _hits(anywhere, cells) >= max(roots.values(), default=1):
                return [*dict.fromkeys(anywhere if r in below else r for r in roots)] or [anywhere]
        return list(roots)

    def _likeness(self, root: ImageRoot) -> int:
        """COCO keeps captions_val2017.json near val2017/, and others valid.csv beside val_images/."""
        name, table = os.path.basename(root.folder).removesuffix(".zip"), os.path.basename(self._path)
        is_same_split = kind_of(splits.in_file_name(table)) == (kind_of(splits.in_paths([name])) or "")
        is_named = re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", table)
        return -1 if root.folder in self._outer else 2 if is_named else int(is_same_split)

    def _with_folder_column(self, plain: TableLayout, head: Sequence[Row]) -> TableLayout:
        """With the column that completes the paths, if one finds more of them."""
        near = [*_folders(self._home), *_folders(os.path.dirname(self._home))]
        nearby = {*map(os.path.basename, near)}
        holders = (each for each in near if os.path.basename(each).lower() in _IMAGE_FOLDERS)
        nearby.update(os.path.basename(inner) for each in holders for inner in _folders(each))
        kinds = [(kind_of(splits.in_paths([name])), name) for name in nearby]
        by_kind = {kind: name for kind, name in kinds if kind and [k for k, _ in kinds].count(kind) == 1}
        tables = [
            replace(plain, folder=name, split_folders=by_kind)
            for name, _, ranks, _ in self._columns
            if name != plain.fields.image
            if _FOLDER_NAME.fullmatch(normalized_name(name))
            or name in (plain.fields.split, self._stated.label)
            or "label" in ranks
            or 2 * sum(str(row.cells.get(name)).strip() in nearby for row in head) > len(head)
        ]
        tables += [plain] if tables else []
        found = [max(self.roots(_cells(each, head)).values(), default=0) for each in tables]
        return tables[found.index(max(found))] if any(found) else plain


def _cells(table: TableLayout, rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(filter(None, (image_cell(row, table) for row in rows))))


def _hits(root: ImageRoot, cells: Sequence[str]) -> int:
    return sum(root.find(cell) is not None for cell in cells)


def _folders(path: str, are_folders: bool = True) -> list[str]:
    with contextlib.suppress(DataError):  # a damaged archive
        return children(path, are_folders)[:_MAX_SUBFOLDERS]
    return []


def _differ(one: str | None, other: str | None) -> bool:
    """Whether the other folder has another picture of that name, or one that the first lacks."""
    if not (one and other):
        return bool(other)
    return one != other if archives.split(one) or archives.split(other) else not os.path.samefile(one, other)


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
        raise DataError(f"{file.path} has no rows that name an image.")
    header_line, names = _header(rows, data)
    if len(names) < 2 and data.caption_key == (OFF,):  # a list of pictures, with or without a heading
        line, (first, *_) = rows[0]
        header_line, names = (
            (line - 1, ["image"]) if names_an_image(first) or is_url(first) else (line, [first])
        )
    elif len(names) < 2:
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
    found: dict[TableFile, bool] = {}  # whether each sheet names pictures
    for name, own in workbook.sheets(path):
        line, columns = _header(rows, data) if (rows := list(itertools.islice(own, _HEAD_LINES))) else (0, [])
        below = [
            any(map(names_an_image, cells)) or any(map(is_url, cells)) for at, cells in rows if at > line
        ]
        names = re.compile(re.escape(normalized_name(data.image_key))) if data.image_key else IMAGE_NAME
        is_named = any(map(names.fullmatch, set(map(normalized_name, columns)) - {"name"}))
        if columns[1:] and below:
            file = TableFile(path, "workbook", None, "", line, (*columns,), sheet=name, marks_formulas=True)
            found[file] = 2 * sum(below) > len(below) or is_named
    chosen = [file for file in found if found[file] == any(found.values())]
    if data.sheet and found:
        alike = [file for file in found if normalized_name(file.sheet) == normalized_name(data.sheet)]
        if not (chosen := [file for file in alike if file.sheet == data.sheet] or alike):
            known = [file.sheet for file in found]
            raise DataError(
                f"data.sheet={data.sheet} is not a sheet of {path}.{did_you_mean(data.sheet, known)}\n"
                f"Its sheets with a table are: {', '.join(known)}."
            )
    if not chosen:
        raise DataError(f"{path} has no rows that name an image.")
    if chosen[1:] and all(kind_of(file.sheet) for file in chosen):
        spellings = {normalized_name(name): name for name in chosen[0].columns}
        others = (
            replace(file, columns=tuple(spellings.get(normalized_name(name), name) for name in file.columns))
            for file in chosen[1:]
        )
        return replace(chosen[0], more_sheets=tuple(others))
    return choose("sheet", [Reading(one, repr(one.sheet), {"data.sheet": one.sheet}) for one in chosen], path)


def _is_known(name: str, data: DataConfig) -> bool:
    if len(name) > 60 or not (plain := normalized_name(name)):
        return False
    is_stated = plain in map(normalized_name, (data.image_key or "", *data.label_key, *data.caption_key))
    return (
        is_stated or bool(IMAGE_NAME.fullmatch(plain) or caption_stem(name)) or label_rank(name) is not None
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
