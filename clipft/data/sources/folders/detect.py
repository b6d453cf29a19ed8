"""Where a folder's captions are: in tables, in files beside the images, or in the names of its subfolders."""

import contextlib
import itertools
import mimetypes
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from clipft.config.schema import OFF
from clipft.data.images import IMAGE_EXTENSIONS
from clipft.data.sources import sidecars, splits
from clipft.data.sources.cells import Row, normalized_name, texts_in
from clipft.data.sources.encoding import name_reader
from clipft.data.sources.entries import entry_of
from clipft.data.sources.folders.read import (
    CLASS_LIST,
    class_list_near,
    classes_in,
    files_at,
    is_inside,
    pictures_under,
    read_sidecar,
    stem_of,
)
from clipft.data.sources.labels import class_of
from clipft.data.sources.layout import Context, Fields, FolderLayout, Reading, TableLayout, choose
from clipft.data.sources.paths import Listing, children, folders_above, is_scan_name, start_of, walk
from clipft.data.sources.selection import (
    KEEP_ALL,
    Pictures,
    is_excluded,
    lists_above,
    masks_among,
    may_list_splits,
    refuse_split_lists,
)
from clipft.data.sources.splits import kind_of
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.index import Findings
from clipft.data.sources.tables.detect import TableFinder, detect_file, is_table_name
from clipft.data.sources.tables.read import image_cell, root_of, rows_of
from clipft.errors import AmbiguousData, DataError, first_line, require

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
_MIRROR = re.compile(
    r"(?i)([a-z]+[-_ ])?(te?xt|caption|description|prompt|annotation|label)s?([-_ ]\w{1,5})?"
)
_NAMES_KEPT = 100  # of each folder's images, to recognise files that are about them
_FEW_FILES = 3  # of one kind, such as a data set's notes
_TABLE_FOLDERS = ("annotations", "captions", "metadata", "labels")
_MOST_OPENED = 50
_SELDOM_TABLES = (".json", ".txt", ".token", ".xml", ".manifest")
_NO_TABLE = re.compile(r"skipped\.jsonl$|~\$")  # the second marks a workbook as open
_AN_IMAGE = re.compile(rf"\.({'|'.join(IMAGE_EXTENSIONS)})\b|\"(caption|label)s?\"\s*:", re.IGNORECASE)
_PREDICTIONS = re.compile(r"image,label,confidence\r\n[^\r]*,\d\.\d{4}\r\n")  # as `classify` writes them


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
            path, is_list = f"{listing.path}/{name}", name not in owned and may_list_splits(name)
            self.others[_extension(name)] += 1
            self.lists += [path] if is_list else []
            self.tables += [path] if name not in owned and may_be_table(name) else []
            if not (is_list or _CLUTTER.fullmatch(name)):
                self.add_stranger(path)


def files_around(root: str) -> list[str]:
    """Those outside a folder that may say how it is read."""
    paths = [*tables_above(root), *lists_above(root), *files_beside(root)]
    for above, _ in folders_above(root, bool):
        paths += children(above, False, CLASS_LIST.fullmatch)
    return paths


