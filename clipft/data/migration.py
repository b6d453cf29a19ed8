"""How earlier releases read data. A run keeps the reading that it began with, even where that was wrong.

| catalog | what that release did otherwise |
| --- | --- |
| 3 | It read no boxes and no DICOM, and stopped for fewer doubts. It took cells as they stand. |
| 2 | It escaped a tar's names, and its hold-outs could part near copies. |
| 1 | It read no workbooks, lists, URLs or zip files beside a table, and took class names in their order. |
| none | It took each doubt's first reading, and spelt a class in as many ways as the data did. |
| the first release | It knew no splits, and of a folder's tables only Hugging Face's metadata. |
"""

import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.holdout.split import Sources
from clipft.data.sample import AUGMENTED_COPY, ImageFile, Sample, picture_digest, reading
from clipft.data.sources.catalog import FORMAT, Catalog
from clipft.data.sources.files import on_the_hub
from clipft.data.sources.folders.detect import FolderFinder, classes_of, holds_boxes, is_metadata
from clipft.data.sources.labels import FROM_ZERO, Names, in_order
from clipft.data.sources.layout import Context, Fields, FolderLayout, Layout, Role, TableLayout
from clipft.data.sources.paths import digest_of_file
from clipft.data.sources.shards.remote import HubFolder, RemotePart
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.index import (
    Derived,
    Findings,
    IndexCache,
    IndexedPart,
    IndexInfo,
    Part,
    Record,
    Source,
)
from clipft.data.sources.storage.tar import open_tar
from clipft.data.sources.tables.detect import WORKBOOKS, TableFinder, detect_table
from clipft.data.sources.tables.read import image_cell, rows_of
from clipft.errors import AmbiguousData, DataError
from clipft.util.hashing import digest_of, scramble
from clipft.util.locations import local_path

_FIRST_KEYS = {2: "private_urls", 3: "user_agent", 4: "relevance_key"}  # by the format that they came with
_NAMING_FIELDS = "image captions label flags negatives split group group_pattern encoding lines multi_label"


def catalog_of(stored: Mapping[str, Any], config: Mapping[str, Any]) -> Catalog:
    """From a checkpoint's catalog. A run that has none shows its release by the keys of its saved config."""
    if not stored:
        keys = config["data"]
        version = max((version for version, key in _FIRST_KEYS.items() if key in keys), default=1)
        is_first = "group_key" not in keys and keys.get("reader_version", 1) == 1
        stored = {"format": version, "began": 0, "asks": "group_key" in keys, "is_first_release": is_first}
    if stored.get("format") not in range(1, FORMAT + 1):
        raise DataError("This run's data was read by a newer clipft. Upgrade clipft to open it.")
    try:
        kind = Catalog if stored["format"] == FORMAT else _EarlierCatalog
        return TypeAdapter(kind).validate_python({"near_copies": False, **stored})
    except ValidationError:
        raise DataError("This checkpoint's record of its data is damaged. Name another.") from None


def for_general(run: Catalog) -> Catalog:
    """A run stores no layout of `eval.general`, which is detected again as its release did that."""
    return _EarlierCatalog(run.format, asks=run.asks) if isinstance(run, _EarlierCatalog) else Catalog()


def lists_its_pictures(run: Catalog) -> bool:
    """The first release told pictures apart by a probe of their bytes, which no other run can match."""
    return not (isinstance(run, _EarlierCatalog) and run.is_first_release)


def has_card_of_export(folder: Path) -> bool:
    """An export's config has a mark, but at first only its card told."""
    card = folder / "README.md"
    return card.is_file() and all(said in card.read_bytes() for said in (b"Written by clipft", b"fine-tuned"))


def unrecorded_split(opened: Callable[..., Any], fingerprint: str | None) -> tuple[Any, bool]:
    """The data of a run with no `pictures.npz`, and whether it is split as the fingerprint says.

    `opened` takes a rule, or None for today's. An early run wrote no such file, and had a rule of its own.
    """
    early = opened(split_by_digest)
    if fingerprint in (None, early.train.fingerprint):
        return early, True
    return (data, True) if (data := opened(None)).train.fingerprint == fingerprint else (early, False)


def split_by_digest(sources: Sources, fraction: float, seed: int) -> np.ndarray:
    """Whether each row is held out, in a run from before `pictures.npz`."""
    digests = np.concatenate([part.picture_digests() for parts in sources for part in parts])
    order = np.unique(hashes := scramble(digests, seed, "split"))
    return hashes < order[min(max(1, round(fraction * len(order))), len(order) - 1)]


