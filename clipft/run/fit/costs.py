"""How long a trial and the final run will take. A guess gives way to what a trial has measured."""

import math
from dataclasses import dataclass

from clipft.checkpoint.fit_record import FitRecord, Recipe, Trial
from clipft.config.recipes import with_recipe
from clipft.config.schema import Config
from clipft.run.fit.speed import Speed

BLENDS, FEWER_BLENDS = (0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 1.0), (0.4, 0.7, 1.0)
UNRELATED_PICTURES = 15  # on which the drift is measured
MARGIN = 1.2  # on the final run, since a shared machine's speed varies
# The share of a forward pass that lies in the layers that train.
_TRAINED_SHARE = {"head": 0.01, "last": 0.2, "lora": 1.0, "full": 1.0}


@dataclass(frozen=True)
class Costs:
    config: Config
    record: FitRecord
    speed: Speed
    on_gpu: bool
    samples: int  # that a trial trains on

    @property
    def modes(self) -> tuple[str, ...]:
        """The tune modes to try, the cheapest first. Frozen random layers have nothing to give."""
        if "tune.mode" in self.record.fixed:
            return (self.config.tune.mode,)
        return tuple(_TRAINED_SHARE) if self.config.model.pretrained else ("full",)

    def is_cached(self, recipe: Recipe) -> bool:
        config = self._config(recipe)
        is_fixed = not (config.data.augment or config.model.patch_dropout)
        has_cache = config.cache.features and config.parallel.strategy != "fsdp" and not self.on_gpu
        return bool(
            config.tune.mode in ("head", "last") and is_fixed and has_cache and self.speed.caches_blocks
        )

    def blends(self, recipe: Recipe) -> tuple[float, ...]:
        """Each takes a pass over the held-out pictures, which is dear on a CPU with no cache."""
        if "train.blend" in self.record.fixed:
            return (self.config.train.blend,)
        return BLENDS if self.on_gpu or self.is_cached(recipe) else FEWER_BLENDS

    def has_free_texts(self, recipe: Recipe) -> bool:
        """Whether a caption's features are cached, with one layer at most left to train."""
        config = self._config(recipe)
        is_head = config.tune.mode == "head" and self.speed.caches_blocks
        has_cache = config.cache.features and config.parallel.strategy != "fsdp"
        return bool(has_cache and (is_head or config.tune.text_blocks == 0))

    def step(self, recipe: Recipe) -> float:
        if timed := [trial.step_seconds for trial in self._alike(recipe) if trial.step_seconds]:
            return timed[-1]
        config, speed = self._config(recipe), self.speed
        batch, distinct = min(config.train.batch_size, self.samples), self.distinct_captions
        extra = config.loss.extra_captions
        texts = min(distinct, batch + (distinct if isinstance(extra, str) else extra))
        passes = self._forward_share(recipe) + 2 * _TRAINED_SHARE[config.tune.mode]
        texts *= not self.has_free_texts(recipe)
        return passes * speed.in_batches * (batch * speed.picture + texts * speed.caption)

    def trial(self, recipe: Recipe, steps: int) -> float:
        if scored := [trial.overhead for trial in self._alike(recipe) if not trial.failure]:
            return scored[-1] + steps * self.step(recipe)
        encoding = self.record.pictures * self.speed.pair * self.is_cached(recipe)
        each = self.speed.pair * self.speed.in_batches * self._forward_share(recipe)
        scoring = (1 + len(self.blends(recipe))) * (self.record.held_out + UNRELATED_PICTURES) * each
        is_encoded = any(trial.step_seconds for trial in self._alike(recipe))
        return self.speed.loading + encoding * (not is_encoded) + scoring + steps * self.step(recipe)

    def final(self, recipe: Recipe, steps: int) -> float:
        """With the scoring of the validation data, and the checkpoint and the model written."""
        config, speed = self._config(recipe), self.speed
        scorings = 1 + steps // (config.eval.every_steps or math.inf)
        scoring = speed.scoring * (1 + scorings * self._forward_share(recipe))
        saving = speed.saving * (1 + 3 * _TRAINED_SHARE[config.tune.mode])
        return MARGIN * (2 * speed.loading + scoring + saving + steps * self.step(recipe))

    @property
    def distinct_captions(self) -> int:
        return math.ceil(self.speed.captions_per_picture * self.samples)

    def _forward_share(self, recipe: Recipe) -> float:
        return _TRAINED_SHARE[self._config(recipe).tune.mode] if self.is_cached(recipe) else 1.0

    def _alike(self, recipe: Recipe) -> list[Trial]:
        return [
            each for each in self.record.trials if each.recipe.get("tune.mode") == recipe.get("tune.mode")
        ]

    def _config(self, recipe: Recipe) -> Config:
        return with_recipe(self.config, self.record.fixed, recipe)
