"""Keep the validation pictures apart from those that a model trains on, their copies and their groups."""

import contextlib
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.io_errors import caching
from clipft.data.order.dataset import Collection, Dataset
from clipft.data.order.split import Sources, split_by_cluster, split_by_digest
from clipft.data.readers.labels import Labeller
from clipft.data.storage.part import Part, Selection
from clipft.data.survey import ROW, clusters, survey
from clipft.errors import AmbiguousData, DataError
from clipft.util.files import atomically
from clipft.util.hashing import digest_of
from clipft.util.host import cache_root

FORMAT = 1
PICTURES = "pictures.npz"
TRAINED, SCORED, SHARED = range(3)  # a shared picture is a validation picture that cannot be scored
_MOST_REMOTE_SAMPLES, _MOST_UNCOUNTED_SHARDS = 200_000, 32


@dataclass(frozen=True)
class History:
    """What is known of the run that a model comes from."""

    pictures: Path | None = None  # its `pictures.npz`
    keeps_split: bool = True  # unlike a new run that starts from its weights
    is_by_digest: bool = False  # how a run with no `pictures.npz` held pictures out


@dataclass(frozen=True)
class Validation:
    scored: Dataset | None = None
    shared: Dataset | None = None  # what is left out, because its copy or its group is trained on
    shared_pictures: int = 0
    clusters: Mapping[int, int] = field(default_factory=dict)  # by digest; equal for copies, and in a group
    fingerprint: str = ""  # of `scored` and `shared` together
    pictures: Path | None = None  # the record of both sides, for the run to keep


class _Surveyed(NamedTuple):
    rows: np.ndarray
    counts: list[int]
    clusters: np.ndarray
    was_trained: np.ndarray  # in the history, itself or another of its cluster
    was_held_out: np.ndarray


def hold_out(
    sources: Sources, data: DataConfig, cache: CacheConfig, seed: int, history: History | None
) -> tuple[Sources, Validation]:
    """The training parts and the validation data, for `data.val_fraction`."""
    parts, fraction = [part for own in sources for part in own], data.val_fraction or 0.0
    history = history or History()

    def choose(found: _Surveyed) -> np.ndarray:
        rows, own = found.rows, found.clusters
        if history.is_by_digest:
            return split_by_digest(sources, fraction, seed)
        if history.keeps_split and found.was_held_out.any():
            return found.was_held_out
        if len(np.unique(own[rows["digest"] > 0])) < 2:
            raise DataError(
                "data.val_fraction needs two pictures that are neither copies nor of one group. "
                "Add pictures, or set data.val_fraction=0."
            )
        untrained = np.where(found.was_trained, -1, own)
        has_choice = (untrained[rows["digest"] > 0] >= 0).any()
        return split_by_cluster(rows, untrained if has_choice else own, fraction, seed)

    path = _record(parts, (fraction, seed), choose, data, cache, history)
    selections = iter(_select(parts, path, TRAINED))
    training = [[next(selections) for _ in own] for own in sources]
    return training, _validation(parts, path, _collect(_select(parts, path, SCORED, SHARED), data), data)


def without_copies(
    val: Dataset | None, train: Sequence[Part], data: DataConfig, cache: CacheConfig, history: History | None
) -> Validation:
    """For validation data of its own."""
    if not val:
        return Validation()
    checked = [part for part in train if data.find_copies is not False or not part.remote]
    if data.kind == "demo":
        if not data.val:
            return Validation(val, fingerprint=val.fingerprint)
        checked = []
    parts = [*val.parts, *checked]

    def choose(found: _Surveyed) -> np.ndarray:
        return np.arange(len(found.rows)) < sum(found.counts[: len(val.parts)])

    path = _record(parts, len(val.parts), choose, data, cache, history or History())
    return _validation(val.parts, path, val, data)


def record_training(train: Sequence[Part], data: DataConfig, cache: CacheConfig) -> Path:
    """The `pictures.npz` of a run that had no validation data."""
    return _record(train, 0, lambda found: np.zeros(len(found.rows), bool), data, cache, History())


