"""How long a trial and the final run will take: what has been timed, scaled to their size."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from clipft.config.schema import Config
from clipft.data.order.dataset import Dataset
from clipft.fitting.record import FitRecord, Recipe, Timing, Trial
from clipft.memory.measure import scored_samples

BLENDS, FEWER_BLENDS = (0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 1.0), (0.4, 0.7, 1.0)
UNRELATED_PICTURES = 15  # on which the drift is measured
MARGIN = 1.2  # on the final run, since a shared machine's speed varies
_SAMPLES_COUNTED = 2000


class Size(NamedTuple):
    pictures: float = 0
    captions: float = 0  # distinct ones

    @classmethod
    def of(cls, *datasets: Dataset | None) -> "Size":
        pictures = captions = 0.0
        for dataset in filter(None, datasets):
            some = list(dataset.typical_samples(_SAMPLES_COUNTED))
            distinct = {caption for sample in some for caption in sample.captions}
            pictures += scored_samples(dataset)
            captions += scored_samples(dataset) * len(distinct) / max(1, len(some))
        return cls(pictures, captions)

    def seconds(self, timing: Timing, again: bool = False) -> float:
        """To embed them for the first time, or `again`."""
        return self.pictures * timing.picture[again] + self.captions * timing.caption[again]


@dataclass(frozen=True)
class Costs:
    config: Config
    record: FitRecord
    captions_per_picture: float  # distinct ones, so near 0 for class labels
    scored: Size  # the validation data and the general set. Their size is all that `fit` knows of them
    on_gpu: bool
    samples: int = 0  # that a trial trains on

    def timing(self, recipe: Recipe) -> Timing:
        return self.record.timings[recipe.get("tune.mode", self.config.tune.mode)]

    def is_cached(self, recipe: Recipe) -> bool:
        return self.timing(recipe).cached_bytes > 0

    def pair(self, recipe: Recipe, again: bool = False) -> float:
        return Size(1, self.captions_per_picture).seconds(self.timing(recipe), again)

    def blends(self, recipe: Recipe) -> tuple[float, ...]:
        """Each takes a pass over the held-out pictures, which is dear on a CPU with no cache."""
        if "train.blend" in self.record.fixed:
            return (self.config.train.blend,)
        return BLENDS if self.on_gpu or self.is_cached(recipe) else FEWER_BLENDS

    def step(self, recipe: Recipe) -> float:
        if timed := [trial.step_seconds for trial in self._alike(recipe) if trial.step_seconds]:
            return timed[-1]
        batch_size = recipe.get("train.batch_size", self.config.train.batch_size)
        return self.timing(recipe).step * min(batch_size, self.samples)

    def trial(self, recipe: Recipe, steps: int) -> float:
        if scored := [trial.overhead for trial in self._alike(recipe) if not trial.failure]:
            return scored[-1] + steps * self.step(recipe)
        judged, is_encoded = self.record.held_out + UNRELATED_PICTURES, any(self._alike(recipe))
        fresh = self.record.pictures if self.is_cached(recipe) and not is_encoded else judged
        passes = fresh * self.pair(recipe) + len(self.blends(recipe)) * judged * self.pair(recipe, again=True)
        return self.timing(recipe).loading + passes + steps * self.step(recipe)

    def scoring(self, recipe: Recipe, steps: int = 0) -> float:
        """Of the final run."""
        timing, repeats = self.timing(recipe), 1 + steps // (self.config.eval.every_steps or math.inf)
        return timing.in_fp32 * (
            self.scored.seconds(timing) + repeats * self.scored.seconds(timing, again=True)
        )

    def final(self, recipe: Recipe, steps: int) -> float:
        timing = self.timing(recipe)
        return MARGIN * (
            2 * timing.loading + self.scoring(recipe, steps) + timing.saving + steps * self.step(recipe)
        )

    @property
    def distinct_captions(self) -> int:
        return math.ceil(self.captions_per_picture * self.samples)

    def _alike(self, recipe: Recipe) -> list[Trial]:
        return [
            each for each in self.record.trials if each.recipe.get("tune.mode") == recipe.get("tune.mode")
        ]
