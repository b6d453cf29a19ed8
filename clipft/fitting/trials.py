"""What the phases of `fit` work with: the recipes, the model's speed, and one trial on one fold."""

import math
import time
from dataclasses import replace
from functools import partial

import numpy as np

from clipft.data.datasets import Datasets, combine_filled, open_general
from clipft.data.holdout.split import sample_pictures
from clipft.errors import ConfigError, DivergedError, DoesNotFitError, first_line
from clipft.fitting import text
from clipft.fitting.criterion import judge
from clipft.fitting.driver import Driver
from clipft.fitting.pictures import at_most, is_remote, open_for_fit, size_of
from clipft.fitting.probes import measure_speed
from clipft.fitting.recipes import FEWEST_HEAD_STEPS, Recipes
from clipft.fitting.record import Fold, Settings, Speed, Trial
from clipft.memory.launch_plan import planned_for
from clipft.models import build
from clipft.optim.schedule import Pace
from clipft.reporting import console
from clipft.run.trainer import FittedHeads, Trainer
from clipft.util.devices import is_gpu
from clipft.util.units import format_seconds

FEWEST_PICTURES, _MOST_PICTURES, _UNSTATED_SIZE = 48, 20_000, 1_000_000
_TRIAL_SHARE = 0.4  # of the time that is left, since the final run needs the rest
_MOST_SAVING = 0.03  # of all the time
_IN_A_TRIAL = {"train.blend": 0.5, "data.max_skipped": 1.0}  # the plan leaves room to blend; a fold is small


