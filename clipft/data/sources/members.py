"""Pairs a shard's members into samples, by name."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from clipft.data.io_errors import reading
from clipft.data.sample import BadSample
from clipft.data.sources.captions import make_record
from clipft.data.sources.contents import LABEL_EXTENSIONS, Choices, Content, has_role, is_read, read_member
from clipft.data.sources.tar import DamagedTar, Member, members, open_tar
from clipft.data.storage.index import Facts, Record
from clipft.errors import DataError

_ROLE_WORD = re.compile(r"(.+)\.([A-Za-z_][A-Za-z0-9_]*)")


_Group = dict[str, Content]  # by role: the lower-case name after the key, like `jpg` or `outputs.txt`
_GroupId = tuple[str, int, int]  # the key, the archive, and how often the name came before


def scan_shard(path: str, source: str, choices: Choices, facts: Facts) -> Iterator[Record]:
    groups: dict[_GroupId, _Group] = {}
    ignored: Counter[str] = Counter()
    try:
        with reading(path), open_tar(path) as file:
            _read_groups(file, choices, groups, ignored, facts.notes)
    except DamagedTar as damage:
        facts.damage = str(damage)
    _merge_roles(groups)
    usable, first_problem = False, None
    for (key, _, _), group in groups.items():
        record = _record(key, group, choices, ignored)
        usable, first_problem = usable or not record.problem, first_problem or record.problem
        yield record
    # In a tiny shard, every sample can be bad by chance.
    if not usable and not facts.damage and (len(groups) > 2 or (ignored and not groups)):
        raise _unusable(source, groups, ignored, first_problem)
    if ignored:
        facts.notes.append(f"members of other kinds are not read: {_listing(ignored)}.")


def _read_groups(
    file: IO[bytes], choices: Choices, groups: dict[_GroupId, _Group], ignored: Counter[str], notes: list[str]
) -> None:
    repeats: Counter[tuple[str, str, int]] = Counter()
    links = []
    try:
        for member in members(file):
            name = posixpath.normpath(member.name)
            if posixpath.basename(name).startswith("._") or "__MACOSX/" in name or name.endswith(".DS_Store"):
                continue
            key, extension = _split(name)
            if not is_read(extension, choices):
                ignored[extension or "no extension"] += 1
                continue
            content = read_member(file, member, extension, choices, notes)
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


def _follow(link: Member, groups: dict[_GroupId, _Group]) -> Content | None:
    """`tar` stores the second name of a hard-linked file as a link to the first."""
    start = posixpath.dirname(link.name) if link.symbolic else ""
    key, extension = _split(posixpath.normpath(posixpath.join(start, link.link or "")))
    return groups.get((key, link.archive, 0), {}).get(extension)


def _split(name: str) -> tuple[str, str]:
    key, extension = posixpath.splitext(name)
    return key, extension[1:].lower()


def _merge_roles(groups: dict[_GroupId, _Group]) -> None:
    """`x.input.jpg` and `x.outputs.txt` are one sample. `x.final.jpg` and `x.final.txt` already are."""
    strays: dict[_GroupId, list[tuple[_GroupId, str]]] = {}
    for group_id, group in groups.items():
        if match := _ROLE_WORD.fullmatch(group_id[0]):
            has_image = any(content.image for content in group.values())
            if not has_image or not any(content.captions or content.label for content in group.values()):
                strays.setdefault((match[1], *group_id[1:]), []).append((group_id, match[2].lower()))
    for owner, found in strays.items():
        if owner in groups or len(found) > 1:
            for group_id, word in found:
                renamed = {f"{word}.{role}": content for role, content in groups.pop(group_id).items()}
                groups.setdefault(owner, {}).update(renamed)


def _record(key: str, group: _Group, choices: Choices, ignored: Counter[str]) -> Record:
    images = [role for role, content in group.items() if content.image]
    offset, size, digest = 0, 0, 0
    try:
        role = _only(_chosen(images, [choices.image]) if choices.image else images, "image")
        if role is None:
            raise BadSample(f"there is no image, only {', '.join(group)}")
        ignored.update(other for other in images if other != role)
        offset, size, digest = group[role].image or (0, 0, 0)
        captions, label = _captions_and_label(
            {role: group[role] for role in group if role not in images}, choices
        )
        return make_record(key, [offset, size], digest, captions, label, group[role].problem)
    except BadSample as reason:
        return Record(key, [offset, size], digest, [], None, str(reason))


def _captions_and_label(group: _Group, choices: Choices) -> tuple[Sequence[str], str | None]:
    """Text members win over JSON, except that a packed sample's text is only a copy for other tools."""
    documents = [role for role in group if has_role("json", [role])]
    if packed := [role for role in documents if group[role].packed]:
        group, documents = {role: group[role] for role in packed} if not choices.captions else group, packed
    others = [role for role in group if role not in documents]
    if choices.label:
        label_roles = _chosen(others, [choices.label])
    else:
        label_roles = [role for role in others if role.rpartition(".")[2] in LABEL_EXTENSIONS]
    labels = (group[role].label for role in [_only(label_roles, "label"), *documents] if role)
    label = next(filter(None, labels), None)
    if choices.captions:
        roles = [*_chosen(others, choices.captions), *documents]
    else:
        texts = [role for role in others if role not in label_roles and group[role].captions]
        role = _only(texts or [role for role in documents if group[role].captions], "caption")
        roles = [role] if role else []
    captions = [caption for role in roles for caption in group[role].captions]
    problem = next((content.problem for content in group.values() if content.problem), None)
    if problem and not captions:
        raise BadSample(problem)
    if choices.captions and not captions:
        raise BadSample(f"the caption is missing or empty in {', '.join(choices.captions)}")
    return captions, label


def _chosen(roles: Iterable[str], names: Sequence[str | None]) -> list[str]:
    return [role for role in roles if role in names or role.rpartition(".")[0] in names]


def _only(roles: Sequence[str], purpose: str) -> str | None:
    """`x.jpg` wins over `x.depth.png`."""
    plain = [role for role in roles if "." not in role] or roles
    if len(plain) > 1:
        raise BadSample(f"the {purpose} could be {' or '.join(plain)}; choose with data.{purpose}_key")
    return plain[0] if plain else None


def _unusable(
    source: str, groups: dict[_GroupId, _Group], ignored: Counter[str], problem: str | None
) -> DataError:
    found = Counter(role for group in groups.values() for role in group) | ignored
    fields = next((c.fields for group in groups.values() for c in group.values() if c.fields), ())
    return DataError(
        f"{source} holds no image with a caption{f': {problem}' if problem else ''}.\n"
        f"Its members are: {_listing(found)}."
        + (f" Its JSON fields are: {', '.join(fields)}." if fields else "")
        + "\nName the member or JSON field to use with data.image_key, data.caption_key or data.label_key."
    )


def _listing(counts: Counter[str]) -> str:
    return ", ".join(f"{role} ({count:,})" for role, count in counts.most_common(12))
