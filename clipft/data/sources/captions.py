"""Which fields hold captions and labels, and what counts as a usable one."""

import re
from collections.abc import Iterable, Iterator, Sequence

from clipft.data.sample import MAX_CAPTION_CHARACTERS
from clipft.data.storage.index import Findings, Record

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


def note_label(record: Record, findings: Findings) -> None:
    if record.label is not None and "data.class_names" not in findings.used_keys:
        findings.uses("data.template", *["data.class_names"] * is_class_number(record.label))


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


def group_in(value: object) -> str:
    """Spellings that may mean one patient or product give one group."""
    return " ".join(texts_in(value)).casefold().removesuffix(".0")


def with_group(record: Record, group: str) -> Record:
    return record._replace(extras={**(record.extras or {}), "group": group}) if group else record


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
