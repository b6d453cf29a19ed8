"""Detects whether a location is shards, a table or a folder, and opens it."""

import contextlib
import itertools
import os

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.images import is_image_name
from clipft.data.io_errors import reading
from clipft.data.sources import splits
from clipft.data.sources.cells import image_in
from clipft.data.sources.choice import Reading, Role, choose
from clipft.data.sources.demo import DemoPart
from clipft.data.sources.folder import open_folder
from clipft.data.sources.hub import HubFolder
from clipft.data.sources.labels import NamedClasses
from clipft.data.sources.listing import holds_images, walk
from clipft.data.sources.remote import open_remote_shards
from clipft.data.sources.rows import is_table_name, read_rows
from clipft.data.sources.shards import open_shards, shards_under
from clipft.data.sources.table import open_table
from clipft.data.sources.tar import is_shard_name, looks_like_shard
from clipft.data.storage.index import Findings
from clipft.data.storage.part import Part, Source
from clipft.errors import DataError, did_you_mean
from clipft.util.locations import DEMO, expand, is_remote, natural_order, redact

_FEW_IMAGES = 100  # a data set's card may have some
DESCRIPTIONS = {
    "shards": "a set of tar shards",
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
    path = next(filter(os.path.exists, paths), None)
    if path is None:
        raise _missing(paths[0])
    with reading(path):
        return _form_of_path(path, kind)


def open_location(location: str, data: DataConfig, cache: CacheConfig, role: Role) -> Source:
    form = form_of(location, data.kind)
    if form == "demo":
        return Source([DemoPart(held_out=True)], description="generated pictures")
    paths, where = expand(location), redact(location)
    if hub := HubFolder.at(location):
        return _open_hub(hub, data, cache, role, where)
    if form == "shards":
        source = (open_remote_shards if is_remote(location) else open_shards)(paths, data, cache, role)
        source.findings.uses("data.partial_shards", "data.shuffle_shards")
    else:
        source = _open_files(paths, form, data, cache, role, where)
    source.description = f"{where}, {DESCRIPTIONS[form]}"
    _gather_findings(source)
    source.parts = splits.select_rows(source.parts, data, role, where, source.findings)
    if "data.class_names" in source.findings.used_keys and not (data.is_version_1 or is_remote(location)):
        source.parts = _with_class_names(source, paths[0], data)
    return source


def _open_hub(hub: HubFolder, data: DataConfig, cache: CacheConfig, role: Role, where: str) -> Source:
    """Of Parquet files and shards, only those of the chosen subset and split are fetched."""
    names, findings = hub.names, Findings()
    tables = [hub.url + name for name in names if name.endswith(".parquet") and "metadata." not in name]
    if shards := [hub.url + name for name in names if is_shard_name(name)]:
        source = open_remote_shards(shards, data, cache, role)
    elif tables and sum(map(is_image_name, names)) <= _FEW_IMAGES:
        chosen = splits.select_files(_one_subset(tables, role, where, findings), data, role, where, findings)
        root = hub.download(names := [url.removeprefix(hub.url) for url in chosen])
        source = Source([open_table(str(root / name), data, cache) for name in names], findings=findings)
    else:
        return open_location(str(hub.download() / hub.inner), data, cache, role)
    source.description = f"{where}, {DESCRIPTIONS['hub']}"
    _gather_findings(source)
    source.parts = splits.select_rows(source.parts, data, role, where, source.findings)
    return source


def _open_files(
    paths: list[str], form: str, data: DataConfig, cache: CacheConfig, role: Role, where: str
) -> Source:
    if missing := [path for path in paths if not os.path.exists(path)]:
        raise _missing(missing[0])
    findings = Findings()
    if form == "folder":
        paths = splits.select_files(
            [path for path in paths if os.path.isdir(path)], data, role, where, findings
        )
        return Source([open_folder(path, data, cache, role) for path in paths], findings=findings)
    if os.path.isdir(paths[0]):
        paths = _one_subset([file for path in paths for file in _parquet_files(path)], role, where, findings)
    paths = splits.select_files(paths, data, role, where, findings)
    findings.uses("data.shuffle_shards")
    return Source([open_table(path, data, cache) for path in paths], findings=findings)


def _one_subset(files: list[str], role: Role, where: str, findings: Findings) -> list[str]:
    """A data set on the Hub keeps each of its subsets in a folder."""
    subsets: dict[str, list[str]] = {}
    for file in files:
        folder = os.path.dirname(file)
        while splits.kind_of(name := os.path.basename(folder)) or "=" in name:
            folder = os.path.dirname(folder)
        subsets.setdefault(folder, []).append(file)
    readings = [Reading(own, folder, role.naming(folder, "table")) for folder, own in subsets.items()]
    return choose("subset", readings, where, findings) if len(readings) > 1 else files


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
    with contextlib.closing(read_rows(table, DataConfig(), Findings())) as rows:
        cells = (cell for row in itertools.islice(rows, 100) for cell in row.cells.values())
        return any(isinstance(image_in(cell), bytes) for cell in cells)


def _gather_findings(source: Source) -> None:
    noted: dict[str, list[str]] = {}
    for part in source.parts:
        if part.info:
            source.findings.absorb(part.info)
            for note in part.info.notes:
                noted.setdefault(note, []).append(part.source)
    for note, places in noted.items():
        source.findings.note(f"{places[0]}{f' and {len(places) - 1:,} more' * (len(places) > 1)}: {note}")


def _with_class_names(source: Source, path: str, data: DataConfig) -> list[Part]:
    """CLIP_benchmark lists the names beside the folders of its splits."""
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    folders = [folder, *[os.path.dirname(folder)] * bool(splits.kind_of(os.path.basename(folder)))]
    files = [file for each in folders if os.path.isfile(file := os.path.join(each, "classnames.txt"))]
    if data.class_names or not files:
        return source.parts
    readings = [Reading(file, file, {"data.class_names": file}) for file in files]
    return NamedClasses.each(
        source.parts, choose("list of classes", readings, path, source.findings), data.encoding
    )


def _form_of_path(path: str, kind: str) -> str:
    if os.path.isdir(path):
        if shards_under(path) and not (kind == "folder" and holds_images(path)):
            return "shards"
        return "table" if _parquet_files(path) else "folder"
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
