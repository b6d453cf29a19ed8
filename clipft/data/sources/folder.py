"""Images with `.txt` beside them, class folders, or Hugging Face's `metadata` layout."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.images import is_image_name
from clipft.data.io_errors import reading
from clipft.data.sample import MAX_TEXT_BYTES
from clipft.data.sources.captions import make_record, texts_in
from clipft.data.sources.image_paths import probe_image_file
from clipft.data.sources.rows import is_table_name
from clipft.data.sources.table import index_files, scan_table
from clipft.data.sources.text import decode_text
from clipft.data.storage.index import IndexCache, IndexInfo, Record, file_stamp
from clipft.data.storage.part import IndexedPart, Part
from clipft.errors import DataError
from clipft.util.locations import local_path, natural_order

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_CAPTION_EXTENSIONS = (".txt", ".caption", ".TXT")
_SPLIT_NAMES = frozenset({"train", "training", "val", "valid", "validation", "test", "dev"})
_NOT_CLASSES = _SPLIT_NAMES | {"images", "image", "imgs", "img", "photos", "pictures", "data"}


@dataclass(frozen=True)
class _Listing:
    path: str
    parents: tuple[str, ...]  # the folders that lead here from the root
    files: list[str]

    def images(self) -> Iterator[tuple[str, str | None]]:
        """Each image's name, with the name of its caption file if it has one."""
        files = set(self.files)
        for name in filter(is_image_name, self.files):
            stems = (name, os.path.splitext(name)[0])
            beside = (stem + end for stem in stems for end in _CAPTION_EXTENSIONS if stem + end in files)
            yield name, next(beside, None)


def open_folder(path: str, data: DataConfig, cache: CacheConfig) -> Part:
    return index_files("folder", path, data, cache, _scan, lambda info: _stamp(path, info))


def open_pictures(location: str, cache: CacheConfig) -> Part:
    """One image file, or all those under a folder, with the path as typed for a key."""
    path = local_path(location)

    def scan(_: IndexInfo) -> Iterator[Record]:
        if not os.path.isdir(path):
            digest, problem = probe_image_file(path)
            yield Record(location, path, digest, problem=problem)
            return
        for listing in _walk(path):
            for name in filter(is_image_name, listing.files):
                file = os.path.join(listing.path, name)
                digest, problem = probe_image_file(file)
                yield Record(os.path.join(location, *listing.parents, name), file, digest, problem=problem)

    index = IndexCache(cache).get(("pictures", location, path), lambda info: _stamp(path, info), scan)
    if not index.size:
        raise DataError(f"{path} holds no images. Name an image file or a folder of images.")
    return IndexedPart(index, path)


def holds_images(path: str) -> bool:
    return any(is_image_name(name) for listing in _walk(path) for name in listing.files)


def _scan(root: str, data: DataConfig, info: IndexInfo, stored_images: Path) -> Iterator[Record]:
    layout = _Layout(root)
    layout.refuse_splits()
    if not layout.metadata:
        depth = layout.class_depth()
        for listing in _walk(root):
            label = listing.parents[depth] if depth is not None and len(listing.parents) > depth else None
            for name, beside in listing.images():
                yield _record(listing, name, beside, label, data, info.notes)
        return
    unlisted = layout.images
    for parents, table in layout.metadata.items():
        for record in scan_table(table, data, info, stored_images):
            unlisted -= 1
            yield record._replace(key="/".join((*parents, _stem(record.key))))
    if unlisted > 0:
        info.notes.append(f"{unlisted:,} images are not named in the metadata, and are not used.")


