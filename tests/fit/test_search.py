"""The search's decisions, on made-up trials and a made-up clock."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import clipft
from clipft.fitting.costs import Costs, Size
from clipft.fitting.criterion import judge, merit
from clipft.fitting.record import Candidate, FitRecord, Timing, Trial
from clipft.fitting.search import DIVERGED, TOO_SLOW, Search
from clipft.fitting.splits import pictures_in_time
from clipft.inference.embedded_set import EmbeddedSet

PICTURE = 0.2
STEP_SECONDS = {"head": 0.06, "last": 4, "lora": 20, "full": 20}
TIMINGS = {
    mode: Timing(2, 2, (PICTURE, again), (0.1, 0.0), 1, STEP_SECONDS[mode] / 32, int(again < PICTURE), True)
    for mode, again in {"head": 0.002, "last": 0.04, "lora": PICTURE, "full": PICTURE}.items()
}


class World:
    """`quality` gives a recipe's score, or None where it diverges. The base model scores 0.3."""

    def __init__(self, quality, seconds, slowness=1, all_samples=500, drift=0):
        self.drift = drift
        self.quality, self.left, self.slowness = quality, seconds, slowness
        self.record = FitRecord(
            [], [], timings=TIMINGS, pictures=500, held_out=100, base=Candidate(0, 0.3, 0.3, 0, 0.3, False)
        )
        config = clipft.load_config("model=siglip-b-16", f"fit.max_time={seconds}")
        costs = Costs(config, self.record, 0.02, Size(300, 6), on_gpu=False, samples=400)
        self.search = Search(
            costs, lambda mode: True, self.run_trial, None, lambda: self.left, True, all_samples
        )
        self.search.run()
        self.chosen = self.search.final_recipe()

    def run_trial(self, recipe, seconds):
        trial = Trial(recipe, overhead=3, step_seconds=self.slowness * STEP_SECONDS[recipe["tune.mode"]])
        needed, score = 3 + recipe["train.steps"] * trial.step_seconds, self.quality(recipe)
        self.left -= needed if needed <= seconds else 3 + 8 * trial.step_seconds
        if needed > seconds or score is None:
            trial.failure = TOO_SLOW if needed > seconds else DIVERGED
        else:
            for blend, share in ((0.5, 0.9), (0.8, 0.97), (1.0, 1.0)):
                own, moved = 0.3 + share * (score - 0.3), blend**2 * self.drift
                trial.candidates.append(Candidate(blend, own, own, moved, merit(own, 0.3, moved), own > 0.35))
            trial.probability = (
                score + np.random.default_rng(len(self.record.trials)).normal(0, 0.01, 100)
            ).tolist()
        self.record.trials.append(trial)
        return trial

    def tried(self, key):
        return [trial.recipe.get(key) for trial in self.record.trials]


def peaked(rate, depth_gain=0.0):
    def quality(recipe):
        off = abs(math.log10(recipe["optim.lr"] / rate))
        is_deep, is_softmax = recipe["tune.mode"] != "head", "loss.kind" in recipe
        return 0.8 - 0.2 * off - 10 / recipe["train.steps"] + 0.03 * is_softmax + depth_gain * is_deep

    return quality


@pytest.mark.parametrize("rate", [1e-5, 3e-4, 1e-2])
def test_it_finds_the_rate_and_the_loss_and_only_the_best_train_for_long(rate):
    world = World(peaked(rate), 900)
    assert (world.chosen["optim.lr"], world.chosen["loss.kind"]) == (rate, "softmax")
    assert max(map(world.tried("train.steps").count, set(world.tried("train.steps")) - {50})) <= 2
    assert set(world.tried("tune.mode")) == {"head"}


@pytest.mark.parametrize("slowness", [1, 5, 25])
@pytest.mark.parametrize("seconds", [200, 900, 20_000])
def test_the_final_run_fits_in_the_time_that_is_left_even_if_the_guesses_were_wrong(seconds, slowness):
    world = World(peaked(3e-4), seconds, slowness)
    step = slowness * STEP_SECONDS[world.chosen["tune.mode"]]
    assert world.chosen["train.steps"] * step + 300 * PICTURE <= world.left


@pytest.mark.parametrize(("gain", "mode", "modes"), [(0.1, "last", 3), (-0.1, "head", 2)])
def test_with_time_it_goes_deeper_while_that_pays(gain, mode, modes):
    def quality(recipe):
        return peaked(1e-4, gain)(recipe) - 0.05 * (recipe["tune.mode"] == "lora")

    world = World(quality, 1e6)
    assert (world.chosen["tune.mode"], len(set(world.tried("tune.mode")))) == (mode, modes)


@pytest.mark.parametrize(("drift", "blend"), [(0.05, 1), (0.1, 0.8), (0.2, 0.5), (2, 1)])
def test_it_gives_up_a_little_of_the_gain_where_that_prevents_forgetting(drift, blend):
    assert World(peaked(3e-4), 900, drift=drift).chosen["train.blend"] == blend


def test_it_walks_down_from_rates_that_diverge():
    world = World(lambda recipe: peaked(3e-5)(recipe) if recipe["optim.lr"] < 1e-4 else None, 900)
    assert world.chosen["optim.lr"] == 3e-5


def test_where_nothing_helps_it_chooses_the_base():
    assert World(lambda recipe: 0.31, 900).chosen["train.blend"] == 0


def test_data_that_there_is_no_time_to_encode_is_limited_by_a_stated_key():
    world = World(peaked(3e-4), 900, all_samples=1_000_000)
    assert 500 <= world.chosen["data.max_pictures"] <= 1600
    assert (world.chosen["data.max_pictures"] - 500) * PICTURE < world.left


def test_with_no_cache_judging_a_trial_leaves_the_time_for_training():
    record, first = FitRecord([], [], timings=TIMINGS), {"tune.mode": "lora"}
    costs = Costs(clipft.load_config("model=siglip-b-16"), record, 0.02, Size(300, 6), on_gpu=False)
    record.pictures, record.held_out = pictures_in_time(costs, first, 1800)
    assert costs.trial(first, 0) < 0.05 * 1800


def test_a_second_scoring_that_the_cache_answers_costs_no_trial():
    assert World(peaked(3e-4), 240).chosen["train.blend"] > 0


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