class FolderFinder:
    """Gives each file its role: a picture, its caption, its boxes, a table, or a list of splits."""

    reads_dicom = True

    def __init__(self, root: str, context: Context) -> None:
        self.root, self.context, data = root, context, context.data
        self.survey = survey = Survey(root, data.exclude, self.reads_dicom)
        beside = ((path, os.path.relpath(path, root)) for path in files_beside(root))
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
            return 2 * len(paths) > tried and holds_words(paths[0])

        texts = (path for path in self.survey.tables if path.endswith(".txt"))
        places = namesakes(self.root, self.survey.some_images, texts, are_captions)
        return {folder: os.path.dirname(place) or "." for folder, place in places.items()}

    def _box_files(self) -> dict[str, str]:
        def are_boxes(paths: list[str], _: int) -> bool:
            found = (classes_in(path) for path in filter(archives.is_file, paths))
            some = list(itertools.islice((classes for classes in found if classes != []), 5))
            return 2 * some.count(None) < len(some)

        files = (*self.survey.some_beside, *self.survey.tables, *self.outside)
        known = (path for path in files if _extension(path) in (".txt", ".xml", ".json"))
        places = namesakes(self.root, self.survey.some_images, known, are_boxes)
        own = {_extension(place) for folder, place in places.items() if os.path.dirname(place) == folder}
        some = [path for path in self.survey.some_beside if _extension(path) == ".txt"][:20]
        if (texts := texts_in(list(map(start_of, some)))) and all(map(_NUMBERS.fullmatch, texts)):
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
                files, images = files_at(self.root, place), self.survey.some_images[folder]
                found = map(classes_in, filter(None, map(files.get, map(stem_of, images))))
                pairs.update((self.classes.get(folder), name) for names in found for name in names or ())
            if len(pairs) > len(dict(pairs)):
                by_boxes = Reading(None, f"the boxes' classes in {place}", {"data.label_key": "boxes"})
                self.context.ask("label", [_BY_NAME, by_boxes], self.root)
            return None
        names = "" if self.context.data.class_names else class_list_near(self.root, self.boxes.values())
        return replace(layout, boxes=self.boxes, class_list=names)

    def _refuse_masks(self) -> None:
        survey, excluded = self.survey, self.context.data.exclude
        if KEEP_ALL in excluded or 2 * self.captioned > survey.images:
            return
        places = {each: (self.splits.get(each), self.classes.get(each)) for each in survey.folders}
        if masks := masks_among(self.root, survey.some_images, places):
            shown = ", ".join(f"{each}/" if "*" not in each else each.partition("[")[0] for each in masks)
            readings = [
                Reading(None, "masks or the like, to leave out", {"data.exclude": [*excluded, *masks]}),
                Reading(None, "pictures to train on", {"data.exclude": [*excluded, KEEP_ALL]}),
            ]
            like = os.path.relpath(min(masks.values()), self.root)
            self.context.ask(f"files in {shown}, like {like},", readings, self.root)

    def _refuse_split_lists(self, tables: Sequence[TableLayout]) -> None:
        def pictures() -> Iterator[str]:
            named = (path for table in tables for path, _ in images_of(table))
            return named if tables else pictures_under(self.root)

        is_marked = any(table.fields.split or table.named_split for table in tables)
        has_splits = is_marked or len(set(self.splits.values())) > 1
        if not (has_splits or self.context.data.split_file or self.context.splits == ("all",)):
            used, lists = {table.file.path for table in tables}, lists_above(self.root)
            files = [path for path in (*self.survey.lists, *lists) if path not in used]
            refuse_split_lists(self.root, files, pictures, self.context)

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
        paths = (*self.survey.tables, *tables_above(self.root))
        others = (path for path in paths if f"{os.path.dirname(path)}/*{_extension(path)}" not in boxed)
        return list(filter(may_name_images, others))

    def _has_captions(self, table: TableLayout) -> bool:
        return not holds_only_splits(table)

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
        named, labels = labels_by_folder(tables, self.root)
        touched = {self.splits.get(folder) for folder in labels}
        present = sum(self.survey.folders[each] for each in self.classes if self.splits.get(each) in touched)
        pairs = {(name, label) for folder, name in self.classes.items() for label in labels.get(folder, ())}
        return named < 0.9 * present or disagree(pairs)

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
        names = {*map(str.lower, images), *map(stem_of, images)}
        for path in self.outside:
            if stem_of(path) in names:
                survey.add_stranger(path)
        explained = {*map(_extension, self.boxes.values()), *(f".{each}" for each in self.suffixes)}
        tried = sum(map(len, survey.some_images.values()))
        for extension, count in survey.strangers.most_common():
            if extension not in explained and count > max(1, min(_FEW_FILES, tried / 2), tried / 20):
                kind = f"{extension} files" if extension else "files with no extension"
                return f"{count:,} {kind} have no role. {what_is(survey.examples[extension])}"
        is_settled = self.context.data.split_file or self.context.splits == ("all",)
        if not is_settled and (table := first_that_names(images, survey.tables)):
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
        lines += (what_is(survey.examples[end]) for end, _ in survey.strangers.most_common(1))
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


def is_metadata(path: str) -> bool:
    return os.path.basename(path) in ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # Hugging Face's


def may_be_table(name: str) -> bool:
    return (is_table_name(name) or name.lower().endswith(_SELDOM_TABLES)) and not _NO_TABLE.match(name)


