"""What `embed` and `search` are given: a folder's pictures, or a table's with the cells beside each."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from clipft.config.compose import Overrides
from clipft.config.convert import replaced
from clipft.config.schema import OFF, CacheConfig, Config, DataConfig
from clipft.data.datasets import open_images
from clipft.data.sample import Sample
from clipft.data.sources.catalog import Catalog
from clipft.data.sources.cells import refuse_uncalculated
from clipft.data.sources.labels import Labeller
from clipft.data.sources.layout import Context, Role, TableLayout
from clipft.data.sources.tables.detect import TableFinder, is_table_name
from clipft.data.sources.tables.read import image_cell, rows_of
from clipft.data.stream.order import Dataset
from clipft.errors import ConfigError
from clipft.reporting import console

_KEYS = ("image_key", "image_root", "separator", "sheet", "encoding", "private_urls", "workers", "prefetch")


@dataclass(frozen=True)
class PictureRows:
    pictures: Dataset
    columns: dict[str, list[Any]] = field(default_factory=dict)
    layout: TableLayout | None = None

    def keys(self, samples: list[Sample]) -> list[Any]:
        """The numbers of their rows in a table, or else their paths."""
        return [int(sample.captions[0]) if self.layout else sample.key for sample in samples]

    def names(self, keys: list[Any]) -> list[str]:
        return [self.columns["image"][row] for row in keys] if self.layout else keys


class _RowCatalog(Catalog):
    """No row needs a text, and none is joined to another."""

    def _layout_name(self, path: str, data: DataConfig) -> str:
        return f"rows {super()._layout_name(path, data)}"

    def _detect(self, path: str, context: Context) -> TableLayout:
        return replace(TableFinder(path, context).located, keeps_rows=True, obeys_marks=False)


def is_table(images: object) -> bool:
    path = os.path.expanduser(images) if isinstance(images, str | os.PathLike) else ""
    return (is_table_name(path) or path.lower().endswith(".txt")) and not os.path.isdir(path)


def open_rows(location: str, cache: CacheConfig, overrides: Overrides) -> PictureRows:
    """Only the `data` keys of `overrides` count, since a run's own describe its training data."""
    if not is_table(location):
        return PictureRows(open_images(location, cache))
    keys = {key: overrides.touched[key] for key in overrides.own_values if key.startswith("data.")}
    if idle := [key for key in keys if key.removeprefix("data.") not in _KEYS]:
        raise ConfigError(f"{idle[0]} has no effect here, since every row is embedded. Leave it out.")
    catalog, data = (
        _RowCatalog(),
        replace(replaced(Config(), keys).data, caption_key=(OFF,), val_split=("all",)),
    )
    (source,) = catalog.open([location], data, cache, Role("images", False))
    if len(source.parts) > 1:
        raise ConfigError(f"{location} names several tables. Name one.")
    for note in source.findings.notes:
        console.warn(note)
    (layout,) = catalog.layouts.values()
    assert isinstance(layout, TableLayout)
    return PictureRows(Dataset(source.parts, Labeller("{}")), _columns(layout), layout)


def _columns(layout: TableLayout) -> dict[str, list[Any]]:
    """`image` is the picture as the table names it. In `a, b`, the space is no part of a cell."""
    images: list[Any] = []
    columns: dict[str, list[Any]] = {}
    for number, row in enumerate(rows_of(layout)):
        refuse_uncalculated(layout.file.path, row, row.cells if layout.file.marks_formulas else ())
        cell = row.cells.get(layout.fields.image or "")
        stored_as = (isinstance(cell, dict) and cell.get("path")) or row.place
        images.append(image_cell(row, layout) if layout.root else stored_as)
        for name in row.cells.keys() - columns.keys() and row.cells:
            columns.setdefault(name, [None] * number)
        for name, cells in columns.items():
            cell = row.cells.get(name)
            cells.append(cell.strip() if layout.file.columns and isinstance(cell, str) else cell)
    if layout.fields.image == "image" or not layout.root:
        del columns[layout.fields.image or ""]
    for name in sorted(columns.keys() & {"image", "embedding"}):
        other = name
        while other in columns:
            other = f"table_{other}"
        console.warn(f"The column {name!r} of {layout.file.path} is kept as {other!r}.")
        columns[other] = columns.pop(name)
    return {"image": images} | columns
