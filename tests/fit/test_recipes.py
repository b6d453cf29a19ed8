"""The settings that the recipes give, the clock, and how a trial is judged."""

import math
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import clipft
from clipft.config.checks import refuse_idle
from clipft.config.convert import replaced
from clipft.fitting.criterion import beats_base, is_no_worse, judge
from clipft.fitting.recipes import Recipes, Size, configured
from clipft.fitting.record import Fold, Judgement, Speed, Trial
from clipft.inference.embedded_set import EmbeddedSet
from clipft.optim.schedule import Pace, Schedule

CPU, GPU = Speed(0.25, 0.08), Speed(2e-4, 1e-4)


def deep(pictures, captions, seconds, speed, mode="last", stated=None):
    config = clipft.load_config("model=siglip-b-16", stated or {})
    fixed = [key.replace("tune", "tune.mode") if key == "tune" else key for key in stated or {}]
    recipes = Recipes(config, fixed, pictures, Size(pictures, captions), 12, 12, True)
    heads = configured(config, fixed, recipes.heads(pictures)) if recipes.has_classes else None
    run = recipes.deep(mode, seconds, speed, heads)
    return run, configured(config, fixed, run.settings)


def test_labels_train_the_picture_tower_from_fitted_heads_for_twelve_epochs():
    _, config = deep(640, 10, 30, GPU)
    assert (config.tune.image_blocks, config.tune.text_blocks, config.tune.head_steps) == (12, 0, 6 * 20)
    assert (config.train.steps, config.train.batch_size, config.optim.lr) == (12 * 20, 32, 2e-5)
    assert config.loss.temperature == 0.05 and 0.2 < 1 / (1 - config.train.ema) / config.train.steps < 0.4


def test_captions_train_both_towers_and_only_with_time_for_about_four_epochs():
    run, config = deep(640, 640, 30, GPU)
    assert (config.tune.image_blocks, config.tune.text_blocks) == (12, 12)
    assert (config.train.steps, config.train.batch_size, config.loss.extra_captions) == (100, 64, 0)
    assert run.is_worthwhile and not deep(640, 640, 1800, CPU)[0].is_worthwhile


def test_less_time_trains_fewer_blocks_at_a_higher_rate():
    configs = [deep(500, 10, seconds, CPU)[1] for seconds in (1200, 1000, 500)]
    assert [(each.tune.image_blocks, each.optim.lr) for each in configs] == [
        (12, 1.5e-5),
        (9, 2e-5),
        (6, 3e-5),
    ]


def test_a_large_set_gets_a_larger_batch_and_fewer_epochs():
    train = deep(200_000, 100, 1800, GPU)[1].train
    assert (train.batch_size, round(train.steps * train.batch_size / 200_000)) == (256, 2)


@pytest.mark.parametrize("captions", [10, 500])
@pytest.mark.parametrize(
    "stated",
    [
        {"tune": "full"},
        {"tune": "lora", "tune.image_blocks": 0},
        {"tune": "last", "tune.image_blocks": 2, "tune.head_steps": 5},
        {"tune.head_steps": 0},
        {"loss.smoothing": 0.2, "loss.kind": "softmax"},
        {"loss.kind": "sigmoid", "train.batch_size": 7, "train.epochs": 2},
        {"loss.temperature": 0.1, "data.augment": False, "optim.schedule": "cosine"},
    ],
)
def test_with_any_keys_of_the_user_the_settings_are_ones_that_train_takes(stated, captions):
    run, config = deep(500, captions, 1000, CPU, stated.get("tune", "last"), stated)
    refuse_idle([replaced(config, {"data.val_fraction": 0.1})])
    assert not run.settings.keys() & stated.keys()


def paced(seconds_of, planned, most=10_000):
    """The rate of each step, the final length, and the time that is left of 900 s."""
    pace, schedule = Pace(most, grace=30), Schedule(1.0, 5, "wsd")
    rates, left = [], 900
    total = pace.total_steps(0, planned, left)
    while len(rates) < total:
        rates.append(schedule(len(rates) + 1, total))
        left -= seconds_of(len(rates))
        total = pace.total_steps(len(rates), total, left)
    return rates, total, left


@pytest.mark.parametrize("planned", [30, 100, 300])
@pytest.mark.parametrize("slower_from", [10, math.inf])
def test_a_run_uses_its_time_whatever_was_planned_and_is_the_run_that_its_length_names(planned, slower_from):
    rates, total, left = paced(lambda step: 9 if step < slower_from else 13, planned)
    assert -35 < left < 40
    assert rates == [Schedule(1.0, 5, "wsd")(step, total) for step in range(1, total + 1)]


def test_a_slow_first_step_does_not_shorten_the_run():
    assert paced(lambda step: 300 if step == 1 else 6, 100)[1] == pytest.approx(101, abs=3)


def test_a_run_is_cut_short_if_the_machine_slows_during_the_decay():
    _, total, left = paced(lambda step: 9 if step < 65 else 27, 100)
    assert total < 85 and left > -100


def test_a_run_is_no_longer_than_its_recipe():
    assert paced(lambda step: 1, 50, most=120)[1] == 120


def test_a_process_that_is_stopped_spends_no_time():
    program = (
        "import time; from clipft.util.clock import Clock\n"
        "with Clock(time.time()) as clock: print(flush=True); input(); print(clock.paused(), clock.spent())"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, text=True) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        child.send_signal(signal.SIGCONT)
        paused, spent = map(float, child.communicate("\n")[0].split())
    assert paused > 2 > spent


def test_a_deep_run_loses_to_the_heads_only_beyond_chance():
    rng = np.random.default_rng(0)
    heads, noise = rng.uniform(0.5, 0.9, 200), rng.normal(0, 0.1, 200)
    same, worse = (Judgement(1, list(heads + noise - noise.mean() - loss), [], []) for loss in (0.002, 0.02))
    assert is_no_worse(same, Judgement(1, list(heads), [], []))
    assert not is_no_worse(worse, Judgement(1, list(heads), [], []))


def beats(own, base):
    return beats_base(Trial({}, folds=[Fold(0, 0, 0, {0.0: base, 1.0: own})]))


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
        lucky += beats(judged(other, prompts, labels), before)
        lucky += beats(judged(other + 3 * prompts[0], prompts, labels), before)
        assert beats(judged(other + 4 * prompts[labels], prompts, labels), before)
    assert lucky <= 2
