"""Opens locations as indexed parts, and keeps what was decided about them for the run's checkpoints."""

import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from pydantic import TypeAdapter

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.sample import BadSample
from clipft.data.sources import splits
from clipft.data.sources.cells import flag_text
from clipft.data.sources.demo import DemoPart
from clipft.data.sources.entries import records_of, refuse_doubts
from clipft.data.sources.files import DESCRIPTIONS, class_list, find_files, without_wrapper
from clipft.data.sources.folders.detect import FolderFinder, files_around
from clipft.data.sources.folders.read import files_on_disk, read_folder
from clipft.data.sources.labels import (
    Labeller,
    Names,
    class_of,
    fitting,
    name_of,
    names_in,
    readings_of,
    relabelled,
)
from clipft.data.sources.layout import FLAG_VALUE, Context, FolderLayout, Layout, Role, layout_name
from clipft.data.sources.selection import lists_beside, refuse_split_lists, selected
from clipft.data.sources.shards.local import open_shards, unpack_archive
from clipft.data.sources.shards.remote import open_remote
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.downloads import PictureStore, Snapshot
from clipft.data.sources.storage.index import (
    Derived,
    Findings,
    IndexCache,
    IndexedPart,
    IndexInfo,
    Part,
    Record,
    Source,
    file_stamp,
)
from clipft.data.sources.tables.detect import detect_table
from clipft.data.sources.tables.read import read_table, urls_of
from clipft.reporting import console
from clipft.util.hashing import digest_of
from clipft.util.locations import DEMO, local_path, redact

FORMAT = 4  # of the catalog and its layouts; `migration.py` reads the earlier ones
_LAYOUT: TypeAdapter[Layout] = TypeAdapter(Layout)


