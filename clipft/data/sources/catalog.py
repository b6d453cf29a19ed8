"""Opens locations, and keeps what was decided about them for the run's checkpoints."""

import contextlib
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from pydantic import TypeAdapter, ValidationError

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.sample import BadSample
from clipft.data.sources import migration, splits
from clipft.data.sources.choice import Context, Role
from clipft.data.sources.class_names import FROM_ZERO, Names, fitting, in_order, name_of, readings_of
from clipft.data.sources.demo import DemoPart
from clipft.data.sources.doubts import refuse_doubts
from clipft.data.sources.files import DESCRIPTIONS, class_list, find_files, without_wrapper
from clipft.data.sources.indexing import open_indexed, open_remote
from clipft.data.sources.labels import Labeller, class_of, names_in, relabelled
from clipft.data.sources.layout import Fields, Layout
from clipft.data.sources.shards.local import open_shards, unpack_archive
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.downloads import Snapshot
from clipft.data.sources.storage.index import Findings
from clipft.data.sources.storage.part import Derived, Part, Source
from clipft.errors import DataError
from clipft.util.hashing import digest_of
from clipft.util.locations import DEMO, local_path, redact

FORMAT = 3  # a run keeps its format, and with it the way in which its release read data


@dataclass
class Catalog:
    format: int = FORMAT
    layouts: dict[str, Layout] = field(default_factory=dict)  # by a digest of the path and the `data` keys
    downloads: dict[str, Snapshot] = field(default_factory=dict)  # likewise
    spellings: dict[str, str] = field(default_factory=dict)  # by `class_of`
    namings: dict[str, str] = field(default_factory=dict)  # how class names were read, by their digest
    # By a manifest's digest: the shard's identity, and whether it was remote and staged, when the run began.
    packed: dict[str, tuple[str, bool, bool]] = field(default_factory=dict)
    asks: bool = True  # this and the next are `Context`'s
    is_first_release: bool = False
    began: float = field(default_factory=time.time, compare=False)  # as in `Context`, and not stored
    near_copies: bool = True  # its splits keep them together; a checkpoint must get its own split again

    @classmethod
    def of(cls, stored: Mapping[str, Any], config: Mapping[str, Any]) -> "Catalog":
        """From a checkpoint's catalog. One that has none is migrated here, by its saved config."""
        if not stored:
            is_old, version = "group_key" not in config["data"], config["data"].get("reader_version", 1)
            # A run that has no checkpoint yet shows its release by the keys that it knows.
            known = 3 if "user_agent" in config["data"] else 2 if "private_urls" in config["data"] else 1
            return cls(
                known, began=0, asks=not is_old, is_first_release=is_old and version == 1, near_copies=False
            )
        if stored.get("format") not in range(1, FORMAT + 1):
            raise DataError("This run's data was read by a newer clipft. Upgrade clipft to open it.")
        try:
            return TypeAdapter(cls).validate_python({"near_copies": False, **stored})
        except ValidationError:
            raise DataError("This checkpoint's record of its data is damaged. Name another.") from None

    def for_other_data(self) -> "Catalog":
        """To score the run's model on data that the run has not read."""
        return Catalog(spellings=self.spellings, namings=self.namings)

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "began"}

    def open(self, places: Sequence[str], data: DataConfig, cache: CacheConfig, role: Role) -> list[Source]:
        """Open the training data first, since it decides how each class is spelt."""
        if not self.asks:
            data = replace(data, multi_label=bool(data.multi_label))
        if self.is_first_release:
            data = replace(data, split=("all",), val_split=("all",))
        is_current = self.format > 1 and self.asks
        context = Context(data, role, self.asks, self.is_first_release, is_current, self.format, self.began)
        sources = [self._open(place, context, cache) for place in places]
        for source in sources if self.asks else ():
            if source.parts and source.parts[0].remote and not self.spellings:
                source.parts[0].open_now()  # for its labels
        names = self._name(sources, data) if data.class_names else {}
        if self.asks:
            self._respell(sources, names.values(), role)
        return sources

    def _open(self, location: str, context: Context, cache: CacheConfig) -> Source:
        if location == DEMO:
            return Source([DemoPart(held_out=True)], description="generated pictures")
        data, where, findings = context.data, redact(location), Findings()
        form, paths = find_files(location, context, findings)
        if form in ("folder", "table"):
            for path in (*paths, local_path(data.image_root or "")):
                unpack_archive(path, cache)
                for note in archives.read_names_as(path, data.encoding, is_plain=self.format < 3):
                    findings.note(note)
            paths = list(map(without_wrapper, paths))
        if form == "remote":
            source = Source(open_remote(paths, context, cache, findings))
        elif form == "shards":
            source = open_shards(paths, Fields.of_members(data), data, cache)
        else:
            source = Source(
                [open_indexed(path, context, cache, self.layouts, self.downloads) for path in paths]
            )
        if form != "folder":
            findings.uses("data.shuffle_shards", *(() if form == "table" else ["data.partial_shards"]))
        _gather(source.parts, findings)
        refuse_doubts(findings, context, where)
        parts = [self._as_begun(part, cache) for part in source.parts]
        parts = splits.select_rows(parts, context, where, findings)
        if self.format == 1:
            parts = list(map(migration.without_named_groups, parts))
        is_unnamed = "data.class_names" in findings.used_keys and not (data.class_names or form == "remote")
        if is_unnamed and not self.is_first_release and (listed := class_list(location, paths)):
            parts = self._with_class_list(parts, listed, data, findings)
        kind = "a copy of your Python objects" if findings.counts["objects"] else DESCRIPTIONS[form]
        return Source(parts, source.skipped, findings, f"{where}, {kind}")

    def _as_begun(self, part: Part, cache: CacheConfig) -> Part:
        """A packed shard is the same on disk and behind a URL, though each has an identity of its own."""
        packed_as = part.packed_as
        if self.is_first_release:
            part = migration.as_first_read(part, cache)
        if packed_as:
            now = part.identity, part.remote, part.staged
            identity, was_remote, was_staged = self.packed.setdefault(packed_as, now)
            if was_remote != part.remote:
                part.identity, part.was_staged = identity, was_staged
        return part

    def _naming(self, lines: Sequence[str], labels: Collection[str], is_whole: bool) -> tuple[str, Names]:
        """How these class names are read, which the first labels that meet them decide."""
        if self.format == 1 or not self.asks:
            return FROM_ZERO, in_order(lines)
        readings = readings_of(lines)
        if (how := self.namings.get(digest_of(lines), "")) not in readings:
            how = self.namings[digest_of(lines)] = fitting(readings, labels or ["0"], is_whole)
        return how, readings[how]

    def _name(self, sources: Sequence[Source], data: DataConfig) -> Names:
        labels = {label for source in sources for label in source.findings.labels}
        is_whole = not any(part.remote for source in sources for part in source.parts)
        if is_whole and not labels:
            return {}
        how, names = self._naming(Labeller.from_config(data).name_lines, labels, is_whole)
        for source in sources:
            if source.findings.labels:
                source.findings.state(f"class names: {how}", "data.class_names")
            _rename(source, names)
        return names

    def _with_class_list(self, parts: list[Part], path: str, data: DataConfig, found: Findings) -> list[Part]:
        lines = names_in(path, data.encoding)
        names = self._naming(lines, found.labels, is_whole=False)[1]
        found.state(f"list of classes: {path}", "data.class_names")
        found.labels.update(names.values())
        change = partial(relabelled, partial(name_of, names))
        return [Derived(part, change, digest_of(part.identity, lines)) for part in parts]

    def _respell(self, sources: Sequence[Source], names: Iterable[str], role: Role) -> None:
        """A class is spelt as most of the training data has it. Only a first remote shard has a say."""
        counts: Counter[str] = Counter()
        for source in sources:
            counts.update(source.findings.labels)
        spellings = self.spellings if role.is_training else dict(self.spellings)
        for label in (*names, *(label for label, _ in counts.most_common())):
            spellings.setdefault(class_of(label), label)
        change = partial(relabelled, lambda label: spellings.get(class_of(label), label))
        for source in sources:
            own = {label: spellings[class_of(label)] for label in source.findings.labels}
            source.classes = list(dict.fromkeys(own.values()))
            is_unknown = spellings and any(part.remote for part in source.parts)
            if is_unknown or any(label != spelling for label, spelling in own.items()):
                source.parts = [Derived(part, change) for part in source.parts]


def _gather(parts: Sequence[Part], findings: Findings) -> None:
    noted: dict[str, list[str]] = {}
    for part in parts:
        if part.info:
            findings.absorb(part.info)
            for note in part.info.notes:
                noted.setdefault(note, []).append(part.source)
    for note, (first, *others) in noted.items():
        findings.note(f"{first} and {len(others):,} more: {note}" if others else f"{first}: {note}")


def _rename(source: Source, names: Names) -> None:
    counts: Counter[str] = Counter()
    for label, count in source.findings.labels.items():
        with contextlib.suppress(BadSample):
            counts[name_of(names, label)] += count
    if source.parts and source.parts[0].remote:  # only its first shard is known
        counts.update(filter(None, names.values()))
    source.findings.labels = counts
    source.parts = [Derived(part, partial(relabelled, partial(name_of, names))) for part in source.parts]
