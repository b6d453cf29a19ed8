"""Gives each file of a folder its role: a picture, its caption, its boxes, a table, or a list of splits.

The names of the subfolders become labels only if no file is left that could say more.
"""

import contextlib
import functools
import itertools
import mimetypes
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from clipft.config.schema import OFF, DataConfig
from clipft.data.images import IMAGE_EXTENSIONS
from clipft.data.sources import sidecars, splits
from clipft.data.sources.cells import Row, normalized_name
from clipft.data.sources.encoding import name_reader
from clipft.data.sources.entries import entry_of
from clipft.data.sources.folders.read import classes_in, files_at, is_inside, read_sidecar, stem_of
from clipft.data.sources.labels import class_of, names_in, readings_of
from clipft.data.sources.layout import Context, Fields, FolderLayout, Reading, TableLayout, choose
from clipft.data.sources.paths import (
    Listing,
    children,
    files_above,
    folders_above,
    is_scan_name,
    start_of,
    walk,
)
from clipft.data.sources.selection import is_excluded, may_list_splits, refuse_masks, refuse_split_lists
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
_MIRROR = re.compile(
    r"(?i)([a-z]+[-_ ])?(te?xt|caption|description|prompt|annotation|label)s?([-_ ]\w{1,5})?"
)
_TABLE_FOLDERS = ("annotations", "captions", "metadata", "labels")
_SELDOM_TABLES = (".json", ".txt", ".token", ".xml", ".manifest")
_NO_TABLE = re.compile(r"skipped\.jsonl$|~\$")  # the second marks a workbook as open
_AN_IMAGE = re.compile(rf"\.({'|'.join(IMAGE_EXTENSIONS)})\b|\"(caption|label)s?\"\s*:", re.IGNORECASE)
_PREDICTIONS = re.compile(r"image,label,confidence\r\n[^\r]*,\d\.\d{4}\r\n")  # as `classify` writes them
_NUMBER = re.compile(r"-?\.?\d[\d.]*([eE][-+]?\d+)?")
_CLASS_LIST = re.compile(r"(?i).*\.(ya?ml|names|labels)|(class(es|_?names)|labels?)\.txt")
_NAMES_KEPT = 100  # of each folder's images, to recognise files that are about them
_FEW_FILES = 3  # of one kind, such as a data set's notes


