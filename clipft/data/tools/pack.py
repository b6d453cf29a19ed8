"""Writes a dataset as shuffled shards that clipft, webdataset and open_clip read."""

import contextlib
import io
import itertools
import json
import os
import shutil
import tarfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from clipft.config.schema import CacheConfig
from clipft.data.batch import Skip
from clipft.data.loading.decode import RecodedImage, recode
from clipft.data.order.dataset import Dataset
from clipft.data.sample import Sample
from clipft.data.skips import SkipTally
from clipft.data.sources.companions import MANIFEST_OPTIONS, PACKED_FIELD, PACKED_VERSION, Options
from clipft.data.sources.manifest import MANIFEST, ManifestEntry, local_manifest, manifest_files
from clipft.data.sources.members import scan_shard
from clipft.data.sources.shards import index_shard, shards_in
from clipft.data.storage.index import IndexCache, IndexInfo, write_index
from clipft.data.tools.scan import scan_pictures
from clipft.errors import ClipftError, DataError
from clipft.reporting import console

SKIPPED = "skipped.jsonl"
_STAGING = ".packing"

_Members = dict[str, bytes]


@dataclass(frozen=True)
class PackOptions:
    shard_size: int
    shard_bytes: int
    max_side: int | None = None
    seed: int = 0
    workers: int = 0
    overwrite: bool = False
    multi_label: bool = False


@dataclass
class PackSummary:
    shards: dict[str, ManifestEntry] = field(default_factory=dict)
    samples: int = 0
    shrunk: int = 0
    converted: int = 0
    skipped: SkipTally = field(default_factory=SkipTally)


def pack(dataset: Dataset, out: Path, options: PackOptions, cache: CacheConfig) -> PackSummary:
    """Shards are moved into `out` only when all are written, so a failed pack leaves no partial set."""
    summary = PackSummary()
    try:
        with _staging(out) as staging:
            replaced = _earlier_shards(out, options.overwrite)
            with contextlib.closing(_samples(dataset, options, summary, staging / SKIPPED)) as samples:
                for number, first in enumerate(samples):
                    name = f"{number:06d}.tar"
                    summary.shards[name] = write_shard(
                        _staged_path(staging, name), itertools.chain([first], samples), options
                    )
            if not summary.samples:
                raise DataError(f"No sample could be packed.\n{summary.skipped.describe()}")
            _publish(staging, out, summary.shards, replaced)
    except OSError as error:
        raise ClipftError(
            f"Cannot write shards to {out}: {error.strerror or error}. Choose another out=."
        ) from error
    indexes = IndexCache(cache)
    for name in summary.shards:
        index_shard(str(out / name), Options(), indexes)
    return summary


def _earlier_shards(out: Path, overwrite: bool) -> list[Path]:
    present = [Path(path) for path in shards_in(str(out)) if os.path.lexists(path)]
    ours = local_manifest(str(out))
    if any(path.name not in ours for path in present) or ((out / MANIFEST).exists() and not ours):
        raise DataError(
            f"{out} holds shards or a {MANIFEST} that `clipft pack` did not write. Choose another out=."
        )
    if present and not overwrite:
        raise DataError(
            f"{out} already holds shards. Choose another out=, or replace them with overwrite=true."
        )
    return present


@contextlib.contextmanager
def _staging(out: Path) -> Iterator[Path]:
    staging = out / _STAGING
    staging.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(staging / "lock", timeout=0):
            try:
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except Timeout:
        raise DataError(f"Another `clipft pack` is writing to {out}. Choose another out=.") from None


def _staged_path(staging: Path, name: str) -> Path:
    return staging / name.replace(".tar", ".part")


def _samples(
    dataset: Dataset, options: PackOptions, summary: PackSummary, log_path: Path
) -> Generator[_Members, None, None]:
    with (
        open(log_path, "w", encoding="utf-8") as log,
        contextlib.closing(dataset.first_epoch(options.seed)) as slots,
        console.progress("Packing", dataset.size) as advance,
    ):

        def leave_out(skip: Skip) -> None:
            summary.skipped.add(skip)
            print(json.dumps(asdict(skip)), file=log)

        for skip in dataset.skipped:
            leave_out(skip)
        for slot, sample, image in scan_pictures(dataset, slots, options.workers, recode, options.max_side):
            advance()
            if isinstance(image, str):
                leave_out(Skip(sample.key, sample.source, image))
                continue
            stored = slot.part.sample(slot.row)
            labels = (sample if dataset.labeller.class_names else stored).labels
            # A list keeps a label whole where `data.multi_label` would split it at a comma.
            label = labels if options.multi_label else next(iter(labels), None)
            annotations = {"captions": stored.captions, "label": label, "negatives": stored.negatives}
            yield _members(summary.samples, image, sample, annotations)
            summary.samples += 1
            summary.shrunk += image.shrunk
            summary.converted += image.converted


def _members(number: int, image: RecodedImage, sample: Sample, annotations: Mapping[str, object]) -> _Members:
    """Named by number, since webdataset cuts a name at its first dot. The .txt is for other tools."""
    document = {PACKED_FIELD: PACKED_VERSION, "key": sample.key} | {k: v for k, v in annotations.items() if v}
    contents = {
        image.extension: image.data,
        "txt": sample.captions[0].encode(),
        "json": json.dumps(document, ensure_ascii=False).encode("utf-8", "backslashreplace"),
    }
    return {f"{number:09d}.{extension}": content for extension, content in contents.items()}


def write_shard(path: Path, samples: Iterable[_Members], options: PackOptions) -> ManifestEntry:
    with open(path, "wb") as file:
        with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar:
            for members in itertools.islice(samples, options.shard_size):
                for name, content in members.items():
                    header = tarfile.TarInfo(name)
                    header.size = len(content)
                    tar.addfile(header, io.BytesIO(content))
                if file.tell() >= options.shard_bytes:
                    break
        file.flush()
        os.fsync(file.fileno())
    info = IndexInfo()
    index = write_index(
        path.with_name("index"), scan_shard(str(path), str(path), MANIFEST_OPTIONS, info), info
    )
    index.path.unlink()
    return ManifestEntry(index.size, path.stat().st_size, index.digest)


def _publish(staging: Path, out: Path, shards: dict[str, ManifestEntry], replaced: Iterable[Path]) -> None:
    """The manifest moves first, so that a set left half moved is refused for its missing shards."""
    for path in replaced:
        path.unlink()
    for name, content in manifest_files(shards).items():
        (staging / name).write_text(json.dumps(content, indent=1) + "\n")
        (staging / name).replace(out / name)
    (staging / SKIPPED).replace(out / SKIPPED)
    for name in shards:
        _staged_path(staging, name).replace(out / name)
