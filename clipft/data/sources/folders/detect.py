"""Where a folder's captions are: in tables, in files beside the images, or in the names of its subfolders."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from clipft.data.images import is_image_name
from clipft.data.sources import sidecars, splits
from clipft.data.sources.choice import Context, Reading, choose
from clipft.data.sources.encoding import name_reader
from clipft.data.sources.folders import companions, folder_tables
from clipft.data.sources.folders.folder_tables import caption_tables, is_metadata, rivals
from clipft.data.sources.folders.read import files_under, read_sidecar
from clipft.data.sources.layout import Fields, FolderLayout, TableLayout
from clipft.data.sources.listing import Listing, walk
from clipft.data.sources.selection import KEEP_ALL, is_excluded
from clipft.data.sources.storage.index import Findings
from clipft.data.sources.tables.table_file import is_table_name
from clipft.errors import AmbiguousData, DataError

_BY_NAME = {"data.label_key": "folder"}
_NOT_CLASSES = {"train", "training", "val", "valid", "validation", "test", "dev"}
_NOT_CLASSES |= {"images", "image", "imgs", "img", "photos", "pictures", "data"}
_CONTAINER = re.compile(
    r"(part|batch|chunk|shard|folder|images?|imgs?|masks?|labels?|photos)[\W_]*\d*|\d{4,}.*"
)
_REPEATS = re.compile(r"\d{1,4}_(?=\D)")  # kohya's `10_sks dog`
_NAMES_KEPT = 100  # of each folder's images, to recognise files that are about them


class Survey:
    """One pass over the names of a folder's files."""

    def __init__(self, root: str, exclude: Sequence[str] = ()) -> None:
        self.root = root
        self.folders: Counter[str] = Counter()  # how many images each holds
        self.some_images: dict[str, list[str]] = {}  # by folder
        self.tables: list[str] = []  # files that may be
        self.lists: list[str] = []  # files that may list a split
        self.others: Counter[str] = Counter()  # files that are not images, by extension
        self.beside: Counter[str] = Counter()  # those that bear an image's name, by suffix
        self.document: str | None = None  # one such JSON file
        for listing in walk(root):
            kept = (name for name in listing.files if not is_excluded(f"{listing.folder}/{name}", exclude))
            self._add(replace(listing, files=list(kept)) if exclude else listing)
        self.images = self.folders.total()

    def count_beside(self, suffixes: Collection[str]) -> int:
        return min(self.images, sum(self.beside[suffix] for suffix in suffixes))

    def _add(self, listing: Listing) -> None:
        if beside := listing.beside():
            self.folders[listing.folder] = len(beside)
            self.some_images[listing.folder] = list(itertools.islice(beside, _NAMES_KEPT))
        self.beside.update(suffix for files in beside.values() for suffix in files)
        owned = {name for files in beside.values() for name in files.values()}
        others = [name for name in listing.files if name not in beside]
        lists = (name for name in others if name not in owned and companions.may_list_splits(name))
        self.lists += (os.path.join(listing.path, name) for name in lists)
        self.others.update(os.path.splitext(name)[1].lower() for name in others)
        tables = (name for name in others if folder_tables.may_be_table(name) and name not in owned)
        self.tables += (os.path.join(listing.path, name) for name in tables)
        if document := next((files["json"] for files in beside.values() if "json" in files), None):
            self.document = self.document or os.path.join(listing.path, document)


def detect_folder(path: str, context: Context) -> FolderLayout:
    return _FolderFinder(Survey(path, context.data.exclude), context).layout()


