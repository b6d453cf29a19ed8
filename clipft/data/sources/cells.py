"""What the name of a field, and a cell or a JSON value, can say about a picture."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from clipft.data.images import is_image_name

CAPTION_NAMES = frozenset(
    {"caption", "captions", "text", "texts", "txt", "sentence", "sentences", "description", "descriptions"}
    | {"alt", "alttext", "prompt", "title"}
)
# In order of priority.
LABEL_NAMES = (
    {"classname", "labelname", "categoryname"},
    {"label", "class", "cls", "category"},
    {"classid", "labelid", "categoryid", "classindex", "target"},
)
LABEL_SEPARATORS = re.compile(r"[|;,\n]")
_SURROGATES = re.compile("[\ud800-\udfff]")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NOT_WORDS = re.compile(
    r"[!-~]*\d{3}[!-~]*"  # an id
    r"|[0-9a-f-]{16,}"
    r"|[a-z][a-z0-9]+://\S+"
    r"|(\S*|[^,]*[/\\][^,]*)\.(jpe?g|png|webp|gif|bmp|tiff?|heic|avif|json|txt|xml|npy|npz|mp4|pdf)"
    r"|([a-z]:)?[/\\]\S+"
    r"|[\d/.-]{8,10}([t ][\d:.,+-]+ ?[a-z]{0,4})?"
    rf"|([a-z]{{3,9}},? )?(\d\d?(st|nd|rd|th)?[ -])?{_MONTH}[ .,-]+\d[\d:,. +-]*((st|nd|rd|th|am|pm|utc|gmt)"
    r"[\d:,. +-]*){0,3}",
    re.IGNORECASE,
)
_LONGEST_IDENTIFIER = 300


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
    return bool(re.match(r"(?!file:)[a-z][a-z0-9]+://", cell, re.IGNORECASE))


def image_in(cell: object) -> str | bytes:
    """The image's path, or its bytes, which Hugging Face's Parquet files store in the cell."""
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    return str(cell).strip() if isinstance(cell, str | int) else ""


def normalized_name(name: str) -> str:
    """A field's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def caption_fields(names: Iterable[str]) -> list[list[str]]:
    """The groups of fields that could hold the captions. `caption_1` and `caption_2` are one group."""
    candidates: dict[str, list[str]] = {}
    for name in names:
        stem = normalized_name(name).removeprefix("image").rstrip("0123456789")
        if stem in CAPTION_NAMES:
            candidates.setdefault(stem, []).append(name)
    explicit = [fields for stem, fields in candidates.items() if stem.startswith("caption")]
    return explicit or list(candidates.values())


def label_fields(names: Sequence[str]) -> list[str]:
    for group in LABEL_NAMES:
        if found := [name for name in names if normalized_name(name) in group]:
            return found
    return []


def texts_in(value: object) -> list[str]:
    """The non-empty strings in a cell or a JSON value. Each run of white space becomes one space."""
    texts = map(_cleaned, (value,) if isinstance(value, str) else _strings(value))
    return [text for text in texts if text]


def captions_in(value: object, lines: str | None) -> list[str]:
    """`lines` is `data.caption_lines`."""
    if lines not in ("each", "first"):
        return texts_in(value)
    most = 1 if lines == "first" else None
    return [line for text in _strings(value) for line in texts_in(text.splitlines())[:most]]


def is_identifier(text: str) -> bool:
    """Whether it is an id, a date, a path or an address, none of which describes a picture."""
    return len(text) <= _LONGEST_IDENTIFIER and bool(_NOT_WORDS.fullmatch(text))


def is_class_number(label: str) -> bool:
    return label.isascii() and label.isdigit() and len(label) < 10


def labels_in(value: object, multi_label: bool | None, separator: str | None) -> tuple[list[str], str]:
    """The labels, and the text if it may list several and was not split. A list's items never are."""
    if separator and isinstance(value, str):
        return texts_in(value.split(None if separator in ("space", " ") else separator)), ""
    if not (isinstance(value, str) and LABEL_SEPARATORS.search(value)):
        return texts_in(value), ""
    pieces = texts_in(LABEL_SEPARATORS.split(value))
    if multi_label:
        return pieces, ""
    return texts_in(value), value.strip() if len(pieces) > 1 else ""


def group_in(value: object) -> str:
    """Spellings that may mean one patient or product give one group."""
    group = unicodedata.normalize("NFKC", " ".join(texts_in(value))).casefold().removesuffix(".0")
    return "" if group in ("nan", "null", "n/a", "#n/a") else group


def group_in_path(path: str, pattern: str | None) -> str:
    match = re.search(pattern, path) if pattern else None
    return group_in(match[1]) if match else ""


def _cleaned(text: str) -> str:
    return " ".join((text if text.isascii() else _SURROGATES.sub("\ufffd", text)).replace("\0", " ").split())


def _strings(value: object, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, int | float) and value == value:  # pandas writes NaN for an empty cell
        yield str(value)
    elif isinstance(value, list) and depth < 3:
        for item in value:
            yield from _strings(item, depth + 1)
    elif isinstance(value, dict) and depth < 3:
        field = next((name for name in ("caption", "raw", "text", "choices") if name in value), None)
        yield from _strings(value.get(field), depth + 1)
