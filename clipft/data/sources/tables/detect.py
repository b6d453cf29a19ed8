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
from clipft.data.sources import roles, splits
from clipft.data.sources.cells import (
    Row,
    caption_stem,
    group_in,
    image_in,
    is_url,
    label_rank,
    names_an_image,
    normalized_name,
    texts_in,
)
from clipft.data.sources.entries import entry_of
from clipft.data.sources.layout import Context, Fields, Reading, TableFile, TableLayout, choose
from clipft.data.sources.paths import ImageRoot, Subfolders, as_path
from clipft.data.sources.roles import IMAGE_NAME, columns_of, fields_of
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
from clipft.data.sources.tables.workbook import refuse_uncalculated
from clipft.errors import DataError, did_you_mean
from clipft.util.locations import local_path, redact

_FOLDER_NAME = re.compile(r"(image|img|file)?(sub)?(path|folder|dir|directory)(name)?")
_HEAD_ROWS = 100
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_EXTENSIONS = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet", *_WORKBOOKS)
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
    """Finds the pictures first, so that a folder can tell whether the table is about its own."""

    def __init__(self, path: str, context: Context, within: str | None = None) -> None:
        self._guesses: list[str] = []
        file = detect_file(path, context.data, self._guesses)
        with contextlib.closing(read_rows(file, is_nested=True)) as rows:
            head = list(itertools.islice(rows, _HEAD_ROWS))
        if not any(row.cells for row in head):
            why = f" For {head[0].place}, {head[0].problem}." if head and head[0].problem else ""
            raise DataError(f"{path} has no rows that name an image and its caption.{why}")
        self._path, self._head, self._stated = path, head, context.stated()
        self._needs_group = self._stated.group and context.role.is_training and not within
        self._columns = columns_of(head, bool(context.data.class_names), len(head) < _HEAD_ROWS)
        urls = [each.name for each in self._columns if each.holds is roles.Holds.PICTURE_URLS]
        roots = RootFinder(path, context, urls)
        # Beside addresses, a column `name` is a product's, unless the pictures are here under those names.
        for name in (each.name for each in self._columns if urls and normalized_name(each.name) == "name"):
            cells = [str(image_in(row.cells.get(name))) for row in head]
            if not self._stated.image and roots.best_roots(cells)[1]:
                self._stated = replace(self._stated, image=name)
        found = fields_of(self._columns, head, self._stated, path, [], only_pictures=True)
        fields = Fields(found.image, split=found.split, is_literal=found.is_literal)
        refuse_uncalculated(path, head[0], [fields.image])
        head = list(with_one_picture(head, fields))
        folders = os.path.relpath(os.path.dirname(path), within).split(os.sep) if within else ()
        split = splits.in_folders([file.sheet]) or splits.in_file_name(path) or splits.in_folders(folders)
        self.located = TableLayout(file, fields, named_split=split)
        if any(isinstance(image_in(row.cells.get(fields.image or "")), bytes) for row in head):
            return
        self.located = replace(self.located, downloads=True)
        cells = [image_cell(row, self.located) for row in head]
        if any(map(is_url, cells)) and not roots.best_roots(cells)[1]:
            self.located = replace(self.located, root=roots.home, is_all_remote=True)
            return
        table = self._with_folder_column(head, roots)
        root = roots.root([image_cell(row, table) for row in head], within)
        self.located = replace(table, root=root.folder, tail=root.tail, anywhere=isinstance(root, Subfolders))
        if not Path(root.folder).is_relative_to(roots.home):
            self._guesses.append(f"its images are taken to be in {root.folder}. See data.image_root.")

    def layout(self) -> TableLayout:
        stated = self._stated
        fields = fields_of(self._columns, self._head, stated, self._path, self._guesses)
        if self._needs_group and not (fields.group or fields.group_pattern):
            raise roles.no_such_column("group", stated.group or "", self._columns, self._path)
        own = [each for each in self._columns if each.name in fields.captions and not stated.captions]
        self.is_guess = any(each.ranks["caption"] >= roles.UNNAMED for each in own)
        used = {*fields.names, self.located.folder}
        outer = {name.partition(".")[0] for name, *_ in self._columns if "." in name}
        unused = tuple(each.name for each in self._columns if each.name not in used | outer)
        if not (fields.group or fields.group_pattern or "group" in fields.off):
            fields = replace(fields, group=self._continued_by(unused, fields))
        unused = tuple(name for name in unused if name != fields.group)
        layout = replace(self.located, fields=fields, shares_text=bool(fields.group))
        return replace(layout, unused=unused, guesses=tuple(self._guesses))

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

    def _with_folder_column(self, head: Sequence[Row], roots: "RootFinder") -> TableLayout:
        """With the column that completes the paths, unless they are complete as they stand."""
        plain = self.located
        if all(map(ImageRoot(roots.home).find, filter(None, (image_cell(row, plain) for row in head)))):
            return plain
        nearby = roots.nearby_names()
        kinds = [(splits.kind_of(splits.in_paths([name])), name) for name in nearby]
        counts = Counter(kind for kind, _ in kinds)
        by_kind = {kind: name for kind, name in kinds if kind and counts[kind] == 1}
        names = [each.name for each in self._columns if each.name != plain.fields.image]
        likely = [name for name in names if _FOLDER_NAME.fullmatch(normalized_name(name))]
        known = plain.fields.split, self._stated.label
        likely += (name for name in names if name in known or label_rank(name) is not None)
        likely += (
            n for n in names if 2 * sum(str(row.cells.get(n)).strip() in nearby for row in head) > len(head)
        )
        tables = [replace(plain, folder=name, split_folders=by_kind) for name in dict.fromkeys(likely)]
        if not tables:
            return plain
        tables.append(plain)
        found = [roots.best_roots(list({image_cell(row, each) for row in head}))[1] for each in tables]
        return tables[found.index(max(found))] if any(found) else plain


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
    found: dict[str, tuple[TableFile, bool]] = {}
    names = []
    for name, own in workbook.sheets(path):
        names.append(name)
        rows = list(itertools.islice(own, _HEAD_LINES))
        line, columns = _header(rows, data) if rows else (0, [])
        below = [cells for number, cells in rows if number > line]
        pictures = sum(any(names_an_image(cell) or is_url(cell) for cell in cells) for cells in below)
        plain = set(map(normalized_name, columns))
        is_known = (
            normalized_name(data.image_key) in plain
            if data.image_key
            else any(map(IMAGE_NAME.fullmatch, plain - {"name"}))
        )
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


