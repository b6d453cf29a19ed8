"""Whole runs of `clipft fit`, on three classes of coloured squares."""

import html
import json
import random
import re
import shlex
import shutil
import signal
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import clipft
import processes
import troubles
from clipft.config.compose import Overrides
from clipft.errors import ConfigError, DoesNotFitError
from clipft.fitting import text
from clipft.fitting.record import FitRecord
from clipft.fitting.trials import Trials
from clipft.run.trainer import Trainer
from clipft.training.step import TrainStep
from support import (
    COLOURS,
    ON_CPU,
    assert_same_run,
    class_folders,
    cli,
    final_weights,
    lines,
    summary,
)

ENOUGH_TIME = "fit.max_time=10h"  # so that the clock decides nothing
QUICK = "tune=head", "optim.lr=0.01", "train.steps=12"  # the tiny model has random features


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("fit")
    class_folders(home / "train", 25)
    class_folders(home / "val", 12)
    clipft.export("model=tiny", out=home / "base")
    class_folders(home / "more", 36)
    rng, files = random.Random(0), sorted(home.glob("more/*/*.png"))
    labels = [rng.choice(list(COLOURS)) if rng.random() < 0.15 else path.parent.name for path in files]
    (home / "noisy.csv").write_text("image,label\n" + "".join(map("{},{}\n".format, files, labels)))
    return home


@pytest.fixture(autouse=True)
def words(home):
    base = "model=open-clip", f"model.name=local-dir:{home}/base"
    return (*base, "data=folder", f"data.train={home}/train", f"data.val={home}/val", *ON_CPU, ENOUGH_TIME)


@pytest.fixture(scope="module")
def runs():
    return {}


@pytest.fixture
def fitted(home, words, runs):
    """One `fit` of the head, which several tests compare theirs with."""
    if "head" not in runs:
        runs["head"] = clipft.fit(*words, *QUICK, f"run.dir={home}/run")
    return home / "run"


@pytest.fixture
def noisy(home, words):
    """A tenth of the labels are wrong, so the heads leave something to gain."""
    return (*words, "data=table", f"data.train={home}/noisy.csv")


@pytest.fixture
def clock(monkeypatch):
    troubles.slow_machine(1.0, monkeypatch.setattr)


@pytest.fixture
def in_one_run(noisy):
    """On the slow machine, there is time for about half of the deep run's epochs."""
    return (*noisy, "data.template=it's {}, mostly", "fit.max_time=2000", "cache.dir=cache", "log.keys=true")


@pytest.fixture
def deep(home, in_one_run, runs, clock):
    if "deep" not in runs:
        runs["deep"] = clipft.fit(*in_one_run, f"run.dir={home}/deep")
        shutil.rmtree("cache")
    return home / "deep"


def record(run):
    return json.loads(Path(run, "fit.json").read_text())


def trials(run):
    return [[fold.blends for fold in each.folds] for each in FitRecord.read(Path(run)).trials]


def trained_on(run):
    return {key for line in lines(run) for key in line.get("keys", ())}


def assert_chosen_line_trains_it_again(run):
    line = html.unescape(re.search(r"clipft train [^<]*", Path(run, "report.html").read_text())[0])
    command, chosen = shlex.split(line), summary(run)["chosen"]
    assert command[-len(chosen) :] == chosen and cli(*command[1:], "run.dir=again") == 0
    assert_same_run(run, "again")


def test_the_heads_make_a_better_model_that_the_chosen_line_makes_again(fitted):
    result = summary(fitted)
    assert (result["status"], result["verdict"], result["after"]["zero_shot_top1"]) == (
        "finished",
        "better",
        1,
    )
    assert_chosen_line_trains_it_again(fitted)


def test_the_report_plots_the_accuracy_against_the_number_of_pictures(fitted):
    sizes = [pictures for pictures, _ in summary(fitted)["learning_curve"]]
    assert sizes == pytest.approx([14, 28, 56], abs=3)
    section = (fitted / "report.html").read_text().partition("Would more pictures help?")[2]
    assert "<svg" in section.partition("What fit tried")[0]


