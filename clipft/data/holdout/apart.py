"""Keep the validation pictures apart from those that a model trains on, their copies and their groups."""

import contextlib
import os
import uuid
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.lib.recfunctions import require_fields

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.holdout.split import STRETCH, Rule, Sources, split_by_cluster
from clipft.data.holdout.survey import ROW, Kinship, kinship, survey
from clipft.data.sample import caching
from clipft.data.sources.labels import Labeller
from clipft.data.sources.storage.index import Part, Selection, cache_folder
from clipft.data.stream.order import Dataset
from clipft.errors import AmbiguousData, DataError
from clipft.util.files import atomically
from clipft.util.hashing import digest_of

FORMAT = 2  # fields are only added, and `_read` gives each its default
PICTURES = "pictures.npz"
_RULES = 4  # raise it when the same pictures get other sides, so that a cached split is not used
TRAINED, SCORED, SHARED, UNUSED = range(4)  # a shared picture is a validation picture that cannot be scored
_MOST_REMOTE_SAMPLES, _MOST_UNCOUNTED_SHARDS = 200_000, 32
_RECORDS_CACHED = 20
_MOST_SURVEYED_UNASKED = 20_000  # samples, which take seconds
_UNKNOWN = 1  # the digest that stands for all the pictures behind an export
_NO_DIGESTS = np.zeros(0, np.uint64)


class TooAlike(DataError):
    pass


@dataclass(frozen=True)
class History:
    """What is known of the run that a model comes from."""

    pictures: Path | None = None  # its `pictures.npz`
    keeps_split: bool = True  # unlike a new run that starts from its weights
    rule: Rule | None = None  # by which it held pictures out
    near_copies: bool = True  # as `Catalog`'s


@dataclass(frozen=True)
class Validation:
    scored: Dataset | None = None
    shared: Dataset | None = None  # what is left out, because its copy or its group is trained on
    shared_pictures: int = 0
    clusters: Mapping[int, int] = field(default_factory=dict)  # by digest: its `Kinship.observations`
    fingerprint: str = ""  # of `scored` and `shared` together
    pictures: Path | None = None  # the record of both sides, for the run to keep
    duplicates: Mapping[int, int] = field(default_factory=dict)  # by digest too


class _Surveyed(NamedTuple):
    rows: np.ndarray
    counts: list[int]
    sides: np.ndarray  # of its `Kinship`
    was_trained: np.ndarray  # in the history, itself or a true copy
    scene_was_trained: np.ndarray
    was_held_out: np.ndarray


def hold_out(
    sources: Sources, data: DataConfig, cache: CacheConfig, seed: int, history: History | None
) -> tuple[Sources, Validation]:
    """The training parts and the validation data, for `data.val_fraction`."""
    parts, fraction = [part for own in sources for part in own], data.val_fraction or 0.0
    history = history or History()

    def choose(found: _Surveyed) -> np.ndarray:
        if history.rule:
            is_held_out = history.rule(sources, fraction, seed)
        elif history.keeps_split and found.was_held_out.any():
            is_held_out = found.was_held_out
        elif has_unknown(history.pictures):
            raise DataError(
                "Pictures cannot be held out, because those that this model has trained on are not known.\n"
                "Name an export's run in its place, or put a run's data back as it was. Otherwise name new "
                "pictures with data.val=…, or train with no verdict with data.val_fraction=0."
            )
        else:
            is_held_out = _new_split(found, fraction, seed, history.near_copies)
            return np.where(is_held_out, np.where(found.scene_was_trained, SHARED, SCORED), TRAINED)
        return np.where(is_held_out, SCORED, TRAINED)

    path = _record(parts, (fraction, seed), choose, data, cache, history)
    selections = iter(_select(parts, path, TRAINED))
    held_out = Dataset(_select(parts, path, SCORED, SHARED), Labeller.from_config(data), data.shuffle_shards)
    return [[next(selections) for _ in own] for own in sources], _validation(parts, path, held_out, data)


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


def list_training(parts: Sequence[Part], data: DataConfig, cache: CacheConfig, earlier: Path | None) -> Path:
    """The record of a run with no validation data. That of a large set has only digests, and so is quick."""
    local, history = [part for part in parts if not part.remote], History(earlier)
    if len(local) == len(parts) and sum(part.count or 0 for part in parts) <= _MOST_SURVEYED_UNASKED:
        return _record(parts, "all", lambda found: np.full(len(found.rows), TRAINED), data, cache, history)
    return _list(_digests(local), [part.identity for part in parts], cache, earlier)


