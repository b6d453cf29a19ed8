import os
import shutil
import signal
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil
import pytest
import yaml

import kills
import processes
import troubles
from clipft.checkpoint.format import Checkpoint, write_checkpoint
from clipft.checkpoint.run_folder import RunFolder
from support import ON_CPU, TINY, assert_same_run, class_folders, cli, saved_steps, summary

SHARDS = ("model=tiny", "data=shards", *ON_CPU, "train.batch_size=4", "train.steps=12")


def test_kills_at_random_moments_change_no_bit():
    assert kills.run_trials(kills=4, seed=0)["identical"] == 4


def fill_disk_after_a_save():
    while not saved_steps("run"):
        time.sleep(0.01)
    troubles.cap_file_size(2**20)


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_loses_no_earlier_checkpoint(background):
    words = (*TINY, "train.steps=9", "checkpoint.every_steps=2", "checkpoint.keep=1")
    trouble = partial(troubles.at_step, 4, fill_disk_after_a_save)
    process = processes.command(
        "train", *words, f"memory.background_save={background}", "run.dir=run", prepare=trouble
    )
    assert process.wait() == 1
    assert "Cannot write" in process.output and "Traceback" not in process.output
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000002"]
    assert Checkpoint(Path("run/checkpoints/step-00000002")).damage() is None


def test_a_second_launch_on_a_folder_in_use_is_refused(capsys):
    process = processes.command("train", *TINY, "train.steps=100000", "run.dir=run")
    process.wait_for_step("run", 1)
    try:
        assert cli("train", *TINY, "run.dir=run") == 2
        assert cli("resume", "ckpt=run") == 2
        assert capsys.readouterr().err.count("still going") == 2
    finally:
        os.kill(process.pid, signal.SIGTERM)
    assert process.wait() == 128 + signal.SIGTERM


def hide_shards():
    for shard in Path("shards").glob("*.tar"):
        shard.rename(Path("hidden") / shard.name)


def test_a_shard_that_vanishes_stops_the_run_with_a_checkpoint_and_no_skip():
    class_folders("train", 6)
    assert cli("pack", "src=train", "out=shards") == 0
    assert cli("train", *SHARDS, "run.dir=unbroken") == 0
    Path("hidden").mkdir()
    process = processes.command(
        "train", *SHARDS, "run.dir=run", prepare=partial(troubles.at_step, 3, hide_shards)
    )
    assert process.wait() == 2
    assert ".tar" in process.output and "Traceback" not in process.output
    assert (saved_steps("run"), summary("run")["skipped"]) == ([3], 0)
    shutil.copytree("hidden", "shards", dirs_exist_ok=True)
    assert cli("resume", "ckpt=run") == 0
    assert_same_run("run", "unbroken")


def kill_workers():
    for worker in psutil.Process().children():
        worker.kill()


def test_a_dead_worker_is_explained_and_the_run_resumes():
    words = ("train", *TINY, "data.workers=1", "train.steps=10", "run.dir=run")
    process = processes.command(*words, prepare=partial(troubles.at_step, 2, kill_workers))
    assert process.wait() == 1
    assert "lack of memory" in process.output and saved_steps("run")
    assert cli("resume", "ckpt=run") == 0
    assert summary("run")["status"] == "finished"


@pytest.fixture(scope="module")
def honest_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("honest") / "run"
    assert cli("train", *TINY, "train.steps=1", f"run.dir={run}") == 0
    return run


@pytest.mark.parametrize("has_checkpoint", [True, False])
@pytest.mark.parametrize(
    ("group", "changes"),
    [
        ("model", {"backend": "custom", "name": "payload.py:make"}),
        ("model", {"backend": "transformers", "name": "payload", "trust_remote_code": True}),
        ("data", {"kind": "shards", "train": ["pipe:touch ran"], "val": ["pipe:touch ran"]}),
    ],
    ids=["factory", "remote code", "pipe"],
)
def test_a_strangers_run_starts_no_code(honest_run, group, changes, has_checkpoint, capsys):
    Path("payload.py").write_text("open('ran', 'w')")
    run = RunFolder(Path(shutil.copytree(honest_run, "run")))
    original = RunFolder(honest_run).checkpoints()[1]
    state = original.state
    state.config[group] |= changes
    (run.path / "config.yaml").write_text(yaml.safe_dump(state.config))
    shutil.rmtree(run.path / "checkpoints")
    if has_checkpoint:
        files = {name: original.tensors(name) for name in ("weights.safetensors", "optimizer.safetensors")}
        write_checkpoint(
            run.checkpoint_path(1), asdict(state) | files, partial(shutil.copytree, original.base)
        )
        assert cli("eval", "ckpt=run") == 2
    assert cli("resume", "ckpt=run", "train.steps=2") == 2
    assert "a saved config cannot" in capsys.readouterr().err
    assert not Path("ran").exists()
