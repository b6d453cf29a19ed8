"""Which pictures belong together, from one pass over the samples that decodes each file once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.holdout.copies import (
    DETAIL,
    SIGNATURE,
    connected,
    copy_likenesses,
    find_copies,
    likenesses,
    looks,
)
from clipft.data.sample import Sample
from clipft.data.sources.labels import Labeller, class_of
from clipft.data.sources.storage.index import Part, cache_folder, database
from clipft.data.stream.loader import scan_pictures, scan_workers
from clipft.data.stream.order import Dataset, Slot
from clipft.reporting import console
from clipft.util.hashing import draw

# A group, a label and an item are hashes, and 0 is none. A digest of 0 is a sample that is skipped.
_LOOKS = [("signature", SIGNATURE), ("detail", DETAIL)]
ROW = np.dtype(
    [*((name, "<u8") for name in ("digest", "group", "label", "item")), ("is_decoded", "?"), *_LOOKS]
)
_WORTH_WORKERS, _SAVED_AT_ONCE = 200, 1000
# Likenesses. By chance, photographs have 0.16 and reach 0.35, while leaves or letters have 0.3 and reach 0.7.
_PERHAPS, _ALIKE, _SURELY, _CLOSE, _SAME_VIEW = 0.35, 0.45, 0.7, 0.8, 0.9
_CROWD, _NEARLY_ALL, _OFTEN = 12, 0.9, 0.15  # pictures; of a class; of the pairs
_SAME_TINT = 0.05  # in a colour's share of the light, which exposure hardly changes
_PLAIN = 12 * 256  # in a signature's steps of brightness


def survey(parts: Sequence[Part], data: DataConfig, config: CacheConfig) -> tuple[np.ndarray, list[int]]:
    """A `ROW` for each sample, and the number of samples in each part. Remote shards are downloaded."""
    dataset, counts, table = Dataset(parts, Labeller("{}")), [0] * len(parts), bytearray()
    decodes, damaged = data.find_copies is not False, []
    with (
        database(cache_folder(config, "signatures"), "v3.sqlite") as cache,
        console.progress("Looking for copies", dataset.size) as advance,
    ):
        cache.execute("CREATE TABLE IF NOT EXISTS signatures (digest INTEGER PRIMARY KEY, data BLOB)")

        def cached(digest: int) -> tuple[bytes] | None:
            return cache.execute("SELECT data FROM signatures WHERE digest = ?", [_key(digest)]).fetchone()

        def not_in_cache() -> Iterator[Slot]:
            for number, part in enumerate(parts):
                previous = 0  # a table lists a picture's captions row after row
                for slot in Dataset([part], dataset.labeller).in_order():
                    table.extend(_row(sample := dataset.sample(slot)))
                    counts[number] += 1
                    advance()
                    is_new = decodes and not sample.problem and sample.digest not in (0, previous)
                    if is_new and not cached(previous := sample.digest):
                        yield slot

        workers = scan_workers(data.workers) if (dataset.size or np.inf) > _WORTH_WORKERS else 0
        results = scan_pictures(dataset, not_in_cache(), workers, looks)
        while some := [(each.digest, found) for _, each, found in itertools.islice(results, _SAVED_AT_ONCE)]:
            damaged += [digest for digest, found in some if isinstance(found, str)]
            decoded = [(_key(digest), found) for digest, found in some if isinstance(found, bytes)]
            with cache:
                cache.executemany("INSERT OR REPLACE INTO signatures VALUES (?, ?)", decoded)

        rows = np.frombuffer(table, ROW)
        rows["digest"][np.isin(rows["digest"], np.array(damaged, np.uint64))] = 0
        for row in rows if decodes else ():
            if found := cached(int(row["digest"])):
                own = np.frombuffer(found[0], _LOOKS)[0]
                row["is_decoded"], row["signature"], row["detail"] = True, own["signature"], own["detail"]
    return rows, counts


def _row(sample: Sample) -> bytes:
    digest = 0 if sample.problem else sample.digest or draw(sample.key)  # generated pictures have none
    names = sample.group, class_of(sample.label or ""), sample.matching.item
    hashes = (draw(name) if name else 0 for name in names)
    return np.array([digest, *hashes], "<u8").tobytes().ljust(ROW.itemsize, b"\0")


def _key(digest: int) -> int:
    return digest - 2**63  # SQLite's integers are signed


class Kinship(NamedTuple):
    """Each has a number for every row of a survey, and joins all that the one before it joins."""

    duplicates: np.ndarray  # true copies: a picture does not retrieve them
    copies: np.ndarray  # groups and items too: training on one rules out scoring another
    observations: np.ndarray  # near copies of the same colours too: an interval counts them once
    scenes: np.ndarray  # near copies of any colours: training on one rules out holding another out
    sides: np.ndarray  # doubtful ones too, unless groups settle it: clipft's own splits keep them together


def kinship(rows: np.ndarray, near_copies: bool = True) -> Kinship:
    """Without `near_copies`, only true copies and groups belong together."""
    decoded = np.flatnonzero(rows["is_decoded"])
    distinct = decoded[np.unique(rows["digest"][decoded], return_index=True)[1]]
    if not near_copies or len(distinct) < 2:
        copies = distinct[find_copies(rows["signature"][distinct], np.zeros(len(distinct)))]
        return Kinship(connected(len(rows), copies, rows["digest"]), *[_joined(rows, copies)] * 4)
    distinct.sort()
    signatures, details, labels = (rows[name][distinct] for name in ("signature", "detail", "label"))
    labels = np.where(rows["item"][distinct], rows["item"][distinct], labels)
    pairs, likeness, by_chance = likenesses(details, labels)
    same_scene = min(max(3 * by_chance, _ALIKE), _SURELY)
    is_fellow = np.equal(*labels[pairs.T])  # only a near copy with the same label can flatter a score

    copies = find_copies(signatures, labels)
    is_plain = np.ptp(signatures["grey"], axis=(1, 2))[copies[:, 0]] < _PLAIN  # saving again wipes its marks
    is_plain |= np.count_nonzero(details, (1, 2, 3))[copies].min(1) == 0  # with no detail to go by
    copies = copies[is_plain | (copy_likenesses(details, copies) > same_scene)]
    # Thumbnails cannot tell a fixed camera's pictures from copies, so there only the same file is one.
    views = connected(len(labels), np.concatenate([copies, pairs[likeness > _SAME_VIEW]]))
    links = copies = copies[~_in_crowd(views, labels, _NEARLY_ALL, 0)[copies[:, 0]]]

    # Where a whole class looks alike, as digits do, a long chain of likenesses is no clip.
    looks = connected(len(labels), pairs[is_fellow & (likeness > _ALIKE)])
    of_class = np.where(_in_crowd(looks, labels, _NEARLY_ALL, 1), 1 / 4, _NEARLY_ALL)
    for bar in _CLOSE, same_scene:
        near = pairs[likeness > np.where(is_fellow, bar, _CLOSE)]
        roots = _joined(rows, distinct[np.concatenate([links, near])])[distinct]
        # Nor is a view a scene if a picture's nearest often have another label: they give no answer away.
        own = roots[near[:, 0]]
        is_view = np.bincount(own, np.not_equal(*labels[near.T]))[own] > _OFTEN * _counts(own)
        is_view &= _counts(roots)[near[:, 0]] >= _CROWD
        is_view |= _in_crowd(roots, labels, of_class, 1 / 4)[near[:, 0]]
        links = np.concatenate([links, near[~is_view]])
    scenes = _joined(rows, distinct[links])

    is_doubtful = is_fellow & (likeness > _PERHAPS) & ~rows["group"][distinct[pairs]].all(1)
    doubtful = pairs[is_doubtful][np.argsort(-likeness[is_doubtful], kind="stable")]
    sides = connected(len(rows), _closest_first(scenes[distinct], doubtful, labels))[scenes]
    tints = signatures["colour"].mean((1, 2)) + 1
    tints /= tints.sum(1, keepdims=True)
    shots = np.concatenate([copies, links[abs(np.subtract(*tints[links.T])).max(1) < _SAME_TINT]])
    duplicates = connected(len(rows), distinct[copies], rows["digest"])
    return Kinship(duplicates, _joined(rows, distinct[copies]), _joined(rows, distinct[shots]), scenes, sides)


def _joined(rows: np.ndarray, links: np.ndarray) -> np.ndarray:
    return connected(len(rows), links, rows["digest"], rows["group"], rows["item"])


def _in_crowd(
    roots: np.ndarray, labels: np.ndarray, of_class: float | np.ndarray, of_all: float
) -> np.ndarray:
    """Whether a picture's root joins too many for one scene: a share of a class, or of several together."""
    classes = np.unique(labels, return_inverse=True)[1]
    joined, fellows = _counts(roots), _counts(roots * len(labels) + classes)
    fills_class = fellows >= np.maximum(_CROWD, of_class * _counts(classes))
    is_mixed = (fellows < joined) & (joined >= max(_CROWD, of_all * len(labels)))
    return np.isin(roots, roots[fills_class | is_mixed])


def _closest_first(scenes: np.ndarray, pairs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Pairs of scenes to join. A scene takes on only so many pictures that each class can still be split."""
    room = np.minimum(_counts(labels) / 4, np.clip(_counts(labels) / 16, 6, 32))
    sizes = np.bincount(scenes).tolist()
    heads, largest, joined = list(range(len(sizes))), sizes.copy(), []
    for (first, second), most in zip(scenes[pairs].tolist(), room[pairs[:, 0]].tolist(), strict=True):
        while (first, second) != (heads[first], heads[second]):
            first, second = heads[first], heads[second]
        size, core = sizes[first] + sizes[second], max(largest[first], largest[second])
        if first != second and size - core <= most:
            heads[second], sizes[first], largest[first] = first, size, core
            joined.append((first, second))
    return np.array(joined, np.int64).reshape(-1, 2)


def _counts(values: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[places]