class _Layout:
    """A first pass over the folder, to find out which layout it has."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.images = self.captioned = 0
        self.folders: set[tuple[str, ...]] = set()  # those that hold images
        self.metadata: dict[tuple[str, ...], str] = {}
        self.tables: list[str] = []
        for listing in _walk(root):
            for _, caption_file in listing.images():
                self.images, self.captioned = self.images + 1, self.captioned + bool(caption_file)
                self.folders.add(listing.parents)
            for name in filter(is_table_name, listing.files):
                if name in METADATA_NAMES:
                    self.metadata.setdefault(listing.parents, os.path.join(listing.path, name))
                elif not self.tables:
                    self.tables.append(os.path.join(listing.path, name))
        # Class or split folders begin at the first level where the images' paths differ.
        levels = zip(*self.folders, strict=False)
        self.depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
        self.subfolders = {parents[self.depth] for parents in self.folders if len(parents) > self.depth}

    def refuse_splits(self) -> None:
        splits = sorted(self.subfolders)
        if len(splits) > 1 and {name.lower() for name in splits} <= _SPLIT_NAMES and () not in self.metadata:
            example = os.path.join(self.root, *min(self.folders)[: self.depth], "train")
            raise DataError(
                f"{self.root} holds the splits {', '.join(splits)}. "
                f"Name each one, as in data.train={example} data.val=…."
            )

    def class_depth(self) -> int | None:
        """The depth of the class folders, or None where the images have caption files instead."""
        if len(self.subfolders) > 1 and 2 * self.captioned <= self.images:
            return self.depth
        if self.captioned:
            return None
        only_folder = min(self.folders)[-1] if len(self.folders) == 1 and self.depth else None
        if only_folder and only_folder.lower() not in _NOT_CLASSES and not self.tables:
            return self.depth - 1
        raise _no_captions(self.root, self.images, self.tables)


def _stem(name: str) -> str:
    return os.path.splitext(name)[0] if is_image_name(name) else name


def _record(
    listing: _Listing, name: str, beside: str | None, label: str | None, data: DataConfig, notes: list[str]
) -> Record:
    path = os.path.join(listing.path, name)
    digest, problem = probe_image_file(path)
    captions = []
    if beside and os.path.isfile(caption_path := os.path.join(listing.path, beside)):
        with reading(caption_path), open(caption_path, "rb") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
        if len(text) > MAX_TEXT_BYTES:
            problem = problem or f"its caption file is past the limit of {MAX_TEXT_BYTES:,} bytes"
        else:
            captions = texts_in(decode_text(text, data.encoding, notes))
    key = "/".join((*listing.parents, _stem(name)))
    return make_record(key, path, digest, captions, texts_in(label), problem)


def _no_captions(root: str, images: int, tables: list[str]) -> DataError:
    if tables:
        advice = f"If {tables[0]} has the captions, name that file, with data=table."
    else:
        advice = (
            "Put a .txt file beside each image, sort the images into class folders, or add a metadata.csv."
        )
    found = f"{images:,} images, but no captions" if images else "no images and no shards"
    return DataError(f"{root} holds {found}.\n{advice}")


def _stamp(root: str, info: IndexInfo) -> str:
    """Covers every file, because editing a caption does not change its folder's time stamp."""
    if not os.path.isdir(root):
        return file_stamp([root])
    read = (".txt", ".caption", ".csv", ".jsonl", ".parquet")
    paths = (
        os.path.join(listing.path, name)
        for listing in _walk(root)
        for name in listing.files
        if is_image_name(name) or name.lower().endswith(read)
    )
    return file_stamp(paths) + file_stamp(info.watched)


def _walk(root: str) -> Iterator[_Listing]:
    """The order is the same on every file system. Links are followed, except back to a folder above."""
    pending = [(_Listing(root, (), []), frozenset[str]())]
    while pending:
        listing, above = pending.pop()
        if (real := os.path.realpath(listing.path)) in above:
            continue
        files: list[str] = []
        folders: list[str] = []
        with reading(listing.path), os.scandir(listing.path) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "@eaDir"):
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    (folders if is_folder else files).append(entry.name)
        yield replace(listing, files=sorted(files))
        for name in sorted(folders, key=natural_order, reverse=True):
            pending.append(
                (_Listing(os.path.join(listing.path, name), (*listing.parents, name), []), above | {real})
            )
