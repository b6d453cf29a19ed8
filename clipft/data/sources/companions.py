"""The text and JSON that accompany one picture, as members of a shard or as files beside it."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clipft.config.schema import DataConfig
from clipft.data.images import IMAGE_EXTENSIONS
from clipft.data.sample import MAX_NESTING, BadSample
from clipft.data.sources.captions import (
    caption_fields,
    captions_in,
    is_identifier,
    label_fields,
    labels_in,
    normalized_name,
    texts_in,
)
from clipft.data.sources.choice import Reading, choose
from clipft.data.sources.nested import flattened, is_answer
from clipft.data.sources.text import decode_text
from clipft.data.storage.index import Findings
from clipft.errors import AmbiguousData

TEXT_EXTENSIONS = frozenset({"txt", "text", "caption"})
LABEL_EXTENSIONS = frozenset({"cls", "class", "label"})
PACKED_FIELD = "clipft"  # marks the JSON member that `clipft pack` writes, and holds its version
PACKED_VERSION = 1
_BOXES = re.compile(r"\d+( [01]\.\d+){4}[\d .e-]*")  # YOLO's labels
_SEVERAL_LINES = (
    "some captions have several lines, which are joined. If each line is a caption, set "
    "data.caption_lines=each, or `first` to use one. `whole` ends this warning."
)


class Options(NamedTuple):
    """The `data` keys that decide what an index holds."""

    image: str | None = None
    captions: tuple[str, ...] = ()
    label: str | None = None
    encoding: str | None = None
    multi_label: bool = False
    negatives: str | None = None
    lines: str | None = None
    is_version_1: bool = False

    @classmethod
    def from_config(cls, data: DataConfig) -> "Options":
        def suffix(name: str | None) -> str | None:
            return name.lower().lstrip(".") if name else None

        captions = tuple(suffix(name) or "" for name in data.caption_key)
        image, label, negatives = map(suffix, (data.image_key, data.label_key, data.negative_key))
        rest = data.encoding, data.multi_label, negatives, data.caption_lines, data.is_version_1
        return cls(image, captions, label, *rest)

    @property
    def identity(self) -> tuple[object, ...]:
        """Version 1 leaves out what came later, so that stored indexes and runs keep their names."""
        if not self.is_version_1 or self.lines:
            return self
        return self[:6] if self.multi_label or self.negatives else self[:4]

    def reads(self, extension: str) -> bool:
        known = (IMAGE_EXTENSIONS, TEXT_EXTENSIONS, LABEL_EXTENSIONS, ("json",))
        return any(extension in kind for kind in known) or has_extension(
            extension, (self.image, self.label, self.negatives, *self.captions)
        )


MANIFEST_OPTIONS = Options(is_version_1=True)  # a manifest's digests are those of this reading


@dataclass(slots=True, frozen=True)
class Companion:
    """What the index keeps of a member or a file: an image's position, or captions and labels."""

    image: tuple[int, int, int] | None = None  # offset, size, digest
    captions: Sequence[str] = ()
    labels: Sequence[str] = ()
    negatives: Sequence[str] = ()
    problem: str | AmbiguousData | None = None
    packed: bool = False  # written by `clipft pack`
    fields: Sequence[str] = ()  # of JSON: those that hold the captions, or with none, all of them
    has_lines: bool = False
    split: str = ""


Group = dict[str, Companion]  # by suffix: the lower-case name after the key, like `jpg` or `outputs.txt`


def parse(data: bytes, extension: str, options: Options, where: str, findings: Findings) -> Companion:
    text = decode_text(data, options.encoding, findings.notes)
    if extension == "json":
        return _parse_json(text, options, where)
    captions, lines = captions_in(text, options.lines), texts_in(text.splitlines())
    if captions and _BOXES.fullmatch(captions[0]) and not (options.captions or options.is_version_1):
        return Companion(problem=f"its .{extension} holds the coordinates of boxes, and no caption")
    labels, negatives = labels_in(text, options.multi_label), lines if options.negatives else ()
    return Companion(None, captions, labels, negatives, has_lines=len(lines) > 1)


def annotations_of(
    group: Group, options: Options, where: str, findings: Findings
) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
    """The captions, the labels and the wrong captions. The group holds no image."""
    wrong = chosen(group, [options.negatives]) if options.negatives else []
    documents = [suffix for suffix in group if has_extension("json", [suffix])]
    negatives = [text for name in (*wrong, *documents) for text in group[name].negatives]
    group = {suffix: companion for suffix, companion in group.items() if suffix not in wrong}
    # In clipft's own shards the text is a copy. Elsewhere it takes priority over JSON.
    if packed := [suffix for suffix in documents if group[suffix].packed]:
        group, documents = group if options.captions else {suffix: group[suffix] for suffix in packed}, packed
    documents = [suffix for suffix in documents if suffix in group]
    others = [suffix for suffix in group if suffix not in documents]
    labelling = [suffix for suffix in others if suffix.rpartition(".")[2] in LABEL_EXTENSIONS]
    labelling = chosen(others, [options.label]) if options.label else labelling
    label = next((s for s in [only(labelling, "label", where), *documents] if s and group[s].labels), None)
    if options.captions:
        captioning = [
            suffix for suffix in (*chosen(others, options.captions), *documents) if group[suffix].captions
        ]
    else:
        texts = [suffix for suffix in others if suffix not in labelling and group[suffix].captions]
        suffix = only(texts or [suffix for suffix in documents if group[suffix].captions], "caption", where)
        captioning = [suffix] if suffix else []
    problem = next((companion.problem for companion in group.values() if companion.problem), None)
    if problem and not captioning:
        raise BadSample(problem) if isinstance(problem, str) else problem
    if options.captions and not captioning:
        raise BadSample(f"the caption is missing or empty in {', '.join(options.captions)}")
    _report(group, captioning, label, options, findings)
    labels = list(dict.fromkeys(group[label].labels)) if label else []
    return [text for suffix in captioning for text in group[suffix].captions], labels, negatives


