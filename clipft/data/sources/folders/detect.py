"""Where a folder's captions are: in tables, in files beside the images, or in the names of its subfolders."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from clipft.config.schema import OFF
from clipft.data.sources import sidecars, splits
from clipft.data.sources.cells import texts_in
from clipft.data.sources.choice import Context, Reading, choose
from clipft.data.sources.encoding import name_reader
from clipft.data.sources.folders import boxes, companions, folder_tables
from clipft.data.sources.folders.folder_tables import caption_tables, is_metadata, rivals
from clipft.data.sources.folders.read import pictures_under, read_sidecar
from clipft.data.sources.layout import Fields, FolderLayout, TableLayout
from clipft.data.sources.listing import Listing, entries, folders_above, is_scan_name, walk
from clipft.data.sources.selection import KEEP_ALL, is_excluded
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.index import Findings
from clipft.data.sources.tables.detect import is_table_name
from clipft.errors import AmbiguousData, DataError, require

_BY_NAME = Reading([], "the folders' names", {"data.label_key": "folder"})
_NOT_CLASSES = {"train", "training", "val", "valid", "validation", "test", "dev"}
_NOT_CLASSES |= {"images", "image", "imgs", "img", "photos", "pictures", "data"}
_CONTAINER = re.compile(
    r"(part|batch|chunk|shard|folder|images?|imgs?|masks?|labels?|photos)[\W_]*\d*|\d{4,}.*"
)
_REPEATS = re.compile(r"\d{1,4}_(?=\D)")  # kohya's `10_sks dog`
_CLUTTER = re.compile(  # what a publisher, a system or a viewer leaves among pictures
    r"(?i)(readme|licen[cs]e|classes\.txt|thumbs\.db|desktop\.ini|icon\r|dicomdir).*|.*\.(xmp|aae|identifier)"
)
_NUMBERS = re.compile(r"(-?[\d.]++([ ,;]++|$)){4,}")
_NAMES_KEPT = 100  # of each folder's images, to recognise files that are about them
_FEW_FILES = 3  # of one kind, such as a data set's notes


class Survey:
    """One pass over the names of a folder's files."""

    def __init__(self, root: str, exclude: Sequence[str], with_dicom: bool) -> None:
        self.folders: Counter[str] = Counter()  # how many images each holds
        self.some_images: dict[str, list[str]] = {}  # by folder
        self.some_beside: list[str] = []  # the files that bear the names of those
        self.tables: list[str] = []  # files that may be
        self.lists: list[str] = []  # files that may list a split
        self.others: Counter[str] = Counter()  # files that are not images, by extension
        self.beside: Counter[str] = Counter()  # those that bear an image's name, by suffix
        self.strangers: Counter[str] = Counter()  # those that are no clutter and no list, by extension
        self.examples: dict[str, str] = {}  # of the strangers
        self.excludes = False
        for listing in walk(root):
            kept = (name for name in listing.files if not is_excluded(f"{listing.folder}/{name}", exclude))
            own = replace(listing, files=list(kept)) if exclude else listing
            self.excludes |= len(own.files) < len(listing.files)
            self._add(own, own.beside(with_dicom))
        self.images = self.folders.total()

    def count_beside(self, suffixes: Collection[str]) -> int:
        return min(self.images, sum(self.beside[suffix] for suffix in suffixes))

    def add_stranger(self, path: str) -> None:
        self.strangers[_extension(path)] += 1
        self.examples.setdefault(_extension(path), path)

    def _add(self, listing: Listing, beside: dict[str, dict[str, str]]) -> None:
        if beside:
            self.folders[listing.folder] = len(beside)
            self.some_images[listing.folder] = some = list(itertools.islice(beside, _NAMES_KEPT))
            self.some_beside += (f"{listing.path}/{name}" for each in some for name in beside[each].values())
        self.beside.update(suffix for files in beside.values() for suffix in files)
        owned = {name for files in beside.values() for name in files.values()}
        for name in (name for name in listing.files if name not in beside):
            path, is_list = f"{listing.path}/{name}", name not in owned and companions.may_list_splits(name)
            self.others[_extension(name)] += 1
            self.lists += [path] if is_list else []
            self.tables += [path] if name not in owned and folder_tables.may_be_table(name) else []
            if not (is_list or _CLUTTER.fullmatch(name)):
                self.add_stranger(path)