def tables_above(root: str) -> Iterator[str]:
    for above, beside in folders_above(root, _TABLE_FOLDERS.__contains__):
        for paths in (children(folder, False, may_be_table) for folder in (above, *beside)):
            yield from sorted(paths, key=lambda path: path.lower().endswith(_SELDOM_TABLES))[:_MOST_OPENED]


def holds_boxes(table: TableLayout) -> bool:
    return table.file.format == "json" and "bbox" in table.unused and not table.fields.captions


def caption_tables(
    root: str,
    paths: Sequence[str],
    context: Context,
    remarks: list[str],
    has_classes: bool,
    is_usable: Callable[[TableLayout], bool],
) -> tuple[list[TableLayout], bool]:
    """Those of the best kind, and whether their captions are a guess. Metadata goes first, and boxes last."""
    ranked: list[tuple[int, TableLayout, bool]] = []
    is_ours = is_inside(root)
    for path in paths:
        if _PREDICTIONS.match(start_of(path)):
            remarks.append(f"{path} is not used: it holds a model's guesses. data=table would train on them.")
            continue
        is_own = path.startswith(os.path.join(root, ""))
        is_covering = is_own and is_metadata(path)
        try:
            columns = detect_file(path, context.data, []).columns
            if {"suggestion", "action"} <= set(map(normalized_name, columns)):
                continue  # an audit's issues.csv, which only `data.corrections` applies
            table = TableFinder(path, context, root)
            if has_classes and table.located.file.format == "list":  # its numbers would replace their names
                continue
            is_covering = is_covering or any(is_ours(image) for image, _ in images_of(table.located))
            if is_covering:
                layout, is_guess = table.layout(), table.is_guess
                if is_usable(layout):
                    rank = 0 if is_metadata(path) else 3 if holds_boxes(layout) else 1 + is_guess
                    ranked.append((rank, layout, is_guess))
            elif is_own:
                remarks.append(f"{path} is not used: it names none of these images.")
        except DataError as error:
            is_ambiguous = isinstance(error, AmbiguousData)
            if (is_own and is_metadata(path)) or (is_ambiguous and (is_own or is_covering)):
                raise
            if is_own or is_covering or is_ambiguous:
                remarks.append(f"{path} is not used. {first_line(error)}")
    best = min((rank for rank, _, _ in ranked), default=0)
    remarks += (f"{table.file.path} is not used: another goes first." for n, table, _ in ranked if n > best)
    tables = [table for rank, table, _ in ranked if rank == best]
    if embedding := [table for table in tables[1:] if not table.root]:
        raise DataError(f"{embedding[0].file.path} holds its own pictures. Name it with data=table.")
    return tables, next((is_guess for rank, _, is_guess in ranked if rank == best), False)


def may_name_images(path: str) -> bool:
    is_likely = not path.lower().endswith(_SELDOM_TABLES)
    return archives.is_file(path) and (is_likely or bool(_AN_IMAGE.search(start_of(path))))


def rivals(tables: Sequence[TableLayout]) -> list[TableLayout]:
    """The tables that mostly name the same images as others. The rest complete each other."""
    if len(tables) < 2:
        return []
    named = [
        np.unique(np.fromiter((hash(path) for path, _ in images_of(table)), np.int64)) for table in tables
    ]
    images, counts = np.unique(np.concatenate(named), return_counts=True)
    shared = [counts[images.searchsorted(own)] > 1 for own in named]
    if not any(2 * each.sum() > len(each) for each in shared):
        return []
    return [table for table, each in zip(tables, shared, strict=True) if each.any()]


def labels_by_folder(tables: Sequence[TableLayout], root: str) -> tuple[int, dict[str, set[str]]]:
    """How many of the folder's images are named, and each subfolder's labels if there are no captions."""
    named, labels, inside = set(), defaultdict[str, set[str]](set), is_inside(root)
    for table in tables:
        for path, row in images_of(table):
            if inside(path):
                named.add(hash(path))
                own = labels[os.path.dirname(path)]
                own.update(() if table.fields.captions else entry_of(row.cells, table.fields).labels)
    return len(named), {os.path.relpath(folder, root): own for folder, own in labels.items()}


def disagree(pairs: Collection[tuple[str, str]]) -> bool:
    """Whether folders and labels seem to be the same classes, and yet sort the pictures differently."""
    pairs = {(class_of(folder), class_of(label)) for folder, label in pairs}
    folders, labels = {folder for folder, _ in pairs}, {label for _, label in pairs}
    if folders & labels:
        return any(folder != label for folder, label in pairs)
    return len(folders) == len(labels) < len(pairs)


