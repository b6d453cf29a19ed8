"""The doubts that only a whole source can raise, once it is indexed. Each stops the run."""

import re
from collections import Counter

from clipft.config.schema import DataConfig
from clipft.data.sources.cells import LABEL_SEPARATORS
from clipft.data.sources.choice import Context, Reading
from clipft.data.sources.labels import class_of
from clipft.data.sources.storage.index import Findings
from clipft.errors import DataError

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


def refuse_doubts(findings: Findings, context: Context, where: str) -> None:
    data, counts = context.data, findings.counts
    if counts["several lines"] > counts["one line"] and not data.caption_lines:
        context.ask("lines of a caption file", _LINES, where)
    if data.multi_label is None and (cell := _list_of_labels(findings)):
        context.ask(f"label {cell[:60]!r}", _CELLS, where)
    if context.role.is_training and (tags := _tags_with_spaces(findings, data)):
        context.ask(f"label {tags[:60]!r}", _TAGS, where)
    if counts["zero bytes"]:
        advice = "Save it as UTF-8, or with a byte order mark."
        context.doubt(DataError(f"In {where}, some text seems to be UTF-16. {advice}"))
    if data.group_key and counts["ungrouped"] and (counts["grouped"] or context.role.is_training):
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
