"""Which of a table's columns hold the image, the captions and the label."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from clipft.data.captions import caption_fields, label_fields, plain_name, texts_in
from clipft.data.images import is_image_name
from clipft.errors import DataError, did_you_mean
from clipft.schema.data import DataConfig

_IMAGE_COLUMN = re.compile(r"(image|img|photo|picture)?(file)?(name|path)?s?|(image|img|photo)id|jpg|png")


class Row(NamedTuple):
    place: str  # like "line 12"
    cells: Mapping[str, object]
    problem: str | None = None


class Columns(NamedTuple):
    image: str
    captions: list[str]
    label: str | None


def names_an_image(cell: str) -> bool:
    return is_image_name(without_caption_number(cell.strip()))


def without_caption_number(cell: str) -> str:
    """Flickr8k and Flickr30k write `photo.jpg#3`."""
    name, mark, number = cell.rpartition("#")
    return name if mark and number.isdigit() and is_image_name(name) else cell


def is_url(cell: str) -> bool:
    return bool(re.match(r"(?!file:)[a-z][a-z0-9]+://", cell))


def image_in(cell: object) -> str | bytes:
    """A file's name or, as Hugging Face's Parquet files have it, the file itself."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    return cell if isinstance(cell, bytes) else str(cell).strip() if isinstance(cell, str | int) else ""


def is_known_column(name: str, data: DataConfig) -> bool:
    if len(name) > 60 or not plain_name(name):
        return False
    chosen = [plain_name(key) for key in (data.image_key, data.label_key, *data.caption_key) if key]
    known = _is_image_column(name) or caption_fields([name]) or label_fields([name])
    return plain_name(name) in chosen or bool(known)


def choose_columns(path: str, rows: Sequence[Row], data: DataConfig) -> Columns:
    """`rows` are the first few."""
    names = list(dict.fromkeys(name for row in rows for name in row.cells))

    def mostly(test: Callable[[object], object], candidates: Sequence[str]) -> list[str]:
        filled = {n: [c for row in rows if (c := row.cells.get(n)) not in (None, "")] for n in candidates}
        return [name for name, cells in filled.items() if 2 * sum(bool(test(c)) for c in cells) > len(cells)]

    def named(key: str, wanted: str) -> str:
        alike = [name for name in names if plain_name(name) == plain_name(wanted)]
        if wanted not in names and not alike:
            hint = did_you_mean(wanted, names)
            raise DataError(f"data.{key}={wanted} is not a column of {path}.{hint}\n{_columns_are(names)}")
        return wanted if wanted in names else alike[0]

    def only(purpose: str, readings: Sequence[str]) -> str:
        if len(readings) == 1:
            return readings[0]
        options = " or ".join(f"'{name}'" for name in readings)
        problem = f"the {purpose} column could be {options}" if readings else f"no {purpose} column is found"
        raise DataError(
            f"In {path}, {problem}. {_columns_are(names)}\nChoose with data.{purpose}_key=COLUMN."
        )

    if data.image_key:
        image = named("image_key", data.image_key)
    else:
        by_content = mostly(_is_local_image, names)
        by_name = [name for name in by_content or names if _is_image_column(name)]
        addresses = mostly(lambda cell: is_url(str(cell)), names)[:1]
        image = only(
            "image", by_content or by_name or addresses or [n for n in names if plain_name(n) == "id"]
        )
    others = [name for name in names if name != image]
    labels = [named("label_key", data.label_key)] if data.label_key else label_fields(others)
    captions = [named("caption_key", wanted) for wanted in data.caption_key]
    others = [name for name in others if name not in labels]
    if not captions and (readings := caption_fields(others)):
        only("caption", [reading[0] for reading in readings])
        captions = readings[0]
    if not captions and labels:
        if not data.label_key and (prose := mostly(_is_prose, others)):
            raise DataError(
                f"In {path}, the captions could be in '{prose[0]}', or come from the label '{labels[0]}'.\n"
                "Choose with data.caption_key=COLUMN or data.label_key=COLUMN."
            )
        return Columns(image, [], only("label", labels))
    captions = captions or [only("caption", mostly(_is_words, others))]
    return Columns(image, captions, labels[0] if len(labels) == 1 else None)


def _is_image_column(name: str) -> bool:
    return bool(plain_name(name) and _IMAGE_COLUMN.fullmatch(plain_name(name)))


def _is_local_image(cell: object) -> bool:
    image = image_in(cell)
    return isinstance(image, bytes) or (names_an_image(image) and not is_url(image))


def _is_words(cell: object) -> bool:
    return any(re.search(r"[^\W\d_]", text) and not is_url(text) for text in texts_in(cell))


def _is_prose(cell: object) -> bool:
    return any(text.count(" ") >= 3 for text in texts_in(cell))


def _columns_are(names: Sequence[str]) -> str:
    return f"Its columns are: {', '.join(name[:40] for name in names[:30])}."
