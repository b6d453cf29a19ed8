"""The text and JSON that accompany one picture, as members of a shard or as files beside it.

They are the cells of a row. Unlike in a table, only names suggest their roles, since one value says little.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from clipft.data.sample import MAX_TEXT_BYTES, Matching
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
from clipft.data.sources.roles import Holds
from clipft.data.sources.storage.index import Findings

TEXT_EXTENSIONS = frozenset({"txt", "text", "caption"})
LABEL_EXTENSIONS = frozenset({"cls", "class", "label"})
PACKED_FIELD = "clipft"  # marks the JSON member that `clipft pack` writes, and holds its version
PACKED_VERSION = 1
BOXES = re.compile(r"\d+( [01]\.\d+){4}[\d .e-]*")  # YOLO's labels
_MATCHING = TypeAdapter(Matching)


class Content(NamedTuple):
    """What one member or file holds."""

    entry: Entry = Entry()  # what needs no role: a picture's place, a problem, a split, all that is packed
    is_image: bool = False
    is_packed: bool = False
    cells: Mapping[str, object] = {}  # a text under the empty name, or the JSON fields that can have a role
    names: Sequence[str] = ()  # of its JSON fields, if none can


TOO_LONG = Content(Entry(problem=f"its text is past the limit of {MAX_TEXT_BYTES:,} bytes"))
Contents = dict[str, Content]  # by suffix: the lower-case name after the key, like `jpg` or `outputs.txt`


def parse(data: bytes, extension: str, fields: Fields, findings: Findings) -> Content:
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
    fields, facts = _roles_of(tuple(map(_described, cells.items())), stated, where)
    entry = entry_of(cells, fields, is_table=False)
    split = entry.split or max((content.entry.split for content in contents.values()), default="")
    problems = [content.entry.problem for content in contents.values() if content.entry.problem]
    if (problems or stated.captions) and not (entry.captions or entry.is_wrong):
        missing = f"the caption is missing or empty in {', '.join(stated.captions)}"
        return Entry(split=split, problem=next(iter(problems), missing))
    if not {*facts.facts, *facts.notes} <= {*findings.facts, *findings.notes}:
        findings.absorb(facts)
        findings.note(*facts.notes)
    used = [f"{name}." for name in fields.names]
    for suffix in (suffix for suffix in contents if not any(each.startswith(f"{suffix}.") for each in used)):
        findings.passed_over[f".{suffix} files"] += 1
    texts = (str(cells[name]) for name in fields.captions if name in contents and not name.endswith("json"))
    return entry._replace(split=split, has_lines=any(len(texts_in(text.splitlines())) > 1 for text in texts))


def has_text(document: Content) -> bool:
    """Whether this JSON has a field that is called like a caption or a label."""
    described = (_described((f"json.{name}", cell))[:2] for name, cell in document.cells.items())
    named = (
        _ranks(*each).keys() & {"caption", "label"} for each in described if each[1] is not Holds.NOTHING
    )
    return document.entry.has_text or "" in document.cells or any(named)


def packed_document(entry: Entry, **more: str | None) -> dict[str, Any]:
    """The JSON member that gives this entry again. A list keeps whole a label that could be split."""
    is_plain = len(entry.labels) == 1 and not LABEL_SEPARATORS.search(entry.labels[0])
    document: dict[str, Any] = {PACKED_FIELD: PACKED_VERSION, **more, "captions": entry.captions}
    document |= {"label": entry.labels[0] if is_plain else entry.labels, "negatives": entry.negatives}
    document |= {"group": entry.group, "split": entry.split, "problem": entry.problem}
    document |= {"wrong": entry.is_wrong, "no_class": entry.has_no_class, "matching": entry.matching}
    return {name: value for name, value in document.items() if value}


def extension_of(suffix: str | None) -> str:
    return (suffix or "").rpartition(".")[2]


def chosen(suffixes: Iterable[str], names: Sequence[str | None]) -> list[str]:
    return [suffix for suffix in suffixes if suffix in names or suffix.rpartition(".")[0] in names]


def _described(pair: tuple[str, object]) -> tuple[str, Holds, bool]:
    """A column's name, what it holds, and whether that is JSON's true or false."""
    name, cell = pair
    if not (texts := texts_in(cell)):
        holds = Holds.NOTHING
    elif isinstance(cell, int | float | str) and len(texts[0]) < 20 and truth_of(cell) is not None:
        holds = Holds.FLAGS
    elif "json." in name and any(map(is_identifier, texts)):
        holds = Holds.IDS
    else:
        holds = Holds.WHOLE_NUMBERS if isinstance(cell, int) else Holds.WORDS
    return name, holds, isinstance(cell, bool)


@functools.lru_cache(1024)
def _roles_of(
    described: tuple[tuple[str, Holds, bool], ...], stated: Fields, where: str
) -> tuple[Fields, Findings]:
    """Most samples of a source are described alike."""
    found, columns, said = {role: list[str]() for role in ROLES}, [], Findings()
    for name, holds, is_boolean in described:
        field, ranks = name.partition("json.")[2], dict(_ranks(name, holds))
        if stated.is_literal and stated.label and not field and "label" in ranks:
            ranks = {"caption": ranks["label"]}
        for role in [role for role in ROLES if role != "image"]:
            keys = stated.columns(role)
            if field in keys if field else chosen([name], keys):
                found[role] += [name] if role == "caption" or len(found[role]) < len(keys) else []
                ranks = ranks if field or role == "caption" else {}
            if keys and not (role == "caption" and name.startswith(keys)):  # `json` leaves its field open
                ranks.pop(role, None)
        ranks = ({"relevance": roles.ASIDE} if is_boolean else {}) | ranks
        shown = Holds.NOTHING if holds is Holds.NOTHING and not stated.is_literal else Holds.WORDS
        columns.append(roles.Column(name, shown, ranks, caption_stem(field)))
    fields = roles.assign_roles(columns, stated.with_columns(found), where, said.notes)
    for role in ("caption", "label", "item", "relevance", "split"):
        for name in fields.columns(role):
            said.state(f"{role}: .{name}", f"data.{role}_key")
    said.uses(*fields.used_keys)
    return fields, said


@functools.lru_cache(4096)
def _ranks(column: str, holds: Holds) -> Mapping[str, int]:
    """A member goes before a JSON field, and `x.txt` before `x.de.txt`."""
    field, extension = column.partition("json.")[2], extension_of(column)
    denies = {"relevance": roles.DENIES_CAPTION} if holds is Holds.FLAGS else {}
    if not field:
        rank = 2 if extension == "json" else int("." in column)
        denies = denies if extension == "label" else {}  # the first two classes are no flag
        return {"label": rank} | denies if extension in LABEL_EXTENSIONS else {"caption": rank}
    if (stem := caption_stem(field)).startswith("caption"):
        return {"caption": 2}
    if stem or is_answer(field):
        return {} if stem and holds is Holds.IDS else {"caption": 3}
    if (label := label_rank(field)) is not None:
        return {"label": 2 + label} | denies
    is_verdict = roles.RELEVANCE_NAME.search(field.lower()) and holds in (Holds.FLAGS, Holds.WHOLE_NUMBERS)
    return {"relevance": roles.DENIES_PAIR} if is_verdict else {}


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
    taken = {normalized_name(name.removeprefix("json.")) for name in cells if not stated.is_literal}
    for name, cell in flattened(value).items():
        is_likely = name in value and name and (_ranks(f"json.{name}", Holds.FLAGS) or isinstance(cell, bool))
        if (is_likely or is_answer(name)) and normalized_name(name) not in taken:
            cells[name] = cell
    if stated.is_literal and not any(not name.endswith("json") for name in stated.captions):
        ranks = {n: _ranks(*_described((f"json.{n}", cells[n]))[:2]).get("caption") for n in cells}
        rivals = [name for name in cells if ranks[name] == min(filter(None, ranks.values()), default=0)]
        if len({caption_stem(name) or name for name in rivals}) > 1:  # nothing else in it is then read
            return Content(cells={name: cells[name] for name in rivals})
    split = "" if "split" in stated.off else "".join(texts_in(value.get("split")))
    return Content(Entry(split=split), cells=cells, names=() if cells else list(value)[:20])


def _unpacked(document: dict[str, Any], stated: Fields) -> Entry:
    """Its roles were settled when it was packed, so a key only chooses between its captions and its label."""
    if (version := document[PACKED_FIELD]) != PACKED_VERSION:
        return Entry(problem=f"its format, {version}, needs a newer clipft")
    is_wrong, has_group = document.get("wrong") is True, isinstance(document.get("group"), str)
    names = {"caption": "captions", "label": "label", "split": "split"}
    names |= {"negative": "negatives"} if stated.negatives or stated.relevance or is_wrong else {}
    if stated.is_literal:
        names |= {role: own for role in names for own in stated.columns(role)[:1] if own in document}
    names["group"] = "group" if has_group else stated.group or ""
    kept = [role for role in ("caption", "label") if stated.columns(role)]
    if len(kept) == 1 and document.get(names[kept[0]]) and not stated.is_literal:
        del names["label" if kept == ["caption"] else "caption"]
    columns = {role: [names[role]] if role in names and role not in stated.off else [] for role in ROLES}
    entry = entry_of(document, replace(stated.with_columns(columns), keeps_markup=True), is_table=False)
    is_off = {"item", "match"} & {*stated.off}
    try:
        matching = _MATCHING.validate_python({} if is_off else document.get("matching", {}))
    except ValidationError:
        return Entry(problem="its .json has a `matching` that clipft did not write")
    return entry._replace(
        matching=matching.stored(),
        key=str(document.get("name", "")),
        problem=str(document["problem"]) if "problem" in document else None,  # it could not be stored
        joined_labels="",  # `pack` has asked already
        is_wrong=is_wrong,
        has_no_class=document.get("no_class") is True,
    )


def _field(document: dict[str, object], name: str) -> object:
    """A name may be spelt in any case, start with `json.`, and reach into objects with dots."""
    value: object = document
    for step in [name] if name in document else name.removeprefix("json.").split("."):
        inner = value if isinstance(value, dict) else {}
        alike = (field for field in inner if normalized_name(field) == normalized_name(step))
        value = inner.get(step if step in inner else next(alike, step))
    return flattened(document).get(name) if value is None and "." in name else value