class _Survey:
    """One pass over the names of a folder's files."""

    reads_dicom = True

    def __init__(self, root: str, data: DataConfig) -> None:
        self.root, self.data, self.excludes = root, data, False
        self.folders: Counter[str] = Counter()  # how many images each holds
        self.some_images: dict[str, list[str]] = {}  # by folder
        self.some_beside: list[str] = []  # the files that bear the names of those
        self.beside: Counter[str] = Counter()  # all such files, by suffix
        self.loose: list[str] = []  # files that bear no image's name
        self.others: Counter[str] = Counter()  # all files that are not images, by extension
        for listing in walk(root):
            self._add(listing)
        self.some_names = set(itertools.chain(*self.some_images.values()))
        self.images, self.above = self.folders.total(), files_above(root)
        self.mirrored = [each for each in _mirrored(root) if self._is_kept(os.path.relpath(each, root))]

    def _add(self, listing: Listing) -> None:
        kept = (name for name in listing.files if self._is_kept(f"{listing.folder}/{name}"))
        listing = replace(listing, files=list(kept)) if self.data.exclude else listing
        if beside := listing.beside(self.reads_dicom):
            self.folders[listing.folder] = len(beside)
            self.some_images[listing.folder] = some = list(itertools.islice(beside, _NAMES_KEPT))
            self.some_beside += (f"{listing.path}/{name}" for each in some for name in beside[each].values())
        self.beside.update(suffix for files in beside.values() for suffix in files)
        owned = {name for files in beside.values() for name in files.values()}
        self.others.update(_extension(name) for name in listing.files if name not in beside)
        self.loose += (f"{listing.path}/{n}" for n in listing.files if n not in beside and n not in owned)

    def _is_kept(self, path: str) -> bool:
        self.excludes |= (is_left_out := is_excluded(path, self.data.exclude))
        return not is_left_out

    def _namesakes(self, files: Iterable[str], are_wanted: Callable[..., bool]) -> dict[str, str]:
        """For each folder of pictures, where the files that bear their names are, like `labels/train/*.txt`.

        `are_wanted` gets the files of one such place, and how many pictures were tried.
        """
        by_stem, found = defaultdict(list), dict[str, str]()
        for path in files:
            by_stem[stem_of(path)].append(path)
        steps = {step for folder in self.folders for step in folder.split("/")}
        for folder, names in self.some_images.items():
            own, matches, likeness = set(folder.split("/")), defaultdict(list), {}
            for path in (path for name in names for path in by_stem.get(stem_of(name), ())):
                matches[f"{os.path.dirname(path)}/*{_extension(path)}"].append(path)
            for whole, paths in matches.items():
                above = set(os.path.dirname(place := os.path.relpath(whole, self.root)).split("/"))
                if above & steps <= own and are_wanted(paths, len(names)):  # `labels/train` is not for `val`
                    likeness[place] = len(above & own)
            if len(best := [place for place in likeness if likeness[place] == max(likeness.values())]) > 1:
                raise DataError(
                    f"In {self.root}, the pictures of {folder}/ could go with {best[0]} or with {best[1]}.\n"
                    "Leave one out with data.exclude=PATTERN."
                )
            found |= {folder: best[0]} if best else {}
        return found

    def _strangers(self) -> list[str]:
        """Files that are no pictures, no clutter and no lists of splits. Of namesakes, only some."""
        stems = {*map(str.lower, self.some_names), *map(stem_of, self.some_names)}
        loose = (path for path in self.loose if not may_list_splits(path))
        paths = *self.some_beside, *loose, *(path for path in self.mirrored if stem_of(path) in stems)
        return [path for path in paths if not _CLUTTER.fullmatch(os.path.basename(path))]


