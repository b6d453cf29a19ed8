"""Keep the validation pictures apart from those that a model trains on, their copies and their groups."""

import contextlib
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.io_errors import caching
from clipft.data.order.dataset import Collection, Dataset
from clipft.data.order.split import STRETCH, Sources, split_by_cluster, split_by_digest
from clipft.data.readers.labels import Labeller
from clipft.data.storage.part import Part, Selection
from clipft.data.survey import ROW, clusters, survey
from clipft.errors import AmbiguousData, DataError
from clipft.reporting import console
from clipft.util.files import atomically
from clipft.util.hashing import digest_of
from clipft.util.host import cache_root

FORMAT = 1
PICTURES = "pictures.npz"
_RULES = 2  # raise it when the same pictures get other sides, so that a cached split is not used
TRAINED, SCORED, SHARED, UNUSED = range(4)  # a shared picture is a validation picture that cannot be scored
_MOST_REMOTE_SAMPLES, _MOST_UNCOUNTED_SHARDS = 200_000, 32
_RECORDS_CACHED = 20


class TooAlike(DataError):
    pass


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
        if history.is_by_digest:
            is_held_out = split_by_digest(sources, fraction, seed)
        elif history.keeps_split and found.was_held_out.any():
            is_held_out = found.was_held_out
        else:
            is_held_out = _new_split(found, fraction, seed)
        return np.where(is_held_out, SCORED, TRAINED)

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
        return np.where(np.arange(len(found.rows)) < sum(found.counts[: len(val.parts)]), SCORED, TRAINED)

    path = _record(parts, len(val.parts), choose, data, cache, history or History())
    return _validation(val.parts, path, val, data)


def list_training(train: Sequence[Part], cache: CacheConfig, earlier: Path | None) -> Path:
    """The record of a run with no validation data. It has only digests, so that nothing is decoded for it."""
    rows, sides = _earlier(earlier)
    digests = np.concatenate([np.zeros(0, np.uint64), *(p.picture_digests() for p in train if not p.remote)])
    sides[np.isin(rows["digest"], digests)] = TRAINED
    name = digest_of([part.identity for part in train], _field(earlier, "name"))
    is_surveyed = rows["is_decoded"] | (sides != TRAINED)
    listed = np.setdiff1d(
        np.append(digests, rows["digest"]), np.append(rows["digest"][is_surveyed], np.uint64(0))
    )
    rows, sides = rows[is_surveyed], sides[is_surveyed]
    return _write(cache, name, identity="", rows=rows, sides=sides, listed=listed)


def is_only_listed(record: Path) -> bool:
    return not _field(record, "identity")


def survey_training(train: Sequence[Part], data: DataConfig, cache: CacheConfig, listed: Path | None) -> Path:
    """Complete the record of `list_training` from the run's data, as that is now."""
    with_no_list = not listed or any(part.remote for part in train)

    def choose(found: _Surveyed) -> np.ndarray:
        missing = 0
        if listed and not with_no_list:
            with _reading(listed) as stored:
                missing = len(np.setdiff1d(stored["listed"], found.rows["digest"]))
        if missing:  # they may have been saved again, so any picture here could be one of them
            console.warn(
                f"{missing:,} of the pictures that the model trained on have since been changed or moved."
            )
        return np.where(found.was_trained | bool(missing or with_no_list), TRAINED, UNUSED)

    return _record(train, "training", choose, data, cache, History(listed))


def _new_split(found: _Surveyed, fraction: float, seed: int) -> np.ndarray:
    """Pictures that an earlier run has trained on prove nothing, so its own hold-out stands in for them."""
    is_picture, is_held_out = found.rows["digest"] > 0, np.zeros(len(found.rows), bool)
    if len(np.unique(found.clusters[is_picture])) < 2:
        raise TooAlike(
            "Pictures cannot be held out, because all are copies of one another or of one group. "
            "Add pictures, or train with data.val_fraction=0."
        )
    known, unused = found.was_trained | found.was_held_out, found.was_held_out & ~found.was_trained
    for candidates, share in ((~known, fraction), (unused, fraction * known.sum() / max(1, unused.sum()))):
        if share > 1 / STRETCH and candidates is unused:
            is_held_out |= unused
        elif len(np.unique(found.clusters[rows := np.flatnonzero(candidates & is_picture)])) > 1:
            is_held_out[rows] = split_by_cluster(found.rows[rows], found.clusters[rows], share, seed)
    if not is_held_out.any():  # the run will say that these cannot be scored
        is_held_out[is_picture] = split_by_cluster(
            found.rows[is_picture], found.clusters[is_picture], fraction, seed
        )
    return is_held_out


