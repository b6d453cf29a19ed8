"""A sample: one picture with its captions or label. The picture's bytes are read on demand."""

import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
import xxhash

from clipft.data.io_errors import with_retries
from clipft.util.hashing import draw
from clipft.util.units import MIB, format_bytes

# A sample past one of these limits is skipped, with the reason.
MAX_PIXELS = 200_000_000
MAX_IMAGE_BYTES = 256 * MIB
MAX_TEXT_BYTES = MIB  # a caption file, a JSON member, or one line of a table
MAX_CAPTION_CHARACTERS = 20_000

AUGMENTED_COPY = re.compile(r"([^/\\]+)\.rf\.\w{20}")  # Roboflow's name for each version of one photograph
_PROBE_BYTES = 1024


class BadSample(Exception):
    """This sample can never be used; the message is the reason recorded for it."""


class Picture(Protocol):
    def read(self) -> bytes: ...


class Matching(NamedTuple):
    """How a picture relates to other pictures. It is stored as the mapping of what is not empty."""

    item: str = ""  # pictures of one item match
    is_query: bool = False  # the first of a pair
    is_match: bool = False  # the second
    wrong: Sequence[str] = ()  # the aliases of the pictures that must not match it
    alias: str = ""  # if it is such a picture

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}


@dataclass(frozen=True, slots=True)
class Sample:
    key: str
    source: str
    picture: Picture
    captions: tuple[str, ...] = ()
    label: str | None = None
    problem: str | None = None  # why it is skipped, if indexing found a reason
    extras: Mapping[str, Any] = field(default_factory=dict)  # see the properties
    digest: int = 0  # of the picture, where an index holds one; see `picture_digest`

    @property
    def name(self) -> str:
        """What the user knows the picture by: its path, its address, or its place in a shard or a table."""
        if self.key.lower().startswith(("http://", "https://")):
            return self.key
        return getattr(self.picture, "name", "") or f"{self.source}/{self.key}"

    @property
    def labels(self) -> Sequence[str]:
        return self.extras.get("labels") or ([] if self.label is None else [self.label])

    @property
    def has_no_class(self) -> bool:
        """Whether it is known to show none of the classes, and does not just lack a label."""
        return self.label is None and "no_class" in self.extras

    @property
    def negatives(self) -> Sequence[str]:
        return self.extras.get("negatives", ())

    @property
    def matching(self) -> Matching:
        return Matching(**self.extras.get("matching", {}))

    @property
    def image_id(self) -> int:
        """As `decode.image_id` gives it, without reading the picture."""
        return self.digest >> 1

    @property
    def group(self) -> str | None:
        original = AUGMENTED_COPY.search(self.key) if ".rf." in self.key else None
        return self.extras.get("group", original and original[1].casefold())


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: str

    @property
    def name(self) -> str:
        return self.path

    def read(self) -> bytes:
        return with_retries(self._read, self.path)

    def _read(self) -> bytes:
        with open(self.path, "rb", buffering=0) as file:
            if problem := size_problem(os.fstat(file.fileno()).st_size):
                raise BadSample(problem)
            return file.readall()


@dataclass(frozen=True, slots=True)
class ShardMember:
    path: str
    offset: int
    size: int
    digest: int
    name: str = ""

    def read(self) -> bytes:
        return with_retries(self._read, self.path)

    def _read(self) -> bytes:
        if problem := size_problem(self.size):
            raise BadSample(problem)
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            data = file.read(self.size)
        digests = (picture_digest(io.BytesIO(data), 0, self.size, is_probe) for is_probe in (False, True))
        if len(data) != self.size or self.digest not in digests:
            raise OSError("it changed after it was indexed")
        return data


def item_hashes(samples: Iterable[Sample]) -> np.ndarray:
    """0 for a sample with no item."""
    names = (sample.matching.item if sample.extras else "" for sample in samples)
    return np.fromiter((draw(name) if name else 0 for name in names), np.uint64)


def size_problem(size: int) -> str | None:
    if size > MAX_IMAGE_BYTES:
        return f"the image file is {format_bytes(size)}, past the limit of {format_bytes(MAX_IMAGE_BYTES)}"
    return None


def picture_digest(file: IO[bytes], offset: int, size: int, is_probe: bool) -> int:
    """A hash of a picture's bytes. A probe, which manifests hold, covers its start, middle and end."""
    digest = xxhash.xxh3_64(seed=size)
    spans = [(start, min(MIB, size - start)) for start in range(0, min(size, MAX_IMAGE_BYTES), MIB)]
    if (is_probe and size > 4 * _PROBE_BYTES) or size > MAX_IMAGE_BYTES:
        spans = [(start, _PROBE_BYTES) for start in (0, size // 2, size - _PROBE_BYTES)]
    for start, length in spans:
        file.seek(offset + start)
        digest.update(file.read(length))
    return digest.intdigest()
