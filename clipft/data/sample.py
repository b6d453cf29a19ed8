"""A sample is one picture with its captions or label, read on demand. It ends in a batch, or is skipped."""

import contextlib
import io
import math
import os
import re
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, TypeVar

import numpy as np
import xxhash

from clipft.errors import DataError
from clipft.util.hashing import draw
from clipft.util.preprocessing import Crops
from clipft.util.units import MIB, format_bytes

READ_RETRY_SECONDS = (0.05, 0.25, 1.0)
DAMAGED_ZIP = (zipfile.BadZipFile, zlib.error, EOFError)

T = TypeVar("T")
# A sample past one of these limits is skipped, with the reason.
MAX_PIXELS = 200_000_000
MAX_IMAGE_BYTES = 256 * MIB
MAX_TEXT_BYTES = MIB  # a caption file, a JSON member, or one line of a table
MAX_CAPTION_CHARACTERS = 20_000

AUGMENTED_COPY = re.compile(r"([^/\\]+)\.rf\.\w{20}")  # Roboflow's name for each version of one photograph
_PROBE_BYTES = 1024
# Data whose share of bad samples is within the limit fails a check less than once in a million.
_EVIDENCE = math.log(1e6)


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error
    except DAMAGED_ZIP as error:
        raise DataError(f"Cannot read {path}: its archive is damaged. Fetch or write it again.") from error


@contextlib.contextmanager
def caching(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write to the cache in {folder}: {error.strerror or error}.\n"
            "Set cache.dir to a writable folder with free space."
        ) from error


def with_retries(read: Callable[[], T], path: str) -> T:
    """An I/O error does not mean that the sample is bad, so it is retried and then stops the run."""
    try:
        return read()  # nearly every read succeeds, and need not pay for tenacity
    except OSError:
        pass
    try:
        return retry(read, READ_RETRY_SECONDS, lambda error: isinstance(error, OSError))
    except OSError as error:
        raise DataError(
            f"Cannot read {path}: {error.strerror or error}.\n"
            "Put the file back as it was, or mend its permissions or its disk, and run again. To go on "
            "without it, resume with data.allow_changes=true."
        ) from error


def retry(
    attempt: Callable[[], T],
    pauses: Sequence[float],
    is_transient: Callable[[BaseException], bool],
    sleep: Callable[[float], Any] | None = None,
) -> T:
    """Try again after each pause while the error is transient, and then raise the last error."""
    import tenacity  # here, so that data workers start without it

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, (*pauses, 0))),
        sleep=sleep or time.sleep,
        stop=tenacity.stop_after_attempt(len(pauses) + 1),
        reraise=True,
    )(attempt)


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


@dataclass(frozen=True)
class Position:
    """All the state of the data: the epoch, and how many of its samples were read or skipped."""

    epoch: int = 0
    sample: int = 0


@dataclass(frozen=True)
class Skip:
    key: str
    source: str
    reason: str
    name: str = ""  # see `Sample.name`

    @classmethod
    def of(cls, sample: Sample, reason: str) -> "Skip":
        return cls(sample.key, sample.source, reason, sample.name)


@dataclass(frozen=True)
class Batch:
    """One rank's part of a global batch, which may be empty. Parts in rank order make the whole."""

    images: Any  # uint8 [n, height, width, 3]: an array, `LazyImages`, or a tensor that the GPU has decoded
    tokens: np.ndarray  # int64 [n, context length]; none in evaluation
    image_ids: np.ndarray  # int64 [n], equal for images with equal bytes
    keys: list[str]
    skipped: list[Skip]
    epoch: int
    following: Position  # where the next batch starts
    patch_seeds: np.ndarray  # int64 [n], for patch dropout
    samples: list[Sample] = field(default_factory=list)  # none in a made-up batch
    crops: Crops | None = None  # where `images` are canvases


class SkipTally:
    """Skips by the kind of reason, with the first few of each kind."""

    def __init__(self, examples: int = 3) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, list[Skip]] = {}
        self._room = examples

    def add(self, skip: Skip) -> None:
        kind = re.sub(r"\d[\d,.]*", "N", re.split(r"[:;]| at ", skip.reason)[0])
        self.counts[kind] += 1
        if len(examples := self.examples.setdefault(kind, [])) < self._room:
            examples.append(skip)

    def describe(self) -> str:
        firsts = ((count, self.examples[kind][0]) for kind, count in self.counts.most_common(10))
        return "\n".join(f"  {count:,} like {skip.name or skip.key}: {skip.reason}" for count, skip in firsts)


def check_skipped(
    skipped: int, seen: int, size: int | None, max_skipped: float, latest: Sequence[Skip]
) -> None:
    """`seen` counts positions, the skipped ones included, and `size` those of one epoch."""
    if not _exceeded(skipped, seen, size, max_skipped):
        return
    examples = "".join(f"\n  {skip.name or skip.source}: {skip.reason}" for skip in latest[-3:])
    fix = "Mend the data, and resume with data.allow_changes=true"
    if skipped < seen:
        fix += ", or raise data.max_skipped"
    raise DataError(
        f"{skipped:,} of the {seen:,} samples read so far were left out; data.max_skipped is {max_skipped:g}."
        f"{examples}\n{fix}. `clipft inspect` lists the bad samples."
    )


def _exceeded(skipped: int, seen: int, size: int | None, limit: float) -> bool:
    if skipped <= limit * seen:
        return bool(size and skipped >= seen >= size)  # nothing is left to train on
    if limit == 0 or (size and skipped > limit * size * math.ceil(seen / size)):
        return True  # there are more skips than the epochs begun so far may hold in all
    # Otherwise, only if chance cannot explain them in data that is within the limit (Chernoff's bound).
    outcomes = (skipped, limit), (seen - skipped, 1 - limit)
    return sum(count * math.log(count / seen / share) for count, share in outcomes if count) > _EVIDENCE
