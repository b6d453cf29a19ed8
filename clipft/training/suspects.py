"""Keep track of the training pairs whose picture and caption agree least. Many of them are mislabelled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_KEPT = 500
_SMALLEST_BATCH = 4  # agreement is measured against the batch's mean, which fewer pairs do not give


class Suspect(NamedTuple):
    key: str
    caption: str
    image_id: int
    agreement: float


class Suspects:
    """Averages over every visit, because a model comes to memorise wrong pairs and then agrees with them."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str, int], tuple[float, int]] = {}

    def add(
        self, pairs: Sequence[tuple[str, str]], image_ids: np.ndarray, agreement: Sequence[float]
    ) -> None:
        if len(pairs) < _SMALLEST_BATCH or len(agreement) != len(pairs) or not np.isfinite(agreement).all():
            return
        sums = self._sums
        for (name, caption), image_id, value in zip(pairs, image_ids.tolist(), agreement, strict=True):
            total, visits = sums.get(key := (name, caption, image_id), (0.0, 0))
            sums[key] = total + value, visits + 1
        if len(self._sums) > 4 * _KEPT:
            self._sums = dict(self._ranked()[:_KEPT])

    def worst(self, count: int) -> list[Suspect]:
        return [Suspect(*pair, total / visits) for pair, (total, visits) in self._ranked()[:count]]

    def _ranked(self) -> list[tuple[tuple[str, str, int], tuple[float, int]]]:
        return sorted(self._sums.items(), key=lambda item: item[1][0] / item[1][1])

    def state_dict(self) -> list[list[Any]]:
        return [[*pair, *sums] for pair, sums in self._sums.items()]

    def load_state_dict(self, state: list[list[Any]] | None) -> None:
        """A checkpoint of the first release has none."""
        self._sums = {(key, text, image_id): (total, n) for key, text, image_id, total, n in state or ()}
