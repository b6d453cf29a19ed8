"""The text and JSON that accompany one picture, as members of a shard or as files beside it.

They are the cells of a row. Unlike in a table, only names suggest their roles, since one value says little.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from clipft.data.sample import MAX_TEXT_BYTES
from clipft.data.sources import roles
from clipft.data.sources.cells import (
    LABEL_SEPARATORS,
    caption_stem,
    flattened,
    is_answer,
    is_identifier,
    label_rank,
    normalized_name,
    texts_in,
    truth_of,
)
from clipft.data.sources.encoding import decode_text
from clipft.data.sources.entries import Entry, entry_of
from clipft.data.sources.layout import ROLES, Fields
from clipft.data.sources.storage.index import Findings

TEXT_EXTENSIONS = frozenset({"txt", "text", "caption"})
LABEL_EXTENSIONS = frozenset({"cls", "class", "label"})
PACKED_FIELD = "clipft"  # marks the JSON member that `clipft pack` writes, and holds its version
PACKED_VERSION = 1
BOXES = re.compile(r"\d+( [01]\.\d+){4}[\d .e-]*")  # YOLO's labels
_CAPTION_FIELD, _OTHER_TEXT = 2, 3  # ranks


class Content(NamedTuple):
    """What one member or file holds."""

    entry: Entry = Entry()  # what needs no role: a picture's place, a problem, a split, all that is packed
    is_image: bool = False
    is_packed: bool = False
    cells: Mapping[str, object] = {}  # a text under the empty name, or the JSON fields that can have a role
    names: Sequence[str] = ()  # of its JSON fields, if none can


TOO_LONG = Content(Entry(problem=f"its text is past the limit of {MAX_TEXT_BYTES:,} bytes"))
Contents = dict[str, Content]  # by suffix: the lower-case name after the key, like `jpg` or `outputs.txt`


def parse(data: bytes, extension: str, fields: Fields, where: str, findings: Findings) -> Content:
    text = decode_text(data, fields.encoding, findings.notes)
    if extension == "json":
        return _parse_json(text, fields)
    if BOXES.fullmatch(" ".join(text.split())) and not fields.captions:
        return Content(Entry(problem=f"its .{extension} holds the coordinates of boxes, and no caption"))
    if text.count("\0") > max(1, len(text) // 4):
        findings.counts["zero bytes"] += 1
    return Content(cells={"": text} if texts_in(text) else {})


def combined(contents: Contents, stated: Fields, where: str, findings: Findings) -> Entry:
    """What the files of one picture say together. A field's column is named like `json.caption`."""
    packed = next((content.entry for content in contents.values() if content.is_packed), None)
    if packed and not chosen((suffix for suffix in contents if suffix != "json"), stated.captions):
        for role in ["caption"] * bool(packed.captions) + ["label"] * bool(packed.labels):
            findings.state(f"{role}: .json", f"data.{role}_key")
        findings.uses(*replace(stated, captions=tuple(packed.captions), flags=tuple(packed.labels)).used_keys)
        return packed
    cells = {
        f"{suffix}.{name}" if name else suffix: cell
        for suffix in sorted(contents, key=lambda suffix: extension_of(suffix) == "json")
        for name, cell in contents[suffix].cells.items()
    }
    found = {role: _named(role, stated.columns(role), cells) for role in ROLES}
    columns = [_column(name, cell, stated) for name, cell in cells.items()]
    fields = roles.assign_roles(columns, stated.with_columns(found), where, findings.notes)
    entry = entry_of(cells, fields, is_table=False)
    split = entry.split or max((content.entry.split for content in contents.values()), default="")
    problems = [content.entry.problem for content in contents.values() if content.entry.problem]
    if (problems or stated.captions) and not (entry.captions or entry.is_wrong):
        missing = f"the caption is missing or empty in {', '.join(stated.captions)}"
        return Entry(split=split, problem=next(iter(problems), missing))
    for role in ("caption", "label", "relevance", "split"):
        for name in fields.columns(role):
            findings.state(f"{role}: .{name}", f"data.{role}_key")
    findings.uses(*fields.used_keys)
    used = [f"{name}." for name in fields.names]
    for suffix in (suffix for suffix in contents if not any(each.startswith(f"{suffix}.") for each in used)):
        findings.passed_over[f".{suffix} files"] += 1
    texts = (str(cells[name]) for name in fields.captions if name in contents and not name.endswith("json"))
    return entry._replace(split=split, has_lines=any(len(texts_in(text.splitlines())) > 1 for text in texts))


def has_text(document: Content) -> bool:
    """Whether this JSON has a field that is called like a caption or a label."""
    named = (
        cell for name, cell in document.cells.items() if _ranks(f"json.{name}").keys() & {"caption", "label"}
    )
    return document.entry.has_text or bool(texts_in([*named, document.cells.get("")]))


def packed_document(entry: Entry, **more: str | None) -> dict[str, Any]:
    """The JSON member that gives this entry again. A list keeps whole a label that could be split."""
    is_plain = len(entry.labels) == 1 and not LABEL_SEPARATORS.search(entry.labels[0])
    document = {PACKED_FIELD: PACKED_VERSION, **more, "captions": entry.captions}
    document |= {"label": entry.labels[0] if is_plain else entry.labels, "negatives": entry.negatives}
    document |= {"group": entry.group, "split": entry.split, "problem": entry.problem}
    document |= {"wrong": entry.is_wrong, "no_class": entry.has_no_class}
    return {name: value for name, value in document.items() if value}


