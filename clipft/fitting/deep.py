"""Size a deep run to the time that is left, from the measured speed."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from clipft.fitting.costs import MARGIN, Costs
from clipft.fitting.recipes import DEEP_EPOCHS, WANTED_SAMPLES, Recipes
from clipft.fitting.record import Recipe

FEWEST_SAMPLES = 64  # with nothing else in hand
_FEWEST_AFTER_HEADS = 320  # a shorter deep run cannot add to fitted heads
_LEAST_RESERVE, _MOST_RESERVE, _LARGEST_RESERVE_SHARE = 30, 500, 0.2
_RESERVE_PASS = 0.015  # of the time
_ROOM_FOR_TRIALS = _LONGEST = 2.5  # times the wanted length
_BOTH_TOWERS_FROM = 20_000  # samples with captions; the text tower would learn fewer by heart
_FEW_CAPTIONS = 100


@dataclass(frozen=True)
class DeepPlanner:
    """Lengths are in samples."""

    costs: Costs
    recipes: Recipes
    is_usable: Callable[[str], bool]
    seconds_left: float
    samples: int  # that the trials have
    growth: float  # from those to the final run's
    heads: Recipe | None  # that have beaten the base model

    @property
    def has_time(self) -> bool:
        """Even to time a deep run takes a while, so this is only a guess."""
        is_timed = self.costs.first_mode != "head" or len(self.recipes.modes) == 1
        return is_timed or self._roughly_affordable >= self._fewest

    @property
    def is_short_of_time(self) -> bool:
        """To train all the blocks for as long as the data wants."""
        return self._roughly_affordable < self.wanted * self.growth

    def missing_seconds(self) -> float:
        """For a run that is worth making."""
        samples = WANTED_SAMPLES / 2 if self.heads else 2 * FEWEST_SAMPLES
        return self._rough_sample * max(samples - self._roughly_affordable, samples)

    def recipe(self, too_big: Collection[str] = ()) -> Recipe | None:
        """Without its length."""
        costs, recipes = self.costs, self.recipes
        modes = [mode for mode in recipes.modes if mode != "head" or len(recipes.modes) == 1]
        if "full" in modes and not recipes.has_classes and self._roughly_affordable >= _BOTH_TOWERS_FROM:
            modes.insert(0, "full")
        if not (mode := next((mode for mode in modes if mode not in too_big and self.is_usable(mode)), None)):
            return None
        recipe = recipes.deep(mode, self.heads)
        if (
            not costs.timing(recipe).has_free_texts
            and costs.captions_per_picture * self.samples > _FEW_CAPTIONS
        ):
            recipe.pop("loss.extra_captions", None)
        return recipe

    def as_trial(self, recipe: Recipe) -> Recipe | None:
        """It leaves the time to be repeated on all the data."""
        affordable = self.costs.affordable(recipe, self.seconds_left)
        samples = min(self.wanted, affordable / MARGIN / (1 + min(self.growth, 4)))
        if self.recipes.has_stated_length and self.heads and affordable < self.wanted * self.growth:
            return None
        return (
            self.recipes.with_length(recipe, samples)
            if samples >= min(self._fewest / 2, self.wanted)
            else None
        )

    def has_room_for_trials(self, recipe: Recipe) -> bool:
        return (
            self.costs.affordable(recipe, self.seconds_left) >= _ROOM_FOR_TRIALS * self.wanted * self.growth
        )

    def reserve(self, recipe: Recipe, independent: int) -> float:
        """The share of the pictures to judge it on, of which so many are neither copies nor of one group."""
        available = self.costs.record.pictures * self.growth
        in_time = _RESERVE_PASS * self.costs.config.fit.max_time / self.costs.pair(recipe, again=True)
        # Against the base model a gain must be shown. Against the heads it is enough to show no loss.
        usual = min(0.1 if self.heads else _LARGEST_RESERVE_SHARE, min(_MOST_RESERVE, in_time) / available)
        return float(
            f"{min(max(usual, _LEAST_RESERVE / independent / self.growth), _LARGEST_RESERVE_SHARE):.2g}"
        )

    def in_one_run(self, recipe: Recipe) -> Recipe | None:
        """It takes all the time."""
        affordable = self.costs.affordable(recipe, self.seconds_left)
        if self.recipes.has_stated_length:
            fits = affordable >= self.wanted * self.growth or not self.heads
            return self.recipes.with_length(recipe, self.wanted) if fits else None
        return (
            self.recipes.with_length(recipe, min(affordable, self.longest))
            if affordable >= self._fewest
            else None
        )

    @property
    def wanted(self) -> float:
        usual = max(DEEP_EPOCHS * self.samples, min(WANTED_SAMPLES, 4 * DEEP_EPOCHS * self.samples))
        return self.recipes.stated_samples(self.samples) or usual

    @property
    def longest(self) -> float:
        return _LONGEST * self.wanted * self.growth

    @property
    def _fewest(self) -> int:
        return _FEWEST_AFTER_HEADS if self.heads else FEWEST_SAMPLES

    @property
    def _rough_sample(self) -> float:
        """A step costs about as much as three forward passes."""
        return 3 * self.costs.record.timings[self.costs.first_mode].picture[0]

    @property
    def _roughly_affordable(self) -> float:
        return (
            self.seconds_left - 2 * self.costs.scoring({"tune.mode": self.costs.first_mode})
        ) / self._rough_sample
