"""Indexes a shard: parses its members, and groups them into samples by their names.

webdataset's grouping needs a sample's members side by side, and cuts a name at its first dot.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO

from clipft.data.images import IMAGE_EXTENSIONS
from clipft.data.sample import MAX_TEXT_BYTES, Matching, picture_digest, reading, size_problem
from clipft.data.sources import sidecars
from clipft.data.sources.cells import group_in_path, texts_in
from clipft.data.sources.entries import Entry, records_of
from clipft.data.sources.layout import Fields, Reading, choose
from clipft.data.sources.sidecars import Content, Contents, extension_of
from clipft.data.sources.storage.index import IndexInfo, Record
from clipft.data.sources.storage.tar import DamagedTar, Member, members, open_tar
from clipft.errors import AmbiguousData, DataError

_DOTTED_KEY = re.compile(r"(.+)\.([A-Za-z_][A-Za-z0-9_]*)")


def scan_shard(path: str, source: str, fields: Fields, info: IndexInfo) -> Iterator[Record]:
    shard = _Shard(source, fields, info)
    try:
        with reading(path), open_tar(path) as file:
            shard.read(file)
    except DamagedTar as damage:
        info.damage = str(damage)
    problems = []
    for record in records_of(shard.entries(), fields, info):
        problems.append(record.problem)
        yield record
    # In a tiny shard, every sample can be bad by chance.
    if all(problems) and not info.damage and (len(problems) > 2 or (shard.ignored and not problems)):
        raise shard.ambiguity or shard.unusable(next(iter(problems), None))
    info.uses("data.image_key")
    for extension, count in shard.ignored.items():
        info.passed_over[f".{extension} files" if extension else "files with no extension"] += count


class _Shard:
    def __init__(self, source: str, fields: Fields, info: IndexInfo) -> None:
        self.source, self.fields, self.info = source, fields, info
        # By the key, the archive, and how often the name came before.
        self.samples: dict[tuple[str, int, int], Contents] = {}
        self.links: list[tuple[Member, Contents, str]] = []
        self.ignored: Counter[str] = Counter()
        self.ambiguity: AmbiguousData | None = None

    def read(self, file: IO[bytes]) -> None:
        fields, repeats = self.fields, Counter[tuple[str, str, int]]()
        stated = fields.names
        wanted = {*IMAGE_EXTENSIONS, *sidecars.TEXT_EXTENSIONS, *sidecars.LABEL_EXTENSIONS, "json"}
        wanted.update(map(extension_of, stated))
        for member in members(file):
            name = posixpath.normpath(member.name)
            if posixpath.basename(name).startswith("._") or "__MACOSX/" in name or name.endswith(".DS_Store"):
                continue
            key, extension = _split(name)
            if extension not in wanted:
                self.ignored[extension] += 1
                continue
            content = self._content(file, member, extension)
            contents = self.samples.setdefault((key, member.archive, 0), {})
            if extension in contents:
                repeats[seen := (key, extension, member.archive)] += 1
                contents = self.samples.setdefault((key, member.archive, repeats[seen]), {})
            contents[extension] = content
            if member.link is not None:
                self.links.append((member, contents, extension))

    def entries(self) -> Iterator[Entry]:
        self._follow_links()
        self._merge_dotted_names()
        entries = [self._entry(key, contents) for (key, _, _), contents in self.samples.items()]
        wrong: dict[int, list[Entry]] = {}  # by picture
        for entry in (entry for entry in entries if entry.is_wrong):
            wrong.setdefault(entry.digest, []).append(entry)
        right = {entry.digest for entry in entries if not entry.is_wrong} if wrong else set()
        for entry in (entry for entry in entries if not (entry.is_wrong and entry.digest in right)):
            if entry.digest in wrong:
                own = entry, *wrong[entry.digest]
                pictures = [alias for each in own for alias in each.matching.get("wrong", ())]
                matching = Matching(**entry.matching)._replace(wrong=pictures).stored()
                entry = entry._replace(
                    negatives=[t for each in own for t in each.negatives], matching=matching
                )
            yield entry

    def unusable(self, problem: str | None) -> DataError:
        found = Counter(suffix for contents in self.samples.values() for suffix in contents) | self.ignored
        every = (content for contents in self.samples.values() for content in contents.values())
        names = next((", ".join(each.names) for each in every if each.names), "")
        listing = ", ".join(f"{suffix} ({count:,})" for suffix, count in found.most_common(12))
        return DataError(
            f"{self.source} holds no image with a caption{f': {problem}' if problem else ''}.\n"
            f"Its members are: {listing}.{f' Its JSON fields are: {names}.' if names else ''}\n"
            "Name the member or JSON field to use with data.image_key, data.caption_key or data.label_key."
        )

    def _content(self, file: IO[bytes], member: Member, extension: str) -> Content:
        is_image = extension in IMAGE_EXTENSIONS or extension == extension_of(self.fields.image or "jpg")
        if member.link is not None:
            problem = f"{member.name} is a link to a file outside the shard; make the tar with `tar -h`"
            return Content(Entry(location=[0, 0], problem=problem), is_image)
        if is_image:
            digest = picture_digest(file, member.offset, member.size, self.fields.probe)
            location = [member.offset, member.size, f"{self.source}/{posixpath.normpath(member.name)}"]
            content = Content(Entry("", location, digest, problem=size_problem(member.size)), is_image)
        elif member.size > MAX_TEXT_BYTES:
            return sidecars.TOO_LONG
        else:
            content = sidecars.parse(file.read(member.size), extension, self.fields, self.info)
        if file.tell() < member.offset + member.size:
            raise DamagedTar(f"it is cut short in {member.name}")
        return content

    def _follow_links(self) -> None:
        """`tar` stores the second name of a hard-linked file as a link to the first."""
        for link, contents, own in self.links:
            start = posixpath.dirname(link.name) if link.symbolic else ""
            key, extension = _split(posixpath.normpath(posixpath.join(start, link.link or "")))
            contents[own] = self.samples.get((key, link.archive, 0), {}).get(extension, contents[own])

    def _merge_dotted_names(self) -> None:
        """Join `x.input.jpg` and `x.outputs.txt` as sample `x`. `x.v2.jpg` and `x.v2.txt` stay `x.v2`."""
        incomplete: dict[tuple[str, int, int], list[tuple[tuple[str, int, int], str]]] = {}
        for name, contents in self.samples.items():
            if match := _DOTTED_KEY.fullmatch(name[0]):
                has_text = any(texts_in([*each.cells.values()]) for each in contents.values())
                if not (has_text and any(each.is_image for each in contents.values())):
                    incomplete.setdefault((match[1], *name[1:]), []).append((name, match[2].lower()))
        for owner, found in incomplete.items():
            if owner in self.samples or len(found) > 1:
                for name, word in found:
                    renamed = {f"{word}.{suffix}": each for suffix, each in self.samples.pop(name).items()}
                    self.samples.setdefault(owner, {}).update(renamed)

    def _entry(self, key: str, contents: Contents) -> Entry:
        fields, images = self.fields, [suffix for suffix, content in contents.items() if content.is_image]
        others = {suffix: content for suffix, content in contents.items() if suffix not in images}
        packed = next((content.entry for content in others.values() if content.is_packed), None)
        given = [packed.key] if packed and packed.key else []  # the name that a Python object had
        self.info.counts["objects"] += len(given)
        bad = Entry(key, [0, 0, *given], split=max(content.entry.split for content in contents.values()))
        try:
            named = sidecars.chosen(images, [fields.image]) if fields.image and not packed else images
            plain = [suffix for suffix in named if "." not in suffix] or named  # `x.jpg`, not `x.depth.png`
            if not plain:
                missing = f"there is no image, only {', '.join(contents)}"
                return bad._replace(problem=(packed and packed.problem) or missing)
            readings = [Reading(suffix, suffix, {"data.image_key": suffix}) for suffix in plain]
            suffix = choose("image", readings, self.source)
            self.info.passed_over.update(f".{other} files" for other in images if other != suffix)
            image = contents[suffix].entry
            location = [*image.location[:2], *(given or image.location[2:])]
            bad = bad._replace(location=location, digest=image.digest)
            entry = sidecars.combined(others, fields, self.source, self.info)
        except AmbiguousData as ambiguity:
            self.ambiguity = self.ambiguity or ambiguity
            keys = dict.fromkeys(word.partition("=")[0] for _, words in ambiguity.readings for word in words)
            if not (fields.is_literal or "data.image_key" in keys):  # skipping it could lose a whole class
                raise
            meanings = " or ".join(meaning for meaning, _ in ambiguity.readings)
            return bad._replace(problem=f"it could be {meanings}; choose with {', '.join(keys)}")
        return entry._replace(
            key=key,
            location=location,
            digest=image.digest,
            group=entry.group or group_in_path(f"{key}.{suffix}", fields.group_pattern),
            problem=entry.problem or image.problem,
        )


def _split(name: str) -> tuple[str, str]:
    key, extension = posixpath.splitext(name)
    return key, extension[1:].lower()
