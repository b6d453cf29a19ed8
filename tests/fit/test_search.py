"""The search's decisions, on made-up trials and a made-up clock."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import zscore
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import clipft
from clipft.fitting.costs import Costs, Size
from clipft.fitting.criterion import judge, merit
from clipft.fitting.depth import blocks_to_train, explained_variance
from clipft.fitting.recipes import Recipes, Traits
from clipft.fitting.record import DIVERGED, TOO_SLOW, Candidate, FitRecord, Timing
from clipft.fitting.search import Search
from clipft.fitting.steering import Pace
from clipft.inference.embedded_set import EmbeddedSet
from clipft.optim.schedule import Schedule

CPU, GPU = 0.2, 0.002  # seconds to encode a picture


class World:
    """`quality` gives a recipe's score, or None where it diverges. The base model scores 0.3."""

    def __init__(
        self,
        quality,
        seconds,
        picture=CPU,
        pictures=500,
        all_samples=None,
        drift=0,
        too_big=(),
        groups=None,
        slowness=1,
    ):
        self.quality, self.left, self.drift, self.pictures = quality, seconds, drift, pictures
        self.slowness = slowness
        self.deep = Timing(2, 2, (picture, picture), (0, 0), 1, 3 * picture, 0, True)
        head = replace(self.deep, picture=(picture, 0.001), step=0.002, cached_bytes=int(picture == CPU))
        self.record = FitRecord([], [], timings={"head": head}, pictures=pictures, folds=4)
        config = clipft.load_config("model=siglip-b-16", f"fit.max_time={seconds}")
        self.costs = Costs(config, self.record, 0.02, Size(300, 6))

        def is_usable(mode):
            return mode not in too_big and self.record.timings.setdefault(mode, self.deep)

        recipes = Recipes(config, self.record, Traits(12, True), has_classes=True)
        search = Search(
            self.costs,
            recipes,
            is_usable,
            lambda: self.left,
            pictures,
            groups or pictures,
            all_samples or pictures,
            True,
        )
        while trial := search.next_trial():
            self.run(trial, search.seconds_for(trial))
        search.choose()
        self.chosen = self.record.chosen

    def seconds(self, recipe):
        each = self.record.timings[recipe["tune.mode"]].step
        return recipe["train.steps"] * recipe["train.batch_size"] * each * self.slowness

    def run(self, trial, allowed):
        recipe, score = trial.recipe, self.quality(trial.recipe)
        trial.overhead, trial.step_seconds = 3, self.seconds(recipe) / recipe["train.steps"]
        trial.seconds = trial.folds * (3 + self.seconds(recipe))
        self.record.trials.append(trial)
        if trial.stage == "deep" and trial.seconds > allowed:
            trial.failure, self.left = TOO_SLOW, self.left - 8 * trial.step_seconds
            return
        self.left -= trial.seconds
        if score is None:
            trial.failure = DIVERGED
            return
        for blend, share in ((0.5, 0.9), (0.8, 0.97), (1.0, 1.0)):
            own, moved = 0.3 + share * (score - 0.3), blend**2 * self.drift
            trial.candidates.append(
                Candidate(blend, own, own, moved, merit(own, 0.3, moved, recipe["tune.mode"]), own > 0.35)
            )
        noise = np.random.default_rng(len(self.record.trials)).normal(
            0, 0.01, trial.folds * self.pictures // 4
        )
        trial.probability = (trial.best.score + noise).tolist()

    def stages(self):
        return [trial.stage for trial in self.record.trials]


def peaked(head_rate=3e-4, deep_rate=1.5e-5, depth_gain=0.05):
    def quality(recipe):
        is_deep = recipe["tune.mode"] != "head"
        off = abs(math.log10(recipe["optim.lr"] / (deep_rate if is_deep else head_rate)))
        return 0.8 - 0.2 * off - 1 / recipe["train.steps"] + depth_gain * is_deep

    return quality


@pytest.mark.parametrize("seconds", [900, 1800, 3600])
def test_on_a_cpu_most_of_the_time_goes_to_one_deep_run_from_the_fitted_heads(seconds):
    world = World(peaked(), seconds)
    chosen, heads = world.chosen, world.record.fallback
    assert "deep" not in world.stages() and world.stages()[-1] == "reserve"
    assert 0.5 * seconds < world.seconds(chosen) < world.left - 2 * 300 * CPU
    assert (chosen["tune.image_blocks"], chosen["tune.text_blocks"], chosen["data.reserve"]) == (12, 0, 0.1)
    assert (chosen["tune.head_steps"], chosen["optim.head_lr"]) == (heads["train.steps"], heads["optim.lr"])


