"""What one member of a shard holds: where an image lies, or captions and a label."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

from clipft.config.schema import DataConfig
from clipft.data.images import IMAGE_EXTENSIONS
from clipft.data.limits import MAX_TEXT_BYTES
from clipft.data.sample import probe_digest, size_problem
from clipft.data.sources.captions import caption_fields, label_fields, plain_name, texts_in
from clipft.data.sources.tar import DamagedTar, Member
from clipft.data.sources.text import decode_text

TEXT_EXTENSIONS = frozenset({"txt", "text", "caption"})
LABEL_EXTENSIONS = frozenset({"cls", "class", "label"})
PACKED_FIELD = "clipft"  # marks the JSON member that `clipft pack` writes, and holds its version
PACKED_VERSION = 1


class Choices(NamedTuple):
    """The `data` keys that decide what an index holds."""

    image: str | None = None
    captions: tuple[str, ...] = ()
    label: str | None = None
    encoding: str | None = None

    @classmethod
    def from_config(cls, data: DataConfig) -> "Choices":
        def role(name: str | None) -> str | None:
            return name.lower().lstrip(".") if name else None

        captions = tuple(role(name) or "" for name in data.caption_key)
        return cls(role(data.image_key), captions, role(data.label_key), data.encoding)


@dataclass(slots=True, frozen=True)
class Content:
    """What the index keeps of a member: an image's position, or captions and a label."""

    image: tuple[int, int, int] | None = None  # offset, size, digest
    captions: Sequence[str] = ()
    label: str | None = None
    problem: str | None = None
    packed: bool = False
    fields: Sequence[str] = ()  # listed in the error when a JSON member has no caption or label


def is_read(extension: str, choices: Choices) -> bool:
    known = (IMAGE_EXTENSIONS, TEXT_EXTENSIONS, LABEL_EXTENSIONS, ("json",))
    return any(extension in kind for kind in known) or has_role(
        extension, (choices.image, choices.label, *choices.captions)
    )


def has_role(extension: str, roles: Sequence[str | None]) -> bool:
    return any(role and role.rpartition(".")[2] == extension for role in roles)


def read_member(
    file: IO[bytes], member: Member, extension: str, choices: Choices, notes: list[str]
) -> Content:
    is_image = extension in IMAGE_EXTENSIONS or has_role(extension, [choices.image])
    if member.link is not None:
        problem = f"{member.name} is a link to a file outside the shard; make the tar with `tar -h`"
        return Content(image=(0, 0, 0) if is_image else None, problem=problem)
    if is_image:
        digest = probe_digest(file, member.offset, member.size)
        _check_whole(file, member)
        return Content(image=(member.offset, member.size, digest), problem=size_problem(member.size))
    if member.size > MAX_TEXT_BYTES:
        return Content(problem=f"its .{extension} member is past the limit of {MAX_TEXT_BYTES:,} bytes")
    data = file.read(member.size)
    _check_whole(file, member)
    text = decode_text(data, choices.encoding, notes)
    if extension == "json":
        return _read_json(text, choices)
    texts = texts_in(text)
    return Content(captions=texts, label=texts[0] if texts else None)


def _check_whole(file: IO[bytes], member: Member) -> None:
    if file.tell() < member.offset + member.size:
        raise DamagedTar(f"it is cut short in {member.name}")


def _read_json(text: str, choices: Choices) -> Content:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return Content(problem="its .json member is not valid JSON")
    if not isinstance(value, dict):
        return Content(captions=texts_in(value) if isinstance(value, str | list) else ())
    if (version := value.get(PACKED_FIELD)) is not None and version != PACKED_VERSION:
        return Content(problem=f"it is packed in format {version}, which needs a newer clipft", packed=True)
    named = [role for role in choices.captions if not role.endswith("json")]
    readings = caption_fields(value) if not named else []
    captions = _values(value, named or (readings[0] if readings else []))
    labels = _values(value, [choices.label] if choices.label else label_fields(list(value))[:1])
    if len(readings) > 1:
        names = " or ".join(f"'{reading[0]}'" for reading in readings)
        return Content(problem=f"the caption could be the JSON field {names}; choose with data.caption_key")
    fields = () if captions or labels else list(value)[:20]
    return Content(None, captions, labels[0] if labels else None, None, version is not None, fields)


def _values(document: dict[str, object], names: Iterable[str]) -> list[str]:
    """A name may be spelt in any case, start with `json.`, and reach into objects with dots."""
    texts = []
    for name in names:
        value: object = document
        for step in [name] if name in document else name.removeprefix("json.").split("."):
            fields = value if isinstance(value, dict) else {}
            alike = (field for field in fields if plain_name(field) == plain_name(step))
            value = fields.get(step if step in fields else next(alike, step))
        texts += texts_in(value)
    return texts
