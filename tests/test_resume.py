import json
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

import processes
import troubles
from clipft.memory.planner import Planner
from clipft.memory.workload import Plan
from processes import stopped_at
from support import ON_CPU, TINY, assert_same_run, class_folders, cli, lines, losses, saved_steps, summary

RUN = (*TINY, "train.steps=8", "model.patch_dropout=0.5", "checkpoint.every_steps=2")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One run unbroken, and the same one killed in step 6, after its checkpoints of steps 2 and 4."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        killed = stopped_at(6, signal.SIGKILL, *RUN, "run.dir=killed")
        assert cli("train", *RUN, "run.dir=unbroken") == 0
        assert killed.wait() == -signal.SIGKILL
    return folder


@pytest.fixture
def killed(runs):
    """Moved, so that nothing can lean on where it was."""
    return Path(shutil.copytree(runs / "killed", "runs/moved"))


def test_a_run_killed_mid_epoch_resumes_bit_for_bit_with_other_workers():
    class_folders("train", 9)
    assert cli("pack", "src=train", "out=shards") == 0
    words = (
        "model=tiny",
        "data=shards",
        *ON_CPU,
        "train.batch_size=4",
        "train.epochs=5",
        "model.patch_dropout=0.5",
    )
    process = processes.command(
        "train", *words, "data.workers=1", "checkpoint.every_steps=3", "run.dir=runs/killed"
    )
    process.wait_for_step("runs/killed", 10)
    os.kill(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    assert cli("train", *words, "run.dir=unbroken") == 0
    Path("shards").rename("elsewhere")
    assert cli("resume", "ckpt=latest", "data.workers=2", "data.train=elsewhere") == 0
    assert_same_run("runs/killed", "unbroken")


@pytest.mark.parametrize(
    "words",
    [
        ("optim=adamw-8bit", "memory=low"),
        ("tune=lora", "precision=fp16", "memory.background_save=true", "memory.chunk_size=3"),
        ("tune=last", "optim=sgd", "optim.layer_decay=0.5", "model.patch_dropout=0", "eval.every_steps=2"),
    ],
    ids=" ".join,
)
def test_every_lever_resumes_exactly(words):
    process = stopped_at(3, signal.SIGTERM, *RUN, *words, "train.steps=5", "run.dir=stopped")
    assert cli("train", *RUN, *words, "train.steps=5", "run.dir=unbroken") == 0
    assert process.wait() == 128 + signal.SIGTERM
    assert cli("resume", "ckpt=stopped", "cache.dir=empty-cache") == 0
    assert_same_run("stopped", "unbroken")
    assert [line for line in lines("stopped") if "eval" in line] == [
        line for line in lines("unbroken") if "eval" in line
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_and_exits(number):
    process = stopped_at(3, number, *RUN, "run.dir=run")
    assert process.wait() == 128 + number
    assert "Traceback" not in process.output
    assert (saved_steps("run"), summary("run")["status"]) == ([2, 3], "interrupted")


def test_the_time_limit_saves_and_exits_and_each_launch_gets_on(runs):
    assert cli("train", *RUN, "train.max_time=0.01s", "run.dir=run") == 0
    assert (saved_steps("run"), summary("run")["status"]) == ([1], "out_of_time")
    assert cli("resume", "ckpt=run") == 0
    assert summary("run")["steps"] == 2
    assert cli("resume", "ckpt=run", "train.max_time=null") == 0
    assert_same_run("run", runs / "unbroken")


def test_a_moved_run_resumes_with_no_argument_and_reports_its_last_reading(runs, killed, capsys):
    assert cli("resume") == 0
    assert "last memory reading" in capsys.readouterr().err
    assert_same_run(killed, runs / "unbroken")
    assert summary(killed)["before"] == summary(runs / "unbroken")["before"]


def test_a_run_that_cannot_be_written_resumes_into_a_new_folder(runs, killed):
    def contents():
        return {path: path.read_bytes() for path in killed.rglob("*") if path.is_file()}

    before = contents()
    for path in (killed, *killed.rglob("*")):
        path.chmod(0o555)
    assert cli("resume", f"ckpt={killed}", "run.dir=new", "memory.offload=disk") == 0
    assert contents() == before
    ids = [json.loads(Path(run, "run.json").read_text())["id"] for run in (killed, "new")]
    assert ids[0] != ids[1]  # or both would write to one W&B run
    assert_same_run("new", runs / "unbroken")


def test_a_checkpoint_alone_is_enough(runs, killed):
    shutil.move(killed / "checkpoints/step-00000004", "copied")
    assert cli("resume", "ckpt=copied", "run.dir=new") == 0
    assert losses("new") == losses(runs / "unbroken")[4:]


def test_a_run_killed_before_its_first_checkpoint_starts_again(runs, killed):
    shutil.rmtree(killed / "checkpoints")
    assert cli("resume") == 0
    assert_same_run(killed, runs / "unbroken")


@pytest.mark.parametrize(
    "name", ["weights.safetensors", "optimizer.safetensors", "state.json", "manifest.json"]
)
def test_a_flipped_byte_falls_back_to_the_checkpoint_before(runs, killed, name, capsys):
    path = killed / "checkpoints/step-00000004" / name
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert cli("resume", f"ckpt={path.parent}") == 2
    assert cli("resume") == 0
    assert "Falling back to step-00000002" in capsys.readouterr().err
    assert_same_run(killed, runs / "unbroken")


def test_going_back_to_an_earlier_checkpoint_destroys_no_later_one(killed):
    assert cli("resume", f"ckpt={killed}/checkpoints/step-00000002", "train.steps=3") == 0
    assert [step for step, _ in losses(killed)] == [1, 2, 3]
    assert (killed / "set-aside/1/step-00000004/manifest.json").exists()
    assert [step for step, _ in losses(killed / "set-aside/1")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ["checkpoints/step-00000004/manifest.json", "run.json"])
def test_a_newer_format_is_refused(killed, name, capsys):
    (killed / name).write_text(json.dumps(json.loads((killed / name).read_text()) | {"format": 2}))
    assert cli("resume") == 2
    assert "newer clipft" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        ("train.batch_size=16", "train.batch_size: 8 in the run, 16 now"),
        ("optim.lr=0.5", "optim.lr"),
        ("tune=lora", "tune.mode"),
        ("seed=1", "seed"),
        ("train.steps=3", "past the 3 asked for"),
    ],
)
def test_other_changes_are_refused_with_the_reason(killed, word, reason, capsys):
    assert cli("resume", word) == 2
    assert reason in capsys.readouterr().err
    assert saved_steps(killed) == [2, 4]


