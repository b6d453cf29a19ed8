"""Choose pictures at random: a sample of them, or those to hold out."""

from collections.abc import Callable

import numpy as np

from clipft.data.sample import item_hashes
from clipft.data.sources.storage.index import Part, Selection
from clipft.util.hashing import permutation, scramble

Sources = list[list[Part]]  # the parts of each `data.train` entry
Rule = Callable[[Sources, float, int], np.ndarray]  # from a fraction and a seed: which rows are held out
STRETCH = 1.5  # a hold-out may grow by this factor, if it then has every class
_HALF = np.uint64(32)  # of a hash's bits
_MOST_OF_AN_ITEM = 32  # pictures that a sample takes together, so that it has many items


class ShuffledPictures:
    """The distinct pictures in a seeded order, item after item. Slices of that order share no picture."""

    def __init__(self, sources: Sources, *context: int | str) -> None:
        matched = (part for parts in sources for part in parts if part.has_matching)
        listed = {part: item_hashes(map(part.sample, range(part.count or 0))) for part in matched}
        names, sizes = np.unique(
            np.concatenate([np.zeros(0, np.uint64), *listed.values()]), return_counts=True
        )

        def hashes(part: Part) -> np.ndarray:
            own = scramble(part.picture_digests(), *context)
            if (items := listed.get(part)) is None:
                return own
            pieces = -(-sizes[np.searchsorted(names, items)] // _MOST_OF_AN_ITEM)
            of_piece = scramble(items + own % pieces.astype(np.uint64), *context)
            return np.where(items, of_piece >> _HALF << _HALF | own >> _HALF, own)

        self._parts = [[(part, hashes(part)) for part in parts] for parts in sources]
        self._hashes = np.unique(np.concatenate([own for parts in self._parts for _, own in parts]))

    def __len__(self) -> int:
        return len(self._hashes)

    def __getitem__(self, span: slice) -> Sources:
        chosen = self._hashes[span]

        def select(part: Part, hashes: np.ndarray) -> Part:
            rows = np.flatnonzero((chosen[0] <= hashes) & (hashes <= chosen[-1]))
            return Selection(part, part.picture_digests(), rows)

        return [[select(*pair) for pair in parts] for parts in self._parts]


def sample_pictures(sources: Sources, wanted: int, seed: int) -> ShuffledPictures:
    """Of each remote source, only as many shards are downloaded as hold `wanted` samples."""
    return ShuffledPictures([_readable(parts, wanted, seed) for parts in sources], seed, "sample")


def _readable(parts: list[Part], wanted: int, seed: int) -> list[Part]:
    if not any(part.remote for part in parts):
        return parts
    chosen: list[Part] = []
    for number in permutation(len(parts), seed, "shards"):
        if sum(part.count or 0 for part in chosen) < wanted:
            digests = parts[number].open().picture_digests()
            chosen.append(Selection(parts[number], digests, np.arange(len(digests))))
    return chosen


def split_by_cluster(
    rows: np.ndarray, clusters: np.ndarray, fraction: float, seed: int, is_exact: bool
) -> np.ndarray:
    """Whether each row of a survey is held out. A cluster stays whole, and each class gives its share.

    If it `is_exact`, only the first cluster of a class may take the hold-out beyond its size.
    """
    distinct = np.unique(rows["digest"], return_index=True)[1]
    wanted = max(1, round(fraction * len(distinct)))
    _, labels, frequencies = np.unique(rows["label"][distinct], return_inverse=True, return_counts=True)
    hashes = scramble(rows["digest"][distinct], seed, "split")
    # A cluster counts for its rarest class.
    order = np.lexsort((hashes, frequencies[labels]))
    names, firsts, sizes = np.unique(clusters[distinct[order]], return_index=True, return_counts=True)
    labels, hashes = labels[order[firsts]], hashes[order[firsts]]

    if is_exact:  # a cluster that exceeds its class's share comes last, unless such clusters are the rule
        is_large = sizes > np.maximum(1, fraction * frequencies[labels])
        is_large &= 2 * np.bincount(labels, sizes * is_large)[labels] < frequencies[labels]
        hashes = hashes >> np.uint64(1) | is_large.astype(np.uint64) << np.uint64(63)
    turns = _turns(labels, hashes, sizes)
    one_of_each = sizes[turns < 0].sum()
    if wanted < one_of_each <= STRETCH * wanted:
        wanted = one_of_each
    chosen, count, queue = [], 0, np.lexsort((hashes, turns))
    for cluster in queue[:-1]:  # something must be left to train on
        if count >= wanted or (turns[cluster] > 1 and 2 * count >= wanted):
            break
        if count + sizes[cluster] / (1 if is_exact and turns[cluster] > 0 else 2) <= wanted:
            chosen.append(cluster)
            count += sizes[cluster]
    return np.isin(clusters, names[chosen or [sizes.argmin()]])


def _turns(labels: np.ndarray, hashes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """How far through its class each cluster lies. The first is below 0, and the last above 1."""
    turns, order = np.empty(len(labels)), np.lexsort((hashes, labels))
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        own = sizes[members]
        turns[members] = (own.cumsum() - own / 2) / own.sum()
        turns[members[0]] -= 1
        turns[members[-1]] = 2
    return turns
