"""Whole runs of `clipft fit`, on three classes of coloured squares."""

import json
import random
import shlex
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import clipft
import processes
import troubles
from clipft.config.compose import Overrides
from clipft.fitting.trials import TrialRunner
from support import ON_CPU, assert_same_run, class_folders, cli, final_weights, lines, losses, summary

ENOUGH_TIME = "fit.max_time=10h"  # so that the clock decides nothing
ONE_RECIPE = ("tune=head", "optim.lr=0.01", "tune.text_blocks=0")  # where the search is not the point


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("fit")
    class_folders(home / "train", 25)
    class_folders(home / "val", 12)
    clipft.export("model=tiny", out=home / "base")
    return home


@pytest.fixture(autouse=True)
def words(home, monkeypatch):
    troubles.shorten_fit(monkeypatch.setattr)
    base = "model=open-clip", f"model.name=local-dir:{home}/base"
    return (*base, "data=folder", f"data.train={home}/train", f"data.val={home}/val", *ON_CPU, ENOUGH_TIME)


@pytest.fixture(scope="module")
def runs():
    return {}


@pytest.fixture
def fitted(home, words, runs):
    """One `fit` of the head, which several tests compare theirs with."""
    if not runs:
        runs["head"] = clipft.fit(*words, "tune=head", f"run.dir={home}/run")
    return home / "run"


def trials(run):
    return [
        (each["recipe"], each["candidates"])
        for each in json.loads(Path(run, "fit.json").read_text())["trials"]
    ]


def test_fit_makes_a_better_model_that_its_printed_command_makes_again(words, capsys):
    assert cli("fit", *words, "data.template=it's {}, mostly", "run.dir=run") == 0
    result, said = summary("run"), capsys.readouterr().out
    assert (result["status"], result["verdict"], result["after"]["zero_shot_top1"]) == (
        "finished",
        "better",
        1,
    )
    assert {"head", "last"} <= {recipe["tune.mode"] for recipe, _ in trials("run")}
    assert (
        said.splitlines()[-1].startswith("Better:")
        and "What fit tried" in Path("run/report.html").read_text()
    )
    (line,) = (line.removeprefix("Chosen: ") for line in said.splitlines() if line.startswith("Chosen: "))
    command = shlex.split(line)
    assert command[:2] == ["clipft", "train"] and command[-len(result["chosen"]) :] == result["chosen"]
    assert cli(*command[1:], "run.dir=again") == 0
    assert_same_run("run", "again")


def test_the_validation_data_has_no_say(home, words, fitted):
    for right, wrong in (("blue", "green"), ("green", "deep_red"), ("deep_red", "blue")):
        shutil.copytree(home / "val" / right, Path("misleading", wrong))
    result = clipft.fit(*words, "tune=head", "data.val=misleading", "run.dir=run")
    assert trials("run") == trials(fitted) and result["chosen"] == summary(fitted)["chosen"]
    assert result["after"]["zero_shot_top1"] == 0


def test_with_shuffled_captions_the_base_model_comes_back(home, words, capsys):
    """One class is far more common, which a model can learn whatever the pictures show."""
    files = sorted(home.glob("train/*/*.png"))
    labels = random.Random(0).sample(["blue"] * 55 + ["green", "deep red"] * 10, len(files))
    Path("pairs.csv").write_text("image,label\n" + "".join(map("{},{}\n".format, files, labels)))
    result = clipft.fit(*words, "data=table", "data.train=pairs.csv", "tune=head", "run.dir=run")
    assert (result["verdict"], result["before"]) == ("unclear", result["after"])
    assert "the result is the base model" in capsys.readouterr().out.splitlines()[-1]
    base = load_file(next(home.glob("base/*.safetensors")))
    torch.testing.assert_close(final_weights("run"), base, rtol=0, atol=0)


def test_a_key_that_the_user_sets_is_not_searched(words):
    stated = {"tune": "lora", "optim.lr": 0.02, "train.epochs": 4, "train.batch_size": 10, "train.blend": 0.9}
    result = clipft.fit(*words, stated, "run.dir=run")
    assert not {word.partition("=")[0] for word in result["chosen"]} & {*stated, "train.steps"}
    config = json.loads(Path("run/checkpoints/step-00000032/state.json").read_text())["config"]
    assert (config["tune"]["mode"], config["optim"]["lr"], config["train"]["blend"]) == ("lora", 0.02, 0.9)


