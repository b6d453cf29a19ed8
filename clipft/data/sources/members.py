"""Indexes a shard: parses its members, and groups them into samples by their names."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

from clipft.config.schema import DataConfig
from clipft.data.images import IMAGE_EXTENSIONS
from clipft.data.io_errors import reading
from clipft.data.sample import MAX_TEXT_BYTES, BadSample, probe_digest, size_problem
from clipft.data.sources.captions import (
    caption_fields,
    label_fields,
    labels_in,
    make_record,
    normalized_name,
    several_labels_note,
    texts_in,
)
from clipft.data.sources.tar import DamagedTar, Member, members, open_tar
from clipft.data.sources.text import decode_text
from clipft.data.storage.index import IndexInfo, Record
from clipft.errors import DataError

TEXT_EXTENSIONS = frozenset({"txt", "text", "caption"})
LABEL_EXTENSIONS = frozenset({"cls", "class", "label"})
PACKED_FIELD = "clipft"  # marks the JSON member that `clipft pack` writes, and holds its version
PACKED_VERSION = 1
_DOTTED_KEY = re.compile(r"(.+)\.([A-Za-z_][A-Za-z0-9_]*)")


class ShardOptions(NamedTuple):
    """The `data` keys that decide what an index holds."""

    image: str | None = None
    captions: tuple[str, ...] = ()
    label: str | None = None
    encoding: str | None = None
    multi_label: bool = False
    negatives: str | None = None

    @classmethod
    def from_config(cls, data: DataConfig) -> "ShardOptions":
        def suffix(name: str | None) -> str | None:
            return name.lower().lstrip(".") if name else None

        captions = tuple(suffix(name) or "" for name in data.caption_key)
        image, label, negatives = map(suffix, (data.image_key, data.label_key, data.negative_key))
        return cls(image, captions, label, data.encoding, data.multi_label, negatives)

    @property
    def identity(self) -> tuple[object, ...]:
        """Leaves out the last two while they are unset, so that stored indexes and runs keep their names."""
        return self if self.multi_label or self.negatives else self[:-2]


@dataclass(slots=True, frozen=True)
class _ParsedMember:
    """What the index keeps of a member: an image's position, or captions and labels."""

    image: tuple[int, int, int] | None = None  # offset, size, digest
    captions: Sequence[str] = ()
    labels: Sequence[str] = ()
    negatives: Sequence[str] = ()
    problem: str | None = None
    packed: bool = False  # written by `clipft pack`
    fields: Sequence[str] = ()  # listed in the error when a JSON member has no caption or label


_Group = dict[str, _ParsedMember]  # by suffix: the lower-case name after the key, like `jpg` or `outputs.txt`
_GroupId = tuple[str, int, int]  # the key, the archive, and how often the name came before


def scan_shard(path: str, source: str, options: ShardOptions, info: IndexInfo) -> Iterator[Record]:
    groups: dict[_GroupId, _Group] = {}
    ignored: Counter[str] = Counter()
    try:
        with reading(path), open_tar(path) as file:
            _read_groups(file, options, groups, ignored, info.notes)
    except DamagedTar as damage:
        info.damage = str(damage)
    _merge_dotted_names(groups)
    usable, first_problem, several_labels = False, None, 0
    for (key, _, _), group in groups.items():
        record = _record(key, group, options, ignored)
        several_labels += any(len(member.labels) > 1 for member in group.values())
        usable, first_problem = usable or not record.problem, first_problem or record.problem
        yield record
    # In a tiny shard, every sample can be bad by chance.
    if not usable and not info.damage and (len(groups) > 2 or (ignored and not groups)):
        raise _unusable(source, groups, ignored, first_problem)
    if several_labels and not options.multi_label:
        info.notes.append(several_labels_note(several_labels))
    if ignored:
        info.notes.append(f"members of other kinds are not read: {_listing(ignored)}.")


def _read_groups(
    file: IO[bytes],
    options: ShardOptions,
    groups: dict[_GroupId, _Group],
    ignored: Counter[str],
    notes: list[str],
) -> None:
    repeats: Counter[tuple[str, str, int]] = Counter()
    links = []
    try:
        for member in members(file):
            name = posixpath.normpath(member.name)
            if posixpath.basename(name).startswith("._") or "__MACOSX/" in name or name.endswith(".DS_Store"):
                continue
            key, extension = _split(name)
            if not _is_read(extension, options):
                ignored[extension or "no extension"] += 1
                continue
            content = _read_member(file, member, extension, options, notes)
            group = groups.setdefault((key, member.archive, 0), {})
            if extension in group:
                repeats[key, extension, member.archive] += 1
                group = groups.setdefault((key, member.archive, repeats[key, extension, member.archive]), {})
            group[extension] = content
            if member.link is not None:
                links.append((member, group, extension))
    finally:
        for member, group, extension in links:
            group[extension] = _follow(member, groups) or group[extension]


