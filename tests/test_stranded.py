"""A run can always go on: after a closed terminal, a requeue, or a change to its data."""

import json
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file

import processes
import troubles
from support import ON_CPU, TINY, assert_same_run, class_folders, cli, lines, losses, saved_steps, summary

RUN = (*TINY, "train.steps=5")
ON_FOLDERS = ("model=tiny", "data=folder", "data.train=train", *ON_CPU, "train.batch_size=3", "run.dir=run")


def test_a_closed_terminal_saves_though_nothing_can_be_printed():
    closing = partial(troubles.at_step, 3, troubles.close_terminal)
    assert processes.command("train", *RUN, "run.dir=run", prepare=closing).wait() == 128 + signal.SIGHUP
    assert (saved_steps("run"), summary("run")["status"]) == ([3], "interrupted")


def test_output_to_a_full_disk_is_one_line_and_costs_no_run():
    help_, run = (
        processes.command(*words, prepare=troubles.fill_output)
        for words in (["--help"], ["train", *RUN, "run.dir=run"])
    )
    assert (help_.wait(), help_.output) == (1, "Cannot write the output: No space left on device.\n")
    assert (run.wait(), summary("run")["status"]) == (0, "finished")


def test_a_requeued_job_with_no_run_dir_continues_its_own_run(monkeypatch):
    warning = partial(troubles.at_step, 3, troubles.send_self, signal.SIGUSR1)
    for job in ("7", "8"):
        stopped = processes.command("train", *RUN, env={"SLURM_JOB_ID": job}, prepare=warning)
        assert stopped.wait() == 128 + signal.SIGUSR1
    runs = {json.loads((run / "run.json").read_text())["job"]: run for run in Path("runs").iterdir()}
    assert cli("train", *RUN, "run.dir=unbroken") == 0
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert cli("train", *RUN) == 0
    assert set(Path("runs").iterdir()) == set(runs.values())
    assert (saved_steps(runs["7"]), saved_steps(runs["8"])) == ([3, 5], [3])
    assert_same_run(runs["7"], "unbroken")


@pytest.mark.parametrize(
    "mend", [Path.unlink, partial(shutil.copy, "train/green/0.png")], ids=["gone", "new"]
)
def test_after_the_data_that_stopped_a_run_is_mended_it_goes_on(mend, capsys):
    class_folders("train", 8)
    (bad := Path("train/blue/5.png")).write_bytes(b"?")
    assert cli("train", *ON_FOLDERS, "train.steps=12", "data.max_skipped=0") == 2
    assert "data.allow_changes=true" in capsys.readouterr().err
    before, (step,) = losses("run"), saved_steps("run")
    mend(bad)
    assert cli("resume", "ckpt=run") == 2
    assert "data.allow_changes=true" in capsys.readouterr().err
    assert cli("resume", "ckpt=run", "data.allow_changes=true") == 0
    assert "no longer exact" in capsys.readouterr().err
    assert losses("run")[:step] == before and len(losses("run")) == 12
    assert json.loads(Path("run/checkpoints/step-00000012/state.json").read_text())["updates"] == 12
    shutil.copy("train/blue/0.png", "train/green/0.png")  # the permission held for one launch
    assert cli("resume", "ckpt=run", "train.steps=13") == 2


def test_changed_data_goes_on_from_the_weights_of_the_checkpoint():
    class_folders("train", 2)
    assert cli("train", *ON_FOLDERS, "optim.lr=1e-3", "checkpoint.keep=5") == 0
    shutil.rmtree("train/blue")
    assert cli("resume", "ckpt=run", "train.steps=3", "data.allow_changes=true") == 0
    before, after = (load_file(f"run/checkpoints/step-{n:08}/optimizer.safetensors") for n in (2, 3))
    for name in (name for name in before if name.endswith("exp_avg_sq")):
        assert (after[name] >= 0.979 * before[name]).all()  # beta2 is 0.98


def test_scores_on_other_validation_data_are_not_compared(capsys):
    class_folders("train", 2)
    class_folders("val", 1)
    assert cli("train", *ON_FOLDERS, "data.val=val") == 0
    shutil.rmtree("val/blue")
    assert cli("resume", "ckpt=run", "train.epochs=2") == 2
    assert "not what this run was scored on" in capsys.readouterr().err
    assert cli("resume", "ckpt=run", "train.epochs=2", "data.allow_changes=true") == 0
    assert [line["step"] for line in lines("run") if "eval" in line] == [4]
    assert (summary("run")["before"]["images"], summary("run")["after"]["images"]) == (2, 2)
