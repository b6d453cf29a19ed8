"""Indexes a shard: parses its members, and groups them into samples by their names."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO

from clipft.data.images import IMAGE_EXTENSIONS
from clipft.data.io_errors import reading
from clipft.data.sample import MAX_TEXT_BYTES, BadSample, picture_digest, size_problem
from clipft.data.sources.captions import make_record, note_label, several_labels_note
from clipft.data.sources.companions import (
    Companion,
    Group,
    Options,
    annotations_of,
    chosen,
    has_extension,
    only,
    parse,
)
from clipft.data.sources.splits import SplitMarks
from clipft.data.sources.tar import DamagedTar, Member, members, open_tar
from clipft.data.storage.index import Findings, IndexInfo, Record
from clipft.errors import AmbiguousData, DataError

_DOTTED_KEY = re.compile(r"(.+)\.([A-Za-z_][A-Za-z0-9_]*)")
_GroupId = tuple[str, int, int]  # the key, the archive, and how often the name came before


def scan_shard(path: str, source: str, options: Options, info: IndexInfo) -> Iterator[Record]:
    groups: dict[_GroupId, Group] = {}
    ignored: Counter[str] = Counter()
    ambiguities: list[AmbiguousData] = []
    try:
        with reading(path), open_tar(path) as file:
            _read_groups(file, options, groups, ignored, source, info)
    except DamagedTar as damage:
        info.damage = str(damage)
    _merge_dotted_names(groups)
    usable, first_problem, several_labels, marks = False, None, 0, SplitMarks()
    for (key, _, _), group in groups.items():
        record = _record(key, group, options, source, info, ambiguities)
        several_labels += bool(record.label) and any(len(member.labels) > 1 for member in group.values())
        usable, first_problem = usable or not record.problem, first_problem or record.problem
        marks.add(max(member.split for member in group.values()))
        note_label(record, info)
        yield record
    marks.are_stated = True
    marks.store(info)
    info.uses("data.image_key")
    # In a tiny shard, every sample can be bad by chance.
    if not usable and not info.damage and (len(groups) > 2 or (ignored and not groups)):
        raise ambiguities[0] if ambiguities else _unusable(source, groups, ignored, first_problem)
    if several_labels and not options.multi_label:
        info.note(several_labels_note(several_labels))
    for extension, count in ignored.items():
        info.pass_over(f".{extension} files" if extension else "files with no extension", count)


def _read_groups(
    file: IO[bytes],
    options: Options,
    groups: dict[_GroupId, Group],
    ignored: Counter[str],
    where: str,
    findings: Findings,
) -> None:
    repeats: Counter[tuple[str, str, int]] = Counter()
    links = []
    try:
        for member in members(file):
            name = posixpath.normpath(member.name)
            if posixpath.basename(name).startswith("._") or "__MACOSX/" in name or name.endswith(".DS_Store"):
                continue
            key, extension = _split(name)
            if not options.reads(extension):
                ignored[extension] += 1
                continue
            content = _read_member(file, member, extension, options, where, findings)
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


def _read_member(
    file: IO[bytes], member: Member, extension: str, options: Options, where: str, findings: Findings
) -> Companion:
    is_image = extension in IMAGE_EXTENSIONS or has_extension(extension, [options.image])
    if member.link is not None:
        problem = f"{member.name} is a link to a file outside the shard; make the tar with `tar -h`"
        return Companion(image=(0, 0, 0) if is_image else None, problem=problem)
    if is_image:
        digest = picture_digest(file, member.offset, member.size, options.is_version_1)
        _check_whole(file, member)
        return Companion(image=(member.offset, member.size, digest), problem=size_problem(member.size))
    if member.size > MAX_TEXT_BYTES:
        return Companion(problem=f"its .{extension} member is past the limit of {MAX_TEXT_BYTES:,} bytes")
    data = file.read(member.size)
    _check_whole(file, member)
    return parse(data, extension, options, where, findings)


def _check_whole(file: IO[bytes], member: Member) -> None:
    if file.tell() < member.offset + member.size:
        raise DamagedTar(f"it is cut short in {member.name}")


def _follow(link: Member, groups: dict[_GroupId, Group]) -> Companion | None:
    """`tar` stores the second name of a hard-linked file as a link to the first."""
    start = posixpath.dirname(link.name) if link.symbolic else ""
    key, extension = _split(posixpath.normpath(posixpath.join(start, link.link or "")))
    return groups.get((key, link.archive, 0), {}).get(extension)


def _split(name: str) -> tuple[str, str]:
    key, extension = posixpath.splitext(name)
    return key, extension[1:].lower()


def _merge_dotted_names(groups: dict[_GroupId, Group]) -> None:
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


def _record(
    key: str, group: Group, options: Options, where: str, findings: Findings, ambiguities: list[AmbiguousData]
) -> Record:
    images = [suffix for suffix, content in group.items() if content.image]
    offset, size, digest = 0, 0, 0
    try:
        packed = (
            None if options.is_version_1 else next((each for each in group.values() if each.packed), None)
        )
        suffix = only(
            chosen(images, [options.image]) if options.image and not packed else images, "image", where
        )
        if suffix is None:
            raise BadSample((packed and packed.problem) or f"there is no image, only {', '.join(group)}")
        for other in (other for other in images if other != suffix):
            findings.pass_over(f".{other} files")
        offset, size, digest = group[suffix].image or (0, 0, 0)
        others = {name: member for name, member in group.items() if name not in images}
        captions, labels, negatives = annotations_of(others, options, where, findings)
        labels, problem = labels if options.multi_label else labels[:1], group[suffix].problem
        return make_record(
            key, [offset, size], digest, captions, labels, str(problem or "") or None, negatives
        )
    except BadSample as reason:
        return Record(key, [offset, size], digest, problem=str(reason))
    except AmbiguousData as ambiguity:
        ambiguities.append(ambiguity)
        keys = dict.fromkeys(word.partition("=")[0] for _, words in ambiguity.readings for word in words)
        meanings = " or ".join(meaning for meaning, _ in ambiguity.readings)
        return Record(
            key, [offset, size], digest, problem=f"it could be {meanings}; choose with {', '.join(keys)}"
        )


def _unusable(
    source: str, groups: dict[_GroupId, Group], ignored: Counter[str], problem: str | None
) -> DataError:
    found = Counter(suffix for group in groups.values() for suffix in group) | ignored
    fields = next(
        (c.fields for group in groups.values() for c in group.values() if c.fields and not c.captions), ()
    )
    return DataError(
        f"{source} holds no image with a caption{f': {problem}' if problem else ''}.\n"
        f"Its members are: {_listing(found)}."
        + (f" Its JSON fields are: {', '.join(fields)}." if fields else "")
        + "\nName the member or JSON field to use with data.image_key, data.caption_key or data.label_key."
    )


def _listing(counts: Counter[str]) -> str:
    return ", ".join(f"{suffix} ({count:,})" for suffix, count in counts.most_common(12))
