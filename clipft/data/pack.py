"""Writes a dataset as shuffled shards that clipft, webdataset and open_clip read."""

import contextlib
import functools
import io
import itertools
import json
import os
import shutil
import tarfile
from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from clipft.config.schema import Config
from clipft.data.sample import Sample, Skip, SkipTally
from clipft.data.sources.entries import Entry
from clipft.data.sources.layout import Fields
from clipft.data.sources.shards.local import (
    MANIFEST,
    MANIFEST_FIELDS,
    SIZES,
    ManifestEntry,
    index_shard,
    local_manifest,
    shards_in,
    write_manifest,
)
from clipft.data.sources.shards.members import scan_shard
from clipft.data.sources.sidecars import packed_document
from clipft.data.sources.storage.index import IndexInfo, write_index
from clipft.data.stream.decode import RecodedImage, recode
from clipft.data.stream.loader import scan_pictures, scan_workers
from clipft.data.stream.order import Dataset
from clipft.errors import ClipftError, DataError
from clipft.reporting import console

SKIPPED = "skipped.jsonl"
_STAGING, _UNFINISHED = ".packing", ".part"

_Members = dict[str, bytes]  # by extension


@dataclass(frozen=True)
class PackOptions:
    shard_size: int
    shard_bytes: int
    max_side: int | None = None
    overwrite: bool = False


@dataclass
class PackSummary:
    shards: dict[str, ManifestEntry] = field(default_factory=dict)
    samples: int = 0
    shrunk: int = 0
    converted: int = 0
    skipped: SkipTally = field(default_factory=SkipTally)


def pack(dataset: Dataset, out: Path, options: PackOptions, config: Config) -> PackSummary:
    """Shards are moved into `out` only when all are written, so a failed pack leaves no partial set."""
    summary = PackSummary()
    try:
        with _staging(out) as staging:
            replaced = _earlier_shards(out, options.overwrite)
            samples = _samples(dataset, options.max_side, config, summary, staging / SKIPPED)
            with contextlib.closing(samples):
                summary.shards = write_shards(staging, samples, options, _UNFINISHED)
            if not summary.samples:
                raise DataError(f"No sample could be packed.\n{summary.skipped.describe()}")
            for path in replaced:
                path.unlink()
            write_manifest(staging, summary.shards)
            # The manifest moves first, so that a set left half moved is refused for its missing shards.
            for name in (MANIFEST, SIZES, SKIPPED, *(shard + _UNFINISHED for shard in summary.shards)):
                (staging / name).replace(out / name.removesuffix(_UNFINISHED))
    except OSError as error:
        raise ClipftError(
            f"Cannot write shards to {out}: {error.strerror or error}. Choose another out=."
        ) from error
    for name in summary.shards:
        index_shard(str(out / name), Fields(), config.cache)
    return summary


def _earlier_shards(out: Path, overwrite: bool) -> list[Path]:
    present = [Path(path) for path in shards_in(str(out)) if os.path.lexists(path)]
    ours = local_manifest(str(out))
    foreign = [path.name for path in present if path.name not in ours]
    foreign += [name for name in (MANIFEST, SIZES, SKIPPED) if os.path.lexists(out / name) and not ours]
    if foreign:
        raise DataError(f"{out} holds {foreign[0]}, which `clipft pack` did not write. Choose another out=.")
    if present and not overwrite:
        raise DataError(
            f"{out} already holds shards. Choose another out=, or replace them with overwrite=true."
        )
    return present


@contextlib.contextmanager
def _staging(out: Path) -> Iterator[Path]:
    try:
        with FileLock((staging := out / _STAGING) / "lock", timeout=0):
            try:
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except Timeout:
        raise DataError(f"Another `clipft pack` is writing to {out}. Choose another out=.") from None


def _samples(
    dataset: Dataset, max_side: int | None, config: Config, summary: PackSummary, log_path: Path
) -> Generator[_Members, None, None]:
    with open(log_path, "w", encoding="utf-8") as log, console.progress("Packing", dataset.size) as advance:

        def leave_out(skip: Skip) -> None:
            summary.skipped.add(skip)
            print(json.dumps(asdict(skip)), file=log)

        for skip in dataset.skipped:
            leave_out(skip)
        work = functools.partial(recode, max_side=max_side, pixel_range=config.model.pixel_range)
        slots, workers = dataset.first_epoch(config.seed), scan_workers(config.data.workers)
        for slot, sample, image in scan_pictures(dataset, slots, workers, work):
            advance()
            if isinstance(image, str):
                leave_out(Skip.of(sample, image))
                continue
            yield _members(image, sample, slot.part.sample(slot.row))
            summary.samples += 1
            summary.shrunk += image.shrunk
            summary.converted += image.converted


def _members(image: RecodedImage, sample: Sample, stored: Sample) -> _Members:
    """`stored` has no template applied. The .txt is for other tools."""
    captions, labels = stored.captions, stored.labels
    entry = Entry(captions=captions, labels=labels, negatives=sample.negatives, group=sample.group or "")
    entry = entry._replace(has_no_class=sample.has_no_class, matching=sample.matching.stored())
    text = json.dumps(packed_document(entry, key=sample.key), ensure_ascii=False)
    caption = {"txt": sample.captions[0].encode()} if sample.captions else {}
    return {image.extension: image.data, **caption, "json": text.encode("utf-8", "backslashreplace")}


def write_shards(
    folder: Path, samples: Iterable[_Members], options: PackOptions, suffix: str = ""
) -> dict[str, ManifestEntry]:
    """Samples are named by number, since webdataset cuts a name at its first dot."""
    shards: dict[str, ManifestEntry] = {}
    for first in (numbered := enumerate(samples)):
        name = f"{len(shards):06d}.tar"
        shards[name] = write_shard(folder / (name + suffix), itertools.chain([first], numbered), options)
    return shards


def write_shard(path: Path, samples: Iterable[tuple[int, _Members]], options: PackOptions) -> ManifestEntry:
    with open(path, "wb") as file:
        with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar:
            for number, members in itertools.islice(samples, options.shard_size):
                for extension, content in members.items():
                    header = tarfile.TarInfo(f"{number:09d}.{extension}")
                    header.size = len(content)
                    tar.addfile(header, io.BytesIO(content))
                if file.tell() >= options.shard_bytes:
                    break
        file.flush()
        os.fsync(file.fileno())
    info = IndexInfo()
    records = scan_shard(str(path), str(path), MANIFEST_FIELDS, info)
    index = write_index(path.with_name("index"), records, info)
    index.path.unlink()
    return ManifestEntry(index.size, path.stat().st_size, index.digest)