def test_a_loaded_config_fixes_only_what_was_set_in_it(words, fitted):
    result = clipft.fit(clipft.load_config(*words, "tune=head", "run.dir=run"))
    assert result["chosen"] == summary(fitted)["chosen"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_search_that_is_stopped_goes_on_to_the_same_model(words, fitted, monkeypatch, number):
    stop = partial(troubles.stop_fit_in_trial, 3, number)
    stopped = processes.command("fit", *words, "tune=head", "run.dir=run", prepare=stop)
    assert stopped.wait() == (-number if number == signal.SIGKILL else 128 + number), stopped.output
    assert len(trials("run")) == 2
    assert cli("train", *words, "run.dir=run") == 2  # the trials are not to be overwritten
    run, repeated = TrialRunner.run, []
    monkeypatch.setattr(TrialRunner, "run", lambda *args, **more: repeated.append(1) or run(*args, **more))
    assert cli("resume", "ckpt=run") == 0
    assert len(repeated) == len(trials(fitted)) - 2 and summary("run")["chosen"] == summary(fitted)["chosen"]
    assert_same_run("run", fitted)


def test_short_launches_each_get_further_until_the_run_ends(words, fitted):
    statuses = [clipft.fit(*words, "tune=head", "train.max_time=0.01", "run.dir=run")["status"]]
    assert len(trials("run")) == 1
    while not summary("run")["chosen"]:
        statuses.append(clipft.resume(ckpt="run")["status"])
    assert set(statuses) == {"out_of_time"} and summary("run")["steps"] == 1
    assert (
        clipft.resume("train.max_time=null", "run.dir=moved", ckpt="run")["chosen"]
        == summary(fitted)["chosen"]
    )
    assert_same_run("moved", fitted)


def test_two_ranks_search_together(words):
    ranks = processes.ranks("fit", *words, *ONE_RECIPE, "run.dir=run", prepare=[troubles.shorten_fit] * 2)
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    assert summary("run")["verdict"] == "better"


def test_remote_shards_of_unknown_size_are_sampled(home, words):
    assert cli("pack", f"src={home}/train", "out=shards", "shard_size=25", "data.workers=0") == 0
    result = clipft.fit(*words, *ONE_RECIPE, "data=shards", "data.train=pipe:cat shards/00000{0..2}.tar")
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
    words, seen, run = (*words, *ONE_RECIPE, "data.val=[]", "log.keys=true"), set(), TrialRunner.run

    def watched(runner, *arguments):
        seen.update(
            each.sample(slot).key for each in (runner.data.train, runner.data.val) for slot in each.in_order()
        )
        return run(runner, *arguments)

    monkeypatch.setattr(TrialRunner, "run", watched)
    result = clipft.fit(*words, "run.dir=run")
    trained = {key for line in lines("run") for key in line.get("keys", ())}
    assert (result["verdict"], result["after"]["images"], len(trained), seen) == ("better", 19, 56, trained)
    assert "data.val_fraction=0.25" in capsys.readouterr().out.partition("Chosen: ")[2]

    assert clipft.fit(*words, "data.val_fraction=0", "run.dir=all")["verdict"] is None
    assert len({key for line in lines("all") for key in line.get("keys", ())}) == 75


def test_a_trial_that_is_killed_twice_is_passed_over(words):
    for number, command in ((3, ("fit", *words, "tune=head", "run.dir=run")), (1, ("resume", "ckpt=run"))):
        kill = partial(troubles.stop_fit_in_trial, number, signal.SIGKILL)
        assert processes.command(*command, prepare=kill).wait() == -signal.SIGKILL
    assert clipft.resume(ckpt="run")["verdict"] == "better"
    assert json.loads(Path("run/fit.json").read_text())["trials"][2]["failure"] == "killed twice"


def test_a_search_that_1d8ab78_stopped_keeps_its_trials_and_its_split():
    fixture = Path(__file__).parents[1] / "fixtures/1d8ab78-fit"
    class_folders("train", 25, suffix="ppm")
    shutil.copytree(fixture / "run", "run")
    begun, unbroken = trials("run"), json.loads((fixture / "unbroken.json").read_text())
    result = clipft.resume("data.train=train", "train.max_time=null", ckpt="run")
    assert trials("run")[:1] == begun and result["chosen"] == unbroken["chosen"]
    assert [each[-1]["score"] for _, each in trials("run")] == pytest.approx(unbroken["scores"], abs=1e-3)
    assert [loss for _, loss in losses("run")] == pytest.approx(unbroken["losses"], rel=1e-3)


def test_one_class_is_refused_before_any_trial(home, words, capsys):
    shutil.copytree(home / "train/blue", "one/blue")
    Path("one.csv").write_text(
        "image,label\n" + "".join(f"{path},blue\n" for path in Path("one").glob("*/*"))
    )
    assert cli("fit", *words, "data=table", "data.train=one.csv", "run.dir=run") == 2
    assert "nothing to tell apart" in capsys.readouterr().err.splitlines()[-1] and not Path("run").exists()


@pytest.mark.parametrize("sizes", [(4, 4, 4), (100, 5, 0)])
def test_a_set_that_is_too_small_for_one_hold_out_is_judged_by_cross_validation(words, sizes, capsys):
    class_folders("few", max(sizes))
    for folder, size in zip(sorted(Path("few").iterdir()), sizes, strict=True):
        for path in sorted(folder.iterdir())[size:]:
            path.unlink()
    result = clipft.fit(*words, "data.train=few", *ONE_RECIPE, "train.steps=24")
    assert "which is a clear gain" in capsys.readouterr().out and "train.blend=0.0" not in result["chosen"]
    assert result["after"]["zero_shot_top1"] > result["before"]["zero_shot_top1"]


def test_without_keep_general_drift_costs_nothing(words, fitted):
    result = clipft.fit(*words, "tune=head", "fit.keep_general=false", "run.dir=run")
    kept, free = ([each for _, candidates in trials(run) for each in candidates] for run in (fitted, "run"))
    assert any(each["merit"] < each["score"] for each in kept) and result["verdict"] == "better"
    assert all(each["merit"] == each["score"] for each in free)