def _record(
    parts: Sequence[Part],
    settings: object,
    choose: Callable[[_Surveyed], np.ndarray],
    data: DataConfig,
    cache: CacheConfig,
    history: History,
) -> Path:
    """A file with the side of every sample. `choose` says which are for validation."""
    identity = digest_of([part.identity for part in parts], settings)
    earlier_name = None
    if history.pictures:
        with _reading(history.pictures) as stored:
            if stored["identity"] == identity:
                return history.pictures
            earlier_name = str(stored["name"])
    # A remote shard can change without a sign, so its record is not used by other runs.
    is_remote = any(part.remote for part in parts)
    name = (
        uuid.uuid4().hex
        if is_remote
        else digest_of(identity, earlier_name, history.keeps_split, history.is_by_digest, data.find_copies)
    )
    path = cache_root(cache.dir) / "signatures" / f"{name}.npz"
    if path.exists():
        return path

    _refuse_long_download(parts, data)
    rows, counts = survey(parts, data, cache)
    count, (earlier, earlier_sides) = len(rows), _earlier(history)
    rows = np.concatenate([rows, earlier]) if len(earlier) else rows
    roots, was_trained = clusters(rows), earlier_sides == TRAINED
    own, before = roots[:count], roots[count:]
    held = np.isin(own, before[~was_trained]) & ~np.isin(
        rows["digest"][:count], earlier["digest"][was_trained]
    )
    is_val = choose(_Surveyed(rows[:count], counts, own, np.isin(own, before[was_trained]), held))
    sides = np.concatenate([np.where(is_val, SCORED, TRAINED), earlier_sides]).astype(np.uint8)
    sides[(sides == SCORED) & np.isin(roots, roots[sides == TRAINED])] = SHARED
    # Of the earlier pictures, only those that the model has trained on and that are gone need a row.
    kept = np.append(
        np.ones(count, bool), was_trained & ~np.isin(earlier["digest"], rows["digest"][:count][~is_val])
    )
    if not kept.all():
        rows, sides, roots = rows[kept], sides[kept], roots[kept]
    columns: dict[str, Any] = {"rows": rows, "digests": rows["digest"], "sides": sides, "clusters": roots}
    with caching(path.parent), atomically(path, contested=True) as temporary, temporary.open("wb") as file:
        np.savez(file, format=FORMAT, identity=identity, name=name, counts=counts, **columns)
    return path


def _earlier(history: History) -> tuple[np.ndarray, np.ndarray]:
    if not history.pictures:
        return np.zeros(0, ROW), np.zeros(0, np.uint8)
    with _reading(history.pictures) as stored:
        return stored["rows"], stored["sides"]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with np.load(path) as stored:
            if stored["format"] > FORMAT:
                raise DataError(f"{path} is from a newer clipft. Upgrade clipft to open it.")
            yield stored
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        raise DataError(f"{path} is damaged. Copy it again, or delete it.") from None


def _select(parts: Sequence[Part], path: Path, *wanted: int) -> list[Part]:
    with _reading(path) as stored:
        ends = stored["counts"][: len(parts)].cumsum()
        columns = np.split(stored["digests"], ends), np.split(stored["sides"], ends)
    return [
        Selection(part, digests, np.flatnonzero(np.isin(sides, wanted)))
        for part, digests, sides in zip(parts, *columns, strict=False)
    ]


def _validation(parts: Sequence[Part], path: Path, whole: Dataset, data: DataConfig) -> Validation:
    with _reading(path) as stored:
        digests, sides, roots = stored["digests"], stored["sides"], stored["clusters"]
    by_digest = dict(zip(digests[sides == SCORED].tolist(), roots[sides == SCORED].tolist(), strict=True))
    if not (count := len(np.unique(digests[sides == SHARED]))):
        return Validation(whole, None, 0, by_digest, whole.fingerprint, path)
    scored, shared = (_collect(_select(parts, path, side), data, whole.labeller) for side in (SCORED, SHARED))
    scored.notes, scored.skipped, scored.sources_read = whole.notes, whole.skipped, whole.sources_read
    has_pictures = bool(by_digest.keys() - {0})
    return Validation(scored if has_pictures else None, shared, count, by_digest, whole.fingerprint, path)


def _collect(parts: Sequence[Part], data: DataConfig, labeller: Labeller | None = None) -> Dataset:
    return Collection(parts, labeller or Labeller.from_config(data), data.shuffle_shards)


def _refuse_long_download(parts: Sequence[Part], data: DataConfig) -> None:
    counts = [part.count for part in parts if part.remote]
    is_long = counts.count(None) > _MOST_UNCOUNTED_SHARDS or sum(filter(None, counts)) > _MOST_REMOTE_SAMPLES
    if is_long and data.find_copies is None:
        raise AmbiguousData(
            f"To keep copies of the training pictures out of the scores, all {len(counts):,} remote shards "
            "must be read first.",
            [
                ("reading them now", ["data.find_copies=true"]),
                ("data in which you know that no validation picture has a copy", ["data.find_copies=false"]),
            ],
        )
