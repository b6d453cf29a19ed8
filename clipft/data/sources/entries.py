"""What any reader says about one picture, and how that becomes a record of the index."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from clipft.data.sample import MAX_CAPTION_CHARACTERS
from clipft.data.sources.cells import is_class_number
from clipft.data.sources.layout import Fields
from clipft.data.sources.splits import SplitMarks
from clipft.data.sources.storage.index import Findings, IndexInfo, Record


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


def records_of(entries: Iterable[Entry], fields: Fields, info: IndexInfo) -> Iterator[Record]:
    marks = SplitMarks()
    for entry in entries:
        marks.add(entry.split, entry.named_split)
        if fields.multi_label is False and len(entry.labels) > 1 and not fields.flags:
            info.passed_over["labels after a picture's first (data.multi_label)"] += len(entry.labels) - 1
            entry = entry._replace(labels=entry.labels[:1])
        record = _record(entry)
        if not record.problem:
            count(entry, info)
        yield record
    marks.store(info)
    if info.labels:
        info.uses("data.template")
    if any(map(is_class_number, info.labels)):
        info.uses("data.class_names")


def _record(entry: Entry) -> Record:
    key, location, digest, captions, labels, negatives = entry[:6]
    longest = max(map(len, [*captions, *labels, *negatives]), default=0)
    if longest > MAX_CAPTION_CHARACTERS:
        too_long = f"a caption has {longest:,} characters, past the limit of {MAX_CAPTION_CHARACTERS:,}"
        return Record(key, location, digest, problem=entry.problem or too_long)
    problem = entry.problem or (None if captions or labels else "the caption is missing or empty")
    extras = {"labels": labels if len(labels) > 1 else (), "negatives": negatives, "group": entry.group}
    extras = {name: value for name, value in extras.items() if value}
    return Record(key, location, digest, list(captions), labels[0] if labels else None, problem, extras)


def count(entry: Entry, findings: Findings) -> None:
    """What `doubts.py` needs to know of the whole source."""
    counts = findings.counts
    counts["grouped" if entry.group else "ungrouped"] += 1
    if not entry.group:
        findings.ungrouped = findings.ungrouped or entry.key
    if entry.captions:
        counts["several lines" if entry.has_lines else "one line"] += 1
    for label in entry.labels:
        findings.labels[label] += 1
    if len(entry.labels) > 1:
        counts["several labels"] += 1
    if entry.joined_labels:
        findings.joined_labels[entry.joined_labels] += 1
