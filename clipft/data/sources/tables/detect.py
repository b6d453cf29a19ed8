"""A table's layout, which its first rows decide."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clipft.data.sources import splits
from clipft.data.sources.cells import Row, image_in, is_url, normalized_name
from clipft.data.sources.choice import Context
from clipft.data.sources.layout import Fields, TableLayout
from clipft.data.sources.paths import ImageRoot, Subfolders
from clipft.data.sources.tables.columns import ColumnFinder
from clipft.data.sources.tables.image_root import RootFinder
from clipft.data.sources.tables.read import image_cell
from clipft.data.sources.tables.rows import read_rows
from clipft.data.sources.tables.table_file import detect_file
from clipft.data.sources.tables.workbook import refuse_uncalculated
from clipft.errors import DataError

_HEAD_ROWS = 100


def detect_table(path: str, context: Context) -> TableLayout:
    table = TableFinder(path, context)
    layout = table.layout()
    table.columns.refuse_without_group(layout.fields, context.role)
    return layout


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
        self.columns = ColumnFinder(path, head, context.data, self._guesses)
        refuse_uncalculated(path, head[0], [self.columns.image])
        if name := _local_names(self.columns, head, RootFinder(path, context)):
            self.columns.image = name
        folders = os.path.relpath(os.path.dirname(path), within).split(os.sep) if within else ()
        named_split = (
            splits.in_folders([file.sheet]) or splits.in_file_name(path) or splits.in_folders(folders)
        )
        fields = Fields(self.columns.image, split=self.columns.split)
        self.located = TableLayout(file, fields, named_split=named_split)
        if any(isinstance(image_in(row.cells.get(self.columns.image)), bytes) for row in head):
            return
        roots = RootFinder(path, context, self.columns.addresses())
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
        fields = self.columns.fields()
        if not (fields.group or fields.group_pattern):
            fields = replace(fields, group=self.columns.continued_by(fields))
        shares_text = bool(fields.group)
        used = {*fields.names, self.located.folder}
        unused = tuple(name for name in self.columns.leaves if name not in used)
        return replace(
            self.located, fields=fields, shares_text=shares_text, unused=unused, guesses=tuple(self._guesses)
        )

    def _with_folder_column(self, head: Sequence[Row], roots: RootFinder) -> TableLayout:
        """With the column that completes the paths, unless they are complete as they stand."""
        plain = self.located
        if all(map(ImageRoot(roots.home).find, filter(None, (image_cell(row, plain) for row in head)))):
            return plain
        nearby = roots.nearby_names()
        kinds = [(splits.kind_of(splits.in_paths([name])), name) for name in nearby]
        counts = Counter(kind for kind, _ in kinds)
        by_kind = {kind: name for kind, name in kinds if kind and counts[kind] == 1}
        tables = [replace(plain, folder=name, split_folders=by_kind) for name in self.columns.folders(nearby)]
        if not tables:
            return plain
        tables.append(plain)
        found = [roots.best_roots(list({image_cell(row, each) for row in head}))[1] for each in tables]
        return tables[found.index(max(found))] if any(found) else plain


def _local_names(columns: ColumnFinder, head: Sequence[Row], roots: RootFinder) -> str | None:
    """Beside addresses, a column `name` is a product's, unless the pictures are here under those names."""
    if columns.data.image_key or columns.image not in columns.addresses():
        return None
    for name in (name for name in columns.names if normalized_name(name) == "name"):
        if roots.best_roots([str(image_in(row.cells.get(name))) for row in head])[1]:
            return name
    return None
