"""What a row says about its picture, how that becomes a record, and the doubts that all rows raise."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from clipft.config.schema import OFF, DataConfig
from clipft.data.sample import MAX_CAPTION_CHARACTERS
from clipft.data.sources.cells import (
    LABEL_SEPARATORS,
    LISTS,
    Row,
    captions_in,
    flag_text,
    group_in,
    image_in,
    is_class_number,
    is_identifier,
    labels_in,
    names_an_image,
    normalized_name,
    parsed_list,
    pictures_in,
    texts_in,
    truth_of,
)
from clipft.data.sources.labels import class_of
from clipft.data.sources.layout import Context, Fields, Reading, choose
from clipft.data.sources.splits import SPLIT_FLAGS, SplitMarks, in_paths, kind_of
from clipft.data.sources.storage.index import Findings, IndexInfo, Record
from clipft.errors import DataError

WRONG_ONLY = "pictures with no row that is marked right"
_EXTRAS = ("labels", "negatives", "group", "no_class", "matching")
_LAST_WORD = re.compile(r"(?i)[\W_]*[a-z]+[\W\d_]*$")
_LINES = (
    Reading(None, "one caption each", {"data.caption_lines": "each"}),
    Reading(None, "one caption together", {"data.caption_lines": "whole"}),
    Reading(None, "a caption and then notes", {"data.caption_lines": "first"}),
)
_CELLS = (
    Reading(None, "several labels", {"data.multi_label": True}),
    Reading(None, "one label", {"data.multi_label": False}),
)
_TAGS = (
    Reading(None, "several labels with spaces between them", {"data.label_separator": "space"}),
    Reading(None, "one label", {"data.multi_label": False}),
)


class Entry(NamedTuple):
    key: str = ""
    location: Any = ""  # a file's path, or [offset, size] in a shard
    digest: int = 0
    captions: Sequence[str] = ()
    labels: Sequence[str] = ()
    negatives: Sequence[str] = ()
    group: str = ""
    split: str = ""  # as a column or a field states it
    named_split: str = ""  # as a path suggests it
    problem: str | None = None
    joined_labels: str = ""  # see `labels_in`
    has_lines: bool = False  # its caption file has several
    is_wrong: bool = False  # `data.relevance_key` denies all that it says, and its captions are `negatives`
    has_no_class: bool = False  # of those that have a column each
    odd_flag: Sequence[str] = ()  # a column, and its value that is neither yes nor no
    matching: Mapping[str, Any] = {}  # a stored `Matching`

    @property
    def has_text(self) -> bool:
        return bool(self.captions or self.labels or self.has_no_class or self.matching)


def entry_of(cells: Mapping[str, object], fields: Fields, is_table: bool = True) -> Entry:
    """All that a row says but its picture. In a table, a list may be written as text."""
    keeps_markup, captions = fields.keeps_markup or fields.is_literal, []
    for name in fields.captions:
        cell = parsed_list(cells.get(name), LISTS if is_table else ())
        captions += captions_in(cell, fields.lines, keeps_markup)
    negatives = []
    if fields.negatives and not fields.has_wrong_pictures:
        cell = parsed_list(cells.get(fields.negatives), "[" if is_table else ())
        negatives = captions_in(cell, None if is_table else "each", keeps_markup)
        if not fields.is_literal and (isinstance(image_in(cell), bytes) or any(map(_is_path, negatives))):
            raise DataError(
                f"data.negative_key={fields.negatives} holds pictures, but not in most of its first rows.\n"
                "Put rows with a wrong picture first, and keep wrong captions out of that column."
            )
    label = cells.get(fields.label) if fields.label else ""
    if is_table and isinstance(label, float) and label.is_integer():
        label = int(label)
    elif is_table and label:
        opening = LISTS if fields.multi_label is False else ("[", *LISTS)
        label = parsed_list(label, opening, mends=fields.multi_label is None or not fields.is_literal)
    labels, joined = labels_in(label, fields.multi_label, fields.label_separator) if label != "" else ([], "")
    # JSON may mark only some rows, and none of the first.
    split = fields.split or ("split" if "split" not in fields.off else "")
    group = group_in(cells.get(fields.group)) if fields.group else ""
    split = split_in(cells, split) if split in cells else ""
    entry = Entry("", "", 0, captions, labels, negatives, group, split, joined_labels=joined)
    if fields.item and (item := group_in(cells.get(fields.item))):
        entry = entry._replace(matching={"item": item})
    return _with_flags(entry, cells, fields) if fields.flags or fields.relevance else entry


def _is_path(text: str) -> bool:
    return names_an_image(text) and is_identifier(text)


def with_mates(entry: Entry, row: Row, fields: Fields, name_of: Callable[[Row], str]) -> Entry:
    """For a row that has other pictures. A pair is an item, which its second picture names."""

    def names(column: str | None) -> list[str]:
        cells = ({**row.cells, fields.image or "": each} for each in pictures_in(row.cells.get(column or "")))
        return list(filter(None, (name_of(row._replace(cells=each)) for each in cells)))

    matches, wrong = names(fields.match), names(fields.negatives) if fields.has_wrong_pictures else []
    if entry.is_wrong:  # nobody has judged a blank
        matches, wrong = [], wrong + (matches if flag_text(row.cells.get(fields.relevance or "")) else [])
    if not row.mate_of:
        own = {"item": matches[0], "is_query": True} if matches else dict(entry.matching)
        has_use = wrong and (own or entry.has_text or entry.is_wrong or fields.item_is_folder)
        return entry._replace(matching=own | {"wrong": wrong} if has_use else own)
    if (name := "".join(names(fields.image))) in matches:
        return Entry(group=entry.group, split=entry.split, matching={"item": matches[0], "is_match": True})
    return Entry(split=entry.split, is_wrong=name not in wrong, matching={"alias": name} if name else {})


def split_in(cells: Mapping[str, object], column: str) -> str:
    text, name = "".join(texts_in(cells.get(column))), normalized_name(column.rpartition(".")[2])
    flag = SPLIT_FLAGS.get(name) or SPLIT_FLAGS.get(f"is{name}")
    return flag[truth] if flag and (truth := truth_of(text)) is not None else text


def _with_flags(entry: Entry, cells: Mapping[str, object], fields: Fields) -> Entry:
    if fields.is_literal and not fields.relevance:
        return entry._replace(labels=[name for name in fields.flags if str(cells.get(name)).strip() == "1"])
    stated, truths = {flag_text(value): truth for value, truth in fields.flag_values}, {}
    for name in filter(None, (*fields.flags, fields.relevance)):
        text = flag_text(cells.get(name))
        is_grade = name == fields.relevance and text.isdigit()  # or a count of clicks
        truths[name] = stated.get(text, text != "0" if is_grade else truth_of(text))
        if truths[name] is None and text:
            return entry._replace(odd_flag=(name, text))
    if fields.relevance and not truths[fields.relevance]:
        wrong = () if truths[fields.relevance] is None else entry.captions  # nobody has judged a blank
        return Entry(negatives=[*wrong, *entry.negatives], split=entry.split, is_wrong=True)
    labels = [name.removeprefix("json.") for name in fields.flags if truths[name]]
    return entry._replace(labels=labels, has_no_class=not labels) if fields.flags else entry


def records_of(entries: Iterable[Entry], fields: Fields, info: IndexInfo) -> Iterator[Record]:
    marks = SplitMarks()
    for entry in entries:
        if entry.is_wrong:
            info.passed_over[WRONG_ONLY] += 1
            continue
        marks.add(entry.split, entry.named_split)
        if fields.item_is_folder and (item := _folder_of(entry.key)) and "item" not in entry.matching:
            entry = entry._replace(matching={**entry.matching, "item": item})
            info.state("item: each picture's folder", "data.item_key")
        if fields.multi_label is False and len(entry.labels) > 1 and not fields.flags:
            info.passed_over["labels after a picture's first (data.multi_label)"] += len(entry.labels) - 1
            entry = entry._replace(labels=entry.labels[:1])
        record = _record(entry, fields)
        if not record.problem or (entry.odd_flag and not entry.problem):
            count(entry, info)
        yield record
    marks.store(info)
    if info.labels:
        info.uses("data.template")
    if any(map(is_class_number, info.labels)):
        info.uses("data.class_names")


def _folder_of(key: str) -> str:
    """The same in every split, whose folder may be above the item's or below it."""
    *above, last = ["", *key.replace("\\", "/").split("/")[:-1]]
    steps = [name for name in above if name and not kind_of(name)]
    steps = [_LAST_WORD.sub("", name) if in_paths([name]) else name for name in steps]  # `cars_train`
    return group_in("/".join(steps if steps and kind_of(last) else [*steps, last]))


