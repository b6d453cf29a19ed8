"""Shards whose pictures are read from a plain copy in the cache."""

import contextlib

from clipft.data.io_errors import reading
from clipft.data.sources.tar import DamagedTar, open_tar
from clipft.data.storage.index import Index
from clipft.data.storage.part import Demand, IndexedPart, Part
from clipft.data.storage.shard_cache import Lease, ShardCache, Writer
from clipft.util.units import MIB


class LeasedPart(IndexedPart):
    def __init__(self, index: Index, source: str, lease: Lease) -> None:
        super().__init__(index, source, lease.path)
        self._lease = lease


class CompressedPart(IndexedPart):
    """A local shard. Its index is made from the compressed stream, so its words need no copy."""

    staged = True

    def __init__(self, index: Index, path: str, cache: ShardCache) -> None:
        super().__init__(index, path)
        self._cache = cache

    def open(self, demand: Demand) -> Part:
        name = ("unpacked", self.index.facts.stamp)
        lease = self._cache.get(name, self.source, demand, lambda writer: unpack(self.source, writer))
        return LeasedPart(self.index, self.source, lease)


def unpack(path: str, writer: Writer) -> None:
    """As far as the stream goes: indexing is what reports damage."""
    with contextlib.suppress(DamagedTar), reading(path), open_tar(path) as file:
        while block := file.read1(MIB):  # type: ignore[attr-defined]
            writer.write(block)
