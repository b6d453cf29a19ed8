"""A part is one shard, one table or one folder. Datasets are made of parts."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from clipft.data.batch import Skip
from clipft.data.sample import ImageFile, Picture, Sample, ShardMember
from clipft.data.storage.index import Index
from clipft.errors import DataError


@dataclass
class FetchEvents:
    """How the reader tells a background fetch that it now waits for the shard, or no longer wants it."""

    needed: threading.Event = field(default_factory=threading.Event)
    cancelled: threading.Event = field(default_factory=threading.Event)


class Part(ABC):
    source: str  # shown to the user, so free of credentials
    identity: str  # a digest of the content, which moving the files does not change
    count: int | None
    notes: Sequence[str] = ()
    staged = False  # its pictures can be read only after `open` has put it in the shard cache
    remote = False  # its keys and captions, too, can be read only after `open`

    @abstractmethod
    def sample(self, row: int) -> Sample: ...

    def open(self, events: FetchEvents) -> "Part":
        """Fetch the part if it is staged. The copy stays in the cache while the result is referred to."""
        return self

    def cached_count(self) -> int | None:
        """The count, if it is known without a download."""
        return self.count

    def picture_digests(self) -> np.ndarray:
        raise DataError(
            f"data.val_fraction cannot split {self.source} without reading all of it first.\n"
            "Name the validation data with data.val instead."
        )


class IndexedPart(Part):
    """Samples listed in an index. Their pictures are files, or byte ranges of the file `shard`."""

    def __init__(self, index: Index, source: str, shard: str | os.PathLike[str] = "") -> None:
        self.index, self.source, self.shard = index, source, shard
        self.identity, self.count = index.digest, index.size
        self.notes = [f"{source}: {note}" for note in index.info.notes]

    def sample(self, row: int) -> Sample:
        key, location, digest, captions, label, problem, extras = self.index.record(row)
        picture: Picture
        if isinstance(location, str):
            picture = ImageFile(location)
        else:
            picture = ShardMember(os.fspath(self.shard), location[0], location[1], digest)
        return Sample(key, self.source, picture, tuple(captions), label, problem, extras or {}, digest)

    def picture_digests(self) -> np.ndarray:
        return self.index.picture_digests()


class Source(NamedTuple):
    """What one location holds."""

    parts: list[Part]
    skipped: Sequence[Skip] = ()  # shards that are missing or damaged
