"""The folds of a cross-validation."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from clipft.config.schema import Config, DataConfig
from clipft.data.datasets import Datasets, combine, combine_filled
from clipft.data.holdout.apart import Validation
from clipft.data.holdout.split import Sources
from clipft.data.holdout.survey import kinship, survey
from clipft.data.sources.storage.index import Selection
from clipft.errors import DataError
from clipft.fitting.record import HeldOut
from clipft.util.hashing import scramble

FOLDS, MOST_JUDGED, FEWEST_JUDGED = 4, 1000, 40


@dataclass(frozen=True)
class Folds:
    """Each class is dealt out among the folds, and copies, near copies and groups stay together."""

    config: Config
    sources: Sources
    digests: np.ndarray  # this and the rest have a value for each sample
    roots: np.ndarray
    duplicates: np.ndarray
    numbers: np.ndarray  # of the fold that holds it out; -1 is none
    places: np.ndarray  # how far through its class it lies, from 0 to 1
    is_held_out: bool  # whether the starting weights have trained on none of those that judge

    @classmethod
    def of(
        cls,
        config: Config,
        sources: Sources,
        count: int,
        unseen: Collection[int] | None,
        reserve: Collection[int] = (),
    ) -> "Folds":
        """Both are digests. The starting weights do not know the `unseen`, and a `reserve` is fold 0."""
        sources = [[part for part in own if part.count] for own in sources]
        rows, _ = survey([part for own in sources for part in own], config.data, config.cache)
        (duplicates, *_, roots, sides), is_judged = kinship(rows), rows["digest"] > 0
        is_held_out = True
        if unseen is not None:
            is_new = is_judged & np.isin(rows["digest"], np.fromiter(unseen, np.uint64))
            is_new &= ~np.isin(roots, roots[is_judged & ~is_new])
            # Without the known classes beside it, always naming a new class would look perfect.
            if set(rows["label"][is_new]) == set(rows["label"][is_judged]) and is_new.sum() >= FEWEST_JUDGED:
                is_judged = is_new
            is_held_out = bool(is_new[is_judged].all())
        is_reserved = is_judged & np.isin(rows["digest"], np.fromiter(reserve, np.uint64))
        is_judged, count = is_judged & ~is_reserved, count - bool(is_reserved.any())
        names, firsts, own = np.unique(sides, return_index=True, return_inverse=True)
        labels, is_dealt = rows["label"][firsts], np.isin(names, sides[is_judged])
        if is_dealt.sum() < 2:
            raise DataError(
                "`clipft fit` needs two training pictures that are neither copies nor of one group, to set "
                "some aside. Add pictures, or use `clipft train`."
            )
        order = np.lexsort((scramble(rows["digest"][firsts], config.seed, "folds"), labels))
        numbers, places = np.full(len(names), -1), np.zeros(len(names))
        sizes, turn = np.bincount(own, is_judged), 0
        for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            places[members], filled = np.arange(len(members)) / len(members), np.zeros(count)
            for member in sorted(members[is_dealt[members]], key=lambda member: -sizes[member]):
                fold = int(turn + np.roll(filled, -turn).argmin()) % count  # the next of the emptiest
                numbers[member], turn = fold, fold + 1
                filled[fold] += sizes[member]
        dealt = np.where(is_judged, numbers[own], -1)
        # The first fold often judges alone, so it is the largest.
        ranks = np.argsort(np.argsort(-np.bincount(dealt[is_judged]), kind="stable"))
        dealt = np.where(is_reserved, 0, np.append(ranks + is_reserved.any(), -1)[dealt])
        return cls(config, sources, rows["digest"], roots, duplicates, dealt, places[own], is_held_out)

    def __len__(self) -> int:
        return int(self.numbers.max()) + 1

    @property
    def enough(self) -> int:
        """The folds that a trial needs at most. One of a large set will do."""
        return min(len(self), FOLDS, math.ceil(MOST_JUDGED / np.count_nonzero(self.numbers == 0)))

    def fold(self, number: int, share: float = 1.0) -> Datasets:
        """Its held-out pictures take the place of the validation data. It trains on a `share` of the rest."""
        is_held_out, data = self.numbers == number, self.config.data
        rest = np.flatnonzero(~is_held_out)
        is_trained = ~is_held_out & (self.places <= np.quantile(self.places[rest], share))
        train = combine_filled(_select(self.sources, is_trained), data)
        return Datasets(train, held_out(self.sources, self.pictures(number), data))

    def pictures(self, number: int) -> HeldOut:
        columns = self.digests, self.roots, self.duplicates
        return list(zip(*(column[self.numbers == number].tolist() for column in columns), strict=True))


def held_out(sources: Sources, pictures: HeldOut, data: DataConfig) -> Validation:
    digests, roots, duplicates = zip(*pictures, strict=True)
    every = np.concatenate([part.picture_digests() for own in sources for part in own])
    scored = combine(_select(sources, np.isin(every, np.array(digests, np.uint64))), data)
    clusters, copies = (dict(zip(digests, column, strict=True)) for column in (roots, duplicates))
    return Validation(scored, clusters=clusters, duplicates=copies)


def _select(sources: Sources, is_chosen: np.ndarray) -> Sources:
    marks = iter(np.split(is_chosen, np.cumsum([part.count for own in sources for part in own])))
    return [
        [Selection(part, part.picture_digests(), np.flatnonzero(next(marks))) for part in own]
        for own in sources
    ]