def test_a_finished_run_says_so_and_can_be_extended(runs, capsys):
    shutil.copytree(runs / "unbroken", "run")
    assert cli("resume", "ckpt=run") == 0
    assert "already finished" in capsys.readouterr().out
    assert cli("resume", "ckpt=best", "run.dir=run", "train.steps=10") == 0
    assert [step for step, _ in losses("run")] == list(range(1, 11))
    assert [line["step"] for line in lines("run") if "eval" in line] == [0, 8, 10]


@pytest.mark.parametrize("word", ["ckpt=latest", "ckpt=nowhere", "ckpt=."])
def test_with_nothing_to_resume_it_says_where_it_looked(word, capsys):
    assert cli("resume", word) == 2
    assert "ckpt=" in capsys.readouterr().err


def test_an_extension_that_is_killed_before_it_saves_is_remembered(runs):
    shutil.copytree(runs / "unbroken", "run")
    kill = partial(troubles.at_step, 9, troubles.send_self, signal.SIGKILL)
    assert processes.command("resume", "ckpt=run", "train.steps=10", prepare=kill).wait() == -signal.SIGKILL
    assert cli("resume", "ckpt=run") == 0
    assert summary("run")["steps"] == 10


def test_a_signal_still_saves_when_the_reader_of_the_output_has_gone():
    process = processes.command(
        "train", *RUN, "run.dir=run", prepare=partial(troubles.at_step, 3, troubles.interrupt_pipeline)
    )
    assert process.wait() == 128 + signal.SIGINT
    assert saved_steps("run") == [2, 3]


def test_a_longer_run_keeps_its_warm_up_its_plan_and_its_loss_scale(monkeypatch):
    words = ("precision=fp16", "optim.warmup=0.75", "optim.schedule=constant", "train.steps=4")
    with monkeypatch.context() as first_launch:
        first_launch.setattr("clipft.optim.optimizer.INITIAL_SCALE", 64.0)
        first_launch.setattr(Planner, "choose", lambda _: Plan(chunk_size=3))
        assert cli("train", *TINY, *words, "run.dir=run") == 0
    assert cli("resume", "ckpt=run", "train.steps=8") == 0
    rates = [line["lr"] for line in lines("run") if "lr" in line]
    assert rates == pytest.approx([2e-3 / 3, 4e-3 / 3] + [2e-3] * 6)
    assert summary("run")["plan"]["chunk_size"] == 3
    state = json.loads(Path("run/checkpoints/step-00000008/state.json").read_text())
    assert (state["scaler"], state["updates"]) == ({"scale": 64, "clean_steps": 8}, 8)
