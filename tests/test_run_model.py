"""A run has one model, its best scored step, and every command takes the run to mean that."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import clipft
from clipft.optim.schedule import Schedule
from support import ON_CPU, TINY, class_folders, cli, final_weights, lines, summary

WORDS = (*TINY, "train.batch_size=32", "train.steps=40", "eval.every_steps=5")


def spoil_after_step_15(patch):
    rate = Schedule.__call__
    patch.setattr(
        Schedule, "__call__", lambda self, step, total: rate(self, step, total) if step <= 15 else -3e-3
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("spoilt") / "runs/run"
    with pytest.MonkeyPatch.context() as patch:
        spoil_after_step_15(patch)
        clipft.train(*WORDS, "eval.patience=2", f"run.dir={run}")
    return run


def weights_at(run, step):
    return load_file(Path(run, f"checkpoints/step-{step:08d}/weights.safetensors"))


def test_the_model_the_verdict_and_the_report_are_those_of_the_best_step(run):
    result, scores = summary(run), {line["step"]: line["eval"] for line in lines(run) if "eval" in line}
    assert (result["status"], result["steps"], result["model_step"]) == ("stopped_early", 25, 15)
    assert result["after"] == scores[15] and scores[25]["mean_recall"] < scores[15]["mean_recall"]
    torch.testing.assert_close(final_weights(run), weights_at(run, 15), rtol=0, atol=0)
    missed = json.loads((run / "examples.json").read_text())["missed"]
    assert missed == round(72 * (1 - scores[15]["image_to_text_r1"]))
    assert "step 15, the best of 5" in (run / "report.html").read_text()

    shutil.copytree(run / "checkpoints/step-00000015", "alone")
    plain, picked = (clipft.evaluate(*ON_CPU, ckpt=each)["change"]["mean_r1"] for each in ("alone", run))
    assert picked == result["change"] and picked["interval"][0] < plain["interval"][0]


def test_every_command_means_that_model_and_names_the_newest_run(run, capsys, monkeypatch, tmp_path):
    class_folders("photos", 1)
    photos, files = tmp_path / "photos", sorted(tmp_path.glob("photos/*/*"))
    best, last = (clipft.load(run / f"checkpoints/step-000000{step}") for step in (15, 25))
    expected = best.encode_images(files)
    assert not np.allclose(expected, last.encode_images(files), atol=1e-3)
    monkeypatch.chdir(run.parents[1])

    def output_of(*words):
        capsys.readouterr()
        assert cli(*words) == 0
        said = capsys.readouterr()
        assert f"Using the run {run}" in said.out + said.err
        return said.out

    output_of("export", f"out={tmp_path}/out")
    output_of("embed", f"images={photos}", f"out={tmp_path}/photos.npz")
    started = clipft.export(f"model.pretrained={run}", out=tmp_path / "started")
    for model in map(clipft.load, (run, "latest", tmp_path / "out", started)):
        assert np.allclose(model.encode_images(files), expected, atol=1e-5)
    assert np.allclose(np.load(tmp_path / "photos.npz")["embeddings"], expected, atol=1e-5)
    found = json.loads(output_of("search", f"images={photos}", "query=red", "--json"))
    assert found[0]["score"] == pytest.approx((expected @ best.encode_texts("red")[0]).max(), abs=1e-5)
    assert json.loads(output_of("eval", "--json"))["mean_recall"] == summary(run)["after"]["mean_recall"]


def test_an_unfinished_run_means_its_best_step_and_resumes_from_its_last(run, monkeypatch):
    spoil_after_step_15(monkeypatch)
    shutil.copytree(run, "run")
    assert clipft.resume("eval.patience=null", "train.max_time=0.001", ckpt="run")["model_step"] is None
    assert clipft.evaluate(ckpt="run")["mean_recall"] == summary(run)["after"]["mean_recall"]
    assert clipft.resume("train.max_time=null", ckpt="run")["model_step"] == 15
    clipft.train(*WORDS, "run.dir=unbroken")
    torch.testing.assert_close(weights_at("run", 40), weights_at("unbroken", 40), rtol=0, atol=0)


def test_a_run_whose_checkpoints_were_deleted_still_means_its_model(run):
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert clipft.evaluate(ckpt="run")["mean_recall"] == summary(run)["after"]["mean_recall"]
    torch.testing.assert_close(
        load_file(next(clipft.export(ckpt="run", out="out").glob("*.safetensors"))), final_weights(run)
    )