class _FolderFinder:
    def __init__(self, survey: Survey, context: Context) -> None:
        self.survey, self.context, self.root = survey, context, survey.root
        self.by_name = context.data.label_key == _BY_NAME["data.label_key"]
        fields = replace(Fields.of_members(context.data), image=None)
        self.fields, self.suffixes = self._sidecars(replace(fields, label=None) if self.by_name else fields)
        self.captioned = survey.count_beside(self.suffixes)
        self.splits = _splits_of(survey.folders)
        self.remarks: list[str] = []
        self.as_text = name_reader(survey.folders, context.data.encoding, self.remarks)
        classes = classes_of(survey.folders, self.splits)
        self.classes = {folder: self.as_text(name) for folder, name in classes.items()}
        self.texts: dict[str, str] = {}

    def layout(self) -> FolderLayout:
        layout = FolderLayout(self.root, self.fields, images=self.survey.images)
        others = self.survey.others.copy()
        if tables := self._tables():
            own = (table.file.path for table in tables if table.file.path in self.survey.tables)
            others.subtract(os.path.splitext(path)[1].lower() for path in own)
            layout = replace(layout, tables=tuple(tables))
        else:
            for suffix in self.suffixes:
                others[f".{sidecars.extension_of(suffix)}"] -= self.survey.beside[suffix]
            if self.context.is_current and not (self.by_name or self.captioned):
                self.texts = companions.parallel_texts(self.root, self.survey.some_images, self.survey.tables)
                self.captioned = sum(self.survey.folders[folder] for folder in self.texts)
                others[".txt"] -= self.captioned
            layout = replace(layout, suffixes=self.suffixes, splits=self.splits, texts=self.texts)
        if self.context.is_current:
            layout = self._without_doubts(layout)
        if not layout.tables:
            layout = self._with_folder_names(layout)
        passed = {f"{end or 'other'} files": count for end, count in (+others).most_common()}
        return replace(layout, passed_over=passed, remarks=tuple(self.remarks[:3]))

    def _without_doubts(self, layout: FolderLayout) -> FolderLayout:
        survey, context, tables = self.survey, self.context, layout.tables
        if not (tables or KEEP_ALL in context.data.exclude or 2 * self.captioned > survey.images):
            places = {each: (self.splits.get(each), self.classes.get(each)) for each in survey.folders}
            companions.refuse_masks(self.root, survey.some_images, places, context.data.exclude)
        if context.splits == ("all",):
            return replace(layout, stated_keys=(context.role.split_key,))

        def pictures() -> Iterator[str]:
            if tables:
                return (path for table in tables for path, _ in folder_tables.images_of(table))
            return filter(is_image_name, files_under(self.root))

        has_splits = len(set(self.splits.values())) > 1 or any(
            t.fields.split or t.named_split for t in tables
        )
        if not (has_splits or context.data.split_file):
            used = {table.file.path for table in tables}
            files = [path for path in (*survey.lists, *companions.lists_above(self.root)) if path not in used]
            companions.refuse_split_lists(self.root, files, pictures, context)
        return layout

    def _sidecars(self, fields: Fields) -> tuple[Fields, tuple[str, ...]]:
        """The files beside the images that are to be read. Caption keys that match none are set aside."""
        beside, path = self.survey.beside, self.survey.document
        document = read_sidecar(path, fields, self.root, Findings()) if path else sidecars.Content()
        wanted = sidecars.chosen(beside, [*fields.captions, fields.label, fields.negatives, fields.group])
        if not (sidecars.chosen(beside, fields.captions) or document.entry.captions):
            fields = replace(fields, captions=())
        has_text = document.entry.captions or document.entry.labels or document.ambiguity
        if document.entry.group or (has_text and (fields.captions or not self.by_name)):
            wanted.append("json")
        usual = () if self.by_name else (*sidecars.TEXT_EXTENSIONS, *sidecars.LABEL_EXTENSIONS)
        wanted += (suffix for suffix in beside if sidecars.extension_of(suffix) in usual)
        return fields, tuple(suffix for suffix in beside if suffix in wanted)

    def _tables(self) -> list[TableLayout]:
        data, naming = self.context.data, self.context.role.naming
        if self.by_name or sidecars.chosen(self.survey.beside, self.fields.captions):
            return []
        classes = set(self.classes.values())
        has_classes = len(classes) > 1 and not _are_containers(classes)
        tables, is_guess = caption_tables(
            self.root, self.survey.tables, self.context, self.remarks, has_classes
        )
        if not tables:
            return []
        first = tables[0].file.path
        readings = [Reading([one], one.file.path, naming(one.file.path, "table")) for one in rivals(tables)]
        readings = readings or [Reading(tables, first, naming(first, "table"))]
        by_name = Reading([], "the folders' names", _BY_NAME)
        if 2 * self.captioned > self.survey.images and not (is_metadata(first) or data.caption_key):
            readings += (Reading([], f"the .{end} files", {"data.caption_key": end}) for end in self.suffixes)
        elif len(classes) > 1 and is_guess:
            readings[0].overrides["data.caption_key"] = tables[0].fields.captions
            readings.append(by_name)
        tables = choose("source of the captions", readings, self.root)
        is_meant = data.caption_key or data.label_key or (is_metadata(first) and first in self.survey.tables)
        if has_classes and not is_meant and self._is_rival_of(tables):
            self.context.ask("source of the captions", [*readings, by_name], self.root)
        return tables

    def _is_rival_of(self, tables: list[TableLayout]) -> bool:
        """Whether the class folders have many more pictures than the tables, or other labels."""
        named, labels = folder_tables.labels_by_folder(tables, self.root)
        touched = {self.splits.get(folder) for folder in labels}
        present = sum(self.survey.folders[each] for each in self.classes if self.splits.get(each) in touched)
        pairs = {(name, label) for folder, name in self.classes.items() for label in labels.get(folder, ())}
        return named < 0.9 * present or folder_tables.disagree(pairs)

    def _with_folder_names(self, layout: FolderLayout) -> FolderLayout:
        folders, is_one_class = self.survey.folders, len(set(self.classes.values())) < 2
        lasts = {folder: self.as_text(folder.rpartition("/")[2]) for folder in folders}
        has_counts = not self.by_name and all(map(_REPEATS.match, lasts.values()))
        concepts = {folder: last.partition("_")[2] for folder, last in lasts.items() if has_counts}
        if concepts and self.captioned:
            return replace(layout, captions=concepts)
        is_table_meant = is_one_class and any(map(is_table_name, self.survey.tables))
        is_captioned = 2 * self.captioned > self.survey.images or (self.captioned and is_one_class)
        labels = concepts if len(set(concepts.values())) == len(set(lasts.values())) else self.classes
        if not self.by_name and (is_captioned or is_table_meant):
            labels = {}
        if not (labels or self.captioned):
            raise self._no_captions()
        if labels and self.context.asks and not self.by_name and (doubt := self._doubt_of(labels)):
            meaning = f"classes named like {', '.join(sorted(set(labels.values()))[:3])}"
            raise AmbiguousData(f"In {self.root}, {doubt}", [(meaning, ["data.label_key=folder"])])
        return replace(
            layout, labels=labels, stated_keys=(*layout.stated_keys, *(_BY_NAME if self.by_name else ()))
        )

    def _doubt_of(self, labels: dict[str, str]) -> str | None:
        """Why the folders' names may not be all that the data says about its pictures."""
        data, images = self.context.data, {name for own in self.survey.some_images.values() for name in own}
        names, stems = set(labels.values()), {os.path.splitext(name)[0] for name in images}
        apart = [path for path in self.survey.tables if os.path.splitext(os.path.basename(path))[0] in stems]
        if texts := [path for path in apart if folder_tables.holds_words(path)]:
            return f"{texts[0]} may be a caption. If so, put each such file beside its picture."
        if self.context.is_current and (
            text := companions.stray_text(self.root, self.survey.some_images, data.exclude)
        ):
            if text.endswith(".txt") and not text.startswith(os.path.join(self.root, "")):
                return f"{text} may be a caption. If so, name {os.path.dirname(self.root)}, which holds both."
            return f"{text} may be a caption. If so, put each such file beside its picture."
        is_settled = data.split_file or self.context.splits == ("all",)
        if not is_settled and (table := folder_tables.first_that_names(images, self.survey.tables)):
            return (
                f"{table} may give the pictures' captions or splits. If so, name it with data=table or with "
                "data.split_file."
            )
        for folder, label in labels.items():
            if splits.kind_of(label) and names & set(folder.split("/")) - {label}:
                return f"{label}/ may be a split. If so, move it out, and name it with data.val."
        if _are_containers(names) and not self.context.data.class_names:
            return "the folders' names do not look like classes, and no captions are found."
        return None

    def _no_captions(self) -> DataError:
        survey = self.survey
        found = f"{survey.images:,} images, but no captions" if survey.images else "no images and no shards"
        lines = [f"{self.root} holds {found}.", *self.remarks[:3]]
        if others := [f"{count:,} {extension}" for extension, count in survey.others.most_common(5)]:
            lines.append(f"Its other files are: {', '.join(others)}.")
        if table := next(filter(is_table_name, survey.tables), None):
            lines.append(f"If {table} has the captions, name that file, with data=table.")
        else:
            lines.append("Put a .txt beside each image, sort them into class folders, or add a metadata.csv.")
        return DataError("\n".join(lines))


