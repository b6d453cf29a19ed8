"""A folder of images, whose captions are in tables, in files beside them, or in the names of subfolders."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from clipft.config.schema import CacheConfig
from clipft.data.images import is_image_name
from clipft.data.sample import MAX_TEXT_BYTES, reading
from clipft.data.sources import sidecars
from clipft.data.sources.cells import group_in_path, texts_in
from clipft.data.sources.encoding import decode_text
from clipft.data.sources.entries import Entry
from clipft.data.sources.layout import Fields, FolderLayout
from clipft.data.sources.paths import children, digest_of_file, pictures_under, walk
from clipft.data.sources.shards.local import unpack_archive
from clipft.data.sources.sidecars import Content
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.downloads import PictureStore
from clipft.data.sources.storage.index import (
    Findings,
    IndexCache,
    IndexedPart,
    IndexInfo,
    Part,
    Record,
    file_stamp,
)
from clipft.data.sources.tables.read import read_table
from clipft.errors import DataError
from clipft.util.locations import local_path
from clipft.util.units import MIB

# A class's number comes before shares of the picture. Before pixels, a number could be a corner.
_SHARE = r"-?(?:[01]?[.,]\d+|[01]|\d(?:\.\d+)?[eE][-+]\d+)"
_NUMBERED = re.compile(rf"(\d+)(?:\.0*)?(?: {_SHARE}){{4}}(?: .*)?")
_NAMED = re.compile(r"([^\W\d].*?)(?: -?[\d.]+){4,}")
_LARGEST = 64 * MIB  # LabelMe's files hold the picture too


def open_pictures(location: str, cache: CacheConfig) -> Part:
    """One image file, or all those under a folder, with the path as typed for a key."""
    unpack_archive(path := local_path(location), cache)

    def scan(_: IndexInfo) -> Iterator[Record]:
        for file in pictures_under(path) if archives.is_dir(path) else [path]:
            digest, problem = digest_of_file(file)
            key = location if file == path else os.path.join(location, os.path.relpath(file, path))
            yield Record(key, file, digest, problem=problem)

    name = "pictures", location, path
    index = IndexCache(cache).get(name, lambda _: file_stamp(files_on_disk(path)), scan)
    if not index.size:
        raise DataError(f"{path} holds no images. Name an image file or a folder of images.")
    return IndexedPart(index, path)


def files_on_disk(path: str) -> Iterable[str]:
    if archives.split(path) or not os.path.isdir(path):
        return [path]
    return (os.path.join(listing.path, name) for listing in walk(path) for name in listing.files)


def is_inside(root: str) -> Callable[[str], bool]:
    starts = os.path.join(root, ""), os.path.join(os.path.realpath(root), "")
    real = functools.lru_cache(1024)(lambda folder: os.path.realpath(folder.replace("\0", "")))
    return lambda path: path.startswith(starts) or (real(os.path.dirname(path)) + os.sep).startswith(starts)


def read_sidecar(path: str, fields: Fields, findings: Findings) -> Content:
    if not archives.is_file(path):
        return Content()
    with reading(path), archives.open_file(path) as file:
        data = file.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        return sidecars.TOO_LONG
    return sidecars.parse(data, path.rpartition(".")[2].lower(), fields, findings)


def read_folder(
    layout: FolderLayout, findings: Findings, pictures: Path, store: PictureStore
) -> Iterator[Entry]:
    if not layout.tables:
        yield from _file_entries(layout, findings)
        return
    unlisted, inside = layout.images, is_inside(layout.path)
    for table in layout.tables:
        path = Path(table.file.path)
        is_own = path.is_relative_to(layout.path)
        parents = path.relative_to(layout.path).parts[:-1] if is_own else ()
        for entry in read_table(table, findings, pictures, store):
            is_download = entry.location and str(entry.location).startswith(str(store.folder))
            is_file = table.root and entry.location and not is_download
            if is_own or not is_file or inside(entry.location):
                unlisted -= entry.has_text and not entry.problem
                if is_file and (pattern := table.fields.group_pattern):
                    below = os.path.relpath(entry.location, layout.path)
                    entry = entry._replace(group=group_in_path(below, pattern))
                yield entry if is_download else entry._replace(key="/".join((*parents, _stem(entry.key))))
    if unlisted > 0:
        findings.passed_over["images that no table names with a caption"] += unlisted


def _file_entries(layout: FolderLayout, findings: Findings) -> Iterator[Entry]:
    fields, box_files = layout.fields, functools.lru_cache(1)(files_at)
    for listing in walk(layout.path):
        boxes = box_files(layout.path, layout.boxes.get(listing.folder))
        label: list[str] | None
        label, caption = (texts_in(names.get(listing.folder)) for names in (layout.labels, layout.captions))
        for name, beside in listing.beside(layout.reads_dicom).items():
            suffixes = [suffix for suffix in layout.suffixes if suffix in beside]
            if layout.reads_one_file:
                suffixes = sorted(suffixes, key=lambda suffix: not beside[suffix].startswith(name))[:1]
            files = {suffix: os.path.join(listing.path, beside[suffix]) for suffix in suffixes}
            if listing.folder in layout.texts and not files:
                text = os.path.join(layout.path, layout.texts[listing.folder], f"{_stem(name)}.txt")
                files = {"txt": text} if archives.is_file(text) else {}
            contents = {s: read_sidecar(file, fields, findings) for s, file in files.items()}
            entry = Entry()
            if layout.boxes:
                file = boxes.get(stem_of(name))
                if (label := classes_in(file, fields.encoding) if file else []) == []:
                    findings.passed_over["pictures with no boxes"] += 1
                    continue
                entry = Entry(problem=None if label else f"its boxes cannot be read: {file}")
            if not entry.problem and (files or not (caption or layout.boxes)):
                entry = sidecars.combined(contents, fields, layout.path, findings)
            if not (entry.problem or entry.is_wrong):
                entry = entry._replace(captions=entry.captions or caption, labels=entry.labels or label or ())
            digest, problem = digest_of_file(path := os.path.join(listing.path, name))
            yield entry._replace(
                key="/".join((*listing.parents, _stem(name))),
                location=path,
                digest=digest,
                group=entry.group or group_in_path("/".join((*listing.parents, name)), fields.group_pattern),
                named_split=layout.splits.get(listing.folder, ""),
                problem=problem or entry.problem,
            )


def _stem(name: str) -> str:
    return os.path.splitext(name)[0] if is_image_name(name) else name


def files_at(root: str, place: str | None) -> dict[str, str]:
    """By `stem_of`, for a place like `labels/train/*.txt`."""
    folder, _, suffix = os.path.normpath(os.path.join(root, place or "")).rpartition("/*")
    paths = children(folder, False, lambda name: name.lower().endswith(suffix)) if place else []
    return {stem_of(path): path for path in paths if archives.is_file(path)}


def stem_of(path: str) -> str:
    """Letter case does not count, as on Windows and macOS."""
    return os.path.splitext(os.path.basename(path))[0].lower()


def classes_in(path: str, encoding: str | None = None) -> list[str] | None:
    """The class of each box, once. None if the file holds something else."""
    with reading(path), archives.open_file(path) as file:
        text, suffix = decode_text(file.read(_LARGEST), encoding, []).strip(), path[-4:].lower()
    try:
        if suffix == "json":
            names = [shape["label"] for shape in json.loads(text)["shapes"]]
        elif suffix == ".xml":
            root = ElementTree.fromstring(text)
            names = [box.findtext("name") for box in root.findall("object")]
            names += [] if root.tag == "annotation" else [None]
        else:
            lines = texts_in((re.sub("[,;]", " ", text) if "." in text else text).splitlines())
            names = [each and each[1] for each in map(_NUMBERED.fullmatch, lines)]
            names = names if any(names) else [each and each[1] for each in map(_NAMED.fullmatch, lines)]
    except (ValueError, TypeError, KeyError, RecursionError, ElementTree.ParseError):
        return None
    return None if None in names else [name for name in dict.fromkeys(texts_in(names)) if name != "DontCare"]
