"""Which recipes `fit` tries, and which one wins.

Each tune mode gets short trials to find its loss and its rate. Only the best of those is trained for longer,
and only while that helps. A resume runs the same search, and finds the earlier trials in the record.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from clipft.config.checks import LEARNING_RATES
from clipft.config.schema import Config
from clipft.fitting.costs import Costs
from clipft.fitting.criterion import standard_error
from clipft.fitting.record import Candidate, FitRecord, Recipe, Trial

TOO_SLOW, DIVERGED = "too slow for the time left", "diverged"
TOO_BIG, KILLED = "does not fit in memory", "killed twice"
_RATES = [float(f"{digit}e{power}") for power in range(-7, 0) for digit in (1, 3)]
_FEWEST_STEPS, _SHORT_STEPS, _SHORT_EPOCHS = 12, 50, 2
_LONGER = 3
_MOST_LENGTHENINGS = 3
_SHORT_TRIALS_IN_ALL = 12  # a mode's search and the final run take at least this many short trials' steps
_MOST_EXTRA_CAPTIONS = 1024
_ENOUGH_TO_JUDGE = 100  # independent pictures
_MOST_GROWTH = 4  # of the final run over its trial; beyond that, the trial says little about it


def modes_of(config: Config, record: FitRecord) -> tuple[str, ...]:
    """The tune modes to try, the cheapest first. Frozen random layers have nothing to give."""
    if "tune.mode" in record.fixed:
        return (config.tune.mode,)
    return ("head", "last", "lora", "full") if config.model.pretrained else ("full",)


def plain_recipe(config: Config, record: FitRecord, mode: str, captions_per_picture: float) -> Recipe:
    """What is known of a mode's first recipe before the mode has been timed."""
    # A model's preset may name a rate, as `tiny` does for its random weights.
    is_preset = config.optim.lr != LEARNING_RATES[config.tune.mode]
    usual = (is_preset and config.optim.lr) or LEARNING_RATES[mode]
    recipe = {"tune.mode": mode, "optim.lr": min(_RATES, key=lambda rate: abs(math.log(rate / usual)))}
    if captions_per_picture < 0.5 and mode != "full" and config.tune.image_blocks != 0:  # class labels
        recipe["tune.text_blocks"] = 0
    if config.model.freeze_batch_norm and config.loss.contrastive_weight:
        recipe["loss.extra_captions"] = _MOST_EXTRA_CAPTIONS
    return {key: value for key, value in recipe.items() if key not in record.fixed}