def test_more_time_gives_a_longer_deep_run():
    seconds = [(world := World(peaked(), limit)).seconds(world.chosen) for limit in (600, 1200, 2400, 4800)]
    assert seconds == sorted(set(seconds))


def test_with_little_time_it_keeps_the_heads_and_names_the_time_that_would_go_deeper():
    world = World(peaked(), 200)
    assert (world.chosen["tune.mode"], world.record.fallback) == ("head", None)
    minutes = int(world.record.outlook.partition("fit.max_time=")[2].partition("m")[0])
    assert World(peaked(), 60 * minutes).chosen["tune.mode"] == "last"


@pytest.mark.parametrize("rate", [5e-6, 1.5e-5, 1.5e-4])
def test_a_fast_device_tries_deep_recipes_and_trains_the_best_on_everything(rate):
    world = World(peaked(deep_rate=rate), 1800, GPU)
    assert (world.chosen["tune.mode"], world.chosen["optim.lr"]) == ("last", rate)
    assert "data.reserve" not in world.chosen and not world.record.fallback


@pytest.mark.parametrize(("drift", "rate"), [(0, 5e-5), (0.4, 5e-6)])
def test_a_higher_rate_is_tried_first_unless_a_blend_had_to_hold_the_model_back(drift, rate):
    rates = (
        trial.recipe["optim.lr"] for trial in World(peaked(), 1800, GPU, drift=drift).record.tried("deep")
    )
    assert list(dict.fromkeys(rates))[:2] == [1.5e-5, rate]


def test_a_deep_recipe_that_loses_to_the_heads_is_not_chosen():
    assert World(peaked(depth_gain=-0.05), 1800, GPU).chosen["tune.mode"] == "head"


def test_where_all_the_blocks_do_not_fit_in_memory_it_takes_lora():
    assert World(peaked(), 1800, too_big=["last"]).chosen["tune.mode"] == "lora"


def test_a_few_groups_make_no_reserve_so_the_deep_recipe_is_tried_on_a_fold():
    world = World(peaked(), 1800, groups=10)
    assert (world.chosen["tune.mode"], world.record.fallback, world.stages()[-1]) == ("last", None, "deep")
    assert world.seconds(world.chosen) < world.left


def test_a_deep_trial_that_proves_too_slow_is_sized_again():
    world = World(peaked(), 3600, groups=10, slowness=2)
    assert [trial.failure for trial in world.record.tried("deep")][:2] == [TOO_SLOW, None]
    assert world.chosen["tune.mode"] == "last" and world.seconds(world.chosen) < world.left


def test_it_ends_early_when_the_heads_leave_nothing_to_gain():
    world = World(lambda recipe: 1.0, 1800)
    assert world.stages() == ["head", "curve", "curve"] and "more time would not help" in world.record.outlook


@pytest.mark.parametrize("rate", [3e-5, 3e-3])
def test_with_time_it_finds_the_heads_rate(rate):
    assert World(peaked(rate), 36_000).chosen["optim.head_lr"] == rate


@pytest.mark.parametrize(("drift", "blend"), [(0.1, 1), (0.15, 0.8), (0.3, 0.5), (2, 0.5)])
def test_it_gives_up_a_little_of_the_gain_where_that_prevents_forgetting(drift, blend):
    assert World(peaked(), 200, drift=drift).chosen["train.blend"] == blend


def test_it_walks_down_from_rates_that_diverge():
    world = World(lambda recipe: peaked(3e-5)(recipe) if recipe["optim.lr"] < 1e-4 else None, 36_000)
    assert world.chosen["optim.head_lr"] == 3e-5


@pytest.mark.parametrize("picture", [CPU, GPU])
def test_where_nothing_helps_the_base_is_chosen_or_is_the_fallback(picture):
    record = World(lambda recipe: 0.31, 900, picture).record
    assert (record.fallback or record.chosen)["train.blend"] == 0 and record.winner is None


