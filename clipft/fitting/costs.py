"""How long a trial and the final run will take: what has been timed, scaled to their size."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from clipft.config.recipes import HEAD_BATCH_SIZE
from clipft.config.schema import Config
from clipft.data.stream.order import Dataset
from clipft.fitting.record import FitRecord, Recipe, Timing, Trial
from clipft.memory.measure import scored_samples

BLENDS, FEWER_BLENDS = (0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 1.0), (0.5, 0.75, 1.0)
UNRELATED_PICTURES = 15  # on which the drift is measured
MARGIN = 1.2  # on the final run, since a shared machine's speed varies
_SAMPLES_COUNTED = 2000
_TIMED_BATCH = 4
_JUDGING_SHARE = 0.01  # of the time; a trial that would take more is judged at fewer blends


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
    """In seconds."""

    config: Config
    record: FitRecord
    captions_per_picture: float  # distinct ones, so near 0 for class labels
    scored: Size  # the validation data and the general set. Their size is all that `fit` knows of them

    @property
    def first_mode(self) -> str:
        return next(iter(self.record.timings))

    def timing(self, recipe: Recipe) -> Timing:
        return self.record.timings[recipe.get("tune.mode", self.config.tune.mode)]

    def is_cached(self, recipe: Recipe) -> bool:
        return self.timing(recipe).cached_bytes > 0 and not recipe.get("data.augment")

    def pair(self, recipe: Recipe, again: bool = False) -> float:
        return Size(1, self.captions_per_picture).seconds(self.timing(recipe), again)

    def blends(self, recipe: Recipe, judged: float) -> tuple[float, ...]:
        if "train.blend" in self.record.fixed:
            return (self.config.train.blend,)
        is_cheap = len(BLENDS) * judged * self.pair(recipe, True) < _JUDGING_SHARE * self.config.fit.max_time
        return BLENDS if is_cheap or self.is_cached(recipe) else FEWER_BLENDS

    def judging(self, recipe: Recipe, judged: float) -> float:
        blends = len(self.blends(recipe, judged))
        return blends * (judged + UNRELATED_PICTURES) * self.pair(recipe, again=True)

    def sample(self, recipe: Recipe) -> float:
        """One sample's part of a step."""
        batch_size, timing = self.batch_size(recipe), self.timing(recipe)
        if timed := [trial for trial in self._alike(recipe) if trial.step_seconds]:
            return (timed[-1].step_seconds or 0.0) / self.batch_size(timed[-1].recipe)
        if self.is_cached(recipe) and recipe.get("tune.mode", self.config.tune.mode) == "head":
            # The step that was timed is so small that it is nearly all overhead.
            return min(timing.step, timing.step * _TIMED_BATCH / batch_size + timing.picture[1] / 2)
        return timing.step

    def batch_size(self, recipe: Recipe) -> int:
        return min(
            recipe.get("train.batch_size", self.config.train.batch_size), self.record.pictures or 10**9
        )

    def step(self, recipe: Recipe) -> float:
        return self.batch_size(recipe) * self.sample(recipe)

    def steps(self, recipe: Recipe) -> float:
        return recipe["train.steps"] * self.step(recipe)

    def starting(self, recipe: Recipe) -> float:
        """Until the first step."""
        loading = self.timing(recipe).loading
        if not (steps := recipe.get("tune.head_steps")) or "head" not in self.record.timings:
            return loading
        heads = {"tune.mode": "head", "train.steps": steps, "train.batch_size": HEAD_BATCH_SIZE}
        return loading + self.timing(heads).loading + self.steps(heads)

    def fold(self, recipe: Recipe) -> float:
        if scored := [trial.overhead for trial in self._alike(recipe) if not trial.failure]:
            return scored[-1] + self.steps(recipe)
        judged = self.record.pictures / max(1, self.record.folds)
        return self.starting(recipe) + self.steps(recipe) + self.judging(recipe, judged)

    def scoring(self, recipe: Recipe, again: bool = False) -> float:
        return self.timing(recipe).in_fp32 * self.scored.seconds(self.timing(recipe), again)

    def closing(self, recipe: Recipe) -> float:
        """After the final run's last step."""
        timing, judged = self.timing(recipe), recipe.get("data.reserve", 0) * self.record.pictures
        judging = self.judging(recipe, judged) if judged else 0
        # After fitted heads, the base model was scored through their cache, which is not this run's.
        scoring = self.scoring(recipe, again=not recipe.get("tune.head_steps"))
        return MARGIN * (judging + scoring + timing.loading + timing.saving)

    def final(self, recipe: Recipe) -> float:
        repeats = recipe["train.steps"] // (self.config.eval.every_steps or math.inf)
        scoring = self.scoring(recipe) + repeats * self.scoring(recipe, again=True)
        return self.starting(recipe) + scoring + self.steps(recipe) + self.closing(recipe)

    def affordable(self, recipe: Recipe, seconds: float) -> float:
        """The samples that a final run has time for."""
        return (seconds - self.final(recipe | {"train.steps": 0})) / self.sample(recipe)

    def _alike(self, recipe: Recipe) -> list[Trial]:
        return [
            trial
            for trial in self.record.trials
            if trial.stage != "earlier" and trial.recipe.get("tune.mode") == recipe.get("tune.mode")
        ]