@dataclass(frozen=True)
class Search:
    costs: Costs
    is_usable: Callable[[str], bool]  # times a tune mode, if that has not been done
    run_trial: Callable[[Recipe, float], Trial]  # takes the seconds that it may use, and records the trial
    cross_validate: Callable[[Trial, float], None]  # may find that it beats the base model after all
    seconds_left: Callable[[], float]
    has_logit_bias: bool
    all_samples: int | None

    def run(self) -> None:
        leader = None
        for mode in modes_of(self.costs.config, self.costs.record):
            if not self._has_time_for(mode):
                break
            best = self._explore(self._starting_recipe(mode)) if self.is_usable(mode) else None
            if best and self._is_in_doubt(best):
                self.cross_validate(best, self._seconds_for_trial(best.recipe, best.recipe["train.steps"]))
            if best and leader and not _is_clearly_better(best, leader):
                break  # going deeper has stopped paying
            # A head alone may have nothing to give where deeper layers do.
            leader = best if best and (best.beats_base or mode != "head") else leader

    @property
    def winner(self) -> tuple[Trial, Candidate] | None:
        """None is the base model."""
        recipes = {trial.recipe.get("tune.mode"): trial.recipe for trial in self.costs.record.trials}
        trials = [trial for recipe in recipes.values() for trial in self._eligible(recipe)]
        better = [(trial, each) for trial in trials for each in trial.candidates if each.beats_base]
        return max(better, key=lambda pair: pair[1].merit, default=None)

    def final_recipe(self) -> Recipe:
        """The winner on all the data, or on as much as the time allows."""
        costs, fixed = self.costs, self.costs.record.fixed
        if not (winner := self.winner):
            cheapest = self._unless_fixed({"tune.mode": next(iter(costs.record.timings))})
            return cheapest | {"train.steps": 1, "train.blend": 0.0}
        recipe = winner[0].recipe | self._unless_fixed({"train.blend": winner[1].blend})
        recipe = {key: value for key, value in recipe.items() if value is not None}
        stated = self._stated_steps(costs.samples)
        steps, everything = stated or recipe["train.steps"], (self.all_samples or math.inf) / costs.samples
        growth = min(everything, self._least_growth)
        spare = max(0.0, self.seconds_left() - costs.final(recipe, round(steps * growth)))
        features = costs.samples * costs.pair(recipe) if costs.is_cached(recipe) else 0
        price = steps * costs.step(recipe) + features
        growth = min(everything, math.inf if stated else _MOST_GROWTH, growth + 0.7 * spare / price)
        if growth < everything and costs.is_cached(recipe) and "data.max_pictures" not in fixed:
            recipe["data.max_pictures"] = round(growth * (costs.record.pictures - costs.record.held_out))
        recipe["train.steps"] = round(steps * growth)
        return {key: value for key, value in recipe.items() if not (stated and key == "train.steps")}

    def _is_in_doubt(self, trial: Trial) -> bool:
        """A fifth of a small set cannot show even a large gain."""
        record = self.costs.record
        is_promising = record.base is not None and trial.best.score > record.base.score
        is_small = len(trial.probability) < _ENOUGH_TO_JUDGE and not record.is_split_by_digest
        return is_promising and is_small and not (self.winner or trial.is_cross_validated)

    def _has_time_for(self, mode: str) -> bool:
        """Even timing a deeper mode takes a while, and to try it takes another pass over the pictures."""
        record, winner = self.costs.record, self.winner
        if (
            mode in record.timings
            or not winner
            or any(t.recipe.get("tune.mode") == mode for t in record.trials)
        ):
            return True
        recipe = winner[0].recipe
        return self._seconds_for_trial(recipe, 0) > record.pictures * self.costs.pair(recipe)

    def _explore(self, start: Recipe) -> Trial | None:
        start = start | {"train.steps": self._short_length(start)}
        first = self._attempt(start)
        if first and first.failure == TOO_SLOW and not self._scored(start):  # now its speed is known
            first = self._attempt(start := start | {"train.steps": self._short_length(start)})
        if not first or first.failure not in (None, DIVERGED):
            return None
        best = first
        for alternative in self._alternatives(start):
            trial = self._attempt(best.recipe | alternative)
            # Training the text tower on a few class prompts makes it forget, so that has to pay clearly.
            if (
                trial
                and trial.merit > best.merit
                and ("loss.kind" in alternative or _is_clearly_better(trial, best))
            ):
                best = trial
        best = self._walk_rate(self._walk_rate(best, -1), +1)
        wants_lower_rate = True
        for count in range(_MOST_LENGTHENINGS):
            steps = None if best.failure else self._longer(best.recipe)
            if not (steps and (longer := self._attempt(best.recipe | {"train.steps": steps}))):
                break
            if wants_lower_rate:  # a longer run often does; once it has not, that is not tried again
                lower = self._walk_rate(longer, -1)
                longer, wants_lower_rate = lower, lower is not longer
            # The first short trials can be too short to show anything.
            if longer.merit <= best.merit and (count or best.beats_base) and not self._has_stated_length:
                break
            best = longer
        return max(self._eligible(start), key=lambda trial: trial.merit, default=None)

    def _walk_rate(self, best: Trial, direction: int) -> Trial:
        while "optim.lr" in best.recipe:
            place = _RATES.index(best.recipe["optim.lr"]) + direction
            if not 0 <= place < len(_RATES) or (best.failure and direction > 0):
                break
            trial = self._attempt(best.recipe | {"optim.lr": _RATES[place]})
            if not trial or not (trial.merit > best.merit or best.failure == DIVERGED):
                break
            best = trial
        return best

    def _attempt(self, recipe: Recipe) -> Trial | None:
        """None where the trial would leave no time for the final run."""
        if not recipe["train.steps"]:
            return None
        for trial in self.costs.record.trials:
            if trial.recipe == recipe:
                return trial
        seconds = self._seconds_for_trial(recipe, recipe["train.steps"])
        is_first = not self.costs.record.trials  # a guess is no reason to try nothing at all
        if seconds < (0 if is_first else self.costs.trial(recipe, recipe["train.steps"])):
            return None
        return self.run_trial(recipe, seconds)

    def _seconds_for_trial(self, recipe: Recipe, steps: int) -> float:
        """What is left once the final run has its time, whether this recipe wins or the best so far."""
        candidates = [recipe | {"train.steps": steps}]
        if (winner := self.winner) and self.is_usable(
            winner[0].recipe.get("tune.mode", self.costs.config.tune.mode)
        ):
            candidates.append(winner[0].recipe)
        reserved = max(self.costs.final(each, self._final_steps(each)) for each in candidates)
        if self._has_stated_length:  # it may not fit at all, and the rate should still be chosen
            reserved = min(reserved, 0.7 * self.costs.config.fit.max_time)
        return self.seconds_left() - reserved

    def _final_steps(self, recipe: Recipe) -> int:
        stated = self._stated_steps(self.all_samples or self.costs.samples)
        return stated or round(recipe["train.steps"] * self._least_growth)

    def _short_length(self, recipe: Recipe) -> int:
        if scored := self._scored(recipe):
            return scored[0].recipe["train.steps"]
        costs, epoch = self.costs, math.ceil(self.costs.samples / self._batch_size)
        spare = self._seconds_for_trial(recipe, 0) - costs.trial(recipe, 0)
        affordable = int(spare / costs.step(recipe) / _SHORT_TRIALS_IN_ALL / (2 if costs.on_gpu else 1))
        if affordable < _FEWEST_STEPS and self.winner:
            return 0  # so few steps would not catch up with a cheaper mode
        steps = max(_FEWEST_STEPS, min(affordable, max(_SHORT_STEPS, _SHORT_EPOCHS * epoch)))
        return min(steps, self._stated_steps(costs.samples) or steps)

    def _longer(self, recipe: Recipe) -> int | None:
        steps = recipe["train.steps"]
        if later := [n for trial in self._scored(recipe) if (n := trial.recipe["train.steps"]) > steps]:
            return min(later)
        stated = self._stated_steps(self.costs.samples)
        for wanted in (stated or _LONGER * steps, _LONGER * steps, 2 * steps):
            is_in_range = steps < wanted <= (stated or wanted)
            if is_in_range and self.costs.trial(recipe, wanted) <= self._seconds_for_trial(recipe, wanted):
                return wanted
        return None

    def _scored(self, recipe: Recipe) -> list[Trial]:
        """The trials of this recipe's tune mode that ran to their end."""
        mode, trials = recipe.get("tune.mode"), self.costs.record.trials
        return [
            each
            for each in trials
            if each.recipe.get("tune.mode") == mode and each.failure in (None, DIVERGED)
        ]

    def _eligible(self, recipe: Recipe) -> list[Trial]:
        """Where the user has set the length, only the trials that come nearest to it."""
        trials = [trial for trial in self._scored(recipe) if not trial.failure]
        longest = max((trial.recipe["train.steps"] for trial in trials), default=0)
        return [
            each for each in trials if each.recipe["train.steps"] == longest or not self._has_stated_length
        ]

    def _alternatives(self, start: Recipe) -> Iterator[Recipe]:
        if self.has_logit_bias and "loss.kind" not in self.costs.record.fixed:
            yield {"loss.kind": "softmax"}
        if "tune.text_blocks" in start:
            yield {"tune.text_blocks": None}

    def _starting_recipe(self, mode: str) -> Recipe:
        costs = self.costs
        recipe = plain_recipe(costs.config, costs.record, mode, costs.captions_per_picture)
        if not (costs.timing(recipe).has_free_texts or costs.distinct_captions <= 3 * self._batch_size):
            recipe.pop("loss.extra_captions", None)
        return recipe | self._unless_fixed({"train.batch_size": self._batch_size})

    @property
    def _batch_size(self) -> int:
        """Small data needs many steps more than it needs large batches."""
        if "train.batch_size" in self.costs.record.fixed:
            return self.costs.config.train.batch_size
        return max(size for size in (32, 64, 128, 256) if size == 32 or 64 * size <= self.costs.samples)

    @property
    def _least_growth(self) -> float:
        record = self.costs.record
        return record.pictures / (record.pictures - record.held_out)

    @property
    def _has_stated_length(self) -> bool:
        return self._stated_steps(1) is not None

    def _stated_steps(self, samples: int) -> int | None:
        train, fixed = self.costs.config.train, self.costs.record.fixed
        if "train.steps" in fixed and train.steps:
            return train.steps
        return train.epochs * math.ceil(samples / self._batch_size) if "train.epochs" in fixed else None

    def _unless_fixed(self, recipe: Recipe) -> Recipe:
        return {key: value for key, value in recipe.items() if key not in self.costs.record.fixed}


def _is_clearly_better(trial: Trial, other: Trial) -> bool:
    gain = np.array(trial.probability) - (other.probability or 0.0)
    return bool(gain.mean() > standard_error(gain))
