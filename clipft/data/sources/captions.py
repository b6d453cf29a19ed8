"""Which fields hold captions and labels, and what counts as a usable one."""

import re
from collections.abc import Iterable, Iterator, Sequence

from clipft.data.sample import MAX_CAPTION_CHARACTERS
from clipft.data.storage.index import Record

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
_LABEL_SEPARATORS = re.compile(r"[|;,\n]")
_SURROGATES = re.compile("[\ud800-\udfff]")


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
    texts = (" ".join(_SURROGATES.sub("\ufffd", text).replace("\0", " ").split()) for text in _strings(value))
    return [text for text in texts if text]


def labels_in(value: object, multi_label: bool) -> list[str]:
    """With `multi_label`, one piece of text can hold several. The items of a list are never split."""
    return texts_in(_LABEL_SEPARATORS.split(value) if multi_label and isinstance(value, str) else value)


def several_labels_note(count: int) -> str:
    return f"{count:,} images have several labels; the first of each is used, unless data.multi_label=true."


def make_record(
    key: str,
    location: object,
    digest: int,
    captions: Sequence[str],
    labels: Sequence[str],
    problem: str | None,
    negatives: Sequence[str] = (),
) -> Record:
    """A record, which gets a problem if it has no caption or label, or one that is too long."""
    longest = max(map(len, [*captions, *labels, *negatives]), default=0)
    if longest > MAX_CAPTION_CHARACTERS:
        too_long = f"a caption has {longest:,} characters, past the limit of {MAX_CAPTION_CHARACTERS:,}"
        return Record(key, location, digest, problem=problem or too_long)
    if not captions and not labels:
        problem = problem or "the caption is missing or empty"
    extras = {"labels": labels} if len(labels) > 1 else {}
    extras |= {"negatives": negatives} if negatives else {}
    return Record(
        key, location, digest, list(captions), labels[0] if labels else None, problem, extras or None
    )


def _strings(value: object, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, int | float) and value == value:  # pandas writes NaN for an empty cell
        yield str(value)
    elif isinstance(value, list) and depth < 3:
        for item in value:
            yield from _strings(item, depth + 1)
    elif isinstance(value, dict) and depth < 3:
        field = next((name for name in ("caption", "raw", "text") if name in value), None)
        yield from _strings(value.get(field), depth + 1)