@pytest.mark.parametrize(
    ("accuracies", "advice"),
    [
        (
            (0.898, 0.969, 0.959),
            "from 0.969 with 60 pictures to 0.959 with 120, so more pictures of the same",
        ),
        ((0.9, 0.95, 1.0), "may not help"),
        ((0.9, 0.85, 0.9), "would probably help"),
    ],
)
def test_the_advice_on_more_pictures_follows_the_end_of_the_curve(accuracies, advice):
    assert advice in text.labelling_advice(list(zip((30, 60, 120), accuracies, strict=True)))


def test_only_the_users_own_validation_data_may_be_of_another_kind(fitted):
    advise = text.remarks(FitRecord.read(fitted), SimpleNamespace(config=clipft.load_config())).advise
    for val in ((), ("data.val=val",)):
        (advice,) = advise(clipft.load_config("model=tiny", *val), {"verdict": "unclear"})
        assert ("of the same kind" in advice) == bool(val)


def test_the_curve_counts_a_picture_with_several_rows_once(home, words):
    rows = [f"{path},{a} {path.parent.name}\n" for path in home.glob("val/*/*.png") for a in ("a", "one")]
    Path("twice.csv").write_text("image,caption\n" + "".join(rows))
    data = "data=table", "data.train=twice.csv", "data.val=[]", "data.val_fraction=0"
    clipft.fit(*words, *data, *QUICK, "train.steps=2", "run.dir=run")
    assert record("run")["heads"]["folds"][0]["pictures"] == 27  # of 36, in three of four folds


def test_as_shipped_spare_time_cross_validates_the_deep_run_and_then_it_ends(noisy, monkeypatch):
    build, builds = Trainer.__init__, []
    monkeypatch.setattr(Trainer, "__init__", lambda *args: builds.append(1) or build(*args))
    result, found = clipft.fit(*noisy, "log.keys=true", "run.dir=run"), FitRecord.read(Path("run"))
    assert [len(each.judged().probability) for each in (found.heads, found.deep)] == [108, 108]
    assert (result["verdict"], result["cut_short"], len(trained_on("run"))) == ("better", False, 108)
    assert {"tune=last", "train.blend=0.7"} <= set(result["chosen"]) and result["samples"] <= 12 * 108 + 16
    assert len(builds) == 2  # for the heads and for the deep run, whatever the folds
    assert_chosen_line_trains_it_again("run")


def test_one_deep_run_trains_on_every_picture_and_ends_with_the_clock(deep):
    result, rates = summary(deep), [line["lr"] for line in lines(deep) if "lr" in line]
    assert (record(deep)["deep"]["folds"], len(trained_on(deep)), result["verdict"]) == ([], 108, "better")
    assert 0.93 < result["seconds"] / 2000 < 1.01 and 3 * result["samples"] + 108 + 2 * 36 > 0.8 * 2000
    assert result["cut_short"] and result["before"]["zero_shot_top1"] < 0.5 and rates[-1] < 0.1 * max(rates)
    assert_chosen_line_trains_it_again(deep)


def test_a_run_that_was_cut_short_goes_on_with_more_time_and_only_then(deep, capsys):
    shutil.copytree(deep, "run")
    assert clipft.resume(ckpt="run")["steps"] == summary(deep)["steps"]
    kill = partial(troubles.stop_fit, -summary(deep)["steps"] - 7, signal.SIGKILL, 1.0)
    more = "ckpt=run", "fit.max_time=2h", "checkpoint.every_steps=5"
    assert processes.command("resume", *more, prepare=kill).wait() == -signal.SIGKILL
    result = clipft.resume(ckpt="run")
    assert (result["steps"], result["model_step"], result["cut_short"]) == (81, 81, False)  # 12 epochs
    assert "slightly different model" in capsys.readouterr().out