def _is_read(extension: str, options: ShardOptions) -> bool:
    known = (IMAGE_EXTENSIONS, TEXT_EXTENSIONS, LABEL_EXTENSIONS, ("json",))
    return any(extension in kind for kind in known) or _has_extension(
        extension, (options.image, options.label, options.negatives, *options.captions)
    )


def _has_extension(extension: str, suffixes: Sequence[str | None]) -> bool:
    return any(suffix and suffix.rpartition(".")[2] == extension for suffix in suffixes)


def _read_member(
    file: IO[bytes], member: Member, extension: str, options: ShardOptions, notes: list[str]
) -> _ParsedMember:
    is_image = extension in IMAGE_EXTENSIONS or _has_extension(extension, [options.image])
    if member.link is not None:
        problem = f"{member.name} is a link to a file outside the shard; make the tar with `tar -h`"
        return _ParsedMember(image=(0, 0, 0) if is_image else None, problem=problem)
    if is_image:
        digest = probe_digest(file, member.offset, member.size)
        _check_whole(file, member)
        return _ParsedMember(image=(member.offset, member.size, digest), problem=size_problem(member.size))
    if member.size > MAX_TEXT_BYTES:
        return _ParsedMember(problem=f"its .{extension} member is past the limit of {MAX_TEXT_BYTES:,} bytes")
    data = file.read(member.size)
    _check_whole(file, member)
    text = decode_text(data, options.encoding, notes)
    if extension == "json":
        return _read_json(text, options)
    lines = texts_in(text.splitlines()) if options.negatives else ()
    return _ParsedMember(
        captions=texts_in(text), labels=labels_in(text, options.multi_label), negatives=lines
    )


def _check_whole(file: IO[bytes], member: Member) -> None:
    if file.tell() < member.offset + member.size:
        raise DamagedTar(f"it is cut short in {member.name}")


def _read_json(text: str, options: ShardOptions) -> _ParsedMember:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return _ParsedMember(problem="its .json member is not valid JSON")
    if not isinstance(value, dict):
        return _ParsedMember(captions=texts_in(value) if isinstance(value, str | list) else ())
    if (version := value.get(PACKED_FIELD)) is not None and version != PACKED_VERSION:
        return _ParsedMember(
            problem=f"it is packed in format {version}, which needs a newer clipft", packed=True
        )
    named = [suffix for suffix in options.captions if not suffix.endswith("json")]
    unclaimed = (name for name in value if not options.negatives or name.lower() != options.negatives)
    candidates = caption_fields(unclaimed) if not named else []
    captions = [
        text for name in named or next(iter(candidates), []) for text in texts_in(_field(value, name))
    ]
    label_name = options.label or next(iter(label_fields(list(value))), None)
    labels = labels_in(_field(value, label_name), options.multi_label) if label_name else []
    negatives = texts_in(_field(value, options.negatives)) if options.negatives else []
    if len(candidates) > 1:
        names = " or ".join(f"'{candidate[0]}'" for candidate in candidates)
        return _ParsedMember(
            problem=f"the caption could be the JSON field {names}; choose with data.caption_key"
        )
    fields = () if captions or labels else list(value)[:20]
    return _ParsedMember(None, captions, labels, negatives, packed=version is not None, fields=fields)


def _field(document: dict[str, object], name: str) -> object:
    """A name may be spelt in any case, start with `json.`, and reach into objects with dots."""
    value: object = document
    for step in [name] if name in document else name.removeprefix("json.").split("."):
        fields = value if isinstance(value, dict) else {}
        alike = (field for field in fields if normalized_name(field) == normalized_name(step))
        value = fields.get(step if step in fields else next(alike, step))
    return value


def _follow(link: Member, groups: dict[_GroupId, _Group]) -> _ParsedMember | None:
    """`tar` stores the second name of a hard-linked file as a link to the first."""
    start = posixpath.dirname(link.name) if link.symbolic else ""
    key, extension = _split(posixpath.normpath(posixpath.join(start, link.link or "")))
    return groups.get((key, link.archive, 0), {}).get(extension)


def _split(name: str) -> tuple[str, str]:
    key, extension = posixpath.splitext(name)
    return key, extension[1:].lower()