@dataclass
class Catalog:
    format: int = FORMAT
    layouts: dict[str, Layout] = field(default_factory=dict)  # by `layout_name`
    downloads: dict[str, Snapshot] = field(default_factory=dict)  # likewise
    spellings: dict[str, str] = field(default_factory=dict)  # by `class_of`
    namings: dict[str, str] = field(default_factory=dict)  # how class names were read, by their digest
    # By a manifest's digest: the shard's identity, and whether it was remote and staged, when the run began.
    packed: dict[str, tuple[str, bool, bool]] = field(default_factory=dict)
    near_copies: bool = True  # its splits keep them together; a checkpoint must get its own split again
    began: float = field(default_factory=time.time, compare=False)  # the command, which asks for a URL once

    def for_other_data(self) -> "Catalog":
        """To score the run's model on data that the run has not read."""
        return Catalog(spellings=self.spellings, namings=self.namings)

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "began"}

    def open(self, places: Sequence[str], data: DataConfig, cache: CacheConfig, role: Role) -> list[Source]:
        """Open the training data first, since it decides how each class is spelt."""
        sources = [self._open(place, self._context(data, role), cache) for place in places]
        self._name_classes(sources, data, role)
        return sources

    def _open(self, location: str, context: Context, cache: CacheConfig) -> Source:
        if location == DEMO:
            return Source([DemoPart(held_out=True)], description="generated pictures")
        data, where, findings = context.data, redact(location), Findings()
        form, paths = self._find(location, context, findings)
        if form == "remote":
            source = Source(open_remote(paths, context, cache, findings))
        elif form == "shards":
            source = open_shards(paths, context.stated(of_members=True), data, cache)
        else:
            for path in (*paths, local_path(data.image_root or "")):
                unpack_archive(path, cache)
                findings.note(*self._read_names(path, data))
            paths = list(map(without_wrapper, paths))
            source = Source([self._open_indexed(path, context, cache) for path in paths])
        if form == "table" and context.splits == ("all",):
            findings.uses(context.role.split_key)  # which ignores the lists beside it
        if form != "folder":
            findings.uses("data.shuffle_shards", *(() if form == "table" else ["data.partial_shards"]))
        _gather(source.parts, findings)
        refuse_doubts(findings, context, where)
        parts = [self._as_begun(part, cache) for part in source.parts]
        kind = "a copy of your Python objects" if findings.counts["objects"] else DESCRIPTIONS[form]
        parts = splits.select_rows(parts, context, where, findings)
        source = Source(parts, source.skipped, findings, f"{where}, {kind}")
        if "data.class_names" in findings.used_keys and not (data.class_names or form == "remote"):
            self._apply_class_list(source, findings.class_list or class_list(location, paths), data)
        return source

    # What an earlier release did otherwise, `migration.py` overrides.

    def _context(self, data: DataConfig, role: Role) -> Context:
        return Context(data, role)

    def _find(self, location: str, context: Context, findings: Findings) -> tuple[str, list[str]]:
        return find_files(location, context, findings)

    def _read_names(self, path: str, data: DataConfig) -> list[str]:
        return archives.read_names_as(path, data.encoding)

    def _layout_name(self, path: str, data: DataConfig) -> str:
        return layout_name(path, data)

    def _detect(self, path: str, context: Context) -> Layout:
        if archives.is_dir(path):
            return FolderFinder(path, context).layout()
        table = detect_table(path, context)
        refuse_split_lists(path, lists_beside(path, context.data), [table], context)
        return table

    def _open_indexed(self, path: str, context: Context, cache: CacheConfig) -> Part:
        """A table or a folder, by its stored layout and downloads. If it has none, they are added."""
        is_known = (name := self._layout_name(path, context.data)) in self.layouts
        part = self._indexed(path, name, context, cache, self.downloads.get(name) if is_known else None)
        self.layouts[name] = layout = _LAYOUT.validate_python(part.index.info.layout)
        if is_known or "data.private_urls" not in part.index.info.used_keys:
            return part
        tables = layout.tables if isinstance(layout, FolderLayout) else [layout]
        with FileLock(part.index.path.with_suffix(".lock")):  # one rank asks, and the others find its answers
            store = PictureStore(context.data, cache)
            self.downloads[name] = store.refresh(lambda: itertools.chain(*map(urls_of, tables)), self.began)
        return self._indexed(path, name, context, cache, self.downloads[name])

    def _indexed(
        self, path: str, name: str, context: Context, cache: CacheConfig, snapshot: Snapshot | None
    ) -> IndexedPart:
        data, indexes, known = context.data, IndexCache(cache), self.layouts.get(name)
        # These name no layout, but decide what is doubted and what is read.
        settles = data.split_file, data.private_urls, bool(data.class_names), context.splits == ("all",)
        index_name = name, self.format, settles, snapshot and asdict(snapshot)
        pictures, watched = indexes.side_file(index_name, ".bin"), indexes.side_file(index_name, ".paths")

        def scan(info: IndexInfo) -> Iterator[Record]:
            layout = known or self._detect(path, context)
            info.layout, info.is_detected = asdict(layout), not known
            names_paths = not isinstance(layout, FolderLayout) or layout.tables
            records = _read(layout, info, pictures, data, PictureStore(data, cache, snapshot))
            first = list(itertools.islice(records, 1))  # downloads come before it, and have their own bar
            with _lines(watched, "w") as file, console.progress(f"Indexing {Path(path).name}", None) as step:
                for record in itertools.chain(first, records):
                    if names_paths and (at := record.location) and isinstance(at, str):
                        # A missing picture may turn up under another extension, which changes its folder.
                        is_missing = record.problem and not os.path.exists(at)
                        file.write((os.path.dirname(at) if is_missing else at) + "\n")
                    step()
                    yield record

        def stamp(info: IndexInfo) -> str:
            if not (known == _LAYOUT.validate_python(info.layout) if known else info.is_detected):
                return "another layout"
            around = files_around(path) if archives.is_dir(path) else lists_beside(path, data)
            others = str(pictures), *data.split_file, *around
            with _lines(watched if watched.exists() else Path(os.devnull), "r") as file:
                return file_stamp(itertools.chain(files_on_disk(path), others, (line[:-1] for line in file)))

        return IndexedPart(indexes.get(index_name, stamp, scan), path, pictures)

    def _as_begun(self, part: Part, cache: CacheConfig, packed_as: str | None = None) -> Part:
        """A packed shard is the same on disk and behind a URL, though each has an identity of its own."""
        if packed_as := packed_as or part.packed_as:
            now = part.identity, part.remote, part.staged
            identity, was_remote, was_staged = self.packed.setdefault(packed_as, now)
            if was_remote != part.remote:
                part.identity, part.was_staged = identity, was_staged
        return part

    def _naming(self, lines: Sequence[str], labels: Collection[str], is_whole: bool) -> tuple[str, Names]:
        """How these class names are read, which the first labels that meet them decide."""
        readings = readings_of(lines)
        if (how := self.namings.get(digest_of(lines), "")) not in readings:
            how = self.namings[digest_of(lines)] = fitting(readings, labels or ["0"], is_whole)
        return how, readings[how]

    def _apply_class_list(self, source: Source, path: str | None, data: DataConfig) -> None:
        if path:
            lines = names_in(path, data.encoding)
            source.findings.state(f"list of classes: {path}", "data.class_names")
            _rename(source, self._naming(lines, source.findings.labels, is_whole=False)[1], lines)

    def _name_classes(self, sources: Sequence[Source], data: DataConfig, role: Role) -> None:
        for source in sources:
            if source.parts and source.parts[0].remote and not self.spellings:
                source.parts[0].open()  # for its labels
        names, counts = self._apply_class_names(sources, data), Counter[str]()
        for source in sources:
            counts.update(source.findings.labels)
        # A class is spelt as most of the training data has it. Only a first remote shard has a say.
        spellings = self.spellings if role.is_training else dict(self.spellings)
        for label in (*names.values(), *(label for label, _ in counts.most_common())):
            spellings.setdefault(class_of(label), label)
        change = partial(relabelled, lambda label: spellings.get(class_of(label), label))
        for source in sources:
            own = {label: spellings[class_of(label)] for label in source.findings.labels}
            source.classes = list(dict.fromkeys(own.values()))
            is_unknown = spellings and any(part.remote for part in source.parts)
            if is_unknown or any(label != spelling for label, spelling in own.items()):
                source.parts = [Derived(part, change) for part in source.parts]

    def _apply_class_names(self, sources: Sequence[Source], data: DataConfig) -> Names:
        labels = {label for source in sources for label in source.findings.labels}
        is_whole = not any(part.remote for source in sources for part in source.parts)
        lines = Labeller.from_config(data).name_lines
        flags = {line: match[1] for line in lines if (match := FLAG_VALUE.fullmatch(line))}
        if not {*map(flag_text, flags.values())} & {*map(flag_text, labels)} and (labels or is_whole):
            lines = tuple(line for line in lines if line not in flags)  # they are for columns of flags
        if not lines or (is_whole and not labels):
            return {}
        how, names = self._naming(lines, labels, is_whole)
        for source in sources:
            if source.findings.labels:
                source.findings.state(f"class names: {how}", "data.class_names")
            _rename(source, names)
        return names


