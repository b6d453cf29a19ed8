"""Detects whether a location is shards, a table or a folder, and opens it."""

import os

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.images import is_image_name
from clipft.data.io_errors import reading
from clipft.data.sources.demo import DemoPart
from clipft.data.sources.folder import holds_images, open_folder
from clipft.data.sources.remote import open_remote_shards
from clipft.data.sources.rows import is_table_name
from clipft.data.sources.shards import open_shards, shards_in
from clipft.data.sources.table import open_table
from clipft.data.sources.tar import is_shard_name, looks_like_shard
from clipft.data.storage.part import Source
from clipft.errors import DataError, did_you_mean
from clipft.util.locations import DEMO, expand, is_remote, redact

DESCRIPTIONS = {
    "shards": "a set of tar shards",
    "table": "a table",
    "folder": "a folder of images",
    "demo": "the demo's held-out set",
}


def form_of(location: str, kind: str) -> str:
    """`kind` decides only for a folder that holds both images and tar files."""
    if location == DEMO:
        return "demo"
    if is_remote(location):
        if is_table_name(redact(location)):
            raise DataError(f"{redact(location)} is a remote table. Download it: only shards can be remote.")
        return "shards"
    paths = expand(location)
    path = next(filter(os.path.exists, paths), None)
    if path is None:
        raise _missing(paths[0])
    with reading(path):
        return _form_of_path(path, kind)


def open_location(location: str, data: DataConfig, cache: CacheConfig) -> Source:
    form = form_of(location, data.kind)
    if form == "demo":
        return Source([DemoPart(held_out=True)])
    paths = expand(location)
    if form == "shards":
        return (open_remote_shards if is_remote(location) else open_shards)(paths, data, cache)
    if missing := [path for path in paths if not os.path.exists(path)]:
        raise _missing(missing[0])
    if form == "folder" and len(paths) > 1:
        paths = list(filter(os.path.isdir, paths))
    open_one = open_table if form == "table" else open_folder
    return Source([open_one(path, data, cache) for path in paths])


def _form_of_path(path: str, kind: str) -> str:
    if os.path.isdir(path):
        return "shards" if shards_in(path) and not (kind == "folder" and holds_images(path)) else "folder"
    if not os.path.isfile(path):
        raise DataError(f"{path} is not a regular file. Save its content to a file, and name that.")
    if is_image_name(path):
        raise DataError(f"{path} is one image. Name its folder, with data=folder.")
    return (
        "shards" if is_shard_name(path) or (not is_table_name(path) and looks_like_shard(path)) else "table"
    )


def _missing(path: str) -> DataError:
    folder, name = os.path.split(path)
    try:
        hint = did_you_mean(name, os.listdir(folder)[:2000])
    except OSError:
        hint = ""
    return DataError(f"Nothing is found at {path}.{hint or ' Check the path.'}")