@dataclass(frozen=True)
class _Then(Context):
    asks: bool = False  # or else takes the first reading
    recalled: Fields | None = None  # a table that has moved keeps the roles of its columns

    def stated(self, of_members: bool = False) -> Fields:
        if not (fields := self.recalled) or of_members:
            return replace(super().stated(of_members), is_literal=True)
        return replace(fields, off=tuple(role for role in ("caption", "label") if not fields.columns(role)))

    def doubt(self, error: DataError) -> None:
        is_new = isinstance(error, AmbiguousData) and "data.label_separator=space" in error.readings[0][1]
        if self.asks and not is_new:
            raise error


def _literal(layout: Any) -> Any:
    tables = {"tables": tuple(map(_literal, layout.tables))} if isinstance(layout, FolderLayout) else {}
    return replace(layout, fields=replace(layout.fields, is_literal=True), **tables)


@dataclass
class _EarlierCatalog(Catalog):
    asks: bool = True  # false for a run from before there were catalogs
    is_first_release: bool = False

    def __post_init__(self) -> None:
        self.layouts = {name: _literal(layout) for name, layout in self.layouts.items()}

    @property
    def _is_early(self) -> bool:
        return self.format == 1 or not self.asks

    def _context(self, data: DataConfig, role: Role) -> Context:
        if self.is_first_release:
            data = replace(data, split=("all",), val_split=("all",))
        data = data if self.asks else replace(data, multi_label=bool(data.multi_label))
        return _Then(data, role, self.asks)

    def _open(self, location: str, context: Context, cache: CacheConfig) -> Source:
        source = super()._open(location, context, cache)
        source.parts = list(map(_without_named_groups, source.parts)) if self.format == 1 else source.parts
        return source

    def _find(self, location: str, context: Context, findings: Findings) -> tuple[str, list[str]]:
        if self._is_early and (hub := HubFolder.at(location)):  # every tar file there was a shard
            return on_the_hub(hub, location, context, findings)
        return super()._find(location, context, findings)

    def _read_names(self, path: str, data: DataConfig) -> list[str]:
        return archives.read_names_as(path, data.encoding, is_literal=self.format < 3)

    def _layout_name(self, path: str, data: DataConfig) -> str:
        fields, root = Fields.stated(data, of_members=True), data.image_root and local_path(data.image_root)
        listed = "".join(f"{name}={getattr(fields, name)!r}, " for name in _NAMING_FIELDS.split())
        newer = () if self._is_early else (data.sheet, data.label_separator, data.exclude)
        keys = f"(Fields({listed}probe=False), {root!r}, {data.separator!r})"
        return digest_of(path, keys, self.asks, self.is_first_release, *newer)

    def _detect(self, path: str, context: Context) -> Layout:
        """For a run that has stored no layout, or whose data has moved. It has answered its own doubts."""
        moved = {table.fields for table in self._tables_like(path)}
        context = _Then(context.data, context.role, recalled=moved.pop() if len(moved) == 1 else None)
        if not archives.is_dir(path):
            return self._as_then(detect_table(path, context), context)
        finder = _EarlyFolder if self._is_early else _FolderWithoutBoxes
        layout = (_FirstFolder if self.is_first_release else finder)(path, context).layout()
        return replace(layout, tables=tuple(self._as_then(table, context) for table in layout.tables))

    def _tables_like(self, path: str) -> Iterator[TableLayout]:
        for layout in self.layouts.values():
            if isinstance(layout, FolderLayout):
                yield from layout.tables if archives.is_dir(path) else ()
            elif os.path.basename(layout.file.path) == os.path.basename(path):
                yield layout

    def _as_then(self, table: TableLayout, context: Context) -> TableLayout:
        if self._is_early:
            fields = table.fields if context.data.group_key else replace(table.fields, group=None)
            table = replace(table, fields=fields, downloads=False, shares_text=False)
        if self.is_first_release and (table.folder or table.anywhere):  # it completed no path
            table = replace(table, folder=None, split_folders={}, anywhere=False)
            cells = {image_cell(row, table) for row in itertools.islice(rows_of(table), 100)}
            for root in list(TableFinder(table.file.path, context).roots(list(cells - {""})))[:1]:
                table = replace(table, root=root.folder, tail=root.tail)
        return replace(table, obeys_marks=False) if self.is_first_release else table

    def _as_begun(self, part: Part, cache: CacheConfig, packed_as: str | None = None) -> Part:
        packed_as = part.packed_as
        if self.is_first_release and isinstance(part, IndexedPart):
            part = _Probed(part, cache)
        elif self.is_first_release and isinstance(part, RemotePart) and part.identity != packed_as:
            keys = part.fields.image, part.fields.captions, part.fields.label, part.fields.encoding
            part.identity = digest_of(part.name, part.entry, keys)
        return super()._as_begun(part, cache, packed_as)

    def _naming(self, lines: Sequence[str], labels: Collection[str], is_whole: bool) -> tuple[str, Names]:
        return (FROM_ZERO, in_order(lines)) if self._is_early else super()._naming(lines, labels, is_whole)

    def _apply_class_list(self, source: Source, path: str | None, data: DataConfig) -> None:
        super()._apply_class_list(source, None if self.is_first_release else path, data)

    def _name_classes(self, sources: Sequence[Source], data: DataConfig, role: Role) -> None:
        if self.asks:
            super()._name_classes(sources, data, role)
        else:
            self._apply_class_names(sources, data)


