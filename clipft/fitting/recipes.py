"""The measured recipes, and the settings that they give for one model, one set of data and some time."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from clipft.config.convert import lookup
from clipft.config.recipes import HEAD_BATCH_SIZE, MODE_DEFAULTS, heads_alone, with_recipe
from clipft.config.schema import Config
from clipft.fitting.record import Settings, Speed
from clipft.optim.schedule import total_steps


class Recipe(NamedTuple):
    rate: float
    batch_size: int
    epochs: int
    large_from: int  # samples; a larger set gets fewer epochs
    blends: tuple[float, ...]  # with the base weights; more of the fine-tune would forget other subjects
    temperature: float | None = None

    def samples(self, size: int) -> int:
        return round(size * max(2, self.epochs * min(1, self.large_from / size) ** 0.5))


class Task(NamedTuple):
    heads: Recipe
    deep: Recipe
    fewest_epochs: float  # of a deep run that is better than the heads
    least_gain: float | None = None  # that a deep run must show on held-out pictures, where it may do harm


_HEADS = Recipe(3e-4, HEAD_BATCH_SIZE, epochs=6, large_from=2000, blends=(0.5, 0.7, 0.85))
# The text tower would forget on a few class prompts, so it stays frozen. At a model's own temperature, fitted
# heads leave the deeper layers a gradient that is mostly noise.
LABELS = Task(_HEADS, Recipe(2e-5, 32, 12, 5000, blends=(0.7,), temperature=0.05), fewest_epochs=0.5)
# Deep picture layers gain nothing against a frozen text tower, so both train, from the base weights.
CAPTIONS = Task(_HEADS, Recipe(1e-5, 64, 10, 5000, blends=(0.9,), temperature=0.03), fewest_epochs=3.5)
# Depth gains most where the base model is poor, and does harm where it is good. Fitted heads have learnt the
# training items by heart, so a deep run starts from the base weights.
ITEMS = Task(
    _HEADS._replace(rate=2e-4, batch_size=64),
    Recipe(2e-5, 64, 12, 5000, blends=(0.9,), temperature=0.05),
    fewest_epochs=0.5,
    least_gain=0.01,
)

FEWEST_HEAD_STEPS, _FEWEST_SAMPLES = 60, 64
_SMOOTHING, _MOST_EXTRA_CAPTIONS, _FEW_CLASSES = 0.1, 1024, 100
_LORA_RATE, _HIGHEST_RATE = 2e-4, 3e-5  # the second is for the upper half of the blocks
_AVERAGE_MEMORY = 0.3  # of the run
_EPOCHS_BEFORE_DEPTH, _ALWAYS_ENOUGH, _FEWEST_AFTER_HEADS = 3, 20_000, 320  # the last two are samples
_KEYS = (
    *("tune.mode", "tune.head_steps", "optim.head_lr", "optim.schedule", "data.max_pictures", "data.reserve"),
    *("loss.kind", "loss.temperature", "loss.smoothing", "loss.extra_captions"),
    *("train.batch_size", "train.steps", "train.blend", "train.ema"),
)


def configured(config: Config, fixed: Collection[str], settings: Settings) -> Config:
    """Nothing stays of the settings that `config` had before."""
    usual = {key: lookup(Config(), key) for key in _KEYS if key not in fixed}
    return with_recipe(config, fixed, usual | settings)


class Size(NamedTuple):
    pictures: float
    captions: float  # distinct ones

    def seconds(self, speed: Speed) -> float:
        return self.pictures * speed.picture + self.captions * speed.caption


class Deep(NamedTuple):
    settings: Settings
    most_steps: int  # the recipe's length, or 0 if the user has stated one
    seconds: float  # at that length
    useful_seconds: float  # of a run that is worth asking the time for
    is_possible: bool
    is_worthwhile: bool  # with fitted heads in hand


@dataclass(frozen=True)
class Recipes:
    """No settings hold a key that the user has `fixed`."""

    config: Config
    fixed: Collection[str]
    samples: int
    size: Size
    image_blocks: int
    text_blocks: int
    has_logit_bias: bool
    items: int = 0  # that have several pictures

    @property
    def has_classes(self) -> bool:
        return self.size.captions < self.size.pictures / 2

    @property
    def task(self) -> Task:
        return ITEMS if self.items else LABELS if self.has_classes else CAPTIONS

    @property
    def deep_modes(self) -> tuple[str, ...]:
        """The first that the model and the memory allow is taken. Frozen random layers give nothing."""
        if "tune.mode" in self.fixed:
            return () if self.config.tune.mode == "head" else (self.config.tune.mode,)
        return ("last", "lora", "full") if self.config.model.pretrained else ("full",)

    @property
    def may_keep_heads(self) -> bool:
        asks_for_depth = {"tune.mode", "tune.head_steps", "optim.head_lr"} & {*self.fixed}
        return not (asks_for_depth and self.deep_modes)

    def blends(self, recipe: Recipe) -> tuple[float, ...]:
        if "train.blend" in self.fixed:
            return (self.config.train.blend,)
        if not self.config.model.pretrained:
            return (1.0,)
        return recipe.blends if self.config.fit.keep_general else (*recipe.blends, 1.0)

    def heads(self, samples: int) -> Settings:
        recipe = self.task.heads
        size = self._batch_size(recipe, wanted := recipe.samples(samples))
        own = {"optim.lr": recipe.rate, "train.batch_size": size}
        own["train.steps"] = steps = max(FEWEST_HEAD_STEPS, math.ceil(wanted / size))
        if self.may_keep_heads:
            return self.unless_fixed({"tune.mode": "head"} | self._loss("head") | own)
        # They are only the start of the run that the user's keys describe.
        mode = self.deep_modes[0]
        start = self.unless_fixed({"tune.mode": mode, "optim.head_lr": recipe.rate} | self._loss(mode))
        start["tune.head_steps"] = self.config.tune.head_steps or steps
        alone = heads_alone(configured(self.config, self.fixed, start))
        return {key: lookup(alone, key) for key in (*_KEYS, *MODE_DEFAULTS, "model.patch_dropout")}

    def deep(
        self, mode: str, seconds: float, speed: Speed, heads: Config | None = None, augment: str | None = None
    ) -> Deep:
        """It starts from what the config of the `heads` trains. The clock will settle its length."""
        config, recipe, stated = self.config, self.task.deep, self._stated_samples()
        wanted = stated or recipe.samples(self.samples)
        text_cost = 0 if self.has_classes else 3 * speed.caption
        # A backward pass costs two forward passes of the blocks that it reaches.
        costs = {share: (1 + 2 * share) * speed.picture + text_cost for share in self._depths(mode)}
        enough = min(wanted, _EPOCHS_BEFORE_DEPTH * self.samples, _ALWAYS_ENOUGH)
        share = next((share for share in costs if seconds / costs[share] >= enough), min(costs))
        samples = min(wanted, max(0, seconds) / costs[share])
        size = self._batch_size(recipe, stated or samples)
        steps = max(1, math.ceil((stated or samples) / size))
        about = 2 ** (round(2 * math.log2(steps)) / 2)  # so that a few seconds more change nothing else
        rate = min(_HIGHEST_RATE, recipe.rate * min(1, size / recipe.batch_size) ** 0.4 / share)
        own = {"tune.mode": mode} | self._loss(mode)
        if mode != "full" and self.image_blocks:
            own["tune.image_blocks"] = math.ceil(share * self.image_blocks)
        if heads and ("tune.head_steps" not in self.fixed or config.tune.head_steps):
            share_of_a_step = heads.train.batch_size / max(HEAD_BATCH_SIZE, size)
            own["tune.head_steps"] = math.ceil(total_steps(heads.train, self.samples) * share_of_a_step)
            own["optim.head_lr"] = heads.optim.lr
        has_heads = own.get("tune.head_steps", config.tune.head_steps)
        # At a fixed temperature, only the heads' steps are smoothed.
        is_free = config.loss.kind != "sigmoid" and (has_heads or not config.loss.smoothing)
        if is_free and config.model.pretrained:
            own["loss.temperature"] = recipe.temperature
            if not has_heads:
                own.pop("loss.smoothing", None)
        own |= {
            "optim.lr": _LORA_RATE if mode == "lora" else float(f"{rate:.2g}"),
            "data.augment": augment or "zoom",
            "optim.schedule": "wsd",
            "optim.warmup": min(200, max(3, math.ceil(about / 10))),  # in steps, since the length may change
            "train.batch_size": size,
            "train.steps": steps,
            "train.ema": round(1 - 1 / max(2, _AVERAGE_MEMORY * about), 1 + math.ceil(math.log10(about))),
        }
        fewest = max(_FEWEST_AFTER_HEADS, min(_ALWAYS_ENOUGH, self.task.fewest_epochs * self.samples))
        return Deep(
            self.unless_fixed(own),
            0 if stated else math.ceil(wanted / size),
            wanted * costs[share],
            (stated or min(wanted, max(fewest, enough))) * costs[share],
            is_possible=samples >= min(wanted, _FEWEST_SAMPLES),
            is_worthwhile=samples >= (stated or min(wanted, fewest)),
        )

    def _depths(self, mode: str) -> tuple[float, ...]:
        """The shares of the picture tower's blocks that may train, the largest first."""
        if "tune.image_blocks" in self.fixed and self.image_blocks:
            return (min(1, (self.config.tune.image_blocks or 1) / self.image_blocks),)
        return (1,) if mode == "full" else (1, 0.75, 0.5)

    def _loss(self, mode: str) -> Settings:
        config, own = self.config, Settings()
        if not self.size.captions:
            return {"tune.text_blocks": 0, "loss.kind": "softmax"}
        if mode != "full" and self.has_classes and config.tune.image_blocks != 0:
            own["tune.text_blocks"] = 0
        elif mode == "last" and self.text_blocks:
            own["tune.text_blocks"] = self.text_blocks
        if self.has_logit_bias:
            own["loss.kind"] = "softmax"
        # More captions than the batch's own are free only where their features are cached.
        are_few = self.size.captions <= _FEW_CLASSES
        are_cheap = mode == "head" or (self.has_classes and (mode != "full" or are_few))
        if are_cheap and config.model.freeze_batch_norm and config.loss.contrastive_weight:
            own["loss.extra_captions"] = _MOST_EXTRA_CAPTIONS
        if self.task is LABELS and config.loss.kind != "sigmoid" and not config.loss.temperature:
            own["loss.smoothing"] = _SMOOTHING  # it tempers wrong labels
        return own

    def _batch_size(self, recipe: Recipe, samples: float) -> int:
        """A short run needs steps more than it needs a large batch."""
        if "train.batch_size" in self.fixed and (recipe.temperature or self.may_keep_heads):
            return self.config.train.batch_size
        if recipe.temperature and self.has_classes and samples < 100 * recipe.batch_size:
            return recipe.batch_size // 2
        return max([recipe.batch_size, *(size for size in (64, 128, 256) if 1000 * size <= samples)])

    def _stated_samples(self) -> int:
        train, size = self.config.train, self._batch_size(self.task.deep, 0)
        if "train.steps" in self.fixed and train.steps:
            return train.steps * size
        return train.epochs * self.samples if "train.epochs" in self.fixed else 0

    def unless_fixed(self, settings: Settings) -> Settings:
        fixed = {*self.fixed, *["train.steps"] * ("train.epochs" in self.fixed)}
        return {key: value for key, value in settings.items() if key not in fixed}
