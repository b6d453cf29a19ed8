"""One picture with its words, and how a worker gets at the picture's bytes."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any, Protocol

import xxhash

from clipft.data.io_errors import with_retries
from clipft.data.limits import MAX_IMAGE_BYTES
from clipft.util.units import format_bytes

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
    problem: str | None = None  # why it is skipped, where indexing already knew
    extras: Mapping[str, Any] = field(default_factory=dict)  # reach the encoder untouched, in its chunk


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
    """Tell pictures apart by their size, start, middle and end, so that indexing need not read them."""
    digest = xxhash.xxh3_64(seed=size)
    length = size if size <= 4 * _PROBE_BYTES else _PROBE_BYTES
    for start in (0,) if length == size else (0, size // 2, size - length):
        file.seek(offset + start)
        digest.update(file.read(length))
    return digest.intdigest()
