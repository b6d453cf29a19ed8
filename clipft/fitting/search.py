"""What `fit` tries next, and what it chooses. Both follow from the record and the time that is left.

The heads come first, since on cached features they are cheap enough to cross-validate. Most of the time then
goes to one deep run. Only where there is time for several are deep recipes tried before one is chosen.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from clipft.fitting.costs import MARGIN, Costs
from clipft.fitting.criterion import is_no_worse
from clipft.fitting.deep import DeepPlanner
from clipft.fitting.recipes import FEWEST_HEAD_STEPS, Recipes
from clipft.fitting.record import TOO_BIG, TOO_SLOW, FitRecord, Recipe, Stage, Trial
from clipft.fitting.splits import FOLDS, MOST_JUDGED

CURVE_SHARES = (0.5, 0.25)
_HEADS_SHARE, _CURVE_SHARE = 0.08, 0.04  # of the time, where a deep run can use the rest
_ENOUGH_FOR_A_CURVE = 200  # judged pictures
_FEWEST_FOR_A_RESERVE = 100  # independent pictures
_MOST_RESIZINGS = 3
_UNTIL_JUDGED = 0.75  # the blend of a run that is judged at its end


@dataclass(frozen=True)
class Search:
    costs: Costs
    recipes: Recipes
    is_usable: Callable[[str], bool]  # times a tune mode, if that has not been done
    seconds_left: Callable[[], float]
    samples: int  # that the trials have
    independent: int  # of the pictures that judge them, counting copies and groups once
    all_samples: float  # that the final run could have
    can_reserve: bool

    @property
    def record(self) -> FitRecord:
        return self.costs.record

    def next_trial(self) -> Trial | None:
        if self.record.tried("reserve"):
            return None
        return self._curve_trial() or self._head_trial() or self._deep_trial()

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

    @property
    def may_go_deep(self) -> bool:
        has_only_heads = self.recipes.modes == ("head",) and self._has_head_stage
        return not (has_only_heads or self._is_solved) and self.deep.has_time

    @property
    def deep(self) -> DeepPlanner:
        head = self._best("head")
        heads = head.recipe if head and head.beats_base else None
        return DeepPlanner(
            self.costs, self.recipes, self.is_usable, self.seconds_left(), self.samples, self._growth, heads
        )

    @property
    def is_limited(self) -> bool:
        """Whether pictures must be encoded before they are trained on, and not all were."""
        return self.record.timings[self.costs.first_mode].cached_bytes > 0 and self.samples < self.all_samples

    def choose(self) -> bool:
        """Puts the choice in the record. False if there was no time for anything."""
        record, winner, run = self.record, self.winner or self._earlier_winner(), self._run_with_reserve()
        if not (record.trials or run):
            return False
        record.winner = record.trials.index(winner) if winner else None
        record.blend, record.outlook = winner.best.blend if winner else 0.0, "" if run else self._outlook()
        record.chosen = self._as_final(self._on_all_the_data(winner))
        if run:
            record.fallback, record.chosen = (
                record.chosen,
                self._as_final(run | {"train.blend": _UNTIL_JUDGED}),
            )
        if {"optim.schedule", "optim.warmup", "train.steps"} <= record.chosen.keys():
            steps = self.deep.longest / self.costs.batch_size(run) if run else record.chosen["train.steps"]
            record.most_steps = int(min(steps, 1e9))
        return True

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
        """The first heads that beat the base model, on fewer pictures."""
        record, tried = self.record, self.record.tried("curve")
        head = record.trials[tried[0].part_of or 0] if tried else self._best("head")
        if not (head and head.beats_base) or len(tried) == len(CURVE_SHARES) or record.tried("deep"):
            return None
        share, recipe = CURVE_SHARES[len(tried)], head.recipe | {"train.blend": head.best.blend}
        recipe["train.steps"] = math.ceil(recipe["train.steps"] * (1 + share) / 2)
        trial, spare = (
            Trial(recipe, "curve", share=share, part_of=record.trials.index(head)),
            self.seconds_for(head),
        )
        if tried:
            trial.folds = tried[0].folds
            return self._if_affordable(trial, spare)
        wanted = math.ceil(_ENOUGH_FOR_A_CURVE * head.folds / len(head.probability))
        seconds = min(self._allowance(_CURVE_SHARE, []), spare) / len(CURVE_SHARES)
        trial.folds = min(head.folds, wanted, max(1, int(seconds / self.costs.fold(recipe))))
        return self._if_affordable(trial, spare / len(CURVE_SHARES))

    def _allowance(self, share: float, tried: list[Trial]) -> float:
        spent = sum(trial.seconds for trial in tried)
        return share * self.costs.config.fit.max_time - spent if self.may_go_deep else math.inf

    def _deep_trial(self) -> Trial | None:
        tried = self.record.tried("deep")
        if len(tried) >= _MOST_RESIZINGS or any(trial.failure not in (TOO_SLOW, TOO_BIG) for trial in tried):
            return self._neighbour("deep", math.inf)
        if run := self._run_with_reserve():  # the heads show what it must reach
            return self.winner and Trial(
                self.winner.recipe | {"data.reserve": run["data.reserve"]}, "reserve"
            )
        too_big = [self.recipes.mode_of(trial.recipe) for trial in tried if trial.failure == TOO_BIG]
        recipe = self.may_go_deep and self.deep.recipe(too_big)
        if not (recipe and (sized := self.deep.as_trial(recipe))):
            return None
        trial = Trial(sized, "deep")
        for_its_folds = self.seconds_for(trial) / 2  # the rest is for its neighbours
        trial.folds = max(1, min(self._folds, int(for_its_folds / self.costs.fold(sized))))
        return trial

    def _run_with_reserve(self) -> Recipe | None:
        """A deep run that takes all the time, and is judged afterwards on the few pictures that it left."""
        is_possible = self.can_reserve and self.independent >= _FEWEST_FOR_A_RESERVE and self.may_go_deep
        if self.record.tried("deep") or not (is_possible and (recipe := self.deep.recipe())):
            return None
        if tried := self.record.tried("reserve"):
            return self.deep.in_one_run(recipe | {"data.reserve": tried[0].recipe["data.reserve"]})
        if (deep := self.deep).has_room_for_trials(recipe):
            return None
        return deep.in_one_run(recipe | {"data.reserve": deep.reserve(recipe, self.independent)})

    def _neighbour(self, stage: Stage, allowance: float) -> Trial | None:
        """An untried neighbour of the best recipe. If every trial failed, it has a lower rate."""
        tried = self.record.tried(stage)
        if self._is_solved:
            return None
        known = [trial.recipe for trial in tried]
        start = self._best(stage) or min(tried, key=lambda trial: trial.recipe.get("optim.lr", 0))
        went_too_far = not start.beats_base or start.best.blend < 1
        recipes = [each for each in self.recipes.neighbours(start.recipe, went_too_far) if each not in known]
        if start.failure:
            recipes = [each for each in recipes if each.get("optim.lr", 0) < start.recipe.get("optim.lr", 0)]
        trials = (self._if_affordable(Trial(recipe, stage, start.folds), allowance) for recipe in recipes)
        return next(filter(None, trials), None)

    def _if_affordable(self, trial: Trial, allowance: float) -> Trial | None:
        needed = MARGIN * trial.folds * self.costs.fold(trial.recipe)
        return trial if needed <= min(allowance, self.seconds_for(trial)) else None

    def _best(self, stage: Stage) -> Trial | None:
        """A longer run must gain something, or noise would lengthen it for ever."""
        return max(
            (trial for trial in self.record.tried(stage) if trial.candidates),
            key=lambda trial: (trial.beats_base, trial.merit - 0.002 * math.log(trial.recipe["train.steps"])),
            default=None,
        )

    def _earlier_winner(self) -> Trial | None:
        best = self._best("earlier")
        return (
            best if best and best.beats_base and self.is_usable(self.recipes.mode_of(best.recipe)) else None
        )

    @property
    def _is_solved(self) -> bool:
        return bool(self.winner and self.winner.best.accuracy == 1)

    @property
    def _folds(self) -> int:
        """That a trial runs. One of a large set is enough."""
        dealt = self.record.folds
        return max(1, min(FOLDS**2 // dealt, round(MOST_JUDGED * dealt / self.independent)))

    @property
    def _growth(self) -> float:
        return 1.0 if self.is_limited else self.all_samples / self.samples

    def _on_all_the_data(self, winner: Trial | None) -> Recipe:
        if not winner:
            return self.recipes.plain(self.costs.first_mode) | {"train.steps": 1, "train.blend": 0.0}
        recipe, steps = winner.recipe | {"train.blend": winner.best.blend}, winner.recipe["train.steps"]
        affordable = (
            self.costs.affordable(recipe, self.seconds_left()) / self.costs.batch_size(recipe) / MARGIN
        )
        return recipe | {"train.steps": round(min(steps * self._growth, max(steps, affordable)))}

    def _as_final(self, recipe: Recipe) -> Recipe:
        final = {key: value for key, value in self.recipes.unless_fixed(recipe).items() if value is not None}
        if recipe["train.blend"] == 0:  # the base model, whatever was stated
            return final | {"train.steps": 1, "train.blend": 0.0}
        if self.recipes.has_stated_length:
            final.pop("train.steps", None)
        return final | ({"data.max_pictures": self.record.pictures} if self.is_limited else {})

    def _outlook(self) -> str:
        if self._is_solved:
            return "The model makes no mistake on the pictures that judged it, so more time would not help."
        if self.winner and len(self.recipes.modes) > 1 and not self._best("deep"):
            minutes = 5 * math.ceil((self.costs.config.fit.max_time + self.deep.missing_seconds()) / 300)
            return (
                f"There was time only for the heads. With fit.max_time={minutes}m, deeper layers train too."
            )
        return ""