def _record(entry: Entry, fields: Fields) -> Record:
    key, location, digest, captions, labels, negatives = entry[:6]
    if (longest := max(map(len, ("", *captions, *labels, *negatives)))) > MAX_CAPTION_CHARACTERS:
        too_long = f"a caption has {longest:,} characters, past the limit of {MAX_CAPTION_CHARACTERS:,}"
        return Record(key, location, digest, problem=entry.problem or too_long)
    if not (problem := entry.problem) and not entry.has_text:
        problem = "it has no item, match or text" if fields.has_items else "the caption is missing or empty"
    values = labels[1:] and labels, negatives, entry.group, entry.has_no_class, entry.matching
    extras = dict(itertools.compress(zip(_EXTRAS, values, strict=True), values)) if any(values) else None
    return Record(key, location, digest, list(captions), labels[0] if labels else None, problem, extras)


def count(entry: Entry, findings: Findings) -> None:
    """What `refuse_doubts` needs to know of the whole source."""
    counts = findings.counts
    if entry.group:
        counts["grouped"] += 1
    elif not entry.matching or entry.matching.keys() != {"alias"}:
        counts["ungrouped"] += 1
        findings.ungrouped = findings.ungrouped or entry.key
    if entry.matching:
        counts["matching"] += 1
    if entry.captions:
        counts["several lines" if entry.has_lines else "one line"] += 1
    for label in entry.labels:
        findings.labels[label] += 1
    if len(entry.labels) > 1 or entry.has_no_class:
        counts["several labels"] += 1
    if entry.joined_labels:
        findings.joined_labels[entry.joined_labels] += 1
    findings.odd_flag = findings.odd_flag or list(entry.odd_flag)


