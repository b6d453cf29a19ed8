"""The text and JSON that accompany one picture, as members of a shard or as files beside it."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clipft.data.sample import MAX_TEXT_BYTES
from clipft.data.sources.cells import (
    caption_fields,
    captions_in,
    group_in,
    is_identifier,
    label_fields,
    labels_in,
    normalized_name,
    texts_in,
)
from clipft.data.sources.choice import Reading, ambiguity, choose
from clipft.data.sources.encoding import decode_text
from clipft.data.sources.entries import Entry
from clipft.data.sources.layout import Fields
from clipft.data.sources.nested import flattened, is_answer
from clipft.data.sources.storage.index import Findings
from clipft.errors import AmbiguousData

TEXT_EXTENSIONS = frozenset({"txt", "text", "caption"})
LABEL_EXTENSIONS = frozenset({"cls", "class", "label"})
PACKED_FIELD = "clipft"  # marks the JSON member that `clipft pack` writes, and holds its version
PACKED_VERSION = 1
BOXES = re.compile(r"\d+( [01]\.\d+){4}[\d .e-]*")  # YOLO's labels


class Content(NamedTuple):
    """What one member or file holds. Text is taken every way, and `combined` decides which counts."""

    entry: Entry = Entry()
    is_image: bool = False
    is_packed: bool = False
    names: Sequence[str] = ()  # of JSON: the fields that hold the captions, or with none, all of them
    ambiguity: AmbiguousData | None = None


TOO_LONG = Content(Entry(problem=f"its text is past the limit of {MAX_TEXT_BYTES:,} bytes"))
Contents = dict[str, Content]  # by suffix: the lower-case name after the key, like `jpg` or `outputs.txt`


def parse(data: bytes, extension: str, fields: Fields, where: str, findings: Findings) -> Content:
    text = decode_text(data, fields.encoding, findings.notes)
    if extension == "json":
        return _parse_json(text, fields, where)
    captions, lines = captions_in(text, fields.lines), texts_in(text.splitlines())
    if captions and BOXES.fullmatch(captions[0]) and not fields.captions:
        return Content(Entry(problem=f"its .{extension} holds the coordinates of boxes, and no caption"))
    if text.count("\0") > max(1, len(text) // 4):
        findings.counts["zero bytes"] += 1
    labels, joined = labels_in(text, fields.multi_label, fields.label_separator)
    entry = Entry(captions=captions, labels=labels, negatives=lines, joined_labels=joined)
    return Content(entry._replace(has_lines=True) if len(lines) > 1 else entry)


def combined(contents: Contents, fields: Fields, where: str, findings: Findings) -> Entry:
    """What the files of one picture say together. Text goes before JSON, except in clipft's own shards."""
    documents = [suffix for suffix in contents if extension_of(suffix) == "json"]
    others = [suffix for suffix in contents if suffix not in documents]
    wrong, grouping = chosen(others, [fields.negatives]), chosen(others, [fields.group])
    others = [suffix for suffix in others if suffix not in wrong]
    entries = {suffix: content.entry for suffix, content in contents.items()}
    shared = Entry(split=max((entry.split for entry in entries.values()), default=""))
    negatives = [text for suffix in (*wrong, *documents) for text in entries[suffix].negatives]
    groups = [*(group_in(entries[s].captions) for s in grouping), *(entries[s].group for s in documents)]
    if packed := [suffix for suffix in documents if contents[suffix].is_packed]:
        documents, others = packed, others if fields.captions else []
    labelling = [suffix for suffix in others if extension_of(suffix) in LABEL_EXTENSIONS]
    labelling = chosen(others, [fields.label]) if fields.label else labelling
    label = next((s for s in [only(labelling, "label", where), *documents] if s and entries[s].labels), None)
    texts = [s for s in others if s not in (*labelling, *grouping) and entries[s].captions]
    if fields.captions:
        captioning = [s for s in (*chosen(others, fields.captions), *documents) if entries[s].captions]
    else:
        suffix = only(texts or [s for s in documents if entries[s].captions], "caption", where)
        captioning = [suffix] if suffix else []
    if not captioning and (problem := _problem([contents[s] for s in (*others, *documents)], fields)):
        return shared._replace(problem=problem)
    for suffix in captioning:
        named = "".join(f", field '{name}'" for name in contents[suffix].names)
        findings.state(f"caption: .{suffix}{named}", "data.caption_key")
        findings.uses("data.caption_lines")
    if label:
        findings.state(f"label: .{label}", "data.label_key")
        findings.uses("data.multi_label", "data.label_separator")
    used = (*captioning, label, *grouping, *(documents if negatives or any(groups) else ()))
    for suffix in (suffix for suffix in (*others, *documents) if suffix not in used):
        findings.passed_over[f".{suffix} files"] += 1
    return shared._replace(
        captions=[text for suffix in captioning for text in entries[suffix].captions],
        labels=list(dict.fromkeys(entries[label].labels)) if label else [],
        negatives=negatives,
        group=next(filter(None, groups), ""),
        joined_labels=entries[label].joined_labels if label else "",
        has_lines=any(entries[suffix].has_lines for suffix in captioning),
    )


