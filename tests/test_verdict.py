import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import clipft
from clipft.config.checks import default_metric
from clipft.inference.scores import verdict_of
from clipft.optim.schedule import Schedule
from support import ON_CPU, TINY, class_folders, cli, scores_of, summary


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    run = tmp_path_factory.mktemp("learnt") / "run"
    assert cli("train", *TINY, "train.batch_size=32", "train.steps=30", f"run.dir={run}") == 0
    return run


def test_a_run_that_learns_is_better_by_the_change_that_eval_finds(learnt):
    result = summary(learnt)
    assert (result["verdict"], result["metric"]) == ("better", "mean_r1")
    assert result["change"] == clipft.evaluate(*ON_CPU, ckpt=learnt)["change"]["mean_r1"]
    assert result["change"]["value"] == pytest.approx(
        result["after"]["mean_r1"] - result["before"]["mean_r1"]
    )
    page = (learnt / "report.html").read_text()
    assert page.index("Better: mean R@1") < page.index("Scores") < page.index("Loss")


def test_a_run_that_harms_the_model_ends_by_saying_so(learnt, monkeypatch, capsys):
    monkeypatch.setattr(Schedule, "__call__", lambda *_: -1e-2)
    base = ("model=open-clip", f"model.name=local-dir:{learnt}/model")
    assert (
        cli("train", *base, "data=demo", *ON_CPU, "train.steps=5", "eval.every_steps=2", "run.dir=run") == 0
    )
    verdict, _, advice = capsys.readouterr().out.splitlines()[-3:]
    assert summary("run")["verdict"] == "worse"
    assert verdict.startswith("Worse: mean R@1") and "optim.lr=2e-06" in advice


def test_a_lone_checkpoint_gets_a_verdict_with_no_ranks_of_the_base(learnt):
    shutil.copytree(learnt / "checkpoints/step-00000030", "copied")
    assert cli("train", *TINY, "seed=1", "eval.metric=zero_shot_top1", "run.dir=new") == 2  # leaves its ranks
    result = clipft.resume("train.steps=31", "run.dir=new", ckpt="copied")
    assert (result["verdict"], result["before"]) == ("better", summary(learnt)["before"])
    assert result["change"] == clipft.evaluate(*ON_CPU, ckpt="new")["change"]["mean_r1"]


def test_a_validation_picture_that_goes_bad_during_the_run_costs_no_verdict(monkeypatch):
    class_folders("val", 8)

    def rate_after_the_first_score(*_):
        Path("val/blue/3.png").write_bytes(b"no longer a picture")
        return 1e-3

    monkeypatch.setattr(Schedule, "__call__", rate_after_the_first_score)
    result = clipft.train(*TINY, "data.val=val", "train.steps=2")
    assert (result["before"]["images"], result["after"]["images"]) == (23, 23)
    assert result["verdict"] and result["change"]["value"] == pytest.approx(
        result["after"]["zero_shot_top1"] - result["before"]["zero_shot_top1"]
    )


def test_with_no_validation_data_nothing_is_claimed(capsys):
    class_folders("train", 1)
    result = clipft.train("model=tiny", "data=folder", "data.train=train", *ON_CPU)
    assert result["verdict"] is None
    assert "Nothing was measured" in capsys.readouterr().out
    assert "data.val_fraction" in Path(result["run_dir"], "report.html").read_text()


def test_a_small_set_is_doubted_and_a_shared_picture_is_left_out(capsys):
    class_folders("train", 2)
    class_folders("val", 1)
    shutil.copy("train/blue/1.png", "val/blue/copied.png")
    assert cli("pack", "src=train", "out=shards") == 0
    result = clipft.train("model=tiny", "data=shards", "data.val=val", *ON_CPU)
    assert (result["verdict"], result["shared_pictures"]) == ("unclear", 1)
    said = capsys.readouterr().out
    assert "leave out 1 of the 4 validation pictures" in said and "3 pictures is too small to tell" in said


