"""What the name of a field, and a cell or a JSON value, can say about a picture."""

import ast
import contextlib
import functools
import html
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from clipft.data.images import IMAGE_EXTENSIONS, is_image_name
from clipft.data.sample import MAX_CAPTION_CHARACTERS
from clipft.errors import DataError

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
UNCALCULATED = "\ue000"  # stands for a formula with no result. It is no letter, so it is no caption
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
_LONGEST_IDENTIFIER, _DEEPEST = 300, 16
_YES = "1 true t yes y x ✓ wahr vrai verdadero pos positive relevant match correct"
_NO = "0 false f no n falsch faux falso neg negative irrelevant mismatch no_match incorrect wrong foil"
_TRUTH = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)
_MISSING = ("nan", "null", "n/a", "#n/a")
_STRING = r"'(?:[^'\\]|\\.)*+'" + r'|"(?:[^"\\]|\\.)*+"'
_LIST_OF_STRINGS = re.compile(rf"\[(?:(?:{_STRING}|null|None|nan)[,\s]*+)++\]")
LISTS = ("['", '["', '{"text"', '{"caption"', '{"choices"')  # how a cell that holds one begins
# A comma or a space may be part of a name, so it counts only after an extension or before an address.
_BETWEEN_PICTURES = re.compile(rf"(?i)(\.(?:{'|'.join(IMAGE_EXTENSIONS)}))[\s,;|]++|[\s,;|](?=https?://)")
_ANY_GAP = re.compile(r"[\s,;|]")
# A lone `<b>` or `<sks>` may be a word.
_TAG = re.compile(r"(?i)</[a-z][a-z0-9]*>|<(br|p|li|hr) ?/?>|<[a-z]+ [a-z-]+=[^<>]*>")
_ENTITY = re.compile(r"&#?\w{1,30};")
_TAG_END = r"""(="[^"<]*"|='[^'<]*'|[^<>])*+>"""
_UNSHOWN = re.compile(  # what is hidden, and tags that stand inside a word
    r"(?is)<(style|script)\b.*?(</\1\s*>|$)|<!--.*?(-->|$)"
    rf"|</?([abiu]|em|strong|span|font|su[bp]|small|mark)(?![\w:-]){_TAG_END}"
)
_ANY_TAG = re.compile(rf"<([/!?]|!\[)?[a-zA-Z]{_TAG_END}")


class Row(NamedTuple):
    place: str  # like "line 12"
    cells: Mapping[str, object]
    problem: str | None = None
    gallery: str = ""  # the first picture of its cell, if that lists several
    mate_of: "Row | None" = None  # its picture matches that row's, or is wrong for it


def refuse_uncalculated(path: str, row: Row, columns: Iterable[str | None]) -> None:
    if name := next((name for name in columns if row.cells.get(name or "") == UNCALCULATED), None):
        raise DataError(
            f"In {path}, {row.place}, the formula under {name!r} has never been calculated.\n"
            "Open the file in a spreadsheet, recalculate it and save it."
        )


def names_an_image(cell: str) -> bool:
    return is_image_name(without_caption_number(cell.strip()))


def without_caption_number(cell: str) -> str:
    """Flickr8k and Flickr30k write `photo.jpg#3`."""
    name, mark, number = cell.rpartition("#")
    return name if mark and number.isdigit() and is_image_name(name) else cell


def is_url(cell: str) -> bool:
    return "://" in cell and bool(re.match(r"(?!file:)[a-z][a-z0-9]+://", cell, re.IGNORECASE))


def image_in(cell: object) -> str | bytes:
    """The image's path, or its bytes, which Hugging Face's Parquet files store in the cell."""
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    return str(cell).strip() if isinstance(cell, str | int) else ""


def pictures_in(cell: object) -> list[object]:
    """The pictures that a cell lists, or else the cell alone."""
    cell = parsed_list(cell, LISTS)
    if isinstance(cell, str) and _ANY_GAP.search(cell):
        pieces = _BETWEEN_PICTURES.sub("\\1\0", cell).split("\0")
        names = [name for piece in pieces if (name := piece.strip(" \t\r\n,;|"))]
        if names and is_url(names[0]) and not all(map(is_url, names)):  # one address with bars in it
            return [cell]
        return [*names] if names and all(names_an_image(name) or is_url(name) for name in names) else [cell]
    return ([each for each in cell if each] if isinstance(cell, list) else []) or [cell]


