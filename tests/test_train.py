import gc
import math
import os
import pty
import subprocess
import sys
import threading
from pathlib import Path

import open_clip
import psutil
import pytest
import torch
import yaml
from PIL import Image

import clipft
from clipft.models.encoder import Encoder
from clipft.optim.schedule import Schedule
from clipft.training.health import Health
from support import (
    COLOURS,
    ON_CPU,
    TINY,
    built_step,
    class_folders,
    cli,
    final_weights,
    lines,
    losses,
    saved_steps,
    summary,
)


def test_packed_class_folders_train_and_open_clip_gives_the_same_score():
    class_folders("train", 7)
    class_folders("val", 3)
    assert cli("pack", "src=train", "out=shards") == 0
    words = (
        "model=tiny",
        "data=shards",
        "data.val=val",
        "train.batch_size=8",
        "train.epochs=6",
        "log.keys=true",
    )
    assert cli("train", *words, *ON_CPU, "data.template=a {} tile", "run.dir=run") == 0

    steps = [line for line in lines("run") if "loss" in line]
    assert [line["step"] for line in steps] == list(range(1, 19))
    assert {"epoch", "loss", "lr", "samples_per_second", "host_bytes"} <= set(steps[0])
    for epoch in range(6):
        keys = [key for line in steps if line["epoch"] == epoch for key in line["keys"]]
        assert len(keys) == len(set(keys)) == 21
    result = summary("run")
    assert [line["eval"] for line in lines("run") if "eval" in line] == [result["before"], result["after"]]
    assert (result["status"], result["steps"], result["after"]["zero_shot_top1"]) == ("finished", 18, 1.0)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["train"]["epochs"] == 6

    model, _, transform = open_clip.create_model_and_transforms("local-dir:run/model")
    prompts = open_clip.get_tokenizer("local-dir:run/model")(
        [f"a {name.replace('_', ' ')} tile" for name in COLOURS]
    )
    pictures = torch.stack([transform(Image.open(f"val/{name}/0.png")) for name in COLOURS])
    similarity = model.eval().encode_image(pictures) @ model.encode_text(prompts, normalize=True).T
    assert similarity.argmax(1).tolist() == [0, 1, 2]


def test_fewer_samples_than_the_batch_train_and_bad_ones_are_named_once(capsys):
    class_folders("train", 2)
    Path("train/green/broken.png").write_bytes(b"not a picture")
    words = ("model=tiny", "data=folder", "data.train=train", "train.epochs=2", *ON_CPU, "run.dir=run")
    assert cli("train", *words) == 2
    assert "data.max_skipped" in capsys.readouterr().err
    assert cli("train", *words, "data.max_skipped=0.2") == 0  # the failed start did not use the folder up
    assert "fewer than train.batch_size" in capsys.readouterr().err
    assert [line["samples"] for line in lines("run")] == [6, 6]
    assert [line["key"] for line in lines("run", "skipped.jsonl")] == ["green/broken"]


def test_a_used_folder_is_refused_and_left_alone(capsys):
    assert cli("train", *TINY, "train.steps=1", "run.dir=run") == 0
    before = losses("run")
    assert cli("train", *TINY, "train.steps=2", "run.dir=run") == 2
    assert "clipft resume" in capsys.readouterr().err
    assert losses("run") == before


def test_someone_elses_files_are_not_overwritten():
    Path("config.yaml").write_text("mine")
    assert cli("train", *TINY, "run.dir=.") == 2
    assert Path("config.yaml").read_text() == "mine"


def test_a_refused_start_leaves_no_folder():
    assert cli("train", *TINY, "data=folder", "data.train=missing") == 2
    assert not list(Path("runs").iterdir())


def test_divergence_exits_4_with_the_last_good_checkpoint_intact(monkeypatch, capsys):
    monkeypatch.setattr(Schedule, "__call__", lambda _, step, total: 1e-3 if step < 3 else 1e30)
    assert (
        cli("train", *TINY, "train.steps=20", "checkpoint.every_steps=1", "checkpoint.keep=1", "run.dir=run")
        == 4
    )
    assert "optim.lr=" in capsys.readouterr().err
    assert saved_steps("run") == [2]
    assert (summary("run")["status"], summary("run")["after"]) == ("diverged", None)
    assert not Path("run/model").exists()


def test_a_lasting_nan_stops_the_run_and_is_logged_as_valid_json():
    assert cli("train", *TINY, "train.steps=50", "optim.lr=1e30", "run.dir=run") == 4
    assert [loss for _, loss in losses("run")][1:] == [None] * 5
    assert saved_steps("run") == []


@pytest.mark.parametrize(
    ("metrics", "symptom"),
    [
        ({"loss": 1.0, "similarity": 1.0}, "one embedding"),
        ({"loss": math.log(8), "similarity": 0.5}, "at chance"),
    ],
)
def test_collapse_and_a_stalled_loss_are_warned_of_once(metrics, symptom, capsys):
    with built_step(*TINY) as (built, _):
        health = Health(1e-3, built.encoder, built.strategy, built.preparer.filler, total_steps=100)
    for step in range(100):
        health.observe(step, 8, metrics | {"skipped": 0.0, "loss_scale": 1.0})
    warning = capsys.readouterr().err
    assert warning.count(symptom) == 1 and "learning rate" in warning


