"""Whether a location is shards, tables or folders, and which of its files are to be read."""

import contextlib
import itertools
import os
from collections.abc import Sequence

from clipft.data import splits
from clipft.data.choice import Context, Reading, choose
from clipft.data.images import is_image_name
from clipft.data.io_errors import reading
from clipft.data.layout import TableFile
from clipft.data.layouts.table_file import is_table_name
from clipft.data.readers.cells import image_in
from clipft.data.readers.hub import HubFolder
from clipft.data.readers.listing import walk
from clipft.data.readers.rows import read_rows
from clipft.data.readers.shards import shards_under
from clipft.data.readers.tar import is_shard_name, looks_like_shard
from clipft.data.storage.index import Findings
from clipft.errors import DataError, did_you_mean
from clipft.util.locations import DEMO, expand, is_remote, natural_order, redact

_FEW_IMAGES = 100  # a data set's card may have some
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
        return "shards"
    paths = expand(location)
    if (path := next(filter(os.path.exists, paths), None)) is None:
        raise _missing(paths[0])
    with reading(path):
        return _form_of_path(path, kind)


def find_files(location: str, context: Context, findings: Findings) -> tuple[str, list[str]]:
    """The form, and the paths of the chosen subset and split. Remote shards are yet to be listed."""
    if hub := HubFolder.at(location):
        return _on_the_hub(hub, location, context, findings)
    form, paths = form_of(location, context.data.kind), expand(location)
    if is_remote(location):
        return "remote", paths
    if form == "shards":
        if any(map(is_shard_name, paths)):  # a glob also matches the files that describe the shards
            paths = [path for path in paths if not path.endswith((".json", ".parquet"))]
        paths = [shard for path in paths for shard in (shards_under(path) if os.path.isdir(path) else [path])]
    elif missing := [path for path in paths if not os.path.exists(path)]:
        raise _missing(missing[0])
    elif form == "folder":
        paths = list(filter(os.path.isdir, paths))
    elif os.path.isdir(paths[0]):
        paths = _one_subset([file for path in paths for file in _parquet_files(path)], location, context)
    return form, splits.select_files(paths, context, location, findings)


def class_list(location: str, paths: Sequence[str]) -> str | None:
    """CLIP_benchmark lists the names of its classes beside the folders of its splits."""
    path = paths[0] if is_remote(location) else expand(location)[0]
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    folders = [folder, os.path.dirname(folder)] if splits.kind_of(os.path.basename(folder)) else [folder]
    files = [file for each in folders if os.path.isfile(file := os.path.join(each, "classnames.txt"))]
    readings = [Reading(file, file, {"data.class_names": file}) for file in files]
    return choose("list of classes", readings, path) if files else None


def _on_the_hub(hub: HubFolder, location: str, context: Context, findings: Findings) -> tuple[str, list[str]]:
    """Of Parquet files and shards, only those of the chosen subset and split are fetched."""
    tables = [hub.url + name for name in hub.names if name.endswith(".parquet") and "metadata." not in name]
    if shards := [hub.url + name for name in hub.names if is_shard_name(name)]:
        return "remote", shards
    if not tables or sum(map(is_image_name, hub.names)) > _FEW_IMAGES:
        return find_files(str(hub.download() / hub.inner), context, findings)
    urls = splits.select_files(_one_subset(tables, location, context), context, location, findings)
    root = hub.download(names := [url.removeprefix(hub.url) for url in urls])
    return "table", [str(root / name) for name in names]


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


def _form_of_path(path: str, kind: str) -> str:
    if os.path.isdir(path):
        if shards_under(path) and not (kind == "folder" and any(listing.images for listing in walk(path))):
            return "shards"
        return "table" if _parquet_files(path) else "folder"
    if not os.path.isfile(path):
        raise DataError(f"{path} is not a regular file. Save its content to a file, and name that.")
    if is_image_name(path):
        raise DataError(f"{path} is one image. Name its folder, with data=folder.")
    is_shard = is_shard_name(path) or (not is_table_name(path) and looks_like_shard(path))
    return "shards" if is_shard else "table"


def _missing(path: str) -> DataError:
    folder, name = os.path.split(path)
    hint = ""
    with contextlib.suppress(OSError):
        hint = did_you_mean(name, os.listdir(folder)[:2000])
    return DataError(f"Nothing is found at {path}.{hint or ' Check the path.'}")