class Trials:
    """It loads the model, for the heads if there are any."""

    def __init__(self, fit: Driver) -> None:
        self.fit, self.has_tried, self.refused = fit, False, set[str]()
        self.data = data = open_for_fit(fit)
        config, size, most = fit.config, size_of(data.train), _MOST_PICTURES
        if is_remote(data) and not is_gpu(fit.launch.device):  # it would download more than it can encode
            most = min(most, max(FEWEST_PICTURES, int(4 * config.fit.max_time)))
        with fit.group.together():
            self.sources = at_most(most, data, config)
            self.pictures = len(sample_pictures(self.sources, most, config.seed))
            encoder = build.skeleton(config, build.stored_model(config, None).source)
        self.has_all = self.pictures < most
        samples = data.train.size or (self.pictures if self.has_all else _UNSTATED_SIZE)
        blocks = len(encoder.image.layers.blocks), len(encoder.text.layers.blocks)
        has_bias, items = encoder.logit_bias is not None, int((data.train.item_sizes > 1).sum())
        self.recipes = Recipes(config, fit.record.fixed, samples, size, *blocks, has_bias, items)
        before = fit.seconds_left()
        self._load()
        # Saving takes about as long, but for the start of the libraries, which a short run would overrate.
        self.saving = min(before - fit.seconds_left(), _MOST_SAVING * config.fit.max_time)
        self._device = planned_for(fit.group, fit.launch.device)
        if self._device not in fit.record.speeds:
            fit.record.speeds[self._device] = measure_speed(fit.model.trainer)
        self.scored = size_of(data.val, open_general(config))
        if self.scoring > 1.5 * max(config.fit.max_time, 60):  # the first passes are the slowest
            raise ConfigError(
                f"Scoring the validation data takes about {format_seconds(self.scoring)} here, which is more "
                f"than fit.max_time.\nUse {text.max_time(4 * self.scoring)}, or less validation data."
            )
        self.is_cached = self.has_heads and bool(fit.model.trainer.encoder.is_cached)
        if not (self.is_cached or is_gpu(fit.launch.device)) and self.recipes.deep_modes:
            self.has_heads &= 500 * FEWEST_HEAD_STEPS * self.speed.picture < config.fit.max_time

    @property
    def speed(self) -> Speed:
        return self.fit.record.speeds[self._device]

    @property
    def pair(self) -> float:
        """The seconds to encode a picture and its new captions."""
        return self.recipes.size.seconds(self.speed) / self.recipes.size.pictures

    @property
    def scoring(self) -> float:
        return self.speed.in_fp32 * self.scored.seconds(self.speed)

    def note_speed(self, seconds: float, expected: float) -> None:
        """Real work tells a CPU's speed better than the first passes did, unless the cache has done it."""
        if seconds > expected / 3 > 0 and not is_gpu(self.fit.launch.device):
            picture, caption = (each * seconds / expected for each in self.speed[:2])
            self.fit.record.speeds[self._device] = Speed(picture, caption, self.speed.in_fp32)

    def closing(self, is_deep: bool) -> float:
        """The seconds for the final scores and for saving."""
        if self.is_cached and not is_deep:
            return 0.02 * self.scoring + self.saving
        return 1.1 * self.scoring + 3 * self.saving

    def spare(self, is_deep: bool = False) -> float:
        """Without a cache, the base model has yet to be scored."""
        return self.fit.seconds_left() - self.closing(is_deep) - (0 if self.is_cached else self.scoring)

    def borrow(self, settings: Settings, data: Datasets, heads: FittedHeads | None = None) -> Trainer:
        return self.fit.model.lend(self.fit.launch_of(settings | _IN_A_TRIAL), data, heads)

    def can_load(self, settings: Settings, data: Datasets) -> bool:
        """A model may have no head or no blocks, and the memory may be too small."""
        mode = settings.get("tune.mode", self.fit.config.tune.mode)
        try:
            self.borrow(settings, data)
        except (ConfigError, DoesNotFitError) as error:
            has_heads = self.fit.record.heads and self.recipes.may_keep_heads
            is_last = not has_heads and mode == (self.recipes.deep_modes or ("head",))[-1]
            if is_last or (self.fit.group.world > 1 and not error.on_every_rank):
                raise
            self.refused.add(mode)
            console.say(f"Passing over tune={mode}: {first_line(error)}")
        return mode not in self.refused

    def run(self, trial: Trial, settings: Settings, data: Datasets, heads: FittedHeads | None = None) -> None:
        """Train on the trial's next fold, for as long as one may take, and judge each blend."""
        fit, record, before = self.fit, self.fit.record, self.fit.seconds_left()
        is_deep, task = trial is record.deep, self.recipes.task
        blends = self.recipes.blends(task.deep if is_deep else task.heads)
        seconds = _TRIAL_SHARE * self.spare(is_deep)
        # Every launch makes a trial, or a short train.max_time would never let it end.
        needed = trial.folds[-1].seconds if trial.folds else min(seconds, trial.seconds)
        fit.check(needed if self.has_tried else None)
        if is_deep and (deadline := fit.launch.deadline):
            seconds = min(seconds, fit.group.gather(deadline.at - time.time())[0] / 2)
        self.has_tried = True
        try:
            trainer = self.borrow(settings, data, heads)
            state, stops = trainer.state, trainer.stop_conditions(fit.signals)
            pace = Pace(state.total_steps, least_steps=1 if is_deep else FEWEST_HEAD_STEPS // 2)

            def steer() -> None:
                left = seconds - (before - fit.seconds_left())
                state.total_steps = pace.total_steps(state.step, state.total_steps, left)

            with console.quiet():  # a trial is meant to find out whether its loss runs away
                trainer.rehearse(replace(stops, deadline=None), steer)
            known = record.heads.folds[len(trial.folds) :] if record.heads else []
            judged = {0.0: known[0].blends[0.0]} if known else {}
            for blend in sorted({0.0, *blends} - {*judged}):
                # In the precision of training, so that the cache serves both.
                with trainer.evaluator(blend, fit.check, in_fp32=False) as evaluator:
                    assert data.val
                    embedded = evaluator.embed(data.val)
                judged[blend] = fit.group.first(partial(judge, embedded, fit.config.eval.metric))
            pictures = len(np.unique(np.concatenate([part.picture_digests() for part in data.train.parts])))
            trial.folds.append(Fold(pictures, state.step, before - fit.seconds_left(), judged))
        except (DivergedError, DoesNotFitError) as error:
            trial.failure = fit.failure_of(error)
        fit.save(has_trained=True)
        console.say(text.trial_line(record, trial, fit.seconds_left()))

    def _load(self) -> None:
        config, recipes, data = self.fit.config, self.recipes, self.data
        if self.sources is not data.sources:
            data = replace(data, train=combine_filled(self.sources, config.data))
        self.has_heads = bool(config.model.pretrained or not recipes.deep_modes)
        self.has_heads = self.has_heads and self.can_load(recipes.heads(self.pictures), data)
        for mode in () if self.has_heads else recipes.deep_modes:
            if self.can_load(recipes.deep(mode, math.inf, Speed(1, 0)).settings, self.data):
                break