class RootFinder:
    def __init__(self, table: str, context: Context, addresses: Sequence[str] = ()) -> None:
        self._addresses = addresses  # the table's columns of URLs
        self._any_case = not context.stated().is_literal
        self.table, self.context, self.is_stated = table, context, bool(context.data.image_root)
        self.home = local_path(context.data.image_root or os.path.dirname(table))

    def root(self, cells: Sequence[str], within: str | None) -> ImageRoot:
        """The folder nearest the table in which most of these paths exist. `within` settles a tie."""
        cells = list(dict.fromkeys(filter(None, cells)))
        best, most = self.best_roots(cells)
        is_bare = bool(cells) and not any("/" in as_path(cell) for cell in cells)
        is_below = all(root.folder.startswith(self.home + os.sep) for root in best)
        if is_bare and is_below and (best or self.is_stated or within):
            top = self.home if best or self.is_stated else within or self.home
            anywhere = Subfolders.of(top, self._any_case)
            if anywhere and max(1, most) <= _hits(anywhere, cells):
                return anywhere
        if not best:
            raise self._not_found(cells)
        if settled := [root for root in best if root.folder == within]:
            return settled[0]
        root: ImageRoot = choose("image folder", _readings(best), self.table)
        self.context.ask("image folder", _readings([root, *self._rivals(root, cells, is_bare)]), self.table)
        return root

    def best_roots(self, cells: Sequence[str]) -> tuple[list[ImageRoot], int]:
        best: list[ImageRoot] = []
        most = 0
        for tail in (0, 3, 2, 1) if any(re.match(r"/|[A-Za-z]:", as_path(cell)) for cell in cells) else (0,):
            for tier in self._candidates():
                roots = (ImageRoot(folder, tail, self._any_case) for folder in tier)
                hits = {root: _hits(root, cells) for root in roots}
                if (top := max(hits.values(), default=0)) > most:
                    best, most = [root for root in hits if hits[root] == top], top
                if 2 * most > len(cells):
                    return best, most
        return best, most

    def nearby_names(self) -> set[str]:
        """Of the folders that a column could name."""
        near = [*_subfolders(self.home), *_subfolders(os.path.dirname(self.home))]
        holders = (folder for folder in near if os.path.basename(folder).lower() in _IMAGE_FOLDERS)
        inner = (path for folder in holders for path in _subfolders(folder))
        return set(map(os.path.basename, (*near, *inner)))

    def _candidates(self) -> Iterator[list[str]]:
        """In tiers, the likeliest first."""
        yield from ([folder] for folder in (self.home, *self._outer_folders()))
        for folder in (self.home,) if self.is_stated else (self.home, os.path.dirname(self.home)):
            near = _subfolders(folder)
            yield [path for path in near if os.path.basename(path) in os.path.basename(self.table)]
            yield list(filter(self._is_named_alike, near))
            yield near
        zipped = list(_archives(self.home))
        for tier in (zipped, [path for archive in zipped for path in _subfolders(archive)]):
            yield list(filter(self._is_named_alike, tier))
            yield tier

    def _outer_folders(self) -> list[str]:
        parent = os.path.dirname(self.home)
        return [] if self.is_stated else [parent, os.path.dirname(parent), os.getcwd()]

    def _rivals(self, root: ImageRoot, cells: Sequence[str], is_bare: bool) -> Iterator[ImageRoot]:
        """Other folders in which the same cells name other files. The table's own folder has no rival."""
        if root.folder == self.home:
            return
        others: list[ImageRoot | None] = []
        if root.folder in self._outer_folders():
            folders = *self._outer_folders(), *_subfolders(self.home)
            others += (ImageRoot(folder, root.tail, False) for folder in folders)
            others += [Subfolders.of(self.home, False)] if is_bare else []
        elif not self._is_named_alike(root.folder):
            beside = _subfolders(os.path.dirname(root.folder))
            others += (ImageRoot(folder, root.tail, False) for folder in beside)
        for other in filter(None, others):
            found = ((root.find(cell), other.find(cell)) for cell in cells)
            if any(ours and theirs and not _is_same(ours, theirs) for ours, theirs in found):
                yield other

    def _is_named_alike(self, folder: str) -> bool:
        """COCO keeps captions_val2017.json near val2017/, and others valid.csv beside val_images/."""
        name = os.path.basename(folder).removesuffix(".zip")
        kind = splits.kind_of(splits.in_file_name(self.table))
        is_same_split = kind is not None and kind == splits.kind_of(splits.in_paths([name]))
        return is_same_split or name in os.path.basename(self.table)

    def _not_found(self, cells: Sequence[str]) -> DataError:
        example = f", like '{redact(cells[0])[:200]}'," if cells else ""
        download = "".join(f" To download them, add data.image_key={name}." for name in self._addresses[:1])
        return DataError(
            f"The images that {self.table} names{example} are not found from {self.home}.\n"
            f"Name their folder with data.image_root, or their column with data.image_key.{download}"
        )


def _readings(roots: Sequence[ImageRoot]) -> list[Reading]:
    distinct: dict[str, ImageRoot] = {}
    for root in roots:
        distinct.setdefault(os.path.realpath(root.folder), root)
    return [Reading(root, root.folder, {"data.image_root": root.folder}) for root in distinct.values()]


def _hits(root: ImageRoot, cells: Sequence[str]) -> int:
    return sum(root.find(cell) is not None for cell in cells)


def _subfolders(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        names = sorted(name for name, is_dir in archives.list_folder(folder) if is_dir)
        return [os.path.join(folder, name) for name in names[:_MAX_SUBFOLDERS]]
    return []


def _archives(folder: str) -> Iterator[str]:
    """The zip files that can be read."""
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        with contextlib.suppress(DataError):
            if name.lower().endswith(".zip") and list(archives.list_folder(os.path.join(folder, name))):
                yield os.path.join(folder, name)


def _is_same(one: str, other: str) -> bool:
    return one == other if archives.split(one) or archives.split(other) else os.path.samefile(one, other)
