"""A folder of images, whose captions are in tables, in files beside them, or in the names of subfolders."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.images import is_image_name
from clipft.data.io_errors import reading
from clipft.data.sample import MAX_TEXT_BYTES, BadSample
from clipft.data.sources import class_folders, companions
from clipft.data.sources.captions import group_in, make_record, texts_in, with_group
from clipft.data.sources.choice import Reading, Role, choose
from clipft.data.sources.class_folders import Folder
from clipft.data.sources.companions import Companion, Options
from clipft.data.sources.folder_tables import (
    METADATA_NAMES,
    caption_tables,
    is_inside,
    may_be_table,
    rivals_among,
    tables_above,
)
from clipft.data.sources.image_paths import digest_of_file
from clipft.data.sources.indexing import index_files
from clipft.data.sources.listing import Listing, walk
from clipft.data.sources.rows import is_table_name
from clipft.data.sources.splits import SplitMarks
from clipft.data.sources.table import Table
from clipft.data.storage.index import Findings, IndexCache, IndexInfo, Record, file_stamp
from clipft.data.storage.part import IndexedPart, Part
from clipft.errors import AmbiguousData, DataError
from clipft.util.locations import local_path

FOLDER_NAMES = "folder"  # as `data.label_key`


def open_folder(path: str, data: DataConfig, cache: CacheConfig, role: Role) -> Part:
    def scan(info: IndexInfo, marks: SplitMarks, images: Path) -> Iterator[Record]:
        return _Folder(path, data, info).records(role, marks, images)

    return index_files("folder", path, data, cache, scan, lambda info: _stamp(path, info, data.is_version_1))


def open_pictures(location: str, cache: CacheConfig) -> Part:
    """One image file, or all those under a folder, with the path as typed for a key."""
    path = local_path(location)

    def scan(_: IndexInfo) -> Iterator[Record]:
        if not os.path.isdir(path):
            digest, problem = digest_of_file(path)
            yield Record(location, path, digest, problem=problem)
            return
        for listing in walk(path):
            for name in listing.images:
                digest, problem = digest_of_file(file := os.path.join(listing.path, name))
                yield Record(os.path.join(location, *listing.parents, name), file, digest, problem=problem)

    index = IndexCache(cache).get(
        ("all pictures", location, path), lambda info: _stamp(path, info, True), scan
    )
    if not index.size:
        raise DataError(f"{path} holds no images. Name an image file or a folder of images.")
    return IndexedPart(index, path)


class _Folder:
    """A first pass finds out where the captions could be, and a second reads them."""

    def __init__(self, root: str, data: DataConfig, info: IndexInfo) -> None:
        self.root, self.data, self.info = root, data, info
        self.by_name = data.label_key == FOLDER_NAMES and not data.is_version_1
        options = Options.from_config(data)._replace(image=None)
        self.options = options._replace(label=None) if self.by_name else options
        if data.is_version_1:  # none of these keys had an effect here
            self.options = Options(encoding=data.encoding, is_version_1=True)
        self.images = 0
        self.folders: set[Folder] = set()  # those that hold images
        self.tables: list[str] = []
        self.others: Counter[str] = Counter()  # files that are not images, by extension
        self.beside: Counter[str] = Counter()  # those that bear an image's name, by suffix
        self.document: str | None = None  # one such JSON file
        for listing in walk(root):
            self._survey(listing)
        self.suffixes = self._companion_suffixes()
        self.split_of = {} if data.is_version_1 else class_folders.splits_of(self.folders)
        self.classes = class_folders.classes_of(self.folders, self.split_of)

    def records(self, role: Role, marks: SplitMarks, stored_images: Path) -> Iterator[Record]:
        if tables := self._chosen_tables(role):
            yield from self._table_records(tables, marks, stored_images)
        else:
            yield from self._file_records(marks)
        for extension, count in self.others.most_common():
            if count > 0:
                self.info.pass_over(f"{extension} files" if extension else "files with no extension", count)

    def _survey(self, listing: Listing) -> None:
        beside = listing.beside()
        self.images += len(beside)
        self.folders.update([listing.parents] if beside else [])
        self.beside.update(suffix for files in beside.values() for suffix in files)
        owned = {name for files in beside.values() for name in files.values()}
        others = [name for name in listing.files if name not in beside]
        self.others.update(os.path.splitext(name)[1].lower() for name in others)
        tables = (name for name in others if may_be_table(name) and name not in owned)
        self.tables += (os.path.join(listing.path, name) for name in tables)
        if document := next((files["json"] for files in beside.values() if "json" in files), None):
            self.document = self.document or os.path.join(listing.path, document)

    def _companion_suffixes(self) -> list[str]:
        """The files beside the images that are to be read. Keys that match none are set aside."""
        options = self.options
        if self.data.is_version_1:
            return [suffix for suffix in ("txt", "caption") if self.beside[suffix]]
        stated = companions.chosen(self.beside, [*options.captions, options.label])
        document = self._parse(self.document, Findings()) if self.document else Companion()
        if not (companions.chosen(stated, options.captions) or document.captions):
            self.options = options._replace(captions=())
        has_document = document.captions or document.labels or isinstance(document.problem, AmbiguousData)
        usual = () if self.by_name else (*companions.TEXT_EXTENSIONS, *companions.LABEL_EXTENSIONS)
        is_wanted = has_document and not (self.by_name and not self.options.captions)
        return [
            suffix
            for suffix in self.beside
            if suffix.rpartition(".")[2] in usual
            or suffix in (*stated, *companions.chosen([suffix], [options.negatives]))
            or (suffix == "json" and is_wanted)
        ]

    @property
    def _captioned(self) -> int:
        return min(self.images, sum(self.beside[suffix] for suffix in self.suffixes))

    def _chosen_tables(self, role: Role) -> list[Table]:
        metadata = [path for path in self.tables if os.path.basename(path) in METADATA_NAMES]
        if self.data.is_version_1:
            firsts = {os.path.dirname(path): path for path in reversed(metadata)}
            return [Table(path, self.data) for path in metadata if path in firsts.values()]
        if self.by_name or (self.options.captions and companions.chosen(self.beside, self.options.captions)):
            return []
        is_captioned = 2 * self._captioned > self.images
        # Beside caption files, a table that is of no use is no surprise.
        tables = caption_tables(self.root, self.tables, self.data, Findings() if is_captioned else self.info)
        if not tables:
            return []
        names = ", ".join(os.path.relpath(table.path, self.root) for table in tables[:3])
        together = Reading(tables, names + ", …" * (len(tables) > 3), role.naming(tables[0].path, "table"))
        each = [
            Reading([table], table.path, role.naming(table.path, "table")) for table in rivals_among(tables)
        ]
        readings = each or [together]
        if (
            is_captioned
            and os.path.basename(tables[0].path) not in METADATA_NAMES
            and not self.data.caption_key
        ):
            readings += [
                Reading([], f"the .{suffix} files", {"data.caption_key": suffix}) for suffix in self.suffixes
            ]
        elif len(set(self.classes.values())) > 1 and tables[0].columns.is_guess:
            readings[0].overrides["data.caption_key"] = tables[0].columns.captions
            readings.append(Reading([], "the folders' names", {"data.label_key": FOLDER_NAMES}))
        return choose("source of the captions", readings, self.root, self.info)

    def _table_records(self, tables: list[Table], marks: SplitMarks, stored_images: Path) -> Iterator[Record]:
        unlisted, inside = self.images, is_inside(self.root)
        for number, table in enumerate(tables):
            if not table.root and number:
                raise DataError(f"{table.path} holds its own pictures. Name it with data=table.")
            is_own = table.path.startswith(os.path.join(self.root, ""))
            parents = Path(table.path).relative_to(self.root).parts[:-1] if is_own else ()
            self.others[os.path.splitext(table.path)[1].lower()] -= is_own
            for record in table.records(self.info, marks, stored_images, None if is_own else inside):
                unlisted -= not record.problem
                yield record._replace(key="/".join((*parents, _stem(record.key))))
        if unlisted > 0:
            self.info.note(
                f"{unlisted:,} images are not named in a table, or lack a caption, and are not used."
            )

    def _file_records(self, marks: SplitMarks) -> Iterator[Record]:
        labels, fallbacks = self._folder_annotations()
        if not (labels or self._captioned):
            raise _no_captions(self.root, self.images, self.tables, self.others, self.info.notes)
        for listing in walk(self.root):
            label, fallback = (texts_in(names.get(listing.parents)) for names in (labels, fallbacks))
            for name, beside in listing.beside().items():
                record, split = self._record(listing, name, beside, label, fallback)
                marks.add(split or self.split_of.get(listing.parents, ""))
                marks.are_stated |= bool(split)
                match = re.search(self.data.group_key or "", "/".join((*listing.parents, name)))
                yield with_group(record, group_in(match[1]) if match and match.groups() else "")

    def _folder_annotations(self) -> tuple[dict[Folder, str], dict[Folder, str]]:
        """Each folder's label, and the caption for those of its images that have none."""
        is_literal = self.by_name or self.data.is_version_1
        concepts = {} if is_literal else class_folders.concepts_of(self.folders)
        if concepts and self._captioned:
            self.info.state("caption of an image with no caption file: its folder's name, without the count")
            return {}, concepts
        is_one_class = len(set(self.classes.values())) < 2
        is_table_meant = is_one_class and any(map(is_table_name, self.tables))
        is_captioned = 2 * self._captioned > self.images or (self._captioned and is_one_class)
        if not self.by_name and (is_captioned or is_table_meant):
            return {}, {}
        is_distinct = len(set(concepts.values())) == len({folder[-1:] for folder in self.folders})
        labels = concepts if concepts and is_distinct else self.classes
        if names := sorted(set(labels.values())):
            meaning = f"the names of {len(names):,} folders, like {', '.join(map(repr, names[:3]))}"
            has_texts = any(
                self.others[end] for end in (".txt", ".caption", ".csv", ".tsv", ".json", ".jsonl")
            )
            is_doubtful = not is_literal and (has_texts or any(map(class_folders.is_container, names)))
            reading = Reading(None, meaning, {"data.label_key": FOLDER_NAMES})
            choose("label", [reading], self.root, self.info, is_doubtful=is_doubtful)
            self.info.uses(*["data.label_key"] * self.by_name)
        return labels, {}

    def _record(
        self, listing: Listing, name: str, beside: dict[str, str], label: list[str], fallback: list[str]
    ) -> tuple[Record, str]:
        path, key = os.path.join(listing.path, name), "/".join((*listing.parents, _stem(name)))
        digest, problem = digest_of_file(path, self.data.is_version_1)
        suffixes = [suffix for suffix in self.suffixes if suffix in beside]
        if self.data.is_version_1:
            suffixes = sorted(suffixes, key=lambda suffix: not beside[suffix].startswith(name))[:1]
        group = {
            suffix: self._parse(os.path.join(listing.path, beside[suffix]), self.info) for suffix in suffixes
        }
        self.others.subtract(os.path.splitext(beside[suffix])[1].lower() for suffix in suffixes)
        split = max((companion.split for companion in group.values()), default="")
        try:
            captions, labels, negatives = companions.annotations_of(group, self.options, self.root, self.info)
        except BadSample as reason:
            if not (fallback and not group):
                return Record(key, path, digest, problem=problem or str(reason)), split
            captions, labels, negatives = (), (), ()
        labels = (labels if self.data.multi_label else labels[:1]) or label
        return make_record(key, path, digest, captions or fallback, labels, problem, negatives), split

    def _parse(self, path: str, findings: Findings) -> Companion:
        if not os.path.isfile(path):
            return Companion()
        with reading(path), open(path, "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            return Companion(problem=f"its caption file is past the limit of {MAX_TEXT_BYTES:,} bytes")
        return companions.parse(data, path.rpartition(".")[2].lower(), self.options, self.root, findings)


def _stem(name: str) -> str:
    return os.path.splitext(name)[0] if is_image_name(name) else name


def _no_captions(
    root: str, images: int, tables: list[str], others: Counter[str], notes: list[str]
) -> DataError:
    if table := next(filter(is_table_name, tables), None):
        advice = f"If {table} has the captions, name that file, with data=table."
    else:
        advice = (
            "Put a .txt file beside each image, sort the images into class folders, or add a metadata.csv."
        )
    found = f"{images:,} images, but no captions" if images else "no images and no shards"
    listing = ", ".join(f"{count:,} {extension}" for extension, count in others.most_common(5))
    lines = [f"{root} holds {found}.", *[f"Its other files are: {listing}."] * bool(others), *notes, advice]
    return DataError("\n".join(lines))


def _stamp(root: str, info: IndexInfo, is_version_1: bool) -> str:
    """Covers every file, because editing a caption does not change its folder's time stamp."""
    if not os.path.isdir(root):
        return file_stamp([root])
    read = (".txt", ".caption", ".csv", ".jsonl", ".parquet")
    paths = (
        os.path.join(listing.path, name)
        for listing in walk(root)
        for name in listing.files
        if not is_version_1 or is_image_name(name) or name.lower().endswith(read)
    )
    return file_stamp(paths) + file_stamp([*info.watched, *([] if is_version_1 else tables_above(root))])