def refuse_doubts(findings: Findings, context: Context, where: str) -> None:
    data, counts = context.data, findings.counts
    if findings.odd_flag:
        column, value = findings.odd_flag
        names = {word: [*data.class_names, f"{value}={word}"] for word in ("yes", "no")}
        readings = [Reading(None, word, {"data.class_names": own}) for word, own in names.items()]
        choose(f"value {value[:60]!r} under {column!r}", readings, where)
    if counts["several lines"] > counts["one line"] and not data.caption_lines:
        context.ask("lines of a caption file", _LINES, where)
    if data.multi_label is None and (cell := _list_of_labels(findings)):
        context.ask(f"label {cell[:60]!r}", _CELLS, where)
    if context.role.is_training and (tags := _tags_with_spaces(findings, data)):
        context.ask(f"label {tags[:60]!r}", _TAGS, where)
    if counts["zero bytes"]:
        advice = "Save it as UTF-8, or with a byte order mark."
        context.doubt(DataError(f"In {where}, some text seems to be UTF-16. {advice}"))
    needs_groups = data.group_key not in (None, OFF) and (counts["grouped"] or context.role.is_training)
    if needs_groups and counts["ungrouped"]:
        some = f"{counts['ungrouped']:,} of the pictures" if counts["grouped"] else "any picture"
        raise DataError(
            f"In {where}, data.group_key={data.group_key} finds no group for {some}, like "
            f"{findings.ungrouped}. Such a picture could be held out from its own group.\n"
            "Name a column or a field that every picture has. For a path below the folder, give a regular "
            "expression with the group in parentheses."
        )


def _tags_with_spaces(findings: Findings, data: DataConfig) -> str | None:
    """Names share words too, as `red apple` and `green apple` do. Tags also come in sets that hold others."""
    has_separator = data.label_separator or findings.counts["several labels"] or data.multi_label is False
    if has_separator or "data.label_separator" not in findings.used_keys:
        return None
    cells = {frozenset(label.split()): label for label in findings.labels}
    uses = Counter(word for words in cells for word in words)
    shared = [words for words in cells if len(words) > 1 and any(uses[word] > 1 for word in words)]
    if data.multi_label:
        return cells[shared[0]] if shared else None
    nested = [words for words in shared if any(words - {word} in cells for word in words)]
    has_own_spaces = any("_" in word.strip("_") for words in shared for word in words)
    are_combinations = len(uses) < len(cells) or (has_own_spaces and 2 * len(shared) > len(cells))
    return cells[nested[0]] if nested and are_combinations else None


def _list_of_labels(findings: Findings) -> str | None:
    """A comma can belong to a name, as in `tench, Tinca tinca`, unless another label shares a piece."""

    def pieces(label: str) -> set[str]:
        return set(map(class_of, LABEL_SEPARATORS.split(label))) - {""}

    uses = Counter(piece for label in set(map(class_of, findings.labels)) for piece in pieces(label))
    for cell in findings.joined_labels:
        if re.search(r"[|;\n]|,[^\s_]", cell) or any(uses[piece] > 1 for piece in pieces(cell)):
            return cell
    return None