@pytest.mark.parametrize("metric", ["mean_recall", "zero_shot_top1"])
def test_two_equally_good_models_are_rarely_told_apart(metric):
    rng = np.random.default_rng(0)

    def model(difficulty):
        ranks = np.ceil(np.exp(difficulty + rng.normal(size=80)))
        return scores_of(zero_shot=ranks)

    verdicts = [
        verdict_of(model(difficulty).change_from(model(difficulty))[metric])
        for difficulty in rng.normal(size=(400, 80))
    ]
    assert 0.93 <= verdicts.count("unclear") / 400 < 1


def test_the_default_metric_sees_a_gain_where_the_deeper_recalls_are_full():
    base, tuned = (scores_of(image_to_text=1 + (np.arange(30) >= hits)) for hits in (15, 26))
    assert verdict_of(tuned.change_from(base)[default_metric(tuned.plain())]) == "better"
    assert tuned.plain()["mean_r1"] == pytest.approx(26 / 30)


def test_a_set_that_shows_a_change_is_not_called_too_small(learnt, capsys):
    assert cli("eval", f"ckpt={learnt}", *ON_CPU) == 0
    said = capsys.readouterr()
    assert "72 images" in said.out and "Change in mean R@1: +0." in said.out and "too small" not in said.err


def test_the_best_of_many_equal_models_is_rarely_called_better():
    rng, wins = np.random.default_rng(0), 0
    for _ in range(100):
        others = [scores_of(zero_shot=rng.integers(1, 3, 100)) for _ in range(20)]
        base = scores_of(zero_shot=np.arange(100) % 2 + 1)
        best = max(others, key=lambda each: (each.outcomes["zero_shot"].ranks == 1).mean())
        wins += verdict_of(best.change_from(base, picked_from=20)["zero_shot_top1"]) == "better"
    assert wins <= 2


def test_intervals_cover_the_truth_when_a_picture_has_five_similar_captions():
    rng, pictures, covered = np.random.default_rng(0), np.arange(60).repeat(5), []

    def model():
        is_hit = rng.normal(size=60)[pictures] + 0.3 * rng.normal(size=300) > 0
        return scores_of(pictures, text_to_image=np.where(is_hit, 1, 20))

    for _ in range(300):
        one = model()
        own = one.plain()["intervals"]["text_to_image_r1"]
        change = one.change_from(model())["mean_recall"]["interval"]
        covered.append([own[0] < 0.5 < own[1], change[0] < 0 < change[1]])
    assert (np.mean(covered, axis=0) >= 0.92).all() and (np.mean(covered, axis=0) < 0.99).all()


def noise(folder, count, seed):
    Path(folder).mkdir(parents=True)
    for number, pixels in enumerate(np.random.default_rng(seed).integers(0, 256, (count, 32, 32, 3), "u1")):
        Image.fromarray(pixels).save(f"{folder}/{number}.png")


def test_learning_the_common_answer_is_no_gain(capsys):
    for folder, count in {"train/cat": 200, "train/dog": 5, "val/cat": 97, "val/dog": 3}.items():
        noise(folder, count, seed=count)
    words = (
        "model=tiny",
        "data=folder",
        "data.train=train",
        "data.val=val",
        "loss.extra_captions=all",
        *ON_CPU,
    )
    result = clipft.train(*words, "train.steps=8", "train.batch_size=8", "seed=0")
    assert result["change"]["interval"][0] > 0 and result["after"]["zero_shot_top1"] == 0.97
    assert (result["verdict"], result["after"]["balanced_top1"]) == ("unclear", pytest.approx(0.5))
    assert "only from giving the common answers" in capsys.readouterr().out


def test_labels_that_the_model_cannot_tell_apart_are_one_class():
    class_folders("pictures", 4)
    rows = [f"{path},{path.parent.name}" for path in sorted(Path("pictures").glob("*/*"))]
    clean = "\n".join(["image,label", *rows])
    Path("clean.csv").write_text(clean)
    Path("typed.csv").write_text(clean.replace(",blue", ",Blue", 1).replace(",green", ",\uff47reen", 1))
    scores = [clipft.evaluate("model=tiny", f"data.val={name}.csv", *ON_CPU) for name in ("clean", "typed")]
    assert scores[0]["classes"] == 3 and scores[1] == scores[0]
