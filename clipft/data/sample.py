"""A sample: one picture with its captions or label. The picture's bytes are read on demand."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, Protocol

import xxhash

from clipft.data.io_errors import with_retries
from clipft.util.units import MIB, format_bytes

# A sample past one of these limits is skipped, with the reason.
MAX_PIXELS = 200_000_000
MAX_IMAGE_BYTES = 256 * MIB
MAX_TEXT_BYTES = MIB  # a caption file, a JSON member, or one line of a table
MAX_CAPTION_CHARACTERS = 20_000

_PROBE_BYTES = 1024


class BadSample(Exception):
    """This sample can never be used; the message is the reason recorded for it."""


class Picture(Protocol):
    def read(self) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Sample:
    key: str
    source: str
    picture: Picture
    captions: tuple[str, ...] = ()
    label: str | None = None
    problem: str | None = None  # why it is skipped, if indexing found a reason
    extras: Mapping[str, Any] = field(default_factory=dict)  # passed on unchanged to `Batch.extras`
    digest: int = 0  # of the picture, where an index holds one; see `probe_digest`

    @property
    def labels(self) -> Sequence[str]:
        return self.extras.get("labels") or ([] if self.label is None else [self.label])

    @property
    def negatives(self) -> Sequence[str]:
        return self.extras.get("negatives", ())


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: str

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

    def read(self) -> bytes:
        return with_retries(self._read, self.path)

    def _read(self) -> bytes:
        if problem := size_problem(self.size):
            raise BadSample(problem)
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            data = file.read(self.size)
        if len(data) != self.size or probe_digest(io.BytesIO(data), 0, self.size) != self.digest:
            raise OSError("it changed after it was indexed")
        return data


def size_problem(size: int) -> str | None:
    if size > MAX_IMAGE_BYTES:
        return f"the image file is {format_bytes(size)}, past the limit of {format_bytes(MAX_IMAGE_BYTES)}"
    return None


def probe_digest(file: IO[bytes], offset: int, size: int) -> int:
    """A hash of a picture's size, start, middle and end, so that indexing need not read all of it."""
    digest = xxhash.xxh3_64(seed=size)
    length = size if size <= 4 * _PROBE_BYTES else _PROBE_BYTES
    for start in (0,) if length == size else (0, size // 2, size - length):
        file.seek(offset + start)
        digest.update(file.read(length))
    return digest.intdigest()
