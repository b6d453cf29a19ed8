"""Which of a table's columns hold the image, the captions and the label."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from clipft.config.schema import DataConfig
from clipft.data.images import is_image_name
from clipft.data.sources.captions import caption_fields, label_fields, normalized_name, texts_in
from clipft.errors import DataError, did_you_mean

_IMAGE_COLUMN = re.compile(r"(image|img|photo|picture)?(file)?(name|path)?s?|(image|img|photo)id|jpg|png")


class Row(NamedTuple):
    place: str  # like "line 12"
    cells: Mapping[str, object]
    problem: str | None = None


class Columns(NamedTuple):
    image: str
    captions: list[str]
    label: str | None
    negatives: str | None


def names_an_image(cell: str) -> bool:
    return is_image_name(without_caption_number(cell.strip()))


def without_caption_number(cell: str) -> str:
    """Flickr8k and Flickr30k write `photo.jpg#3`."""
    name, mark, number = cell.rpartition("#")
    return name if mark and number.isdigit() and is_image_name(name) else cell


def is_url(cell: str) -> bool:
    return bool(re.match(r"(?!file:)[a-z][a-z0-9]+://", cell))


def image_in(cell: object) -> str | bytes:
    """The image's path, or its bytes, which Hugging Face's Parquet files store in the cell."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    return cell if isinstance(cell, bytes) else str(cell).strip() if isinstance(cell, str | int) else ""


def is_known_column(name: str, data: DataConfig) -> bool:
    if len(name) > 60 or not normalized_name(name):
        return False
    chosen = [normalized_name(key) for key in (data.image_key, data.label_key, *data.caption_key) if key]
    known = _is_image_column(name) or caption_fields([name]) or label_fields([name])
    return normalized_name(name) in chosen or bool(known)


def choose_columns(path: str, rows: Sequence[Row], data: DataConfig) -> Columns:
    """Choose by the `data` keys, else by the column names, else by the content of the first `rows`."""
    finder = _ColumnFinder(path, rows)
    image = finder.named("image_key", data.image_key) if data.image_key else finder.image_column()
    # Validation data is read with the same keys, and needs no wrong captions.
    negatives = finder.spelt_like(data.negative_key) if data.negative_key else None
    others = [name for name in finder.names if name not in (image, negatives)]
    labels = [finder.named("label_key", data.label_key)] if data.label_key else label_fields(others)
    captions = [finder.named("caption_key", wanted) for wanted in data.caption_key]
    others = [name for name in others if name not in labels]
    if not captions and (candidates := caption_fields(others)):
        finder.only("caption", [candidate[0] for candidate in candidates])
        captions = candidates[0]
    if not captions and labels:
        if not data.label_key and (prose := finder.mostly(_is_prose, others)):
            raise DataError(
                f"In {path}, the captions could be in '{prose[0]}', or come from the label '{labels[0]}'.\n"
                "Choose with data.caption_key=COLUMN or data.label_key=COLUMN."
            )
        return Columns(image, [], finder.only("label", labels), negatives)
    captions = captions or [finder.only("caption", finder.mostly(_has_letters, others))]
    return Columns(image, captions, labels[0] if len(labels) == 1 else None, negatives)


class _ColumnFinder:
    """Finds columns by their names and by the cells of a table's first rows."""

    def __init__(self, path: str, rows: Sequence[Row]) -> None:
        self.path, self.rows = path, rows
        self.names = list(dict.fromkeys(name for row in rows for name in row.cells))
        self._listing = f"Its columns are: {', '.join(name[:40] for name in self.names[:30])}."

    def image_column(self) -> str:
        by_content = self.mostly(_is_local_image, self.names)
        by_name = [name for name in self.names if _is_image_column(name)]
        addresses = self.mostly(lambda cell: is_url(str(cell)), self.names)[:1]
        ids = [name for name in self.names if normalized_name(name) == "id"]
        return self.only("image", by_content or by_name or addresses or ids)

    def mostly(self, test: Callable[[object], bool], candidates: Sequence[str]) -> list[str]:
        """The columns in which most non-empty cells pass the test."""
        filled = {
            name: [cell for row in self.rows if (cell := row.cells.get(name)) not in (None, "")]
            for name in candidates
        }
        return [name for name, cells in filled.items() if 2 * sum(map(test, cells)) > len(cells)]

    def spelt_like(self, wanted: str) -> str | None:
        alike = (name for name in self.names if normalized_name(name) == normalized_name(wanted))
        return wanted if wanted in self.names else next(alike, None)

    def named(self, key: str, wanted: str) -> str:
        if (found := self.spelt_like(wanted)) is None:
            hint = did_you_mean(wanted, self.names)
            raise DataError(f"data.{key}={wanted} is not a column of {self.path}.{hint}\n{self._listing}")
        return found

    def only(self, purpose: str, candidates: Sequence[str]) -> str:
        if len(candidates) == 1:
            return candidates[0]
        options = " or ".join(f"'{name}'" for name in candidates)
        problem = (
            f"the {purpose} column could be {options}" if candidates else f"no {purpose} column is found"
        )
        raise DataError(f"In {self.path}, {problem}. {self._listing}\nChoose with data.{purpose}_key=COLUMN.")


def _is_image_column(name: str) -> bool:
    return bool(normalized_name(name) and _IMAGE_COLUMN.fullmatch(normalized_name(name)))


def _is_local_image(cell: object) -> bool:
    image = image_in(cell)
    return isinstance(image, bytes) or (names_an_image(image) and not is_url(image))


def _has_letters(cell: object) -> bool:
    return any(re.search(r"[^\W\d_]", text) and not is_url(text) for text in texts_in(cell))


def _is_prose(cell: object) -> bool:
    return any(text.count(" ") >= 3 for text in texts_in(cell))