def classes_of(folders: Collection[str], split_of: dict[str, str]) -> dict[str, str]:
    """Within a split, classes begin at the first level where the images' paths differ."""
    classes: dict[str, str] = {}
    for split in set(split_of.values()) or {""}:
        own = [folder for folder in folders if split_of.get(folder, "") == split]
        steps = [PurePosixPath(folder).parts for folder in own]
        depth = len(os.path.commonprefix(steps))  # noqa: RUF071 (of tuples)
        found = {folder: names[depth] for folder, names in zip(own, steps, strict=True) if names[depth:]}
        if len(set(found.values())) > 1:
            classes |= found
        elif len(own) == 1 and depth and steps[0][-1].lower() not in _NOT_CLASSES and steps[0][-1] != split:
            classes[own[0]] = steps[0][-1]
    return classes


def _splits_of(folders: Collection[str]) -> dict[str, str]:
    names = {folder: splits.in_folders(folder.split("/")) for folder in folders}
    loose = {folder: names[folder] or max(map(splits.in_file_name, folder.split("/"))) for folder in folders}
    if all(loose.values()) and splits.are_splits(loose.values()):  # like `flowers_train` and `test_public`
        return loose
    return names if splits.are_splits(names.values()) or len(set(names.values())) == 1 else {}


def _are_containers(names: Collection[str]) -> bool:
    return 2 * sum(bool(_CONTAINER.fullmatch(name.lower())) for name in names) > len(names)