def test_data_that_there_was_no_time_to_encode_is_limited_by_a_stated_key():
    world = World(peaked(), 900, all_samples=1_000_000)
    assert world.chosen["data.max_pictures"] == world.record.fallback["data.max_pictures"] == 500


def test_without_a_cache_the_final_run_takes_more_of_the_data_than_the_trials():
    world = World(peaked(), 1800, GPU, all_samples=1_000_000)
    assert "data.max_pictures" not in world.chosen and 0.5 * 1800 < world.seconds(world.chosen) < world.left


def paced(seconds_of, planned, most=10_000):
    """The rate of each step, the final length, and the time that is left of 1,000 s."""
    pace, schedule = Pace(1, most, 1000, 100, seconds_of(1)), Schedule(1.0, 5, "wsd")
    rates, total, left = [], planned, 1000
    while len(rates) < total:
        rates.append(schedule(len(rates) + 1, total))
        left -= seconds_of(len(rates))
        total = pace.total_steps(len(rates), total, left)
    return rates, total, left - 100 * seconds_of(total) / seconds_of(1)


@pytest.mark.parametrize("planned", [30, 100, 300])
@pytest.mark.parametrize("slower_from", [20, math.inf])
def test_a_run_uses_its_time_whatever_was_planned_and_is_the_run_that_its_length_names(planned, slower_from):
    rates, total, left = paced(lambda step: 9 if step < slower_from else 18, planned)
    assert -55 < left < 40
    assert rates == [Schedule(1.0, 5, "wsd")(step, total) for step in range(1, total + 1)]


def test_a_few_quick_steps_do_not_make_the_rest_look_slow():
    assert paced(lambda step: 5 if 10 < step < 20 else 9, 100)[2] < 40


def test_a_run_is_cut_short_if_the_machine_slows_during_the_decay():
    _, total, left = paced(lambda step: 9 if step < 65 else 27, 100)
    assert total < 75 and left > -100


def test_a_run_that_will_not_be_judged_is_never_shorter_than_its_trial():
    pace = Pace(100, 120, 1000, 100, 1)
    assert [pace.total_steps(step, 120, 50 - step) for step in range(5)][-1] == 100


def test_a_run_is_no_longer_than_its_data_wants():
    assert paced(lambda step: 1, 50, most=120)[1] == 120


def test_the_explained_variance_is_that_of_ridge_regressions_that_each_leave_one_picture_out():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30, 40))
    targets, scaled = features[:, :2] + 0.1 * rng.normal(size=(30, 2)), zscore(features, ddof=1) / 40**0.5
    guesses = (cross_val_predict(Ridge(each), scaled, targets, cv=LeaveOneOut()) for each in (0.01, 0.1, 1))
    best = max(r2_score(targets, each, multioutput="variance_weighted") for each in guesses)
    assert explained_variance(torch.tensor(features), torch.tensor(targets)) == pytest.approx(best, abs=1e-3)
    assert explained_variance(torch.tensor(features), torch.tensor(rng.permutation(targets))) < 0.02


@pytest.mark.parametrize(
    ("explained", "blocks"),
    [([0.5] * 8, 8), ([0.1, 0.2, 0.3, 0.49, 0.5, 0.5, 0.4, 0.4], 7), (range(8), 3), ([0.01] * 8, None)],
)
def test_training_begins_a_little_below_the_first_block_that_knows_the_captions(explained, blocks):
    assert blocks_to_train(explained) == blocks


def judged(images, prompts, labels):
    rows, names = np.stack([np.arange(len(labels)), labels], 1), [""] * len(prompts)
    images, prompts = F.normalize(images), F.normalize(prompts)
    return judge(
        EmbeddedSet([], [], rows[:, 0], images, names, prompts, rows, names, prompts[:, None], rows), None
    )


def test_neither_luck_nor_knowing_the_common_class_beats_the_base_but_knowing_the_pictures_does():
    torch.manual_seed(0)
    prompts, lucky = torch.eye(4, 16), 0
    for _ in range(100):
        labels = torch.multinomial(torch.tensor([7.0, 1, 1, 1]), 60, replacement=True).numpy()
        base, other = torch.randn(2, 60, 16)
        before = judged(base, prompts, labels)
        lucky += judged(other, prompts, labels).beats(before)
        lucky += judged(other + 3 * prompts[0], prompts, labels).beats(before)
        assert judged(other + 4 * prompts[labels], prompts, labels).beats(before)
    assert lucky <= 2