def test_with_time_only_for_the_heads_it_names_the_time_with_which_it_goes_deeper(in_one_run, clock, capsys):
    assert "tune=head" in clipft.fit(*in_one_run, "fit.max_time=500", "run.dir=run")["chosen"]
    more = re.search(r"only for the heads. With (\S+), deeper", capsys.readouterr().out)[1]
    assert clipft.resume(more, "train.max_time=0.01", ckpt="run")["status"] == "out_of_time"
    result = clipft.resume("train.max_time=null", ckpt="run")
    assert "tune=last" in result["chosen"] and result["verdict"] == "better"
    assert_chosen_line_trains_it_again("run")


def test_a_machine_that_slows_down_in_the_deep_run_still_ends_in_time(in_one_run, monkeypatch):
    troubles.slow_machine(1.0, monkeypatch.setattr, lambda: 1 + Path("run/metrics.jsonl").exists() / 2)
    result = clipft.fit(*in_one_run, "run.dir=run")
    assert result["steps"] < 0.8 * record("run")["deep"]["settings"]["train.steps"]
    assert 0.93 < result["seconds"] / 2000 < 1.04
    assert_chosen_line_trains_it_again("run")


@pytest.mark.parametrize(("seconds", "mode"), [(300, "head"), (3000, "last")])
def test_captions_train_both_towers_if_there_is_time_for_four_epochs(home, words, clock, seconds, mode):
    rows = [f"{path},{path.parent.name} number {n}\n" for n, path in enumerate(sorted(home.glob("more/*/*")))]
    Path("pairs.csv").write_text("image,caption\n" + "".join(rows))
    clipft.fit(*words, "data=table", "data.train=pairs.csv", f"fit.max_time={seconds}", "run.dir=run")
    found = FitRecord.read(Path("run"))
    settings = (found.deep or found.heads).settings
    assert settings["tune.mode"] == mode and settings.get("tune.text_blocks") != 0
    assert "tune.head_steps" not in settings


def test_a_deep_run_is_an_ordinary_open_clip_model(home, deep):
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{deep}/model")
    files, tokenize = sorted(home.glob("val/*/*.png")), open_clip.get_tokenizer(f"local-dir:{deep}/model")
    prompts = [f"it's {path.parent.name.replace('_', ' ')}, mostly" for path in files]
    with torch.no_grad():
        images = model.eval().encode_image(torch.stack([transform(Image.open(path)) for path in files]))
        guesses = (images @ model.encode_text(tokenize(prompts), normalize=True).T).argmax(1)
    hits = [prompts[guess] == prompt for guess, prompt in zip(guesses, prompts, strict=True)]
    assert sum(hits) / len(hits) == summary(deep)["after"]["zero_shot_top1"]


@pytest.mark.parametrize("stop", [2, -8])
def test_a_run_that_is_killed_has_a_model_in_hand_and_goes_on_to_the_same_recipe(
    home, in_one_run, deep, stop
):
    words = *in_one_run, "checkpoint.every_steps=5", "run.dir=run"
    kill = partial(troubles.stop_fit, stop, signal.SIGKILL, 1.0)
    assert processes.command("fit", *words, prepare=kill).wait() == -signal.SIGKILL
    first = clipft.evaluate(
        "data.template=it's {}, mostly", f"data.val={home}/val", *ON_CPU, ckpt="run/model"
    )
    assert first["zero_shot_top1"] > summary(deep)["before"]["zero_shot_top1"]
    result = clipft.resume(ckpt="run")
    assert {word.partition("=")[0] for word in {*result["chosen"]} - {*summary(deep)["chosen"]}} <= {
        "train.steps"
    }
    assert result["steps"] == pytest.approx(summary(deep)["steps"], abs=2)
    assert_chosen_line_trains_it_again("run")