def parsed_list(cell: object, opening: str | tuple[str, ...], mends: bool = True) -> object:
    """pandas writes a list as `['a dog', 'a puppy']`, numpy with no commas, and JSON with `null`."""
    if not (isinstance(cell, str) and cell.startswith(opening)):
        return cell
    if mends and _LIST_OF_STRINGS.fullmatch(cell):
        cell = f"[{', '.join(re.findall(_STRING, cell))}]"
    unreadable = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
    with contextlib.suppress(*unreadable), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(cell) if len(cell) <= MAX_CAPTION_CHARACTERS else cell
    return cell


def whole_number(cell: object) -> int | None:
    try:
        number = float(str(cell).replace(",", "."))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None


def flag_text(cell: object) -> str:
    """The same for `1`, `1.0` and `1,0`, and for any letter case."""
    text = "".join(texts_in(cell)).casefold()
    text = "" if text in _MISSING else text
    return text if text in _TRUTH or (number := whole_number(text)) is None else str(number)


def truth_of(cell: object) -> bool | None:
    return _TRUTH.get(flag_text(cell))


@functools.lru_cache(4096)
def normalized_name(name: str) -> str:
    """A field's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def caption_stem(name: str) -> str:
    """Empty unless the name is one for captions. `caption_1` and `caption_2` have the same."""
    stem = normalized_name(name).removeprefix("image").rstrip("0123456789")
    return stem if stem in CAPTION_NAMES else ""


def label_rank(name: str) -> int | None:
    return next((rank for rank, names in enumerate(LABEL_NAMES) if normalized_name(name) in names), None)


def texts_in(value: object) -> list[str]:
    """The non-empty strings in a cell or a JSON value. Each run of white space becomes one space."""
    if isinstance(value, str):
        return [text] if (text := _cleaned(value)) else []
    return [text for text in map(_cleaned, _strings(value)) if text]


def captions_in(value: object, lines: str | None, keeps_markup: bool) -> list[str]:
    """`lines` is `data.caption_lines`."""
    captions = []
    for text in (value,) if isinstance(value, str) else _strings(value):
        text = text if keeps_markup else without_markup(text)
        found = texts_in(text.splitlines() if lines in ("each", "first") else text)
        captions += found[:1] if lines == "first" else found
    return captions


def without_markup(text: str) -> str:
    """The text that a browser would show."""
    if "&" in text and not _TAG.search(text):  # the tags may be escaped themselves
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    has_tags = "<" in text and _TAG.search(text)
    return html.unescape(_ANY_TAG.sub("\n", _UNSHOWN.sub("", text))) if has_tags else text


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
    return "" if group in _MISSING else group


def group_in_path(path: str, pattern: str | None) -> str:
    match = re.search(pattern, path) if pattern else None
    return group_in(match[1]) if match else ""


def flattened(cells: Mapping[str, object]) -> dict[str, object]:
    """Each value inside a record gets a dotted name. A list's items share one; a turn has its speaker's."""
    leaves: dict[str, list[object]] = defaultdict(list)
    for name, value in cells.items():
        is_picture = isinstance(value, dict) and set(value) <= {"bytes", "path"}
        if isinstance(value, dict | list) and not (
            is_picture or (caption_stem(name) and texts_in(value) and not _is_conversation(value))
        ):
            _collect(name, value, leaves, 0)
    inner = {name: found[0] if len(found) == 1 else found for name, found in leaves.items()}
    return dict(cells) | {name: value for name, value in inner.items() if name not in cells}


def is_answer(name: str) -> bool:
    """Only the first answer describes the picture. Later ones reply to other questions."""
    return (
        "." in name
        and ".later." not in name
        and name.removesuffix(".text").rpartition(".")[2].lower() in ("gpt", "assistant")
    )


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(turn, dict) and "role" in turn for turn in value)


def _collect(name: str, value: object, leaves: dict[str, list[object]], depth: int) -> None:
    if depth > _DEEPEST:
        return
    if isinstance(value, dict):
        for field, inner in value.items():
            _collect(f"{name}.{field}", inner, leaves, depth + 1)
    elif isinstance(value, list):
        speakers = set()
        for number, item in enumerate(value):
            fields = item if isinstance(item, dict) else {}
            speaker = fields.get("from", fields.get("role"))
            if isinstance(speaker, str):
                turn = f"{name}.{speaker}.later" if speaker in speakers else f"{name}.{speaker}"
                _collect(turn, item.get("value", item.get("content", item.get("text"))), leaves, depth + 1)
                speakers.add(speaker)
            elif "from_name" in fields:  # Label Studio's name for a field of its form
                _collect(f"{name}.{fields['from_name']}", fields.get("value"), leaves, depth + 1)
            elif not fields.get("was_cancelled"):
                is_later = number and "assistant" in fields
                _collect(f"{name}.later" if is_later else name, item, leaves, depth + 1)
    elif value is not None:
        leaves[name].append(value)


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
