"""The recipes that `fit` starts from, and the neighbours that it tries if there is time."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from clipft.config.checks import LEARNING_RATES
from clipft.config.recipes import HEAD_BATCH_SIZE
from clipft.config.schema import Config
from clipft.fitting.record import FitRecord, Recipe

RATES = {"head": 3e-4, "last": 1.5e-5, "full": 1.5e-5, "lora": 2e-4}
HEAD_EPOCHS, FEWEST_HEAD_STEPS = 6, 60
DEEP_EPOCHS, WANTED_SAMPLES = 8, 1600  # the second is a hundred steps, with which all the weights do well
_SMOOTHING = 0.1  # it tempers wrong labels
# At a model's own temperature, fitted heads leave the deeper layers a gradient that is mostly noise. At this
# one, a picture that is already right still pulls the classes apart.
_DEEP_TEMPERATURE = 0.05
_MOST_EXTRA_CAPTIONS = 1024
_LONGER, _DEEP_BATCH_SIZE = 3, 16
# What only a deep run sets, and the run that takes its place must not inherit.
DEEP_ONLY = ("tune.head_steps", "optim.head_lr", "optim.schedule", "loss.temperature", "data.reserve")


class Traits(NamedTuple):
    """Of the model."""

    image_blocks: int
    has_logit_bias: bool


@dataclass(frozen=True)
class Recipes:
    """No recipe has a key that the user set, but for the length, which a trial may have to shorten."""

    config: Config
    record: FitRecord
    traits: Traits
    has_classes: bool

    @property
    def fixed(self) -> Collection[str]:
        return self.record.fixed

    @property
    def modes(self) -> tuple[str, ...]:
        """The first that is usable comes first. Frozen random layers have nothing to give."""
        if "tune.mode" in self.fixed:
            return (self.config.tune.mode,)
        return ("head", "last", "lora", "full") if self.config.model.pretrained else ("full",)

    def plain(self, mode: str) -> Recipe:
        """All that does not depend on the speed."""
        config = self.config
        # A model's preset may name a rate, as `tiny` does for its random weights.
        is_preset = config.optim.lr != LEARNING_RATES[config.tune.mode]
        recipe: Recipe = {"tune.mode": mode, "optim.lr": config.optim.lr if is_preset else RATES[mode]}
        if mode == "last" and "tune.mode" in self.fixed:
            recipe["optim.lr"] = LEARNING_RATES[mode]
        elif mode == "last" and self.traits.image_blocks:
            recipe["tune.image_blocks"] = self.record.image_blocks or self.traits.image_blocks
            recipe["data.augment"] = "zoom"  # so that the frozen blocks are timed too
        # Training the text tower on a few class prompts makes it forget.
        if mode != "full" and config.tune.image_blocks != 0 and self.has_classes:
            recipe["tune.text_blocks"] = 0
        elif mode not in ("head", "full") and "tune.mode" not in self.fixed:
            recipe["tune.text_blocks"] = "head"
        if self.traits.has_logit_bias:
            recipe["loss.kind"] = "softmax"
        if config.model.freeze_batch_norm and config.loss.contrastive_weight:
            recipe["loss.extra_captions"] = _MOST_EXTRA_CAPTIONS
        if self.has_classes and config.loss.kind != "sigmoid" and not config.loss.temperature:
            recipe["loss.smoothing"] = _SMOOTHING
        return self.unless_fixed(recipe)

    def head(self, samples: int) -> Recipe:
        batch_size = self.batch_size(HEAD_EPOCHS * samples, HEAD_BATCH_SIZE)
        steps = max(FEWEST_HEAD_STEPS, math.ceil(HEAD_EPOCHS * samples / batch_size))
        recipe = self.unless_fixed(self.plain("head") | {"train.batch_size": batch_size})
        return recipe | {"train.steps": self.stated_steps(samples, batch_size) or steps}

    def deep(self, mode: str, head: Recipe | None) -> Recipe:
        """Without its length."""
        recipe = self.plain(mode) | {"optim.schedule": "wsd"}
        uses_cache = mode in ("head", "last") and "tune.mode" in self.fixed
        if not uses_cache:
            recipe["data.augment"] = self.record.augment or "zoom"
        if head:
            recipe |= {"tune.head_steps": head["train.steps"]}
            recipe |= {"optim.head_lr": head.get("optim.lr", self.config.optim.lr)}
            if self.config.loss.kind != "sigmoid":
                recipe["loss.temperature"] = _DEEP_TEMPERATURE
            if mode != "full" and self.has_classes and head.get("tune.text_blocks") is None:
                recipe["tune.text_blocks"] = "head"
        return self.unless_fixed(recipe)

    def with_length(self, recipe: Recipe, samples: float) -> Recipe:
        """The warm-up is in steps, so that it stays the same if the length changes."""
        batch_size = self.batch_size(0 if self.has_stated_length else samples, _DEEP_BATCH_SIZE)
        steps = max(1, int(samples / batch_size))
        own = {"train.batch_size": batch_size, "optim.warmup": min(200, max(3, math.ceil(steps / 10)))}
        return recipe | self.unless_fixed(own) | {"train.steps": steps}

    def neighbours(self, recipe: Recipe, went_too_far: bool) -> Iterator[Recipe]:
        """Those most likely to pay come first."""
        is_head = self.mode_of(recipe) == "head"
        if not self.has_stated_length:
            yield recipe | {"train.steps": _LONGER * recipe["train.steps"]}
        factors = (1 / 3, 3) if went_too_far else (3, 1 / 3)
        for factor in factors if "optim.lr" in recipe else ():
            yield recipe | {"optim.lr": _next_rate(recipe["optim.lr"], factor, is_head)}
        if is_head and recipe.get("tune.text_blocks") == 0:
            yield recipe | {"tune.text_blocks": None}

    def batch_size(self, samples: float, least: int) -> int:
        """A run needs a thousand steps more than it needs a large batch."""
        if "train.batch_size" in self.fixed:
            return self.config.train.batch_size
        return max([least, *(size for size in (32, 64, 128, 256) if 1000 * size <= samples)])

    @property
    def has_stated_length(self) -> bool:
        return self.stated_steps(1, 1) is not None

    def stated_steps(self, samples: int, batch_size: int) -> int | None:
        train = self.config.train
        if "train.steps" in self.fixed and train.steps:
            return train.steps
        return train.epochs * math.ceil(samples / batch_size) if "train.epochs" in self.fixed else None

    def stated_samples(self, samples: int) -> int:
        """Of a deep run, or 0."""
        batch_size = self.batch_size(0, _DEEP_BATCH_SIZE)
        return (self.stated_steps(samples, batch_size) or 0) * batch_size

    def mode_of(self, recipe: Recipe) -> str:
        return recipe.get("tune.mode", self.config.tune.mode)

    def unless_fixed(self, recipe: Recipe) -> Recipe:
        return {key: value for key, value in recipe.items() if key not in self.fixed}


def _next_rate(rate: float, factor: float, is_head: bool) -> float:
    """On a grid, so that going up and then down comes back to the same rate."""
    grid = [
        float(f"{digit}e{power}") for power in range(-7, -1) for digit in ((1, 3) if is_head else (1.5, 5))
    ]
    return min(grid, key=lambda each: abs(math.log(each / (rate * factor))))
