"""What `fit` tries next, and what it chooses. Both follow from the record and the time that is left.

The heads come first, since on cached features they are cheap enough to cross-validate. Most of the time then
goes to one deep run. Only where there is time for several are deep recipes tried before one is chosen.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from clipft.fitting.costs import MARGIN, Costs
from clipft.fitting.criterion import is_no_worse
from clipft.fitting.recipes import DEEP_EPOCHS, FEWEST_HEAD_STEPS, WANTED_SAMPLES, Recipes
from clipft.fitting.record import FitRecord, Recipe, Stage, Trial
from clipft.fitting.splits import FOLDS, MOST_JUDGED

CURVE_SHARES = (0.5, 0.25)
FEWEST_SAMPLES = 64  # with nothing else in hand
_FEWEST_AFTER_HEADS = 240  # a shorter deep run cannot add to fitted heads
# Shares of the time, where a deep run can use the rest.
_HEADS_SHARE, _CURVE_SHARE = 0.08, 0.04
_ENOUGH_FOR_A_CURVE = 200  # judged pictures
_SOLVED = 0.995  # an accuracy that leaves nothing to gain
_FEWEST_FOR_A_RESERVE, _LEAST_RESERVE, _MOST_RESERVE = 100, 30, 500  # pictures
_ROOM_FOR_TRIALS = _LONGEST = 2.5  # times the wanted length of a deep run
_BOTH_TOWERS_FROM = 20_000  # samples with captions; fewer would teach the text tower only those by heart
_LONGEST_TRIAL_OVER_FINAL = 4


@dataclass(frozen=True)
class Search:
    costs: Costs
    recipes: Recipes
    is_usable: Callable[[str], bool]  # times a tune mode, if that has not been done
    seconds_left: Callable[[], float]
    samples: int  # that the trials have
    all_samples: float  # that the final run could have
    can_reserve: bool

    @property
    def record(self) -> FitRecord:
        return self.costs.record

    def next_trial(self) -> Trial | None:
        if self.record.tried("reserve"):
            return None
        return self._head_trial() or self._curve_trial() or self._deep_trial()

    def seconds_for(self, trial: Trial) -> float:
        """What is left once the final run has its time, whether this trial wins or the best so far."""
        recipes = [trial.recipe, *([self.winner.recipe] if self.winner else [])]
        return self.seconds_left() - max(map(self.costs.final, recipes))

    @property
    def winner(self) -> Trial | None:
        """None is the base model."""
        head, deep = self._best("head"), self._best("deep")
        if not (head and head.beats_base):
            return deep if deep and deep.beats_base else None
        return deep if deep and is_no_worse(deep, head) else head

    def choose(self) -> None:
        record, winner = self.record, self.winner
        record.winner = record.trials.index(winner) if winner else None
        record.blend, record.outlook = winner.best.blend if winner else 0.0, self._outlook()
        if reserved := self._run_with_reserve():
            record.fallback = self._final(winner)
            record.chosen, most = (
                reserved | {"train.blend": 0.75},
                _LONGEST * self._wanted(reserved) * self._growth,
            )
            most_steps = int(most / self.costs.batch_size(reserved))
        else:
            record.chosen = self._final(winner)
            most_steps = round(winner.recipe["train.steps"] * min(self._growth, 1e6)) if winner else 0
        record.chosen = self._as_final(record.chosen)
        record.fallback = record.fallback and self._as_final(record.fallback)
        if {"optim.schedule", "optim.warmup", "train.steps"} <= record.chosen.keys():
            record.most_steps = most_steps

    def missing_seconds(self, samples: int) -> float:
        """For a deep run of this length."""
        picture = next(iter(self.record.timings.values())).picture[0]
        return 2 * picture * max(samples - self._roughly_affordable, samples)

    # The heads

    def _head_trial(self) -> Trial | None:
        if not self._has_head_stage:
            return None
        if not (tried := self.record.tried("head")):
            recipe, share = self.recipes.head(self.samples), _HEADS_SHARE * self.costs.config.fit.max_time
            affordable = int(recipe["train.steps"] * share / self._folds / self.costs.steps(recipe))
            steps = min(recipe["train.steps"], max(2 * FEWEST_HEAD_STEPS, affordable))
            return Trial(recipe | {"train.steps": steps}, "head", self._folds)
        return self._neighbour("head", self._allowance(_HEADS_SHARE, tried))

    @property
    def _has_head_stage(self) -> bool:
        if "head" not in self.recipes.modes or not self.is_usable("head"):
            return False
        recipe = self.recipes.head(0) | {"train.steps": FEWEST_HEAD_STEPS}
        is_cheap = (FOLDS + 2) * self.costs.steps(recipe) < self.costs.config.fit.max_time / 2
        return bool(self.record.tried("head")) or self.costs.is_cached(recipe) or is_cheap

    def _curve_trial(self) -> Trial | None:
        """The best heads on fewer pictures. Captions have a curve too, of their recall."""
        tried = self.record.tried("curve")
        head = self.record.trials[self.record.curve_of] if tried else self._best("head")
        if not (head and head.beats_base) or len(tried) == len(CURVE_SHARES) or self.record.tried("deep"):
            return None
        share, blend = CURVE_SHARES[len(tried)], self.recipes.unless_fixed({"train.blend": head.best.blend})
        recipe = (
            head.recipe | blend | {"train.steps": math.ceil(head.recipe["train.steps"] * (1 + share) / 2)}
        )
        if tried:
            return self._if_affordable(Trial(recipe, "curve", tried[0].folds, share), math.inf)
        self.record.curve_of = self.record.trials.index(head)
        wanted = math.ceil(_ENOUGH_FOR_A_CURVE * head.folds / len(head.probability))
        seconds = min(self._allowance(_CURVE_SHARE, []), self.seconds_for(head))
        folds = min(head.folds, wanted, max(1, int(seconds / len(CURVE_SHARES) / self.costs.fold(recipe))))
        return self._if_affordable(Trial(recipe, "curve", folds, share), self.seconds_for(head) / 2)

    def _allowance(self, share: float, tried: list[Trial]) -> float:
        spent = sum(trial.seconds for trial in tried)
        return share * self.costs.config.fit.max_time - spent if self._may_go_deep else math.inf

    # The deep run

    def _deep_trial(self) -> Trial | None:
        if self.record.tried("deep"):
            return self._neighbour("deep", math.inf)
        if reserved := self._run_with_reserve():  # the heads show what it must reach
            share = {key: reserved[key] for key in reserved.keys() & {"data.reserve"}}
            return self.winner and Trial(self.winner.recipe | share, "reserve")
        if not (recipe := self._deep_recipe()):
            return None
        affordable, growth = self._affordable(recipe), min(self._growth, _LONGEST_TRIAL_OVER_FINAL)
        samples = min(self._wanted(recipe), affordable / MARGIN / (1 + growth))
        if samples < self._fewest_samples / 2:
            return None
        trial = Trial(self._sized(recipe, samples), "deep")
        # Half the time is kept for its neighbours.
        trial.folds = max(
            1, min(self._folds, int(self.seconds_for(trial) / 2 / self.costs.fold(trial.recipe)))
        )
        return trial

    def _run_with_reserve(self) -> Recipe | None:
        """A deep run that takes all the time, and is judged afterwards on the few pictures that it left."""
        pictures, costs = self.record.pictures, self.costs
        is_possible = self.can_reserve and pictures >= _FEWEST_FOR_A_RESERVE and not self.record.tried("deep")
        if not (is_possible and (recipe := self._deep_recipe())):
            return None
        if self._affordable(recipe) >= _ROOM_FOR_TRIALS * self._wanted(recipe) * self._growth:
            return None
        available = pictures * self._growth
        most = min(_MOST_RESERVE, 0.015 * costs.config.fit.max_time / costs.pair(recipe, again=True))
        # Against the base model a gain must be shown. Against the heads it is enough to show no loss.
        count = max(_LEAST_RESERVE, min(available * (0.1 if self.winner else 0.2), most))
        recipe |= self.recipes.unless_fixed({"data.reserve": float(f"{min(count / available, 0.2):.2g}")})
        samples = min(self._affordable(recipe), _LONGEST * self._wanted(recipe) * self._growth)
        if self.recipes.has_stated_length:
            return (
                self._sized(recipe, self._wanted(recipe))
                if samples >= self._wanted(recipe) or not self.winner
                else None
            )
        return self._sized(recipe, samples) if samples >= self._fewest_samples else None

    def _deep_recipe(self) -> Recipe | None:
        if not self._may_go_deep:
            return None
        modes = [mode for mode in self.recipes.modes if mode != "head" or len(self.recipes.modes) == 1]
        if "full" in modes and not self.recipes.has_classes and self._roughly_affordable >= _BOTH_TOWERS_FROM:
            modes.insert(0, "full")
        if not (mode := next(filter(self.is_usable, modes), None)):
            return None
        head, plain = self._best("head") if self.winner else None, self.recipes.plain(mode)
        recipe = self.recipes.deep(
            mode, self._affordable(plain), head.recipe if head else None, self.record.augment
        )
        if not (
            self.costs.timing(recipe).has_free_texts or self.costs.captions_per_picture * self.samples < 100
        ):
            recipe.pop("loss.extra_captions", None)
        return recipe

    @property
    def _may_go_deep(self) -> bool:
        """Even to time a deep run takes a while."""
        if self.recipes.modes == ("head",) and self._has_head_stage:
            return False
        return not self._is_solved and self._roughly_affordable >= self._fewest_samples

    @property
    def _roughly_affordable(self) -> float:
        """A step on half the patches costs about as much as two forward passes."""
        first = {"tune.mode": next(iter(self.record.timings))}
        return (self.seconds_left() - 2 * self.costs.scoring(first)) / (
            2 * self.costs.timing(first).picture[0]
        )

    def _affordable(self, recipe: Recipe) -> float:
        """The samples that a final run has time for."""
        return (self.seconds_left() - self.costs.final(recipe | {"train.steps": 0})) / self.costs.sample(
            recipe
        )

    def _wanted(self, recipe: Recipe) -> float:
        batch_size = self.recipes.batch_size(0, 16)
        if stated := self.recipes.stated_steps(self.samples, batch_size):
            return stated * batch_size
        return max(DEEP_EPOCHS * self.samples, min(WANTED_SAMPLES, 4 * DEEP_EPOCHS * self.samples))

    def _sized(self, recipe: Recipe, samples: float) -> Recipe:
        if self.recipes.has_stated_length:  # as `_wanted` counted it
            recipe = self.recipes.unless_fixed({"train.batch_size": 16}) | recipe
            return recipe | {"train.steps": max(1, int(samples / self.recipes.batch_size(0, 16)))}
        return self.recipes.with_length(recipe, samples)

    @property
    def _fewest_samples(self) -> int:
        return _FEWEST_AFTER_HEADS if self.winner else FEWEST_SAMPLES

    # Both

    def _neighbour(self, stage: Stage, allowance: float) -> Trial | None:
        """An untried neighbour of the best recipe. If every trial failed, that is the last one."""
        tried = self.record.tried(stage)
        if self._is_solved:
            return None
        known = [trial.recipe for trial in tried]
        start = self._best(stage) or min(tried, key=lambda trial: trial.recipe.get("optim.lr", 0))
        recipes = [recipe for recipe in self.recipes.neighbours(start.recipe) if recipe not in known]
        if start.failure:
            recipes = [each for each in recipes if each.get("optim.lr", 0) < start.recipe.get("optim.lr", 0)]
        trials = (self._if_affordable(Trial(recipe, stage, start.folds), allowance) for recipe in recipes)
        return next(filter(None, trials), None)

    def _if_affordable(self, trial: Trial, allowance: float) -> Trial | None:
        needed = MARGIN * trial.folds * self.costs.fold(trial.recipe)
        return trial if needed <= min(allowance, self.seconds_for(trial)) else None

    def _best(self, stage: Stage) -> Trial | None:
        """A longer run must gain something, or noise would lengthen it for ever."""
        scored = [trial for trial in self.record.tried(stage) if trial.candidates]
        return max(
            scored,
            key=lambda trial: (trial.beats_base, trial.merit - 0.002 * math.log(trial.recipe["train.steps"])),
            default=None,
        )

    @property
    def _is_solved(self) -> bool:
        return bool(self.winner and self.winner.best.accuracy >= _SOLVED)

    @property
    def _folds(self) -> int:
        """That a trial runs. One of a large set is enough."""
        return max(
            1,
            min(FOLDS**2 // self.record.folds, round(MOST_JUDGED * self.record.folds / self.record.pictures)),
        )

    @property
    def _growth(self) -> float:
        """From the trials' data to the final run's. Where pictures must be encoded first, there is none."""
        return 1.0 if self.is_limited else self.all_samples / self.samples

    @property
    def is_limited(self) -> bool:
        is_cached = next(iter(self.record.timings.values())).cached_bytes > 0
        return is_cached and self.samples < self.all_samples

    def _final(self, winner: Trial | None) -> Recipe:
        if not winner:
            return {"tune.mode": next(iter(self.record.timings)), "train.steps": 1, "train.blend": 0.0}
        recipe = winner.recipe | {"train.blend": winner.best.blend}
        affordable = self._affordable(recipe) / self.costs.batch_size(recipe) / MARGIN
        steps = min(recipe["train.steps"] * self._growth, max(recipe["train.steps"], affordable))
        return recipe | {"train.steps": round(steps)}

    def _as_final(self, recipe: Recipe) -> Recipe:
        if recipe["train.blend"] == 0:  # the base model, whatever was stated
            return self.recipes.unless_fixed(recipe) | {"train.steps": 1, "train.blend": 0.0}
        recipe = recipe | ({"data.max_pictures": self.record.pictures} if self.is_limited else {})
        if self.recipes.has_stated_length:
            del recipe["train.steps"]
        return {key: value for key, value in self.recipes.unless_fixed(recipe).items() if value is not None}

    def _outlook(self) -> str:
        if self._is_solved:
            return "The held-out training pictures are all but all right, so more time would not help."
        if self.is_limited:
            return (
                f"There was time for only {self.record.pictures:,} pictures. A higher fit.max_time uses more."
            )
        is_only_heads = not (self.record.tried("deep") or self._run_with_reserve())
        if self.winner and is_only_heads and len(self.recipes.modes) > 1 and not self._may_go_deep:
            missing = self.missing_seconds(WANTED_SAMPLES // 2)
            minutes = 5 * math.ceil((self.costs.config.fit.max_time + missing) / 300)
            return (
                f"There was time only for the heads. With fit.max_time={minutes}m, deeper layers train too."
            )
        return ""