def files_around(root: str) -> list[str]:
    """Those outside a folder that may say how it is read."""
    paths = [*folder_tables.tables_above(root), *companions.lists_above(root), *companions.files_beside(root)]
    for above, _ in folders_above(root, bool):
        paths += entries(above, False, boxes.CLASS_LIST.fullmatch)
    return paths


class FolderFinder:
    """Gives each file its role: a picture, its caption, its boxes, a table, or a list of splits."""

    reads_dicom = True

    def __init__(self, root: str, context: Context) -> None:
        self.root, self.context, data = root, context, context.data
        self.survey = survey = Survey(root, data.exclude, self.reads_dicom)
        beside = ((path, os.path.relpath(path, root)) for path in companions.files_beside(root))
        self.outside = [path for path, name in beside if not is_excluded(name, data.exclude)]
        self.by_name, self.remarks = data.label_key == ("folder",), list[str]()
        is_stated = data.label_key in (("folder",), (OFF,)) or context.stated().captions
        self.boxes = {} if is_stated else self._box_files()
        self.by_boxes = bool(self.boxes) and data.label_key == ("boxes",)
        fields = replace(context.stated(of_members=True), image=None)
        self.is_chosen = self.by_name or self.by_boxes
        self.fields, self.suffixes = self._sidecars(replace(fields, label=None) if self.is_chosen else fields)
        self.captioned = survey.count_beside(self.suffixes)
        self.splits = _splits_of(survey.folders)
        self.as_text = name_reader(survey.folders, data.encoding, self.remarks)
        classes = classes_of(survey.folders, self.splits)
        self.classes = {folder: self.as_text(name) for folder, name in classes.items()}
        self.has_classes = len(names := set(self.classes.values())) > 1 and not _are_containers(names)

    def layout(self) -> FolderLayout:
        survey, others = self.survey, self.survey.others.copy()
        layout = FolderLayout(self.root, self.fields, images=survey.images, reads_dicom=self.reads_dicom)
        if tables := self._tables():
            others.subtract(_extension(each.file.path) for each in tables if each.file.path in survey.tables)
            layout = replace(layout, tables=tuple(tables))
        else:
            if any(is_scan_name(name) for names in survey.some_images.values() for name in names):
                require("pydicom", "dicom", f"{self.root} holds DICOM files. Reading them")
            for suffix in self.suffixes:
                others[f".{sidecars.extension_of(suffix)}"] -= survey.beside[suffix]
            is_said = self.is_chosen or self.captioned or "caption" in self.fields.off
            texts = {} if is_said else self._text_folders()
            others[".txt"] -= (apart := sum(survey.folders[folder] for folder in texts))
            self.captioned += apart
            layout = replace(layout, suffixes=self.suffixes, splits=self.splits, texts=texts)
            self._refuse_masks()
        self._refuse_split_lists(tables)
        if not tables and (self.is_chosen or not self.fields.has_items):
            layout = self._with_boxes(layout) or self._with_folder_names(layout)
        for folder, place in layout.boxes.items():
            others[_extension(place)] -= survey.folders[folder]
        passed = {f"{end or 'other'} files": count for end, count in (+others).most_common()}
        is_whole, keys = self.context.splits == ("all",), {"data.label_key": self.by_name}
        keys |= {f"data.{role}_key": True for role in self.fields.off}
        keys |= {self.context.role.split_key: is_whole, "data.exclude": survey.excludes}
        stated = tuple(key for key, has_effect in keys.items() if has_effect)
        return replace(layout, stated_keys=stated, passed_over=passed, remarks=tuple(self.remarks[:3]))

    def _text_folders(self) -> dict[str, str]:
        def are_captions(paths: list[str], tried: int) -> bool:
            return 2 * len(paths) > tried and folder_tables.holds_words(paths[0])

        texts = (path for path in self.survey.tables if path.endswith(".txt"))
        places = companions.namesakes(self.root, self.survey.some_images, texts, are_captions)
        return {folder: os.path.dirname(place) or "." for folder, place in places.items()}

    def _box_files(self) -> dict[str, str]:
        def are_boxes(paths: list[str], _: int) -> bool:
            found = (boxes.classes_in(path) for path in filter(archives.is_file, paths))
            some = list(itertools.islice((classes for classes in found if classes != []), 5))
            return 2 * some.count(None) < len(some)

        files = (*self.survey.some_beside, *self.survey.tables, *self.outside)
        known = (path for path in files if _extension(path) in (".txt", ".xml", ".json"))
        places = companions.namesakes(self.root, self.survey.some_images, known, are_boxes)
        own = {_extension(place) for folder, place in places.items() if os.path.dirname(place) == folder}
        some = [path for path in self.survey.some_beside if _extension(path) == ".txt"][:20]
        if (texts := texts_in(list(map(folder_tables.start_of, some)))) and all(
            map(_NUMBERS.fullmatch, texts)
        ):
            own.add(".txt")
        for extension in own:
            del self.survey.beside[extension[1:]]  # boxes are no captions, even in a form that is not read
        return places

    def _with_boxes(self, layout: FolderLayout) -> FolderLayout | None:
        """Unless the pictures have captions, or class folders that say as much as the boxes."""
        if not self.boxes or 2 * self.captioned > self.survey.images:
            return None
        if self.has_classes and not self.by_boxes:
            pairs = set[tuple[str | None, str]]()
            for folder, place in self.boxes.items():
                files, images = boxes.files_at(self.root, place), self.survey.some_images[folder]
                found = map(boxes.classes_in, filter(None, map(files.get, map(boxes.stem_of, images))))
                pairs.update((self.classes.get(folder), name) for names in found for name in names or ())
            if len(pairs) > len(dict(pairs)):
                by_boxes = Reading(None, f"the boxes' classes in {place}", {"data.label_key": "boxes"})
                self.context.ask("label", [_BY_NAME, by_boxes], self.root)
            return None
        names = "" if self.context.data.class_names else boxes.class_list_near(self.root, self.boxes.values())
        return replace(layout, boxes=self.boxes, class_list=names)

    def _refuse_masks(self) -> None:
        survey, excluded = self.survey, self.context.data.exclude
        if KEEP_ALL in excluded or 2 * self.captioned > survey.images:
            return
        places = {each: (self.splits.get(each), self.classes.get(each)) for each in survey.folders}
        if masks := companions.masks_among(self.root, survey.some_images, places):
            shown = ", ".join(f"{each}/" if "*" not in each else each.partition("[")[0] for each in masks)
            readings = [
                Reading(None, "masks or the like, to leave out", {"data.exclude": [*excluded, *masks]}),
                Reading(None, "pictures to train on", {"data.exclude": [*excluded, KEEP_ALL]}),
            ]
            like = os.path.relpath(min(masks.values()), self.root)
            self.context.ask(f"files in {shown}, like {like},", readings, self.root)

    def _refuse_split_lists(self, tables: Sequence[TableLayout]) -> None:
        def pictures() -> Iterator[str]:
            named = (path for table in tables for path, _ in folder_tables.images_of(table))
            return named if tables else pictures_under(self.root)

        is_marked = any(table.fields.split or table.named_split for table in tables)
        has_splits = is_marked or len(set(self.splits.values())) > 1
        if not (has_splits or self.context.data.split_file or self.context.splits == ("all",)):
            used, lists = {table.file.path for table in tables}, companions.lists_above(self.root)
            files = [path for path in (*self.survey.lists, *lists) if path not in used]
            companions.refuse_split_lists(self.root, files, pictures, self.context)

    def _sidecars(self, fields: Fields) -> tuple[Fields, tuple[str, ...]]:
        """The files beside the images that are to be read. Caption keys that match none are set aside."""
        beside = self.survey.beside
        path = next((path for path in self.survey.some_beside if _extension(path) == ".json"), None)
        document = read_sidecar(path, fields, self.root, Findings()) if path else sidecars.Content()
        wanted, own = sidecars.chosen(beside, fields.names), document.cells.keys()
        has_caption = own & {*fields.captions} or document.is_packed or (own and "json" in fields.captions)
        if not (sidecars.chosen(beside, fields.captions) or has_caption):
            fields = replace(fields, captions=())
        if own & {*fields.names} or (sidecars.has_text(document) and (fields.captions or not self.is_chosen)):
            wanted.append("json")
        usual = {*(() if "caption" in fields.off else sidecars.TEXT_EXTENSIONS), *sidecars.LABEL_EXTENSIONS}
        usual = set() if self.is_chosen else usual
        wanted += (suffix for suffix in beside if sidecars.extension_of(suffix) in usual)
        return fields, tuple(suffix for suffix in beside if suffix in wanted)

    def _table_files(self) -> list[str]:
        boxed = {os.path.normpath(os.path.join(self.root, place)) for place in self.boxes.values()}
        paths = (*self.survey.tables, *folder_tables.tables_above(self.root))
        others = (path for path in paths if f"{os.path.dirname(path)}/*{_extension(path)}" not in boxed)
        return list(filter(folder_tables.may_name_images, others))

    def _has_captions(self, table: TableLayout) -> bool:
        return not folder_tables.holds_only_splits(table)

    def _tables(self) -> list[TableLayout]:
        data, naming = self.context.data, self.context.role.naming
        if self.is_chosen or sidecars.chosen(self.survey.beside, self.fields.captions):
            return []
        tables, is_guess = caption_tables(
            self.root, self._table_files(), self.context, self.remarks, self.has_classes, self._has_captions
        )
        if not tables:
            return []
        first = tables[0].file.path
        readings = [Reading([one], one.file.path, naming(one.file.path, "table")) for one in rivals(tables)]
        readings = readings or [Reading(tables, first, naming(first, "table"))]
        if 2 * self.captioned > self.survey.images and not (is_metadata(first) or data.caption_key):
            readings += (Reading([], f"the .{end} files", {"data.caption_key": end}) for end in self.suffixes)
        elif len(set(self.classes.values())) > 1 and is_guess:
            readings[0].overrides["data.caption_key"] = tables[0].fields.captions
            readings.append(_BY_NAME)
        tables = choose("source of the captions", readings, self.root)
        is_meant = data.caption_key or data.label_key or data.has_items
        is_meant = is_meant or (is_metadata(first) and first in self.survey.tables)
        if self.has_classes and not is_meant and self._is_rival_of(tables):
            self.context.ask("source of the captions", [*readings, _BY_NAME], self.root)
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
        if "label" in self.fields.off or (not self.by_name and (is_captioned or is_table_meant)):
            labels = {}
        if not (labels or self.captioned):
            raise self._no_captions()
        if labels and not self.by_name and (doubt := self._without_role() or self._doubt_of(labels)):
            meaning = f"classes named like {', '.join(sorted(set(labels.values()))[:3])}"
            readings = [(meaning, ["data.label_key=folder"])]
            self.context.doubt(AmbiguousData(f"In {self.root}, {doubt}", readings))
        return replace(layout, labels=labels)

    def _without_role(self) -> str | None:
        """What is left once the roles are given out, if it may be pictures, or say something about them."""
        survey, images = self.survey, {name for own in self.survey.some_images.values() for name in own}
        names = {*map(str.lower, images), *map(boxes.stem_of, images)}
        for path in self.outside:
            if boxes.stem_of(path) in names:
                survey.add_stranger(path)
        explained = {*map(_extension, self.boxes.values()), *(f".{each}" for each in self.suffixes)}
        tried = sum(map(len, survey.some_images.values()))
        for extension, count in survey.strangers.most_common():
            if extension not in explained and count > max(1, min(_FEW_FILES, tried / 2), tried / 20):
                kind = f"{extension} files" if extension else "files with no extension"
                return f"{count:,} {kind} have no role. {companions.what_is(survey.examples[extension])}"
        is_settled = self.context.data.split_file or self.context.splits == ("all",)
        if not is_settled and (table := folder_tables.first_that_names(images, survey.tables)):
            return (
                f"{table} may give the pictures' captions or splits. If so, name it with data=table or with "
                "data.split_file."
            )
        return None

    def _doubt_of(self, labels: dict[str, str]) -> str | None:
        """Why the folders' names may be no classes."""
        names = set(labels.values())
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
        lines += (companions.what_is(survey.examples[end]) for end, _ in survey.strangers.most_common(1))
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


def _extension(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _are_containers(names: Collection[str]) -> bool:
    return 2 * sum(bool(_CONTAINER.fullmatch(name.lower())) for name in names) > len(names)