class FolderFinder(_Survey):
    def __init__(self, root: str, context: Context) -> None:
        super().__init__(root, context.data)
        self.context, self.remarks, self.splits = context, list[str](), _splits_of(self.folders)
        self.as_text = name_reader(self.folders, self.data.encoding, self.remarks)
        self.classes = {at: self.as_text(name) for at, name in classes_of(self.folders, self.splits).items()}
        self.has_classes = len(names := set(self.classes.values())) > 1 and not _are_containers(names)
        self.by_name = self.data.label_key == ("folder",)
        is_stated = self.by_name or self.data.label_key == (OFF,) or context.stated().captions
        self.boxes = {} if is_stated else self._box_files()
        self.is_chosen = self.by_name or bool(self.boxes and self.data.label_key == ("boxes",))
        self.fields, self.suffixes = self._sidecars()
        self.captioned = sum(self.beside[suffix] for suffix in self.suffixes)

    @property
    def _is_captioned(self) -> bool:
        return 2 * self.captioned > self.images

    def layout(self) -> FolderLayout:
        tables, context = tuple(self._tables()), self.context
        layout = FolderLayout(self.root, self.fields, tables, reads_dicom=self.reads_dicom)
        layout = replace(layout, images=self.images) if tables else self._by_files(layout)
        if len(set(self.splits.values())) < 2:
            refuse_split_lists(self.root, self.loose + self.above, tables, context)
        if not tables and (self.is_chosen or not self.fields.has_items):
            layout = self._with_boxes(layout) or self._with_folder_names(layout)
        passed = {f"{end or 'other'} files": n for end, n in (self.others - self._read(layout)).most_common()}
        keys = {"data.label_key": self.by_name, **{f"data.{role}_key": True for role in self.fields.off}}
        keys |= {context.role.split_key: context.splits == ("all",), "data.exclude": self.excludes}
        stated = tuple(key for key, has_effect in keys.items() if has_effect)
        return replace(layout, stated_keys=stated, passed_over=passed, remarks=tuple(self.remarks[:3]))

    def _read(self, layout: FolderLayout) -> Counter[str]:
        """The files that have a role, by extension."""
        read = Counter(_extension(each.file.path) for each in layout.tables if each.file.path in self.loose)
        for suffix in layout.suffixes:
            read[f".{sidecars.extension_of(suffix)}"] += self.beside[suffix]
        for folder, place in (*self.boxes.items(), *((folder, "*.txt") for folder in layout.texts)):
            read[_extension(place)] += self.folders[folder]
        return read

    def _by_files(self, layout: FolderLayout) -> FolderLayout:
        if any(map(is_scan_name, self.some_names)):
            require("pydicom", "dicom", f"{self.root} holds DICOM files. Reading them")
        is_said = self.is_chosen or self.captioned or "caption" in self.fields.off
        texts = {} if is_said else self._text_folders()
        self.captioned += sum(self.folders[folder] for folder in texts)
        if not self._is_captioned:
            sets = {each: (self.splits.get(each), self.classes.get(each)) for each in self.folders}
            refuse_masks(self.root, self.some_images, sets, self.context)
        return replace(layout, suffixes=self.suffixes, splits=self.splits, texts=texts)

    def _sidecars(self) -> tuple[Fields, tuple[str, ...]]:
        """The files beside the images that are to be read. Caption keys that match none are set aside."""
        fields = replace(self.context.stated(of_members=True), image=None)
        fields = replace(fields, label=None) if self.is_chosen else fields
        boxed = {_extension(place)[1:] for at, place in self.boxes.items() if os.path.dirname(place) == at}
        beside = [suffix for suffix in self.beside if suffix not in boxed]
        path = next((path for path in self.some_beside if _extension(path) == ".json"), None)
        document = read_sidecar(path, fields, Findings()) if path else sidecars.Content()
        wanted, own = sidecars.chosen(beside, fields.names), document.cells.keys()
        has_caption = own & {*fields.captions} or document.is_packed or (own and "json" in fields.captions)
        if not (sidecars.chosen(beside, fields.captions) or has_caption):
            fields = replace(fields, captions=())
        if own & {*fields.names} or (sidecars.has_text(document) and (fields.captions or not self.is_chosen)):
            wanted.append("json")
        usual = {*(() if "caption" in fields.off else sidecars.TEXT_EXTENSIONS), *sidecars.LABEL_EXTENSIONS}
        texts = filter(str.strip, (start_of(path) for path in self.some_beside if _extension(path) == ".txt"))
        are_boxes = [_are_coordinates(text) for text in itertools.islice(texts, 20)]
        if 2 * sum(are_boxes) > len(are_boxes) and not fields.is_literal:
            usual.discard("txt")  # boxes are no captions, even in a form that is not read
        wanted += (end for end in beside if sidecars.extension_of(end) in usual and not self.is_chosen)
        return fields, tuple(suffix for suffix in beside if suffix in wanted)

    def _text_folders(self) -> dict[str, str]:
        files = (path for path in self.loose if path.endswith(".txt"))
        places = self._namesakes(files, lambda paths, tried: 2 * len(paths) > tried and _has_words(paths[0]))
        return {folder: os.path.dirname(place) or "." for folder, place in places.items()}

    def _box_files(self) -> dict[str, str]:
        def are_boxes(paths: list[str], _: int) -> bool:
            found = (classes_in(path) for path in filter(archives.is_file, paths))
            some = list(itertools.islice((classes for classes in found if classes != []), 5))
            return 2 * some.count(None) < len(some)

        files = *self.some_beside, *self.loose, *self.mirrored
        return self._namesakes((f for f in files if _extension(f) in (".txt", ".xml", ".json")), are_boxes)

    def _table_files(self) -> Iterator[str]:
        boxed = {os.path.normpath(os.path.join(self.root, place)) for place in self.boxes.values()}
        for path in self.loose + self.above:
            folder, inner = os.path.dirname(path), path.startswith(os.path.join(self.root, ""))
            is_near = inner or self.root.startswith(folder) or os.path.basename(folder) in _TABLE_FOLDERS
            if is_near and f"{folder}/*{_extension(path)}" not in boxed and _may_name_images(path):
                yield path

    def _rank_of(self, table: TableLayout, is_guess: bool) -> int | None:
        """Metadata goes first, and boxes last. The numbers in a list would replace the classes' names."""
        some = (entry_of(row.cells, table.fields) for row in itertools.islice(rows_of(table), 50))
        texts = [text for entry in some for text in entry.captions]
        if (texts and all(map(splits.kind_of, texts))) or (self.has_classes and table.file.format == "list"):
            return None
        return 0 if is_metadata(table.file.path) else 3 if holds_boxes(table) else 1 + is_guess

    def _ranked_tables(self) -> Iterator[tuple[int | None, TableLayout]]:
        """Those that name some of the folder's images."""
        is_ours, data = is_inside(self.root), self.data
        for path in self._table_files():
            is_own = path.startswith(os.path.join(self.root, ""))
            is_meant = is_covering = is_own and is_metadata(path)
            try:
                if {"suggestion", "action"} <= {*map(normalized_name, detect_file(path, data, []).columns)}:
                    continue  # an audit's issues.csv, which only `data.corrections` applies
                if _PREDICTIONS.match(start_of(path)):
                    self.remarks.append(f"{path} is not used: it holds a model's guesses. See data=table.")
                    continue
                table = TableFinder(path, self.context, self.root)
                if is_covering := is_meant or any(is_ours(image) for image, _ in _images_of(table.located)):
                    yield self._rank_of(layout := table.layout(), table.is_guess), layout
                elif is_own:
                    self.remarks.append(f"{path} is not used: it names none of these images.")
            except DataError as error:
                if is_meant or (isinstance(error, AmbiguousData) and (is_own or is_covering)):
                    raise
                if is_own or is_covering or isinstance(error, AmbiguousData):
                    self.remarks.append(f"{path} is not used. {first_line(error)}")

    def _tables(self) -> list[TableLayout]:
        data, naming = self.data, self.context.role.naming
        is_said = self.is_chosen or sidecars.chosen(self.beside, self.fields.captions)
        ranked = [] if is_said else [(rank, each) for rank, each in self._ranked_tables() if rank is not None]
        if not ranked:
            return []
        best = min(rank for rank, _ in ranked)
        self.remarks += (f"{t.file.path} is not used: another goes first." for n, t in ranked if n > best)
        tables = [each for rank, each in ranked if rank == best]
        if embedding := [table for table in tables[1:] if not table.root]:
            raise DataError(f"{embedding[0].file.path} holds its own pictures. Name it with data=table.")
        first = tables[0].file.path
        readings = [Reading([one], one.file.path, naming(one.file.path, "table")) for one in _rivals(tables)]
        readings = readings or [Reading(tables, first, naming(first, "table"))]
        if self._is_captioned and best and not data.caption_key:
            readings += (Reading([], f"the .{end} files", {"data.caption_key": end}) for end in self.suffixes)
        tables = choose("source of the captions", readings, self.root)
        is_meant = data.caption_key or data.label_key or data.has_items or (not best and first in self.loose)
        if self.has_classes and (best == 2 or (not is_meant and self._contradicts(tables))):
            self.context.ask("source of the captions", [*readings, _BY_NAME], self.root)
        return tables

    def _contradicts(self, tables: list[TableLayout]) -> bool:
        """Whether the class folders have many more pictures than the tables, or sort them otherwise."""
        named, touched, pairs, inside = set(), set(), set[tuple[str, str]](), is_inside(self.root)
        relative = functools.cache(functools.partial(os.path.relpath, start=self.root))
        for table in tables:
            for path, row in (pair for pair in _images_of(table) if inside(pair[0])):
                named.add(hash(path))
                touched.add(self.splits.get(folder := relative(os.path.dirname(path))))
                if folder in self.classes and not table.fields.captions:
                    labels = map(class_of, entry_of(row.cells, table.fields).labels)
                    pairs.update((class_of(self.classes[folder]), label) for label in labels)
        ours, theirs = {folder for folder, _ in pairs}, {label for _, label in pairs}
        if len(named) < 0.9 * sum(self.folders[at] for at in self.classes if self.splits.get(at) in touched):
            return True
        return any(a != b for a, b in pairs) if ours & theirs else len(ours) == len(theirs) < len(pairs)

    def _with_boxes(self, layout: FolderLayout) -> FolderLayout | None:
        """Unless the pictures have captions, or class folders that say as much as the boxes."""
        if not self.boxes or self._is_captioned:
            return None
        if self.is_chosen or not self.has_classes:
            return replace(layout, boxes=self.boxes, class_list=self._class_list())
        pairs = set[tuple[str | None, str]]()
        for folder, place in self.boxes.items():
            files = filter(None, map(files_at(self.root, place).get, map(stem_of, self.some_images[folder])))
            pairs.update((self.classes.get(folder), name) for f in files for name in classes_in(f) or ())
        if len(pairs) > len(dict(pairs)):
            by_boxes = Reading(None, f"the boxes' classes in {place}", {"data.label_key": "boxes"})
            self.context.ask("label", [_BY_NAME, by_boxes], self.root)
        return None

    def _with_folder_names(self, layout: FolderLayout) -> FolderLayout:
        is_one_class = len(set(self.classes.values())) < 2
        lasts = {folder: self.as_text(folder.rpartition("/")[2]) for folder in self.folders}
        has_counts = not self.by_name and all(map(_REPEATS.match, lasts.values()))
        concepts = {folder: last.partition("_")[2] for folder, last in lasts.items() if has_counts}
        if concepts and self.captioned:
            return replace(layout, captions=concepts)
        is_table_meant = is_one_class and any(map(is_table_name, self.loose))
        has_more = self._is_captioned or (self.captioned and is_one_class) or is_table_meant
        labels = concepts if len(set(concepts.values())) == len(set(lasts.values())) else self.classes
        if "label" in self.fields.off or (has_more and not self.by_name):
            labels = {}
        if not (labels or self.captioned):
            raise self._no_captions()
        if labels and not self.by_name and (doubt := self._without_role(layout) or self._doubt_of(labels)):
            meaning = f"classes named like {', '.join(sorted(set(labels.values()))[:3])}"
            readings = [(meaning, ["data.label_key=folder"])]
            self.context.doubt(AmbiguousData(f"In {self.root}, {doubt}", readings))
        return replace(layout, labels=labels)

    def _class_list(self) -> str:
        """The file that names YOLO's classes: with the boxes, or in the nearest folder that has one."""
        places = (os.path.join(self.root, place) for place in self.boxes.values() if place.endswith(".txt"))
        holders = sorted({os.path.dirname(os.path.normpath(place)) for place in places})
        above = (folder for folder, _ in folders_above(self.root, bool))
        nearest = *holders, self.root, *map(os.path.dirname, holders), *above
        for folder in nearest if holders and not self.data.class_names else ():
            lists = {}
            for path in children(folder, False, _CLASS_LIST.fullmatch):
                lines = names_in(path, None)
                if any(line.startswith("names:") for line in lines) or not path.lower().endswith("ml"):
                    names = next(iter(readings_of(lines).values()), {})
                    lists[tuple(names.items())] = Reading(path, path, {"data.class_names": path})
            if lists:
                return choose("list of classes", list(lists.values()), folder)
        return ""

    def _without_role(self, layout: FolderLayout) -> str | None:
        """What is left once the roles are given out, if it may be pictures, or say something about them."""
        strangers, tried = self._strangers(), sum(map(len, self.some_images.values()))
        for end, count in Counter(map(_extension, strangers)).most_common():
            if end not in self._read(layout) and count > max(1, min(_FEW_FILES, tried / 2), tried / 20):
                example = _what_is(next(path for path in strangers if _extension(path) == end))
                return f"{max(count, self.others[end]):,} {end or 'other'} files have no role. {example}"
        is_settled = self.data.split_file or self.context.splits == ("all",)
        for path in () if is_settled else itertools.islice(filter(_may_name_images, self.loose), 50):
            heading = (text := start_of(path)).partition("\n")[0]
            is_aside = _PREDICTIONS.match(text) or _are_coordinates(heading) or "suggestion" in heading
            if not is_aside and len(self.some_names & set(re.split(r"[\s,;|\"'/\\<>]+", text))) > 1:
                return f"{path} names the pictures. Use it with data=table, or with data.split_file."
        return None

    def _doubt_of(self, labels: dict[str, str]) -> str | None:
        """Why the folders' names may be no classes."""
        names = set(labels.values())
        for folder, label in labels.items():
            if splits.kind_of(label) and names & set(folder.split("/")) - {label}:
                return f"{label}/ may be a split. If so, move it out, and name it with data.val."
        if _are_containers(names) and not self.data.class_names:
            return "the folders' names do not look like classes, and no captions are found."
        return None

    def _no_captions(self) -> DataError:
        found = f"{self.images:,} images, but no captions" if self.images else "no images and no shards"
        lines = [f"{self.root} holds {found}.", *self.remarks[:3]]
        if others := [f"{count:,} {extension}" for extension, count in self.others.most_common(5)]:
            lines.append(f"Its other files are: {', '.join(others)}.")
        if strangers := self._strangers():
            lines.append(_what_is(max(strangers, key=lambda path: self.others[_extension(path)])))
        if table := next(filter(is_table_name, self.loose), None):
            lines.append(f"If {table} has the captions, name that file, with data=table.")
        else:
            lines.append("Put a .txt beside each image, sort them into class folders, or add a metadata.csv.")
        return DataError("\n".join(lines))


