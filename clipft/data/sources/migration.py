"""How the first release read data, for the runs that it began.

It knew no splits, and of a folder's tables only Hugging Face's metadata. It told pictures apart by a probe of
their bytes, on which its fingerprints and its `data.val_fraction` rest.
"""

import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from clipft.config.schema import CacheConfig
from clipft.data.io_errors import reading
from clipft.data.sample import AUGMENTED_COPY, ImageFile, Sample, picture_digest
from clipft.data.sources.choice import Context
from clipft.data.sources.folders.detect import Survey, classes_of
from clipft.data.sources.folders.folder_tables import is_metadata
from clipft.data.sources.layout import Fields, FolderLayout, Layout
from clipft.data.sources.paths import digest_of_file
from clipft.data.sources.shards.remote import RemotePart
from clipft.data.sources.storage.index import IndexCache, IndexInfo, Record
from clipft.data.sources.storage.part import Derived, IndexedPart, Part
from clipft.data.sources.storage.tar import open_tar
from clipft.data.sources.tables.detect import detect_table
from clipft.util.hashing import digest_of

_SUFFIXES = ("txt", "caption")


def first_layout(path: str, context: Context) -> Layout:
    if not os.path.isdir(path):
        return detect_table(path, context)
    survey, fields = Survey(path), Fields(encoding=context.data.encoding, multi_label=False)
    firsts = {os.path.dirname(table): table for table in reversed(survey.tables) if is_metadata(table)}
    if tables := [detect_table(table, context) for table in reversed(firsts.values())]:
        return FolderLayout(path, fields, tuple(tables))
    classes, captioned = classes_of(survey.folders, {}), survey.count_beside(_SUFFIXES)
    is_labelled = not captioned or (len(set(classes.values())) > 1 and 2 * captioned <= survey.images)
    labels = classes if is_labelled else {}
    return FolderLayout(path, fields, suffixes=_SUFFIXES, reads_one_file=True, labels=labels)


def as_first_read(part: Part, cache: CacheConfig) -> Part:
    if isinstance(part, IndexedPart):
        return _Probed(part, cache)
    if isinstance(part, RemotePart) and part.identity != part.packed_as:
        keys = part.fields.image, part.fields.captions, part.fields.label, part.fields.encoding
        part.identity = digest_of(part.name, part.entry, keys)
    return part


def without_named_groups(part: Part) -> Part:
    """For a run of any earlier release, whose split did not take Roboflow's names for groups."""
    if part.remote or not (part.count and AUGMENTED_COPY.search(part.sample(0).key)):
        return part
    return Derived(part, lambda sample: replace(sample, extras={"group": None, **sample.extras}))


class _Probed(Derived):
    """Its samples keep their whole digests, which caches rely on."""

    def __init__(self, part: IndexedPart, cache: CacheConfig) -> None:
        super().__init__(part, _without_heic)

        def scan(_: IndexInfo) -> Iterator[Record]:
            holder = os.fspath(part.shard) or part.source
            with reading(holder), open_tar(holder if os.path.isfile(holder) else os.devnull) as file:
                for record in map(part.index.record, range(part.index.size)):
                    if isinstance(record.location, list) and record.digest:
                        offset, size = record.location[:2]
                        yield record._replace(digest=picture_digest(file, offset, size, is_probe=True))
                    elif isinstance(record.location, str) and os.path.isfile(record.location):
                        yield record._replace(digest=digest_of_file(record.location, is_probe=True)[0])
                    else:
                        yield record

        self._index = IndexCache(cache).get(("probes", part.identity), lambda _: "", scan)
        self.identity, self.info = self._index.digest, part.info

    def picture_digests(self) -> np.ndarray:
        return self._index.picture_digests()


def _without_heic(sample: Sample) -> Sample:
    is_heic = isinstance(file := sample.picture, ImageFile) and file.path.lower().endswith((".heic", ".heif"))
    return replace(sample, problem="HEIC was not read when this run began") if is_heic else sample