def extension_of(suffix: str | None) -> str:
    return (suffix or "").rpartition(".")[2]


def chosen(suffixes: Iterable[str], names: Sequence[str | None]) -> list[str]:
    return [suffix for suffix in suffixes if suffix in names or suffix.rpartition(".")[0] in names]


def only(suffixes: Sequence[str], purpose: str, where: str) -> str | None:
    """The one suffix to use. A plain one takes priority: `x.jpg` over `x.depth.png`."""
    plain = [suffix for suffix in suffixes if "." not in suffix] or suffixes
    if len(plain) < 2:
        return next(iter(plain), None)
    return choose(purpose, [Reading(s, s, {f"data.{purpose}_key": s}) for s in plain], where)


def _problem(contents: Sequence[Content], fields: Fields) -> str | None:
    for content in contents:
        if content.ambiguity:
            raise content.ambiguity
        if content.entry.problem:
            return content.entry.problem
    return f"the caption is missing or empty in {', '.join(fields.captions)}" if fields.captions else None


def _parse_json(text: str, fields: Fields, where: str) -> Content:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return Content(Entry(problem="its .json is not valid JSON"))
    if not isinstance(value, dict):
        return Content(Entry(captions=texts_in(value) if isinstance(value, str | list) else ()))
    version, split = value.get(PACKED_FIELD), "".join(texts_in(value.get("split")))
    if version not in (None, PACKED_VERSION):
        return Content(Entry(problem=f"its format, {version}, needs a newer clipft"), is_packed=True)
    given = str(value.get("name", "")) if version else ""
    if version and "problem" in value:  # of an item that could not be stored
        return Content(Entry(given, problem=str(value["problem"]), split=split), is_packed=True)
    named = [suffix for suffix in fields.captions if not suffix.endswith("json")]
    candidates = [named] if named else _caption_candidates(value, fields)
    if len(candidates) > 1:
        readings = [Reading(names, f"'{names[0]}'", {"data.caption_key": names}) for names in candidates]
        return Content(ambiguity=ambiguity("caption's JSON field", readings, where))
    found = {name: captions_in(_field(value, name), fields.lines) for names in candidates for name in names}
    captions = [text for texts in found.values() for text in texts]
    label = _field(value, fields.label or next(iter(label_fields(list(value))), None))
    labels, joined = labels_in(label, fields.multi_label, fields.label_separator)
    group = _field(value, "group" if version and isinstance(value.get("group"), str) else fields.group)
    entry = Entry(
        key=given,
        captions=captions,
        labels=labels,
        negatives=texts_in(_field(value, fields.negatives)),
        group=group_in(group),
        split=split,
        joined_labels="" if version else joined,  # `pack` has asked already
    )
    names = [name for name in found if found[name]] if captions or labels else list(value)[:20]
    return Content(entry, is_packed=version is not None, names=names)


def _caption_candidates(document: dict[str, object], fields: Fields) -> list[list[str]]:
    groups = caption_fields(name for name in document if name.lower() != fields.negatives)
    if groups and "caption" in groups[0][0].lower():
        return groups
    worded = [names for names in groups if not any(map(is_identifier, texts_in(document[names[0]])))]
    return worded + [[name] for name in flattened(document) if is_answer(name)]


def _field(document: dict[str, object], name: str | None) -> object:
    """A name may be spelt in any case, start with `json.`, and reach into objects with dots."""
    if not name:
        return None
    value: object = document
    for step in [name] if name in document else name.removeprefix("json.").split("."):
        inner = value if isinstance(value, dict) else {}
        alike = (field for field in inner if normalized_name(field) == normalized_name(step))
        value = inner.get(step if step in inner else next(alike, step))
    return flattened(document).get(name) if value is None and "." in name else value