def files_around(root: str) -> list[str]:
    """Those outside a folder that may say how it is read."""
    return [*files_above(root), *_mirrored(root)]


def _mirrored(root: str) -> Iterator[str]:
    """Those in a folder like `labels/`, which mirrors `root` from one or two folders above."""
    (_, beside), (_, outer) = folders_above(root, _MIRROR.fullmatch)
    for folder in filter(archives.is_dir, (*beside, *(f"{each}/{os.path.basename(root)}" for each in outer))):
        with contextlib.suppress(DataError):
            listings = (listing for listing in walk(folder) if not listing.images)
            yield from (os.path.join(each.path, name) for each in listings for name in each.files)


def _may_name_images(path: str) -> bool:
    is_named = (is_table_name(path) or path.lower().endswith(_SELDOM_TABLES)) and archives.is_file(path)
    if not is_named or _NO_TABLE.match(os.path.basename(path)):
        return False
    return not path.lower().endswith(_SELDOM_TABLES) or bool(_AN_IMAGE.search(start_of(path)))


def _images_of(table: TableLayout) -> Iterator[tuple[str, Row]]:
    """The images that exist, each with a row that names it."""
    if root := root_of(table):
        yield from ((path, row) for row in rows_of(table) if (path := root.find(image_cell(row, table))))