def _read(
    layout: Layout, info: IndexInfo, pictures: Path, data: DataConfig, store: PictureStore
) -> Iterator[Record]:
    layout.describe(info)
    if isinstance(layout, FolderLayout):
        fields, root = layout.tables[0].fields if layout.tables else layout.fields, layout.path
        entries = read_folder(layout, info, pictures, store)
    else:
        fields, root, entries = layout.fields, layout.root or "", read_table(layout, info, pictures, store)
    return records_of(selected(entries, root, data, info), fields, info)


def _lines(path: Path, mode: str) -> IO[str]:
    return path.open(mode, encoding="utf-8", errors="surrogatepass", newline="\n")


def _gather(parts: Sequence[Part], findings: Findings) -> None:
    noted: dict[str, list[str]] = {}
    for part in parts:
        if part.info:
            findings.absorb(part.info)
            for note in part.info.notes:
                noted.setdefault(note, []).append(part.source)
    for note, (first, *others) in noted.items():
        findings.note(f"{first} and {len(others):,} more: {note}" if others else f"{first}: {note}")


def _rename(source: Source, names: Names, own_lines: Sequence[str] = ()) -> None:
    """Names that the data brings itself, in `own_lines`, are a part of its identity."""
    counts: Counter[str] = Counter()
    for label, count in source.findings.labels.items():
        with contextlib.suppress(BadSample):
            counts[name_of(names, label)] += count
    if source.parts and source.parts[0].remote:  # only its first shard is known
        counts.update(filter(None, names.values()))
    source.findings.labels, change = counts, partial(relabelled, partial(name_of, names))
    source.parts = [
        Derived(part, change, digest_of(part.identity, own_lines) if own_lines else "")
        for part in source.parts
    ]
