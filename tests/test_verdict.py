import shutil
from pathlib import Path

import numpy as np
import pytest

import clipft
from clipft.inference.scores import Scores
from clipft.inference.verdict import verdict_of
from clipft.optim.schedule import Schedule
from support import ON_CPU, TINY, class_folders, cli, summary


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    run = tmp_path_factory.mktemp("learnt") / "run"
    assert cli("train", *TINY, "train.batch_size=32", "train.steps=30", f"run.dir={run}") == 0
    return run


def test_a_run_that_learns_is_better_by_the_change_that_eval_finds(learnt):
    result = summary(learnt)
    assert (result["verdict"], result["metric"]) == ("better", "mean_recall")
    assert result["change"] == clipft.evaluate(*ON_CPU, ckpt=learnt)["change"]["mean_recall"]
    assert result["change"]["value"] == pytest.approx(
        result["after"]["mean_recall"] - result["before"]["mean_recall"]
    )
    page = (learnt / "report.html").read_text()
    assert page.index("Better: mean recall") < page.index("Scores") < page.index("Loss")


def test_a_run_that_harms_the_model_ends_by_saying_so(learnt, monkeypatch, capsys):
    monkeypatch.setattr(Schedule, "__call__", lambda _, step: -1e-2)
    base = ("model=open-clip", f"model.name=local-dir:{learnt}/model")
    assert (
        cli("train", *base, "data=demo", *ON_CPU, "train.steps=5", "eval.every_steps=2", "run.dir=run") == 0
    )
    verdict, advice = capsys.readouterr().out.splitlines()[-2:]
    assert summary("run")["verdict"] == "worse"
    assert verdict.startswith("Worse: mean recall") and "optim.lr=2e-06" in advice


def test_a_lone_checkpoint_gets_a_verdict_with_no_ranks_of_the_base(learnt):
    shutil.copytree(learnt / "checkpoints/step-00000030", "copied")
    assert cli("train", *TINY, "seed=1", "eval.metric=zero_shot_top1", "run.dir=new") == 2  # leaves its ranks
    result = clipft.resume("train.steps=31", "run.dir=new", ckpt="copied")
    low, high = result["change"]["interval"]
    gain = result["after"]["mean_recall"] - result["before"]["mean_recall"]
    assert result["change"]["value"] == pytest.approx(gain)
    assert result["verdict"] == "better" and low < result["change"]["value"] < high


def test_a_validation_picture_that_goes_bad_during_the_run_costs_no_verdict(monkeypatch):
    class_folders("val", 8)

    def rate_after_the_first_score(*_):
        Path("val/blue/3.png").write_bytes(b"no longer a picture")
        return 1e-3

    monkeypatch.setattr(Schedule, "__call__", rate_after_the_first_score)
    result = clipft.train(*TINY, "data.val=val", "train.steps=2")
    assert (result["before"]["images"], result["after"]["images"]) == (24, 23)
    assert result["verdict"] and result["change"]["value"] == pytest.approx(
        result["after"]["zero_shot_top1"] - result["before"]["zero_shot_top1"]
    )


def test_with_no_validation_data_nothing_is_claimed(capsys):
    class_folders("train", 1)
    result = clipft.train("model=tiny", "data=folder", "data.train=train", *ON_CPU)
    assert result["verdict"] is None
    assert "Nothing was measured" in capsys.readouterr().out
    assert "data.val_fraction" in Path(result["run_dir"], "report.html").read_text()


def test_a_small_set_and_one_that_shares_pictures_are_doubted(capsys):
    class_folders("train", 2)
    class_folders("val", 1)
    shutil.copy("train/blue/1.png", "val/blue/copied.png")
    assert cli("pack", "src=train", "out=shards") == 0
    result = clipft.train("model=tiny", "data=shards", "data.val=val", *ON_CPU)
    assert (result["verdict"], result["shared_pictures"]) == ("unclear", 1)
    said = capsys.readouterr().out
    assert "holds 1 of the validation pictures" in said and "4 pictures is too small to tell" in said


@pytest.mark.parametrize("metric", ["mean_recall", "zero_shot_top1"])
def test_two_equally_good_models_are_rarely_told_apart(metric):
    rng = np.random.default_rng(0)

    def model(difficulty):
        ranks = np.ceil(np.exp(difficulty + rng.normal(size=80)))
        return Scores(dict.fromkeys(("image_to_text", "text_to_image", "zero_shot"), ranks))

    verdicts = [
        verdict_of(model(difficulty).change_from(model(difficulty))[metric])
        for difficulty in rng.normal(size=(400, 80))
    ]
    assert 0.93 <= verdicts.count("unclear") / 400 < 1
