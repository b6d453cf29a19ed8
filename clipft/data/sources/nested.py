"""Gives each value inside a nested record a dotted name, so that it can be chosen like a column."""

from collections import defaultdict
from collections.abc import Mapping

from clipft.data.sources.cells import caption_fields, texts_in

_DEEPEST = 16
_ANSWERING_ROLES = {"gpt", "assistant"}


def flattened(cells: Mapping[str, object]) -> dict[str, object]:
    """The items of a list share a name. A turn of a conversation is named after its speaker."""
    leaves: dict[str, list[object]] = defaultdict(list)
    for name, value in cells.items():
        is_picture = isinstance(value, dict) and set(value) <= {"bytes", "path"}
        if isinstance(value, dict | list) and not (
            is_picture or (caption_fields([name]) and texts_in(value) and not _is_conversation(value))
        ):
            _collect(name, value, leaves, 0)
    inner = {name: found[0] if len(found) == 1 else found for name, found in leaves.items()}
    return dict(cells) | {name: value for name, value in inner.items() if name not in cells}


def is_answer(name: str) -> bool:
    """Only the first answer describes the picture. Later ones reply to other questions."""
    return (
        "." in name
        and ".later." not in name
        and name.removesuffix(".text").rpartition(".")[2].lower() in _ANSWERING_ROLES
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