@pytest.mark.parametrize(
    ("last", "symptom"),
    [
        ({"loss": 23.0}, "risen from 4.90 to 23.00"),
        ({"similarity": 1.0}, "one embedding"),
        ({"loss": 7.0}, ""),
    ],
)
def test_a_short_run_that_runs_away_or_collapses_is_warned_of(last, symptom, capsys):
    with built_step(*TINY) as (built, _):
        health = Health(1e-3, built.encoder, built.strategy, built.preparer.filler, total_steps=2)
    first = {"loss": 4.9, "similarity": 0.5, "skipped": 0.0, "loss_scale": 1.0}
    health.observe(1, 64, first)
    health.observe(2, 64, first | last)
    warning = capsys.readouterr().err
    assert symptom in warning and bool(warning) == bool(symptom)


@pytest.mark.parametrize(
    ("words", "rates"),
    [
        ((), [5e-4 / 50**0.5] * 2),
        (("optim.warmup=0.1",), [5e-4, 5e-4]),
        (("optim.min_warmup_steps=0",), [5e-4, 5e-4]),
        (("optim.lr=1e-3",), [1e-3, 1e-3]),
        (("optim.lr=1e-3", "optim.min_warmup_steps=4"), [2.5e-4, 5e-4]),
    ],
)
def test_a_short_run_has_a_lower_default_rate_and_a_stated_one_is_obeyed(words, rates):
    assert cli("train", *TINY, "optim.lr=null", "tune=head", *words, "train.steps=1", "run.dir=run") == 0
    assert cli("resume", "ckpt=run", "train.steps=2", "optim=adamw") == 0
    assert [line["lr"] for line in lines("run") if "lr" in line] == pytest.approx(rates)


@pytest.mark.parametrize(("length", "steps", "warmup"), [((), 100, 50), (("train.epochs=1",), 6, 3)])
def test_the_heads_default_warm_up_never_outlasts_the_run(length, steps, warmup):
    class_folders("train", 4)
    data = "data=folder", "data.train=train", "train.batch_size=2", "optim.lr=null"
    assert cli("train", "model=tiny", "tune=head", *data, *length, *ON_CPU, "run.dir=run") == 0
    rates = [line["lr"] for line in lines("run") if "lr" in line]
    assert (len(rates), rates.index(max(rates)) + 1) == (steps, warmup) and rates[-1] < max(rates) / 2


def test_the_best_checkpoint_is_kept_and_patience_stops_the_run(monkeypatch):
    """It learns for six steps, and then climbs the loss."""
    monkeypatch.setattr(Schedule, "__call__", lambda _, step, total: 1e-3 if step <= 6 else -5e-3)
    words = ("train.batch_size=32", "train.steps=30", "eval.every_steps=3", "eval.patience=2")
    assert cli("train", *TINY, *words, "eval.metric=mean_recall", "checkpoint.keep=1", "run.dir=run") == 0
    scores = {line["step"]: line["eval"]["mean_recall"] for line in lines("run") if "eval" in line}
    assert scores[6] > scores[3] and scores[6] > max(scores[9], scores[12])
    assert (summary("run")["status"], summary("run")["best_step"]) == ("stopped_early", 6)
    assert saved_steps("run") == [6, 12]
    assert clipft.evaluate("run.dir=run", "base=false", *ON_CPU, ckpt="best")["mean_recall"] == scores[6]


def test_checkpoints_come_by_the_clock_and_logs_by_the_step():
    words = ("train.steps=5", "checkpoint.every_minutes=1e-9", "checkpoint.keep=3", "log.every_steps=2")
    assert cli("train", *TINY, *words, "run.dir=run") == 0
    assert saved_steps("run") == [3, 4, 5]
    assert [step for step, _ in losses("run")] == [2, 4, 5]


def test_train_twice_in_one_process_gives_the_same_result_and_its_memory_back():
    def living():
        gc.collect()
        return (
            sum(type(thing) is Encoder for thing in gc.get_objects()),
            set(psutil.Process().children()),
            threading.active_count(),
        )

    before, rng = living(), torch.get_rng_state()
    config = clipft.load_config(*TINY, {"train": {"steps": 2}, "data.workers": 1})
    first, second = clipft.train(config), clipft.train(config, "log.keys=true")
    assert first["run_dir"] != second["run_dir"]
    torch.testing.assert_close(
        final_weights(first["run_dir"]), final_weights(second["run_dir"]), rtol=0, atol=0
    )
    assert living() == before
    assert torch.equal(torch.get_rng_state(), rng)
    assert (
        clipft.evaluate(ckpt=Path(first["run_dir"]))["image_to_text_r5"] == first["after"]["image_to_text_r5"]
    )
    assert clipft.resume("train.steps=3", ckpt=first["run_dir"])["steps"] == 3


def test_progress_is_a_bar_in_a_terminal_and_plain_lines_in_a_pipe():
    script = (
        "from clipft.reporting.console import progress\n"
        "with progress('Training', 2) as advance: advance(2, 'loss 1.0 [red]')"
    )
    piped = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert piped == "Training 2/2 loss 1.0 [red]\n"
    screen, terminal = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", script], stdout=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    )
    shown = os.read(screen, 65536).decode()
    assert "━" in shown and "loss 1.0 [red]" in shown


def test_a_clone_finds_its_presets_with_no_install_hook():
    """As `python -m clipft` does in a clone, where the clone's package hides an installed one."""
    libraries = f"import sys; sys.path.append({str(Path(yaml.__file__).parents[1])!r})"
    program = (
        f"{libraries}; from clipft.cli import main; sys.exit(main('train model=tiny --cfg job'.split()))"
    )
    done = subprocess.run(
        [sys.executable, "-S", "-c", program], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert "name: tiny" in done.stdout, done.stderr