def _merge_dotted_names(groups: dict[_GroupId, _Group]) -> None:
    """Join `x.input.jpg` and `x.outputs.txt` as sample `x`. `x.v2.jpg` and `x.v2.txt` stay `x.v2`."""
    incomplete: dict[_GroupId, list[tuple[_GroupId, str]]] = {}
    for group_id, group in groups.items():
        if match := _DOTTED_KEY.fullmatch(group_id[0]):
            has_image = any(content.image for content in group.values())
            if not has_image or not any(content.captions or content.labels for content in group.values()):
                incomplete.setdefault((match[1], *group_id[1:]), []).append((group_id, match[2].lower()))
    for owner, found in incomplete.items():
        if owner in groups or len(found) > 1:
            for group_id, word in found:
                renamed = {f"{word}.{suffix}": content for suffix, content in groups.pop(group_id).items()}
                groups.setdefault(owner, {}).update(renamed)


def _record(key: str, group: _Group, options: ShardOptions, ignored: Counter[str]) -> Record:
    images = [suffix for suffix, content in group.items() if content.image]
    offset, size, digest = 0, 0, 0
    try:
        suffix = _only(_chosen(images, [options.image]) if options.image else images, "image")
        if suffix is None:
            raise BadSample(f"there is no image, only {', '.join(group)}")
        ignored.update(other for other in images if other != suffix)
        offset, size, digest = group[suffix].image or (0, 0, 0)
        others = {name: member for name, member in group.items() if name not in images}
        wrong = _chosen(others, [options.negatives]) if options.negatives else []
        documents = [name for name in others if _has_extension("json", [name])]
        negatives = [text for name in (*wrong, *documents) for text in others[name].negatives]
        captions, labels = _captions_and_labels({k: v for k, v in others.items() if k not in wrong}, options)
        return make_record(key, [offset, size], digest, captions, labels, group[suffix].problem, negatives)
    except BadSample as reason:
        return Record(key, [offset, size], digest, problem=str(reason))


def _captions_and_labels(group: _Group, options: ShardOptions) -> tuple[Sequence[str], Sequence[str]]:
    """Text members take priority over JSON, except in clipft's own shards, where the text is a copy."""
    documents = [suffix for suffix in group if _has_extension("json", [suffix])]
    if packed := [suffix for suffix in documents if group[suffix].packed]:
        group, documents = (
            {suffix: group[suffix] for suffix in packed} if not options.captions else group,
            packed,
        )
    others = [suffix for suffix in group if suffix not in documents]
    if options.label:
        label_suffixes = _chosen(others, [options.label])
    else:
        label_suffixes = [suffix for suffix in others if suffix.rpartition(".")[2] in LABEL_EXTENSIONS]
    found = (group[suffix].labels for suffix in [_only(label_suffixes, "label"), *documents] if suffix)
    labels = list(dict.fromkeys(next(filter(None, found), ())))
    if options.captions:
        suffixes = [*_chosen(others, options.captions), *documents]
    else:
        texts = [suffix for suffix in others if suffix not in label_suffixes and group[suffix].captions]
        suffix = _only(texts or [suffix for suffix in documents if group[suffix].captions], "caption")
        suffixes = [suffix] if suffix else []
    captions = [caption for suffix in suffixes for caption in group[suffix].captions]
    problem = next((content.problem for content in group.values() if content.problem), None)
    if problem and not captions:
        raise BadSample(problem)
    if options.captions and not captions:
        raise BadSample(f"the caption is missing or empty in {', '.join(options.captions)}")
    return captions, labels if options.multi_label else labels[:1]


def _chosen(suffixes: Iterable[str], names: Sequence[str | None]) -> list[str]:
    return [suffix for suffix in suffixes if suffix in names or suffix.rpartition(".")[0] in names]


def _only(suffixes: Sequence[str], purpose: str) -> str | None:
    """The one suffix to use. A plain one takes priority: `x.jpg` over `x.depth.png`."""
    plain = [suffix for suffix in suffixes if "." not in suffix] or suffixes
    if len(plain) > 1:
        raise BadSample(f"the {purpose} could be {' or '.join(plain)}; choose with data.{purpose}_key")
    return plain[0] if plain else None


def _unusable(
    source: str, groups: dict[_GroupId, _Group], ignored: Counter[str], problem: str | None
) -> DataError:
    found = Counter(suffix for group in groups.values() for suffix in group) | ignored
    fields = next((c.fields for group in groups.values() for c in group.values() if c.fields), ())
    return DataError(
        f"{source} holds no image with a caption{f': {problem}' if problem else ''}.\n"
        f"Its members are: {_listing(found)}."
        + (f" Its JSON fields are: {', '.join(fields)}." if fields else "")
        + "\nName the member or JSON field to use with data.image_key, data.caption_key or data.label_key."
    )


def _listing(counts: Counter[str]) -> str:
    return ", ".join(f"{suffix} ({count:,})" for suffix, count in counts.most_common(12))