def holds_words(path: str) -> bool:
    """Whether a file may be a caption. A detector's labels are mostly numbers."""
    text, suffix = start_of(path).strip(), os.path.splitext(path)[1].lower()
    if suffix == ".json":
        return bool(re.search(r'"(caption|prompt|text)s?"\s*:', text))
    numbers = len(re.findall(r"(?<![^\s,])-?[\d.]+(?![^\s,])", text))
    return suffix in (".txt", ".caption") and 2 * numbers < len(text.split()) + 1 and bool(text)


def holds_only_splits(table: TableLayout) -> bool:
    some = (entry_of(row.cells, table.fields) for row in itertools.islice(rows_of(table), _MOST_OPENED))
    captions = {caption for entry in some for caption in entry.captions}
    return bool(captions) and all(map(kind_of, captions))


def first_that_names(images: set[str], paths: Sequence[str]) -> str | None:
    for path in paths[:_MOST_OPENED]:
        text = start_of(path)
        is_ours = re.match(r".*suggestion.*action", text) or _PREDICTIONS.match(text)
        is_boxes = all(re.search(r"([\s,]+[\d.]+){4}\s*$", line) for line in text.splitlines()[:20])
        if not (is_boxes or is_ours) and len(images & set(re.split(r"[\s,;|\"'/\\<>]+", text))) > 1:
            return path
    return None


def images_of(table: TableLayout) -> Iterator[tuple[str, Row]]:
    """The images that exist, each with a row that names it."""
    if root := root_of(table):
        yield from ((path, row) for row in rows_of(table) if (path := root.find(image_cell(row, table))))


def files_beside(root: str) -> Iterator[str]:
    """Those in a folder like `labels/`, which mirrors `root` from one or two folders above."""
    (_, beside), (_, outer) = folders_above(root, _MIRROR.fullmatch)
    for folder in filter(archives.is_dir, (*beside, *(f"{each}/{os.path.basename(root)}" for each in outer))):
        with contextlib.suppress(DataError):
            listings = (listing for listing in walk(folder) if not listing.images)
            yield from (os.path.join(each.path, name) for each in listings for name in each.files)


def namesakes(
    root: str, pictures: Pictures, files: Iterable[str], are_wanted: Callable[[list[str], int], bool]
) -> dict[str, str]:
    """For each folder of pictures, where the files that bear their names are, like `labels/train/*.txt`.

    `are_wanted` gets the files of one such place, and how many pictures were tried.
    """
    by_stem: dict[str, list[str]] = defaultdict(list)
    for path in files:
        by_stem[stem_of(path)].append(path)
    found, steps = dict[str, str](), {step for folder in pictures for step in folder.split("/")}
    for folder, names in pictures.items():
        own, matches, likeness = set(folder.split("/")), defaultdict(list), {}
        for path in (path for name in names for path in by_stem.get(stem_of(name), ())):
            matches[f"{os.path.dirname(path)}/*{os.path.splitext(path)[1].lower()}"].append(path)
        for place, paths in ((os.path.relpath(place, root), paths) for place, paths in matches.items()):
            above = set(os.path.dirname(place).split("/"))
            if above & steps <= own and are_wanted(paths, len(names)):  # `labels/train` is not for `val`
                likeness[place] = len(above & own)
        if len(best := [place for place in likeness if likeness[place] == max(likeness.values())]) > 1:
            raise DataError(
                f"In {root}, the pictures of {folder}/ could go with {best[0]} or with {best[1]}.\n"
                "Leave one out with data.exclude=PATTERN."
            )
        found |= {folder: best[0]} if best else {}
    return found


def what_is(path: str) -> str:
    """A sentence about a file that has no role."""
    if holds_words(path):
        return f"{path} may be a caption. If so, put each such file beside its picture."
    text = " ".join(start_of(path)[:200].split())
    if text and text.isprintable() and "\ufffd" not in text:
        return f"{path} is no caption, and no file of boxes that clipft reads: it begins {text[:60]!r}."
    kind = mimetypes.guess_type(path)[0] or "a binary file"
    return f"{path} is {kind}, which clipft does not read. If it is a picture, save it as PNG or TIFF."