def test_a_deep_run_that_diverges_gives_way_to_the_heads_in_its_bucket_too(in_one_run, clock, monkeypatch):
    bucket, step = Path("bucket").absolute(), TrainStep.__call__

    def diverging(self, batch, number, lr):
        return step(self, batch, number, 1e30 if number > 12 and not self.encoder.is_cached else lr)

    monkeypatch.setattr(TrainStep, "__call__", diverging)
    result = clipft.fit(*in_one_run, "checkpoint.every_steps=10", f"run.dir=file://{bucket}")
    assert "tune=head" in result["chosen"] and summary(bucket)["chosen"] == result["chosen"]
    assert (result["verdict"], record(bucket)["deep"]["failure"]) == ("better", "diverged")
    state = json.loads(max(bucket.glob("checkpoints/*/state.json")).read_text())
    assert state["config"]["tune"]["mode"] == "head"


def test_a_rate_of_the_users_is_tried_first_and_a_ruined_model_is_not_handed_back(in_one_run, clock):
    result = clipft.fit(*in_one_run, "tune=last", "optim.lr=3", "run.dir=run")
    assert "train.blend=0.0" in result["chosen"] and result["before"] == result["after"]


def test_where_the_blocks_do_not_fit_in_memory_it_takes_lora(in_one_run, clock, monkeypatch):
    build = Trainer.__init__

    def too_big(trainer, launch, *arguments):
        if launch.config.tune.mode == "last":
            raise DoesNotFitError("Too big.")
        build(trainer, launch, *arguments)

    monkeypatch.setattr(Trainer, "__init__", too_big)
    assert "tune=lora" in clipft.fit(*in_one_run, "fit.max_time=1200", "run.dir=run")["chosen"]
    assert_chosen_line_trains_it_again("run")


def test_a_machine_that_slows_down_while_it_encodes_still_gives_a_model_in_time(words, monkeypatch):
    class_folders("many", 150)
    troubles.slow_machine(1.0, monkeypatch.setattr, lambda: 3 if Path("run/fit.json").exists() else 1)
    started = time.time()
    result = clipft.fit(*words, "data.train=many", "fit.max_time=900", "cache.dir=cache", "run.dir=run")
    assert result["verdict"] == "better" and 600 < time.time() - started < 945
    assert any(word.startswith("data.max_pictures") for word in result["chosen"]) and result["cut_short"]
    assert_chosen_line_trains_it_again("run")


def test_a_stated_depth_that_there_is_no_time_for_is_refused_and_not_blamed_on_the_data(in_one_run, clock):
    with pytest.raises(ConfigError, match="cannot be trained in that time"):
        clipft.fit(*in_one_run, "tune=lora", "fit.max_time=330")


def test_if_nothing_can_be_trained_in_the_time_it_says_so_at_once(words, capsys):
    assert cli("fit", "model=tiny", *words[2:], "fit.max_time=0.01", "run.dir=run") == 2
    assert "Use fit.max_time=1m or more" in capsys.readouterr().err and not trials("run")


def test_a_new_class_is_learnt_on_top_of_an_earlier_run(home, words, capsys):
    shutil.copytree(home / "train", "old", ignore=shutil.ignore_patterns("deep_red"))
    clipft.fit(*words, *QUICK, "data.train=old", "data.val=[]", "data.val_fraction=0", "run.dir=earlier")
    assert "held out" in capsys.readouterr().out
    result = clipft.fit(*words[2:], "model.pretrained=earlier", *QUICK)
    said = capsys.readouterr().out  # only the new class is new to the model, so all the pictures judge
    assert "on 75 that the starting model may know" in said and "held out" not in said
    assert not result["learning_curve"]
    assert result["before"]["zero_shot_top1"] < 0.7 and result["after"]["zero_shot_top1"] == 1


def test_an_earlier_run_is_not_judged_on_the_pictures_that_it_trained_on(home, words, fitted):
    clipft.fit(
        *words[2:],
        f"model.pretrained={fitted}",
        f"data.train=[{home}/train,{home}/more]",
        "data.label_key=folder",
        *QUICK,
        "run.dir=run",
    )
    heads = FitRecord.read(Path("run")).heads
    assert (len(heads.judged().probability), heads.folds[0].pictures) == (108, 75 + 81)