def has_extension(extension: str, suffixes: Sequence[str | None]) -> bool:
    return any(suffix and suffix.rpartition(".")[2] == extension for suffix in suffixes)


def chosen(suffixes: Iterable[str], names: Sequence[str | None]) -> list[str]:
    return [suffix for suffix in suffixes if suffix in names or suffix.rpartition(".")[0] in names]


def only(suffixes: Sequence[str], purpose: str, where: str) -> str | None:
    """The one suffix to use. A plain one takes priority: `x.jpg` over `x.depth.png`."""
    plain = [suffix for suffix in suffixes if "." not in suffix] or suffixes
    if len(plain) < 2:
        return next(iter(plain), None)
    return choose(purpose, [Reading(s, s, {f"data.{purpose}_key": s}) for s in plain], where, Findings())


def _report(
    group: Group, captioning: list[str], label: str | None, options: Options, found: Findings
) -> None:
    for suffix, companion in group.items():
        if suffix in captioning:
            fields = "".join(f", field '{name}'" for name in companion.fields)
            found.state(f"caption: .{suffix}{fields} (data.caption_key)")
            found.uses("data.caption_key", "data.caption_lines")
            if companion.has_lines and not options.lines:
                found.note(_SEVERAL_LINES)
        if suffix == label:
            found.state(f"label: .{suffix} (data.label_key)")
            found.uses("data.label_key", "data.multi_label")
        elif suffix not in captioning and not companion.negatives:
            found.pass_over(f".{suffix} files")


def _parse_json(text: str, options: Options, where: str) -> Companion:
    try:
        value = json.loads(text)
    except ValueError:
        return Companion(problem="its .json is not valid JSON")
    except RecursionError:
        return Companion(problem=f"its .json is nested deeper than the limit of {MAX_NESTING} levels")
    if not isinstance(value, dict):
        return Companion(captions=texts_in(value) if isinstance(value, str | list) else ())
    if (version := value.get(PACKED_FIELD)) is not None and version != PACKED_VERSION:
        return Companion(problem=f"it is packed in format {version}, which needs a newer clipft", packed=True)
    if version and "problem" in value:  # of an item that could not be stored
        return Companion(
            problem=str(value["problem"]), packed=True, split="".join(texts_in(value.get("split")))
        )
    named = [suffix for suffix in options.captions if not suffix.endswith("json")]
    if not named and (candidates := _caption_candidates(value, options)):
        readings = [Reading(names, f"'{names[0]}'", {"data.caption_key": names}) for names in candidates]
        try:
            named = choose("caption's JSON field", readings, where, Findings())
        except AmbiguousData as ambiguity:
            return Companion(problem=ambiguity)
    found = {name: captions_in(_field(value, name), options.lines) for name in named}
    captions = [text for texts in found.values() for text in texts]
    label_name = options.label or next(iter(label_fields(list(value))), None)
    labels = labels_in(_field(value, label_name), options.multi_label) if label_name else []
    negatives = texts_in(_field(value, options.negatives)) if options.negatives else []
    fields = [name for name in found if found[name]] if captions or labels else list(value)[:20]
    split = "" if options.is_version_1 else "".join(texts_in(value.get("split")))
    return Companion(None, captions, labels, negatives, None, version is not None, fields, split=split)


def _caption_candidates(document: dict[str, object], options: Options) -> list[list[str]]:
    groups = caption_fields(name for name in document if name.lower() != options.negatives)
    if options.is_version_1 or (groups and "caption" in groups[0][0].lower()):
        return groups
    worded = [names for names in groups if not any(map(is_identifier, texts_in(document[names[0]])))]
    return worded + [[name] for name in flattened(document) if is_answer(name)]


def _field(document: dict[str, object], name: str) -> object:
    """A name may be spelt in any case, start with `json.`, and reach into objects with dots."""
    value: object = document
    for step in [name] if name in document else name.removeprefix("json.").split("."):
        fields = value if isinstance(value, dict) else {}
        alike = (field for field in fields if normalized_name(field) == normalized_name(step))
        value = fields.get(step if step in fields else next(alike, step))
    return flattened(document).get(name) if value is None and "." in name else value
