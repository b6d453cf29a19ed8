"""A part is one shard, one table or one folder. Datasets are made of parts."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from clipft.data.batch import Skip
from clipft.data.sample import ImageFile, Picture, Sample, ShardMember
from clipft.data.storage.index import Findings, Index, IndexInfo
from clipft.errors import DataError
from clipft.util.hashing import digest_of


@dataclass
class FetchEvents:
    """How the reader tells a background fetch that it now waits for the shard, or no longer wants it."""

    needed: threading.Event = field(default_factory=threading.Event)
    cancelled: threading.Event = field(default_factory=threading.Event)


class Part(ABC):
    source: str  # shown to the user, so free of credentials
    identity: str  # a digest of the content, which moving the files does not change
    count: int | None
    info: IndexInfo | None = None  # where it has an index of its own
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

    reads_heic = True

    def __init__(self, index: Index, source: str, shard: str | os.PathLike[str] = "") -> None:
        self.index, self.source, self.shard = index, source, shard
        self.identity, self.count, self.info = index.digest, index.size, index.info

    def sample(self, row: int) -> Sample:
        key, location, digest, captions, label, problem, extras = self.index.record(row)
        picture: Picture
        if isinstance(location, str):
            picture = ImageFile(location)
            if not self.reads_heic and location.lower().endswith((".heic", ".heif")):
                problem = problem or "HEIC was not read when this run began"
        else:
            picture = ShardMember(os.fspath(self.shard), location[0], location[1], digest)
        return Sample(key, self.source, picture, tuple(captions), label, problem, extras or {}, digest)

    def picture_digests(self) -> np.ndarray:
        return self.index.picture_digests()


class Selection(Part):
    """Some rows of another part, whose pictures have `digests`."""

    def __init__(self, whole: Part, digests: np.ndarray, rows: np.ndarray) -> None:
        self.whole, self.digests, self.rows = whole, digests, rows
        self.source, self.count, self.staged, self.remote = (
            whole.source,
            len(rows),
            whole.staged,
            whole.remote,
        )
        self.identity = digest_of(whole.identity, xxhash.xxh3_64_hexdigest(rows.astype("<u8").tobytes()))

    def sample(self, row: int) -> Sample:
        return self.whole.sample(int(self.rows[row]))

    def open(self, events: FetchEvents) -> Part:
        if not self.staged:
            return self
        return Selection(self.whole.open(events), self.digests, self.rows)

    def picture_digests(self) -> np.ndarray:
        return self.digests[self.rows]


@dataclass
class Source:
    """What one location holds."""

    parts: list[Part]
    skipped: Sequence[Skip] = ()  # shards that are missing or damaged
    findings: Findings = field(default_factory=Findings)
    description: str = ""
