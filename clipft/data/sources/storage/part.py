"""A part is one shard, one table or one folder. Datasets are made of parts."""

import functools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from clipft.data.batch import Skip
from clipft.data.sample import Picture, Sample, ShardMember, item_hashes
from clipft.data.sources.storage import archives
from clipft.data.sources.storage.index import Findings, Index, IndexInfo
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
    packed_as: str | None = None  # the digest that a manifest gives it, on disk and behind a URL alike
    was_staged: bool | None = None  # when the run began, which decided how many parts shuffle together
    has_several_labels = False  # for some picture, as far as is known without a download
    has_matching = False  # likewise

    @abstractmethod
    def sample(self, row: int) -> Sample: ...

    def open(self, events: FetchEvents) -> "Part":
        """Fetch the part if it is staged. The copy stays in the cache while the result is referred to."""
        return self

    def open_now(self) -> "Part":
        events = FetchEvents()
        events.needed.set()
        return self.open(events)

    def cached_count(self) -> int | None:
        """The count, if it is known without a download."""
        return self.count

    @functools.cached_property
    def items(self) -> np.ndarray:
        return item_hashes(map(self.sample, range(self.count or 0)))

    def picture_digests(self) -> np.ndarray:
        raise DataError(
            f"data.val_fraction cannot split {self.source} without reading all of it first.\n"
            "Name the validation data with data.val instead."
        )


class IndexedPart(Part):
    """Samples listed in an index. Their pictures are files, or byte ranges of the file `shard`."""

    def __init__(self, index: Index, source: str, shard: str | os.PathLike[str] = "") -> None:
        self.index, self.source, self.shard = index, source, shard
        self.identity, self.count, self.info = index.digest, index.size, index.info
        self.has_several_labels = bool(index.info.counts["several labels"])
        self.has_matching = bool(index.info.counts["matching"])

    def sample(self, row: int) -> Sample:
        key, location, digest, captions, label, problem, extras = self.index.record(row)
        picture: Picture
        if isinstance(location, str):
            picture = archives.picture_at(location)
        else:
            offset, size, *name = location
            picture = ShardMember(os.fspath(self.shard), offset, size, digest, *name)
        return Sample(key, self.source, picture, tuple(captions), label, problem, extras or {}, digest)

    def picture_digests(self) -> np.ndarray:
        return self.index.picture_digests()


class Derived(Part):
    """The samples of another part, each put through `change`."""

    def __init__(
        self, whole: Part, change: Callable[[Sample], Sample] = lambda sample: sample, identity: str = ""
    ) -> None:
        self.whole, self.change = whole, change
        self.source, self.identity, self.count = whole.source, identity or whole.identity, whole.count
        self.staged, self.remote, self.was_staged = whole.staged, whole.remote, whole.was_staged
        self.has_several_labels, self.has_matching = whole.has_several_labels, whole.has_matching

    def sample(self, row: int) -> Sample:
        return self.change(self.whole.sample(row))

    def open(self, events: FetchEvents) -> Part:
        return Derived(self.whole.open(events), self.change) if self.staged else self

    def cached_count(self) -> int | None:
        return self.whole.cached_count() if self.count is None else self.count

    def picture_digests(self) -> np.ndarray:
        return self.whole.picture_digests()


class Selection(Derived):
    """Some rows of another part, whose pictures have `digests`."""

    def __init__(self, whole: Part, digests: np.ndarray, rows: np.ndarray) -> None:
        super().__init__(whole)
        self.digests, self.rows, self.count = digests, rows, len(rows)
        self.identity = digest_of(whole.identity, xxhash.xxh3_64_hexdigest(rows.astype("<u8").tobytes()))

    def sample(self, row: int) -> Sample:
        return self.whole.sample(int(self.rows[row]))

    def open(self, events: FetchEvents) -> Part:
        return Selection(self.whole.open(events), self.digests, self.rows) if self.staged else self

    def picture_digests(self) -> np.ndarray:
        return self.digests[self.rows]


@dataclass
class Source:
    """What one location holds."""

    parts: list[Part]
    skipped: Sequence[Skip] = ()  # shards that are missing or damaged
    findings: Findings = field(default_factory=Findings)
    description: str = ""
    classes: Sequence[str] = ()
    corrections: Sequence[Mapping[str, str]] = ()  # those of all the run's data, as rows with digests
