"""Whether a location is shards, tables or folders, and which of its files are to be read."""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence

from clipft.data.images import is_image_name
from clipft.data.sample import reading
from clipft.data.sources import splits
from clipft.data.sources.cells import image_in
from clipft.data.sources.layout import Context, Reading, TableFile, choose
from clipft.data.sources.paths import is_hidden, walk
from clipft.data.sources.selection import is_named_like_masks
from clipft.data.sources.shards.local import shards_under
from clipft.data.sources.shards.remote import HubFolder
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.index import Findings
from clipft.data.sources.storage.tar import DamagedTar, is_shard_name, looks_like_shard, members, open_tar
from clipft.data.sources.tables.detect import is_table_name
from clipft.data.sources.tables.rows import read_rows
from clipft.errors import DataError, did_you_mean
from clipft.util.locations import DEMO, expand, is_remote, natural_order, redact

_FEW_IMAGES = 100  # a data set's card may have some
_CARD_IMAGES, _FEW_ARCHIVES, _IMAGES_SEARCHED = 3, 3, 2000
DESCRIPTIONS = {
    "shards": "a set of tar shards",
    "remote": "a set of remote tar shards",
    "table": "a table",
    "folder": "a folder of images",
    "hub": "a data set on the Hub",
    "demo": "the demo's held-out set",
}


def form_of(location: str, kind: str) -> str:
    """`kind` decides only for a folder that holds both images and tar files."""
    if location == DEMO:
        return "demo"
    if HubFolder.at(location):
        return "hub"
    if is_remote(location):
        if is_table_name(redact(location)):
            raise DataError(f"{redact(location)} is a remote table. Download it: only shards can be remote.")
        if redact(location).lower().endswith(".zip"):
            raise DataError(f"{redact(location)} is a remote zip file. Download it, and use data=folder.")
        return "shards"
    paths = expand(location)
    if (path := next(filter(archives.exists, paths), None)) is None:
        raise _missing(paths[0])
    with reading(path):
        return _form_of_path(path, kind, len(paths) == 1)


def find_files(location: str, context: Context, findings: Findings) -> tuple[str, list[str]]:
    """The form, and the paths of the chosen subset and split. Remote shards are yet to be listed."""
    if (hub := HubFolder.at(location, is_any=True)) and (own := _tar_archives(hub)):
        return _downloaded(hub, own, location, context, findings)
    if hub := HubFolder.at(location):
        return on_the_hub(hub, location, context, findings)
    form, paths = form_of(location, context.data.kind), expand(location)
    if is_remote(location):
        return "remote", paths
    if context.data.kind == "folder" and location in context.data.train and archives.split(paths[0]):
        form = "table" if form == "table" or _parquet_files(paths[0]) else "folder"
    if form == "shards":
        if any(map(is_shard_name, paths)):  # a glob also matches the files that describe the shards
            paths = [path for path in paths if not path.endswith((".json", ".parquet"))]
        paths = [shard for path in paths for shard in (shards_under(path) if os.path.isdir(path) else [path])]
    elif missing := [path for path in paths if not archives.exists(path)]:
        raise _missing(missing[0])
    elif form == "folder":
        paths = [
            inner
            for path in filter(archives.is_dir, paths)
            for inner in _archives_in(path, context) or [path]
        ]
    elif archives.is_dir(paths[0]):
        paths = _one_subset([file for path in paths for file in _parquet_files(path)], location, context)
    return form, splits.select_files(paths, context, location, findings)


def without_wrapper(path: str) -> str:
    """An archive of a folder holds that folder, and means what it holds."""
    if archives.split(path) != (path, ""):
        return path
    names = [name for name, _ in archives.list_folder(path) if not is_hidden(name)]
    if len(names) != 1 or not archives.is_dir(inner := os.path.join(path, names[0])):
        return path
    is_class = all(is_image_name(name) or is_hidden(name) for name, _ in archives.list_folder(inner))
    return path if is_class or splits.kind_of(names[0]) else inner


def class_list(location: str, paths: Sequence[str]) -> str | None:
    """CLIP_benchmark lists the names of its classes beside the folders of its splits."""
    path = paths[0] if is_remote(location) else expand(location)[0]
    folder = path if archives.is_dir(path) and not is_shard_name(path) else os.path.dirname(path)
    folders = [folder, os.path.dirname(folder)] if splits.kind_of(os.path.basename(folder)) else [folder]
    files = [file for each in folders if archives.is_file(file := os.path.join(each, "classnames.txt"))]
    readings = [Reading(file, file, {"data.class_names": file}) for file in files]
    return choose("list of classes", readings, path) if files else None


def on_the_hub(hub: HubFolder, location: str, context: Context, findings: Findings) -> tuple[str, list[str]]:
    """Of Parquet files and shards, only those of the chosen subset and split are fetched."""
    tables = [hub.url + name for name in hub.names if name.endswith(".parquet") and "metadata." not in name]
    if shards := [hub.url + name for name in hub.names if is_shard_name(name)]:
        return "remote", shards
    if not tables or sum(map(is_image_name, hub.names)) > _FEW_IMAGES:
        return find_files(str(hub.download() / hub.inner), context, findings)
    urls = splits.select_files(_one_subset(tables, location, context), context, location, findings)
    root = hub.download(names := [url.removeprefix(hub.url) for url in urls])
    return "table", [str(root / name) for name in names]


