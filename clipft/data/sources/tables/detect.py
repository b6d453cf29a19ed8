"""A table's layout, which its first rows decide."""

import contextlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clipft.data.sources import roles, splits
from clipft.data.sources.cells import Row, group_in, image_in, is_url, label_rank, normalized_name
from clipft.data.sources.choice import Context
from clipft.data.sources.entries import entry_of
from clipft.data.sources.layout import Fields, TableLayout
from clipft.data.sources.paths import ImageRoot, Subfolders
from clipft.data.sources.tables.columns import columns_of, fields_of
from clipft.data.sources.tables.image_root import RootFinder
from clipft.data.sources.tables.read import image_cell, with_one_picture
from clipft.data.sources.tables.rows import read_rows
from clipft.data.sources.tables.table_file import detect_file
from clipft.data.sources.tables.workbook import refuse_uncalculated
from clipft.errors import DataError

_FOLDER_NAME = re.compile(r"(image|img|file)?(sub)?(path|folder|dir|directory)(name)?")
_HEAD_ROWS = 100


def detect_table(path: str, context: Context) -> TableLayout:
    return TableFinder(path, context).layout()


class TableFinder:
    """Finds the pictures first, so that a folder can tell whether the table is about its own."""

    def __init__(self, path: str, context: Context, within: str | None = None) -> None:
        self._guesses: list[str] = []
        file = detect_file(path, context.data, self._guesses)
        self._context, self._path, self._is_own = context, path, not within
        with contextlib.closing(read_rows(file, is_nested=True)) as rows:
            head = list(itertools.islice(rows, _HEAD_ROWS))
        if not any(row.cells for row in head):
            why = f" For {head[0].place}, {head[0].problem}." if head and head[0].problem else ""
            raise DataError(f"{path} has no rows that name an image and its caption.{why}")
        self._head, self._stated = head, context.stated()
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
        named_split = (
            splits.in_folders([file.sheet]) or splits.in_file_name(path) or splits.in_folders(folders)
        )
        self.located = TableLayout(file, fields, named_split=named_split)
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
        context, stated = self._context, self._stated
        fields = fields_of(self._columns, self._head, stated, self._path, self._guesses)
        if (
            self._is_own
            and context.role.is_training
            and stated.group
            and not (fields.group or fields.group_pattern)
        ):
            raise roles.no_such_column("group", stated.group, self._columns, self._path)
        own = [each for each in self._columns if each.name in fields.captions and not stated.captions]
        self.is_guess = any(each.ranks["caption"] >= roles.UNNAMED for each in own)
        used = {*fields.names, self.located.folder}
        outer = {name.partition(".")[0] for name in (each.name for each in self._columns) if "." in name}
        unused = tuple(each.name for each in self._columns if each.name not in used | outer)
        if not (fields.group or fields.group_pattern or "group" in fields.off):
            fields = replace(fields, group=self._continued_by(unused, fields))
        shares_text = bool(fields.group)
        unused = tuple(name for name in unused if name != fields.group)
        return replace(
            self.located, fields=fields, shares_text=shares_text, unused=unused, guesses=tuple(self._guesses)
        )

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

    def _with_folder_column(self, head: Sequence[Row], roots: RootFinder) -> TableLayout:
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
        likely += (name for name in names if name == plain.fields.split or label_rank(name) is not None)
        likely += (name for name in names if any(str(row.cells.get(name)).strip() in nearby for row in head))
        tables = [replace(plain, folder=name, split_folders=by_kind) for name in dict.fromkeys(likely)]
        if not tables:
            return plain
        tables.append(plain)
        found = [roots.best_roots(list({image_cell(row, each) for row in head}))[1] for each in tables]
        return tables[found.index(max(found))] if any(found) else plain
