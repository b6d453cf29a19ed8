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
from numpy.lib.recfunctions import require_fields

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.holdout.split import STRETCH, Sources, split_by_cluster
from clipft.data.holdout.survey import ROW, Kinship, kinship, survey
from clipft.data.sample import caching
from clipft.data.sources.labels import Labeller
from clipft.data.sources.storage.index import Part, Selection
from clipft.data.stream.order import Collection, Dataset
from clipft.errors import AmbiguousData, DataError
from clipft.util.files import atomically
from clipft.util.hashing import digest_of
from clipft.util.host import cache_root

FORMAT = 2  # the rows of format 1 have no `detail` and no `item`
PICTURES = "pictures.npz"
_RULES = 4  # raise it when the same pictures get other sides, so that a cached split is not used
TRAINED, SCORED, SHARED, UNUSED = range(4)  # a shared picture is a validation picture that cannot be scored
_MOST_REMOTE_SAMPLES, _MOST_UNCOUNTED_SHARDS = 200_000, 32
_RECORDS_CACHED = 20
_MOST_SURVEYED_UNASKED = 20_000  # samples, which take seconds
_UNKNOWN = 1  # the digest that stands for all the pictures behind an export


class TooAlike(DataError):
    pass


@dataclass(frozen=True)
class History:
    """What is known of the run that a model comes from."""

    pictures: Path | None = None  # its `pictures.npz`
    keeps_split: bool = True  # unlike a new run that starts from its weights
    rule: Callable[[Sources, float, int], np.ndarray] | None = None  # by which it held pictures out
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


def list_training(parts: Sequence[Part], data: DataConfig, cache: CacheConfig, earlier: Path | None) -> Path:
    """The record of a run with no validation data. That of a large set has only digests, and so is quick."""
    if (
        not any(part.remote for part in parts)
        and sum(part.count or 0 for part in parts) <= _MOST_SURVEYED_UNASKED
    ):
        return _record(
            parts, "all", lambda found: np.full(len(found.rows), TRAINED), data, cache, History(earlier)
        )
    rows, sides = _earlier(earlier)
    digests = np.concatenate([np.zeros(0, np.uint64), *(p.picture_digests() for p in parts if not p.remote)])
    sides[np.isin(rows["digest"], digests)] = TRAINED
    name = digest_of([part.identity for part in parts], _field(earlier, "name"))
    is_surveyed = rows["is_decoded"] | (sides != TRAINED)
    listed = np.setdiff1d(
        np.append(digests, rows["digest"]), np.append(rows["digest"][is_surveyed], np.uint64(0))
    )
    rows, sides = rows[is_surveyed], sides[is_surveyed]
    return _write(cache, name, identity="", rows=rows, sides=sides, listed=listed)


def list_unknown(cache: CacheConfig, earlier: Path | None = None) -> Path:
    """The record of a model that has trained on pictures which it does not name. Later runs pass it on."""
    (rows, sides), name = _earlier(earlier), digest_of("unknown", _field(earlier, "name"))
    return _write(cache, name, identity="", rows=rows, sides=sides, listed=np.array([_UNKNOWN], "<u8"))


def has_unknown(record: Path | None) -> bool:
    if not record:
        return False
    with _reading(record) as stored:
        return _UNKNOWN in stored["listed"] or _UNKNOWN in stored.get("digests", ())


def is_only_listed(record: Path) -> bool:
    return not _field(record, "identity")


def survey_training(
    train: Sequence[Part], data: DataConfig, cache: CacheConfig, listed: Path | None
) -> tuple[Path, bool]:
    """Complete the record of `list_training` from the run's data, and tell whether all of that was there."""
    with_no_list, is_whole = not listed or any(part.remote for part in train), True
    if listed and not with_no_list:
        with _reading(listed) as stored:
            present = np.concatenate(
                [np.array([_UNKNOWN], "u8"), *(part.picture_digests() for part in train)]
            )
            is_whole = bool(np.isin(stored["listed"], present).all())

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
    known, unused = (
        found.scene_was_trained | found.was_held_out,
        found.was_held_out & ~found.scene_was_trained,
    )
    for candidates, share in ((~known, fraction), (unused, fraction * known.sum() / max(1, unused.sum()))):
        if share > 1 / STRETCH and candidates is unused:
            is_held_out |= unused
        elif len(np.unique(found.sides[rows := np.flatnonzero(candidates & is_picture)])) > 1:
            is_held_out[rows] = split_by_cluster(found.rows[rows], found.sides[rows], share, seed, is_exact)
    if not is_held_out.any():  # the run will say that these cannot be scored
        is_held_out[is_picture] = split_by_cluster(
            found.rows[is_picture], found.sides[is_picture], fraction, seed, is_exact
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
    how = history.keeps_split, bool(history.rule), history.near_copies, data.find_copies
    name = digest_of(identity, earlier, *how, _RULES)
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
    with _reading(record) as stored:
        listed = np.zeros(len(stored["listed"]), ROW)
        listed["digest"] = stored["listed"]
        return np.append(require_fields(stored["rows"], ROW), listed), np.pad(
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
        digests, sides = stored["digests"], stored["sides"]
        by_digest, duplicates = (
            dict(zip(digests[sides == SCORED].tolist(), roots[sides == SCORED].tolist(), strict=True))
            for roots in (stored["clusters"], stored.get("duplicates", digests))
        )
    if not (count := len(np.unique(digests[sides == SHARED]))):
        return Validation(whole, None, 0, by_digest, whole.fingerprint, path, duplicates)
    scored, shared = (_collect(_select(parts, path, side), data, whole.labeller) for side in (SCORED, SHARED))
    scored.notes, scored.skipped, scored.sources_read = whole.notes, whole.skipped, whole.sources_read
    has_pictures = bool(by_digest.keys() - {0})
    return Validation(
        scored if has_pictures else None, shared, count, by_digest, whole.fingerprint, path, duplicates
    )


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