@pytest.mark.parametrize(
    "labels",
    [
        {"blue": ["0"], "green": ["1"], "deep_red": ["2"]},
        {"blue": ["NG"], "green": ["type_b"], "deep_red": ["type_b"]},
        {"blue": ["cold"], "green": ["cold", "leafy"], "deep_red": ["warm"]},
    ],
)
def test_names_that_mean_nothing_two_classes_and_several_labels(home, words, labels):
    for part in ("train", "val"):
        rows = [
            f"{path},{label}\n"
            for path in sorted(home.glob(f"{part}/*/*"))
            for label in labels[path.parent.name]
        ]
        Path(f"{part}.csv").write_text("image,label\n" + "".join(rows))
    result = clipft.fit(
        *words, "data=table", "data.train=train.csv", "data.val=val.csv", *QUICK, "train.steps=25"
    )
    assert result["after"]["balanced_top1"] == 1 > result["before"]["balanced_top1"]


@pytest.mark.parametrize(("corners", "augment"), [("ab", "zoom"), ("ac", "mirror")])
def test_a_flip_that_changes_the_class_is_not_used(words, corners, augment):
    """The classes differ only in where the bright half is."""
    noise = np.random.default_rng(0)
    halves = {"ab": (np.s_[:, :16], np.s_[:, 16:]), "ac": (np.s_[:16], np.s_[16:])}[corners]
    for name, half in zip(corners, halves, strict=True):
        Path("halves", name).mkdir(parents=True)
        for number in range(50):
            pixels = noise.integers(0, 120, (4, 4, 3), np.uint8).repeat(8, 0).repeat(8, 1)
            pixels[half] += 120
            Image.fromarray(pixels).save(f"halves/{name}/{number}.png")
    data = "data.train=halves", "data.val=[]", "data.val_fraction=0"
    # Random features hardly know where things are, so a first run learns that, under the wrong names.
    swapped = f"data.class_names=[{corners[0]}={corners[1]},{corners[1]}={corners[0]}]"
    clipft.train(
        "model=tiny", *words[2:-1], *data, swapped, "data.augment=false", "train.steps=20", "run.dir=a"
    )
    heads = "model.pretrained=a", "tune.head_steps=30", "optim.head_lr=0.01"
    clipft.fit(*words[2:], *data, *heads, "train.max_time=0.01", "run.dir=run")  # which allows one trial
    assert record("run")["augment"] == augment


def test_the_validation_data_has_no_say(home, words, fitted):
    for right, wrong in (("blue", "green"), ("green", "deep_red"), ("deep_red", "blue")):
        shutil.copytree(home / "val" / right, Path("misleading", wrong))
    result = clipft.fit(*words, *QUICK, "data.val=misleading", "run.dir=run")
    assert trials("run") == trials(fitted) and result["chosen"] == summary(fitted)["chosen"]
    assert result["after"]["zero_shot_top1"] == 0


def test_with_shuffled_captions_the_base_model_comes_back(home, words, capsys):
    """One class is far more common, which a model can learn whatever the pictures show."""
    files = sorted(home.glob("train/*/*.png"))
    labels = random.Random(0).sample(["blue"] * 55 + ["green", "deep red"] * 10, len(files))
    Path("pairs.csv").write_text("image,label\n" + "".join(map("{},{}\n".format, files, labels)))
    result = clipft.fit(*words, "data=table", "data.train=pairs.csv", *QUICK, "run.dir=run")
    assert (result["verdict"], result["before"]) == ("unclear", result["after"])
    assert "the result is the base model" in capsys.readouterr().out.splitlines()[-1]
    base = load_file(next(home.glob("base/*.safetensors")))
    torch.testing.assert_close(final_weights("run"), base, rtol=0, atol=0)


