"""The unit that the sample order works on: one shard, one table or one folder."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from clipft.data.sample import ImageFile, Picture, Sample, ShardMember
from clipft.data.storage.index import Index
from clipft.errors import DataError
from clipft.util.hashing import digest_of


@dataclass
class Demand:
    """How the reader tells a fetch that is running ahead of it that it now waits, or has left."""

    needed: threading.Event = field(default_factory=threading.Event)
    cancelled: threading.Event = field(default_factory=threading.Event)


class Part(ABC):
    source: str  # shown to the user, so free of credentials
    identity: str  # changes with the content, and not with the place
    count: int | None
    notes: Sequence[str] = ()
    staged = False  # its pictures can be read only after `open` has put it in the shard cache
    remote = False  # and so can everything else about it

    @abstractmethod
    def sample(self, row: int) -> Sample: ...

    def open(self, demand: Demand) -> "Part":
        """The part with a known count and readable pictures, for as long as the result is referred to."""
        return self

    def recall_count(self) -> int | None:
        """The count, where it can be had without a download."""
        return self.count

    def picture_digests(self) -> np.ndarray:
        raise DataError(
            f"data.val_fraction cannot split {self.source} without reading all of it first.\n"
            "Name the validation data with data.val instead."
        )


class IndexedPart(Part):
    """Image files, or stretches of the one file `shard`."""

    def __init__(self, index: Index, source: str, shard: str = "") -> None:
        self.index, self.source, self.shard = index, source, shard
        self.identity, self.count = index.digest, index.size
        self.notes = [f"{source}: {note}" for note in index.facts.notes]

    def sample(self, row: int) -> Sample:
        key, where, digest, captions, label, problem = self.index.record(row)
        picture: Picture = (
            ImageFile(where)
            if isinstance(where, str)
            else ShardMember(self.shard, where[0], where[1], digest)
        )
        return Sample(key, self.source, picture, tuple(captions), label, problem)

    def picture_digests(self) -> np.ndarray:
        return self.index.picture_digests()


class Selection(Part):
    """Some rows of another part."""

    def __init__(self, whole: Part, rows: np.ndarray) -> None:
        self.whole, self.rows = whole, rows
        self.source, self.count, self.staged = whole.source, len(rows), whole.staged
        self.identity = digest_of(whole.identity, xxhash.xxh3_64_hexdigest(rows.astype("<u8").tobytes()))

    def sample(self, row: int) -> Sample:
        return self.whole.sample(int(self.rows[row]))

    def open(self, demand: Demand) -> Part:
        return Selection(self.whole.open(demand), self.rows) if self.staged else self
