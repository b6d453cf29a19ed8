"""A row of a table, and what its cells can say about an image."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from clipft.data.images import is_image_name


class Row(NamedTuple):
    place: str  # like "line 12"
    cells: Mapping[str, object]
    problem: str | None = None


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
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    return cell if isinstance(cell, bytes) else str(cell).strip() if isinstance(cell, str | int) else ""