class _FolderWithoutBoxes(FolderFinder):
    reads_dicom = False

    def _box_files(self) -> dict[str, str]:
        return {}

    def _rank_of(self, table: TableLayout, is_guess: bool) -> int | None:
        return None if holds_boxes(table) else super()._rank_of(table, is_guess)


class _EarlyFolder(_FolderWithoutBoxes):
    def _text_folders(self) -> dict[str, str]:
        return {}

    def _table_files(self) -> Iterator[str]:
        return (path for path in super()._table_files() if not path.lower().endswith(WORKBOOKS))

    def _rank_of(self, table: TableLayout, is_guess: bool) -> int | None:
        was_unread = table.file.format == "list" or table.is_all_remote or archives.split(table.root or "")
        return None if was_unread else super()._rank_of(table, is_guess)


class _FirstFolder(_EarlyFolder):
    def layout(self) -> FolderLayout:
        fields = Fields(encoding=self.data.encoding, multi_label=False, is_literal=True)
        firsts = {os.path.dirname(table): table for table in reversed(self.loose) if is_metadata(table)}
        if tables := [detect_table(table, self.context) for table in reversed(firsts.values())]:
            return FolderLayout(self.root, fields, tuple(tables))
        classes, captioned = classes_of(self.folders, {}), self.beside["txt"] + self.beside["caption"]
        is_labelled = not captioned or (len(set(classes.values())) > 1 and 2 * captioned <= self.images)
        layout = FolderLayout(self.root, fields, suffixes=("txt", "caption"), reads_one_file=True)
        return replace(layout, labels=classes) if is_labelled else layout


def _without_named_groups(part: Part) -> Part:
    """Roboflow's names were not taken for groups."""
    if part.remote or not (part.count and AUGMENTED_COPY.search(part.sample(0).key)):
        return part
    return Derived(part, lambda sample: replace(sample, extras={"group": None, **sample.extras}))


class _Probed(Derived):
    """Fingerprints and splits rest on a probe of each picture. Samples keep whole digests, for the caches."""

    def __init__(self, part: IndexedPart, cache: CacheConfig) -> None:
        super().__init__(part, _without_heic)

        def scan(_: IndexInfo) -> Iterator[Record]:
            holder = os.fspath(part.shard) or part.source
            with reading(holder), open_tar(holder if os.path.isfile(holder) else os.devnull) as file:
                for record in map(part.index.record, range(part.index.size)):
                    if isinstance(record.location, list) and record.digest:
                        offset, size = record.location[:2]
                        yield record._replace(digest=picture_digest(file, offset, size, is_probe=True))
                    elif isinstance(record.location, str) and os.path.isfile(record.location):
                        yield record._replace(digest=digest_of_file(record.location, is_probe=True)[0])
                    else:
                        yield record

        self._index = IndexCache(cache).get(("probes", part.identity), lambda _: "", scan)
        self.identity, self.info = self._index.digest, part.info

    def picture_digests(self) -> np.ndarray:
        return self._index.picture_digests()


def _without_heic(sample: Sample) -> Sample:
    is_heic = isinstance(file := sample.picture, ImageFile) and file.path.lower().endswith((".heic", ".heif"))
    return replace(sample, problem="HEIC was not read when this run began") if is_heic else sample