def list_unknown(cache: CacheConfig, earlier: Path | None = None) -> Path:
    """The record of a model that has trained on pictures which it does not name. Later runs pass it on."""
    return _list(np.array([_UNKNOWN], np.uint64), "unknown", cache, earlier)


def _list(digests: np.ndarray, name: object, cache: CacheConfig, earlier: Path | None) -> Path:
    rows, sides = _earlier(earlier)
    sides[np.isin(rows["digest"], digests)] = TRAINED
    is_surveyed = rows["is_decoded"] | (sides != TRAINED)
    listed = np.setdiff1d(np.append(digests, rows["digest"]), rows["digest"][is_surveyed])
    columns = {"rows": rows[is_surveyed], "sides": sides[is_surveyed], "listed": listed[listed > 0]}
    return _write(cache, digest_of(name, earlier and str(_read(earlier, "name"))), identity="", **columns)


def _digests(parts: Sequence[Part]) -> np.ndarray:
    return np.concatenate([_NO_DIGESTS, *(part.picture_digests() for part in parts)])


def has_unknown(record: Path | None) -> bool:
    return bool(record and _UNKNOWN in _read(record, "listed" if is_only_listed(record) else "digests"))


def is_only_listed(record: Path) -> bool:
    return not str(_read(record, "identity"))


def survey_training(
    train: Sequence[Part], data: DataConfig, cache: CacheConfig, listed: Path | None
) -> tuple[Path, bool]:
    """Complete the record of `list_training` from the run's data, and tell whether all of that was there."""
    with_no_list, is_whole = not listed or any(part.remote for part in train), True
    if listed and not with_no_list:
        is_whole = bool((np.setdiff1d(_read(listed, "listed"), _digests(train)) == _UNKNOWN).all())

    def choose(found: _Surveyed) -> np.ndarray:
        # What is missing may have been saved again, so any picture here could be one of those.
        return np.where(found.was_trained | (with_no_list or not is_whole), TRAINED, UNUSED)

    return _record(train, "training", choose, data, cache, History(listed)), is_whole


def _new_split(found: _Surveyed, fraction: float, seed: int, is_exact: bool) -> np.ndarray:
    """Pictures that an earlier run has trained on prove nothing, so its own hold-out stands in for them."""
    is_picture, is_held_out = found.rows["digest"] > 0, np.zeros(len(found.rows), bool)
    if len(np.unique(found.sides[is_picture])) < 2:
        raise TooAlike(
            "Pictures cannot be held out, because all are copies of one another, or of one group or item. "
            "Add pictures, or train with data.val_fraction=0."
        )

    def split(rows: np.ndarray, share: float) -> None:
        is_held_out[rows] = split_by_cluster(found.rows[rows], found.sides[rows], share, seed, is_exact)

    known = found.scene_was_trained | found.was_held_out
    unused = found.was_held_out & ~found.scene_was_trained
    for candidates, share in ((~known, fraction), (unused, fraction * known.sum() / max(1, unused.sum()))):
        if share > 1 / STRETCH and candidates is unused:
            is_held_out |= unused
        elif len(np.unique(found.sides[candidates & is_picture])) > 1:
            split(candidates & is_picture, share)
    if not is_held_out.any():  # the run will say that these cannot be scored
        split(is_picture, fraction)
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
    if history.pictures and _read(history.pictures, "identity") == identity:
        return history.pictures
    _refuse_long_download(parts, data)
    earlier = str(_read(history.pictures, "name")) if history.pictures else ""
    how = history.keeps_split, bool(history.rule), history.near_copies, data.find_copies
    name = digest_of(identity, earlier, *how, _RULES)
    with caching(folder := cache_folder(cache, "signatures")):
        lock = FileLock(folder / f"{name}.lock").acquire()  # one rank decodes while the others wait
    with lock:
        if any(part.remote for part in parts):  # such a shard can change without a sign
            name = uuid.uuid4().hex
        elif (path := folder / f"{name}.npz").exists():
            path.touch()
            return path
        rows, counts = survey(parts, data, cache)
        columns = _with_sides(rows, counts, choose, history)
        return _write(cache, name, identity=identity, counts=counts, listed=_NO_DIGESTS, **columns)