def _tar_archives(hub: HubFolder) -> list[str]:
    """A few tar files that are not numbered like shards. Only their content can tell what they are."""
    names = list(filter(is_shard_name, hub.names))
    is_numbered = any(re.search(r"(?<!\d)(0\d*|\d)\.t[\w.]+$", name) for name in names)
    return [] if is_numbered or len(names) > _FEW_ARCHIVES else names


def _downloaded(
    hub: HubFolder, names: list[str], location: str, context: Context, findings: Findings
) -> tuple[str, list[str]]:
    names = splits.select_files(names, context, location, findings)
    root = hub.download([*names, *filter(is_table_name, hub.names)])
    paths = [str(root / name) for name in names]
    return "folder" if _is_archive(paths[0], "folder") else "shards", paths


def _archives_in(folder: str, context: Context) -> list[str]:
    """Empty unless they, and not a few loose images, are the data."""
    found: list[str] = []
    loose = 0
    is_packed = archives.split(folder)
    for listing in walk(folder):
        if (loose := loose + len(listing.images)) > _CARD_IMAGES:
            return []
        names = (
            each
            for each in listing.files
            if each.lower().endswith(".zip") or (is_packed and is_shard_name(each))
        )
        found += (os.path.join(listing.path, name) for name in names)
    if found and is_packed:
        raise DataError(f"{found[0]} is an archive in an archive. Unpack the outer one, and name its folder.")
    counts = {path: sum(len(listing.images) for listing in walk(path)) for path in found}
    found = [path for path in sorted(counts, key=natural_order) if counts[path] > 2 * loose]
    if (others := [path for path in found if not is_named_like_masks(os.path.basename(path))]) != found:
        key = context.role.key
        readings = [Reading(None, "those that are not named like masks", {key: others})] if others else []
        choose("archives to read", [*readings, Reading(None, "all", {key: found})], folder)
    return found


def _is_archive(path: str, kind: str) -> bool:
    """Whether a tar file holds a folder. In a shard, a picture has a text or a label of its own name."""
    kinds: dict[str, bool] = {}  # whether it is an image, by its name up to the first dot
    folders: set[str] = set()
    images, has_table = 0, False
    with contextlib.suppress(DamagedTar), open_tar(path) as file:
        for member in members(file):
            folder, _, name = member.name.rpartition("/")
            if not is_hidden(name):
                is_image = is_image_name(name)
                if kinds.setdefault(f"{folder}/{name.partition('.')[0]}", is_image) != is_image:
                    return False
                images, has_table = images + is_image, has_table or is_table_name(name)
                folders.update([folder] if is_image else [])
            archives.refuse_expansion(path, member.offset + member.size)
            if images > _IMAGES_SEARCHED and kind != "shards":
                return True
    return bool(images) and (has_table or len(folders) > 1)


def _one_subset(files: list[str], where: str, context: Context) -> list[str]:
    """A data set on the Hub keeps each of its subsets in a folder."""
    subsets: dict[str, list[str]] = {}
    for file in files:
        folder = os.path.dirname(file)
        while splits.kind_of(name := os.path.basename(folder)) or "=" in name:
            folder = os.path.dirname(folder)
        subsets.setdefault(folder, []).append(file)
    readings = [Reading(own, folder, context.role.naming(folder, "table")) for folder, own in subsets.items()]
    return choose("subset", readings, where)


def _parquet_files(folder: str) -> list[str]:
    """Empty unless these, and not the loose images, are the data."""
    files: list[str] = []
    images = 0
    for listing in walk(folder):
        if (images := images + len(listing.images)) > _FEW_IMAGES:
            return []
        tables = (name for name in listing.files if name.endswith(".parquet") and name != "metadata.parquet")
        files += (os.path.join(listing.path, name) for name in tables)
    return sorted(files, key=natural_order) if files and (not images or _holds_pictures(files[0])) else []


def _holds_pictures(table: str) -> bool:
    with contextlib.closing(read_rows(TableFile(table, "parquet"))) as rows:
        cells = (cell for row in itertools.islice(rows, 100) for cell in row.cells.values())
        return any(isinstance(image_in(cell), bytes) for cell in cells)


def _form_of_path(path: str, kind: str, is_alone: bool) -> str:
    if is_shard_name(path) and os.path.isfile(path):
        return "folder" if (is_alone or kind == "folder") and _is_archive(path, kind) else "shards"
    if archives.is_dir(path):
        has_shards = os.path.isdir(path) and shards_under(path)
        if has_shards and not (kind == "folder" and any(listing.images for listing in walk(path))):
            return "shards"
        return "table" if _parquet_files(path) else "folder"
    if not archives.is_file(path):
        raise DataError(f"{path} is not a regular file. Save its content to a file, and name that.")
    if is_image_name(path):
        raise DataError(f"{path} is one image. Name its folder, with data=folder.")
    if path.lower().endswith((".yaml", ".yml")):
        raise DataError(f"{path} only describes data. Name the folder of its pictures, with data=folder.")
    is_shard = not is_table_name(path) and os.path.isfile(path) and looks_like_shard(path)
    return "shards" if is_shard else "table"


def _missing(path: str) -> DataError:
    folder, name = os.path.split(path)
    hint = ""
    with contextlib.suppress(OSError):
        hint = did_you_mean(name, os.listdir(folder)[:2000])
    return DataError(f"Nothing is found at {path}.{hint or ' Check the path.'}")