def test_a_key_that_the_user_sets_stays_as_it_is(words, clock):
    stated = {"tune": "lora", "optim.lr": 0.02, "train.epochs": 4, "train.batch_size": 10, "train.blend": 0.9}
    result = clipft.fit(*words, stated, "fit.max_time=2000", "run.dir=run")
    assert not {word.partition("=")[0] for word in result["chosen"]} & {*stated, "train.steps"}
    config = json.loads(Path("run/checkpoints/step-00000032/state.json").read_text())["config"]
    assert (config["tune"]["mode"], config["optim"]["lr"], config["train"]["blend"]) == ("lora", 0.02, 0.9)


def test_a_loaded_config_fixes_only_what_was_set_in_it(words, fitted):
    result = clipft.fit(clipft.load_config(*words, *QUICK, "run.dir=run"))
    assert result["chosen"] == summary(fitted)["chosen"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_trials_that_are_stopped_go_on_to_the_same_model(words, fitted, monkeypatch, number):
    stop = partial(troubles.stop_fit, 3, number)
    stopped = processes.command("fit", *words, *QUICK, "run.dir=run", prepare=stop)
    assert stopped.wait() == (-number if number == signal.SIGKILL else 128 + number), stopped.output
    assert sum(map(len, trials("run"))) == 2
    assert cli("train", *words, "run.dir=run") == 2  # the trials are not to be overwritten
    run, repeated = Trials.run, []
    monkeypatch.setattr(Trials, "run", lambda *args: repeated.append(1) or run(*args))
    assert cli("resume", "ckpt=run") == 0
    assert len(repeated) == sum(map(len, trials(fitted))) - 2 and trials("run") == trials(fitted)
    assert_same_run("run", fitted)


def test_short_launches_each_get_further_until_the_run_ends(words, fitted):
    statuses = [clipft.fit(*words, *QUICK, "train.max_time=0.01", "run.dir=run")["status"]]
    assert len(trials("run")) == 1
    while not summary("run")["chosen"]:
        statuses.append(clipft.resume(ckpt="run")["status"])
    assert set(statuses) == {"out_of_time"} and summary("run")["steps"] == 1
    assert (
        clipft.resume("train.max_time=null", "run.dir=moved", ckpt="run")["chosen"]
        == summary(fitted)["chosen"]
    )
    assert_same_run("moved", fitted)


def test_two_ranks_fit_together(words):
    ranks = processes.ranks("fit", *words, *QUICK, "run.dir=run")
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    assert summary("run")["verdict"] == "better"


def test_remote_shards_of_unknown_size_are_sampled(home, words):
    assert cli("pack", f"src={home}/train", "out=shards", "shard_size=25", "data.workers=0") == 0
    result = clipft.fit(*words, *QUICK, "data=shards", "data.train=pipe:cat shards/00000{0..2}.tar")
    assert result["verdict"] == "better"


def test_too_few_pictures_are_refused_and_leave_the_folder_free(words, capsys):
    class_folders("few", 2)
    assert cli("fit", *words, "data.train=few", "run.dir=run") == 2
    assert "needs 10 different pictures" in capsys.readouterr().err
    assert not Path("run").exists()


def test_an_experiment_fixes_its_keys_even_at_their_defaults():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text("defaults:\n  - override /tune: full\ntrain:\n  epochs: 1\n")
    stated = Overrides.parse(["model=tiny", "experiment=own"], "mine").stated
    assert {"tune.mode", "train.epochs"} <= set(stated) and "train.blend" not in stated
    assert not {"optim.lr", "train.epochs"} & set(Overrides.parse(["model=tiny", "data=demo"]).stated)


def test_a_run_that_is_extended_no_longer_names_the_chosen_length(fitted, capsys):
    shutil.copytree(fitted, "run")
    steps = f"train.steps={summary('run')['steps'] + 1}"
    capsys.readouterr()
    assert not any(word.startswith("train.steps") for word in clipft.resume(steps, ckpt="run")["chosen"])
    assert repr(steps) in capsys.readouterr().out.partition("Chosen: clipft.train(")[2].splitlines()[0]


def test_with_no_validation_data_some_is_set_aside_that_the_search_never_sees(words, monkeypatch, capsys):
    words, seen, run = (*words, *QUICK, "data.val=[]", "log.keys=true"), set(), Trials.run

    def watched(trials, trial, settings, fold):
        seen.update(each.sample(slot).key for each in (fold.train, fold.val) for slot in each.in_order())
        return run(trials, trial, settings, fold)

    monkeypatch.setattr(Trials, "run", watched)
    result = clipft.fit(*words, "run.dir=run")
    trained = {key for line in lines("run") for key in line.get("keys", ())}
    assert (result["verdict"], result["after"]["images"], len(trained), seen) == ("better", 19, 56, trained)
    assert "data.val_fraction=0.25" in capsys.readouterr().out.partition("Chosen: ")[2]

    assert clipft.fit(*words, "data.val_fraction=0", "run.dir=all")["verdict"] is None
    assert len({key for line in lines("all") for key in line.get("keys", ())}) == 75


def test_a_search_that_1d8ab78_stopped_keeps_its_trials_and_its_validation_pictures():
    fixture = Path(__file__).parents[1] / "fixtures/1d8ab78-fit"
    class_folders("train", 25, suffix="ppm")
    shutil.copytree(fixture / "run", "run")
    result = clipft.resume("data.train=train", "train.max_time=null", ckpt="run")
    assert "train.steps=6" in Path("run/report.html").read_text()
    assert record("run")["data_fingerprint"] == record(fixture / "run")["data_fingerprint"]
    assert (result["status"], result["after"]["zero_shot_top1"]) == ("finished", 1)


def test_a_deep_run_that_7f86fb5_chose_goes_on_unless_only_its_reserve_could_vouch_for_it():
    fixture = Path(__file__).parents[1] / "fixtures/7f86fb5-fit"
    old, found = record(fixture), FitRecord.read(fixture)
    assert (found.chosen, found.fallback, found.seconds) == (old["chosen"], old["fallback"], old["seconds"])
    assert [pictures for pictures, _ in found.curve] == [21, 42, 81] and len(found.earlier_rows) == 4
    Path("fit.json").write_text(json.dumps(old | {"winner": None}))
    assert (FitRecord.read(Path()).chosen, FitRecord.read(Path()).has_abandoned) == (None, True)


def test_one_class_is_refused_before_any_trial(home, words, capsys):
    shutil.copytree(home / "train/blue", "one/blue")
    Path("one.csv").write_text(
        "image,label\n" + "".join(f"{path},blue\n" for path in Path("one").glob("*/*"))
    )
    assert cli("fit", *words, "data=table", "data.train=one.csv", "run.dir=run") == 2
    assert "nothing to tell apart" in capsys.readouterr().err.splitlines()[-1] and not Path("run").exists()


@pytest.mark.parametrize("sizes", [(4, 4, 4), (200, 5, 0)])
def test_every_picture_of_a_small_or_unequal_set_judges_the_heads(words, sizes, capsys):
    class_folders("few", max(sizes))
    for folder, size in zip(sorted(Path("few").iterdir()), sizes, strict=True):
        for path in sorted(folder.iterdir())[size:]:
            path.unlink()
    result = clipft.fit(*words, "data.train=few", *QUICK, "train.steps=24")
    assert (
        f"on {sum(sizes)} held out" in capsys.readouterr().out and "train.blend=0.0" not in result["chosen"]
    )
    assert result["after"]["balanced_top1"] > result["before"]["balanced_top1"]


def test_without_keep_general_the_whole_fine_tune_may_be_handed_back(words, fitted):
    clipft.fit(*words, *QUICK, "fit.keep_general=false", "run.dir=run")
    assert [max(trials(run)[0][0]) for run in (fitted, "run")] == [0.85, 1]