def _with_sides(
    rows: np.ndarray, counts: list[int], choose: Callable[[_Surveyed], np.ndarray], history: History
) -> dict[str, np.ndarray]:
    """Rows are added for the pictures that the model has trained on, and that are no longer in its data."""
    count, digests, (earlier, earlier_sides) = len(rows), rows["digest"], _earlier(history.pictures)
    rows = np.concatenate([rows, earlier]) if len(earlier) else rows
    kin, trained = kinship(rows, history.near_copies), earlier_sides == TRAINED
    as_trained, as_held_out = (
        Kinship(*(np.isin(roots[:count], roots[count:][side]) for roots in kin))
        for side in (trained, np.isin(earlier_sides, (SCORED, SHARED)))
    )
    was_held_out = as_held_out.copies | (as_held_out.scenes & ~as_trained.copies)
    was_held_out &= ~np.isin(digests, earlier["digest"][trained])
    own_sides = choose(
        _Surveyed(rows[:count], counts, kin.sides[:count], as_trained.copies, as_trained.scenes, was_held_out)
    )
    sides = np.concatenate([own_sides, earlier_sides]).astype(np.uint8)
    sides[(sides == SCORED) & np.isin(kin.copies, kin.copies[sides == TRAINED])] = SHARED
    is_gone = trained & ~np.isin(earlier["digest"], digests[own_sides == TRAINED])
    kept = np.append(np.ones(count, bool), is_gone)
    rows = rows if kept.all() else rows[kept]
    roots = {"clusters": kin.observations[kept], "duplicates": kin.duplicates[kept]}
    return {"rows": rows, "digests": rows["digest"], "sides": sides[kept], **roots}


def _earlier(record: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Its rows, and their sides."""
    if not record:
        return np.zeros(0, ROW), np.zeros(0, np.uint8)
    listed = np.zeros(len(digests := _read(record, "listed")), ROW)
    listed["digest"] = digests
    sides = np.pad(_read(record, "sides"), (0, len(listed)), constant_values=TRAINED)
    return np.append(_read(record, "rows"), listed), sides


def _read(record: Path, name: str) -> np.ndarray:
    try:
        with np.load(record) as stored:
            if stored["format"] > FORMAT:
                raise DataError(f"{record} is from a newer clipft. Upgrade clipft to open it.")
            field = stored["digests" if name == "duplicates" and name not in stored else name]
            return require_fields(field, ROW) if name == "rows" else field
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
        raise DataError(f"{record} is damaged. Copy it again, or delete it.") from None


def _write(cache: CacheConfig, name: str, **fields: Any) -> Path:
    path = cache_folder(cache, "signatures") / f"{name}.npz"
    with caching(path.parent), atomically(path, contested=True) as temporary, temporary.open("wb") as file:
        np.savez(file, format=FORMAT, name=name, **fields)
    with contextlib.suppress(OSError):  # each run has a copy of its own
        for old in sorted(path.parent.glob("*.npz"), key=os.path.getmtime)[:-_RECORDS_CACHED]:
            old.unlink()
    return path


def _select(parts: Sequence[Part], path: Path, *wanted: int) -> list[Part]:
    ends = _read(path, "counts")[: len(parts)].cumsum()
    columns = np.split(_read(path, "digests"), ends), np.split(np.isin(_read(path, "sides"), wanted), ends)
    return [
        Selection(part, digests if part.remote else part.picture_digests(), np.flatnonzero(is_wanted))
        for part, digests, is_wanted in zip(parts, *columns, strict=False)
    ]


def _validation(parts: Sequence[Part], path: Path, whole: Dataset, data: DataConfig) -> Validation:
    digests, sides = _read(path, "digests"), _read(path, "sides")
    clusters, duplicates = (
        dict(zip(digests[sides == SCORED].tolist(), _read(path, name)[sides == SCORED].tolist(), strict=True))
        for name in ("clusters", "duplicates")
    )
    found = Validation(whole, None, 0, clusters, whole.fingerprint, path, duplicates)
    if not (count := len(np.unique(digests[sides == SHARED]))):
        return found
    scored, shared = (
        Dataset(_select(parts, path, side), whole.labeller, data.shuffle_shards) for side in (SCORED, SHARED)
    )
    scored.notes, scored.skipped, scored.sources_read = whole.notes, whole.skipped, whole.sources_read
    return replace(found, scored=scored if any(clusters) else None, shared=shared, shared_pictures=count)


def _refuse_long_download(parts: Sequence[Part], data: DataConfig) -> None:
    counts = [part.count for part in parts if part.remote]
    is_long = counts.count(None) > _MOST_UNCOUNTED_SHARDS or sum(filter(None, counts)) > _MOST_REMOTE_SAMPLES
    if is_long and data.find_copies is None:
        unchecked = "data in which you know that no validation picture has a copy", ["data.find_copies=false"]
        unscored = ("training on everything, with no verdict", ["data.val_fraction=0"])
        raise AmbiguousData(
            f"To keep copies of the training pictures out of the scores, all {len(counts):,} remote shards "
            "must be read first.",
            [("reading them now", ["data.find_copies=true"]), unscored if data.val_fraction else unchecked],
        )