def _rivals(tables: Sequence[TableLayout]) -> list[TableLayout]:
    """The tables that mostly name the same images as others. The rest complete each other."""
    if len(tables) < 2:
        return []
    named = [np.unique([hash(path) for path, _ in _images_of(table)]) for table in tables]
    images, counts = np.unique(np.concatenate(named), return_counts=True)
    shared = [counts[images.searchsorted(own)] > 1 for own in named]
    are_rivals = any(2 * each.sum() > len(each) for each in shared)
    return [table for table, each in zip(tables, shared, strict=True) if are_rivals and each.any()]


def _are_coordinates(text: str) -> bool:
    """A caption may list numbers too, but has more words."""
    words = text.replace(",", " ").replace(";", " ").split()
    return sum(1 for word in words if _NUMBER.fullmatch(word)) > max(3, len(words) / 2)


def _has_words(path: str) -> bool:
    return any(map(str.isalpha, text := start_of(path))) and not _are_coordinates(text)


def _what_is(path: str) -> str:
    """A sentence about a file that has no role."""
    text = " ".join(start_of(path)[:200].split())
    if not (text and text.isprintable()) or "\ufffd" in text:
        kind = mimetypes.guess_type(path)[0] or "a binary file"
        return f"{path} is {kind}, which clipft does not read. If it is a picture, save it as PNG or TIFF."
    if _has_words(path) and (_extension(path)[1:] in sidecars.TEXT_EXTENSIONS or '"caption' in text):
        return f"{path} may be a caption. If so, put each such file beside its picture."
    return f"{path} is no caption, and no file of boxes that clipft reads: it begins {text[:60]!r}."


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


def holds_boxes(table: TableLayout) -> bool:
    return table.file.format == "json" and "bbox" in table.unused and not table.fields.captions