def extension_of(suffix: str | None) -> str:
    return (suffix or "").rpartition(".")[2]


def chosen(suffixes: Iterable[str], names: Sequence[str | None]) -> list[str]:
    return [suffix for suffix in suffixes if suffix in names or suffix.rpartition(".")[0] in names]


def _named(role: str, keys: Sequence[str], columns: Iterable[str]) -> list[str]:
    """Those that the keys name. Only captions may come from several for one key."""
    if not keys or role == "image":
        return []
    found = [n for n in columns if (n.partition("json.")[2] in keys if "json." in n else chosen([n], keys))]
    return found if role == "caption" else found[: len(keys)]


def _column(name: str, cell: object, stated: Fields) -> roles.Column:
    ranks, is_flag = dict(_ranks(name)), isinstance(cell, int | str) and truth_of(cell) is not None
    # `data.caption_key=json` leaves the field to be found.
    is_elsewhere = (stated.captions and not name.startswith(stated.captions)) or chosen(
        [name], [stated.group]
    )
    if is_elsewhere or (ranks.get("caption") == _OTHER_TEXT and any(map(is_identifier, texts_in(cell)))):
        ranks.pop("caption", None)
    if is_flag and "label" in ranks:
        ranks["relevance"] = roles.DENIES_CAPTION
    elif isinstance(cell, bool):
        ranks.setdefault("relevance", roles.ASIDE)
    elif not (is_flag or isinstance(cell, int)):
        ranks.pop("relevance", None)
    return roles.Column(name, roles.Holds.WORDS, ranks, caption_stem(name.partition("json.")[2]))


@functools.lru_cache(4096)
def _ranks(column: str) -> Mapping[str, int]:
    """A member goes before a JSON field, and `x.txt` before `x.de.txt`."""
    if not (field := column.partition("json.")[2]):
        extension, rank = extension_of(column), int("." in column)
        if extension == "json":
            return {"caption": _CAPTION_FIELD}
        return {"label" if extension in LABEL_EXTENSIONS else "caption": rank}
    if (stem := caption_stem(field)) or is_answer(field):
        return {"caption": _CAPTION_FIELD if stem.startswith("caption") else _OTHER_TEXT}
    if (label := label_rank(field)) is not None:
        return {"label": 2 + label}
    return {"relevance": roles.DENIES_PAIR} if roles.RELEVANCE_NAME.search(field.lower()) else {}


def _parse_json(text: str, stated: Fields) -> Content:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return Content(Entry(problem="its .json is not valid JSON"))
    if not isinstance(value, dict):
        return Content(cells={"": value} if isinstance(value, str | list) and texts_in(value) else {})
    if value.get(PACKED_FIELD) is not None:
        return Content(_unpacked(value, stated), is_packed=True, cells={"captions": value.get("captions")})
    # Only those that may be needed are kept, since a whole shard's wait in RAM.
    cells = {name: cell for name in stated.names if (cell := _field(value, name)) is not None}
    taken = {normalized_name(name.removeprefix("json.")) for name in cells}
    for name, cell in flattened(value).items():
        is_likely = name in value and name and (_ranks(f"json.{name}") or isinstance(cell, bool))
        if (is_likely or is_answer(name)) and normalized_name(name) not in taken:
            cells[name] = cell
    split = "" if "split" in stated.off else "".join(texts_in(value.get("split")))
    return Content(Entry(split=split), cells=cells, names=() if cells else list(value)[:20])


def _unpacked(document: dict[str, Any], stated: Fields) -> Entry:
    """Its roles were settled when it was packed, so a key only chooses between its captions and its label."""
    if (version := document[PACKED_FIELD]) != PACKED_VERSION:
        return Entry(problem=f"its format, {version}, needs a newer clipft")
    names = {"caption": "captions", "label": "label", "group": "group", "split": "split"}
    if stated.negatives or stated.relevance or document.get("wrong"):
        names["negative"] = "negatives"
    kept = [role for role in ("caption", "label") if stated.columns(role)]
    if len(kept) == 1 and document.get(names[kept[0]]) and not stated.is_literal:
        del names["label" if kept == ["caption"] else "caption"]
    columns = {role: [names[role]] if role in names and role not in stated.off else [] for role in ROLES}
    entry = entry_of(document, replace(stated.with_columns(columns), keeps_markup=True), is_table=False)
    return entry._replace(
        key=str(document.get("name", "")),
        problem=str(document["problem"]) if "problem" in document else None,  # it could not be stored
        joined_labels="",  # `pack` has asked already
        is_wrong=bool(document.get("wrong")),
        has_no_class=bool(document.get("no_class")),
    )


def _field(document: dict[str, object], name: str) -> object:
    """A name may be spelt in any case, start with `json.`, and reach into objects with dots."""
    value: object = document
    for step in [name] if name in document else name.removeprefix("json.").split("."):
        inner = value if isinstance(value, dict) else {}
        alike = (field for field in inner if normalized_name(field) == normalized_name(step))
        value = inner.get(step if step in inner else next(alike, step))
    return flattened(document).get(name) if value is None and "." in name else value