def _record(
    parts: Sequence[Part],
    settings: object,
    choose: Callable[[_Surveyed], np.ndarray],
    data: DataConfig,
    cache: CacheConfig,
    history: History,
) -> Path:
    """A file with the side that `choose` gives each sample."""
    identity = digest_of([part.identity for part in parts], settings)
    if history.pictures and _field(history.pictures, "identity") == identity:
        return history.pictures
    _refuse_long_download(parts, data)
    earlier = _field(history.pictures, "name")
    name = digest_of(identity, earlier, history.keeps_split, history.is_by_digest, data.find_copies, _RULES)
    folder = cache_root(cache.dir) / "signatures"
    with caching(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f"{name}.lock").acquire()  # one rank decodes while the others wait
    with lock:
        if any(part.remote for part in parts):  # such a shard can change without a sign
            name = uuid.uuid4().hex
        elif (path := folder / f"{name}.npz").exists():
            path.touch()
            return path
        rows, counts = survey(parts, data, cache)
        columns = _with_sides(rows, counts, choose, history)
        return _write(cache, name, identity=identity, counts=counts, listed=np.zeros(0, np.uint64), **columns)


def _with_sides(
    rows: np.ndarray, counts: list[int], choose: Callable[[_Surveyed], np.ndarray], history: History
) -> dict[str, np.ndarray]:
    """Rows are added for the pictures that the model has trained on, and that are no longer in its data."""
    count, digests, (earlier, earlier_sides) = len(rows), rows["digest"], _earlier(history.pictures)
    rows = np.concatenate([rows, earlier]) if len(earlier) else rows
    roots, trained = clusters(rows), earlier_sides == TRAINED
    own, before = roots[:count], roots[count:]
    was_held_out = np.isin(own, before[np.isin(earlier_sides, (SCORED, SHARED))])
    was_held_out &= ~np.isin(digests, earlier["digest"][trained])
    own_sides = choose(_Surveyed(rows[:count], counts, own, np.isin(own, before[trained]), was_held_out))
    sides = np.concatenate([own_sides, earlier_sides]).astype(np.uint8)
    sides[(sides == SCORED) & np.isin(roots, roots[sides == TRAINED])] = SHARED
    is_gone = trained & ~np.isin(earlier["digest"], digests[own_sides == TRAINED])
    if not (kept := np.append(np.ones(count, bool), is_gone)).all():
        rows, sides, roots = rows[kept], sides[kept], roots[kept]
    return {"rows": rows, "digests": rows["digest"], "sides": sides, "clusters": roots}


def _earlier(record: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Its rows, and their sides."""
    if not record:
        return np.zeros(0, ROW), np.zeros(0, np.uint8)
    with _reading(record) as stored:
        listed = np.zeros(len(stored["listed"]), ROW)
        listed["digest"] = stored["listed"]
        return np.append(stored["rows"], listed), np.pad(
            stored["sides"], (0, len(listed)), constant_values=TRAINED
        )


def _field(record: Path | None, name: str) -> str:
    if not record:
        return ""
    with _reading(record) as stored:
        return str(stored[name])


def _write(cache: CacheConfig, name: str, **fields: Any) -> Path:
    path = cache_root(cache.dir) / "signatures" / f"{name}.npz"
    with caching(path.parent), atomically(path, contested=True) as temporary, temporary.open("wb") as file:
        np.savez(file, format=FORMAT, name=name, **fields)
    with contextlib.suppress(OSError):  # each run has a copy of its own
        for old in sorted(path.parent.glob("*.npz"), key=os.path.getmtime)[:-_RECORDS_CACHED]:
            old.unlink()
    return path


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
        Selection(
            part, digests if part.remote else part.picture_digests(), np.flatnonzero(np.isin(sides, wanted))
        )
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
        unchecked = (
            "data in which you know that no validation picture has a copy",
            ["data.find_copies=false"],
        )
        unscored = ("training on everything, with no verdict", ["data.val_fraction=0"])
        raise AmbiguousData(
            f"To keep copies of the training pictures out of the scores, all {len(counts):,} remote shards "
            "must be read first.",
            [("reading them now", ["data.find_copies=true"]), unscored if data.val_fraction else unchecked],
        )
