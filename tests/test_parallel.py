"""Two real gloo processes over loopback."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import clipft
import processes
import troubles
from clipft.parallel.group import joined, launch_id
from clipft.parallel.job import Job
from support import (
    CAPTIONS,
    ON_CPU,
    SMALL_COCA,
    TINY,
    assert_same_gradients,
    assert_same_run,
    built_step,
    class_folders,
    cli,
    dense_gradients,
    final_weights,
    lines,
    losses,
    random_batch,
    saved_steps,
    step_gradients,
    summary,
)

STRATEGIES = ["ddp", "fsdp"]
RUN = (
    *TINY,
    "train.batch_size=7",
    "train.steps=6",
    "memory.chunk_size=3",
    "model.patch_dropout=0.5",
    "log.keys=true",
)


def exit_codes(ranks):
    return [rank.wait() for rank in ranks]


def save_gradients(cases):
    with joined(Job.from_environment(), torch.device("cpu"), 60) as group:
        for name, (words, cut) in cases.items():
            with built_step(*words, group=group) as (step, source):
                rows = slice(0, cut) if group.is_first else slice(cut, None)
                torch.save(step_gradients(step, random_batch(source, rows=rows)), f"{name}-{group.rank}.pt")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_rank_gets_the_dense_gradient(strategy):
    Path("coca").mkdir()
    Path("coca/open_clip_config.json").write_text(json.dumps({"model_cfg": SMALL_COCA}))
    models = {
        "lora": (*TINY, "tune=lora", "model.patch_dropout=0.5"),
        "coca": (*TINY, "model.name=local-dir:coca"),
    }
    spread = (f"parallel={strategy}", "memory.chunk_size=3", "memory.recompute_image_blocks=1")
    cases = {"odd": ((*TINY, *spread), 4), "empty rank": ((*TINY, *spread), len(CAPTIONS))}
    cases |= {name: ((*words, *spread), 4) for name, words in models.items()}
    ranks = [processes.Process(save_gradients, cases, env=env) for env in processes.rank_environments()]
    expected = {"odd": dense_gradients(), "empty rank": dense_gradients()}
    for name, words in models.items():
        with built_step(*words) as (step, source):
            expected[name] = step_gradients(step, random_batch(source))
    assert exit_codes(ranks) == [0, 0], ranks[0].output
    for name, (loss, gradients) in expected.items():
        for rank in (0, 1):
            found = torch.load(f"{name}-{rank}.pt")
            assert found[0] == pytest.approx(loss, rel=1e-5)
            assert_same_gradients(found[1], gradients)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_shard_resumes_from_two_processes_to_one_and_back(strategy):
    class_folders("train", 5)
    assert cli("pack", "src=train", "out=shards") == 0
    assert len(list(Path("shards").glob("*.tar"))) == 1
    # SGD, since Adam turns rounding noise in a zero gradient into a whole step.
    words = (*RUN, "data=shards", "data.val=train", "optim=sgd", "optim.schedule=constant", "optim.warmup=0")
    ranks = processes.ranks("train", *words, "train.steps=2", f"parallel={strategy}", "run.dir=run")
    assert cli("train", *words, "run.dir=alone") == 0
    assert exit_codes(ranks) == [0, 0], ranks[0].output
    assert cli("resume", "ckpt=run", "train.steps=4") == 0
    assert exit_codes(processes.ranks("resume", "ckpt=run", "train.steps=6")) == [0, 0]
    assert [line["keys"] for line in lines("run") if "keys" in line] == [
        line["keys"] for line in lines("alone") if "keys" in line
    ]
    assert dict(losses("run")) == pytest.approx(dict(losses("alone")), abs=1e-4)
    torch.testing.assert_close(final_weights("run"), final_weights("alone"), rtol=1e-4, atol=1e-5)
    assert [summary("run")[when] for when in ("before", "after")] == [
        summary("alone")[when] for when in ("before", "after")
    ]


@pytest.mark.parametrize(
    ("trouble", "code", "saved"),
    [
        ((troubles.send_self, signal.SIGTERM), 128 + signal.SIGTERM, [2]),
        ((troubles.lose_data,), 2, [2]),
        ((troubles.poison_pixels,), 4, []),
    ],
    ids=["signal", "bad data", "divergence"],
)
def test_one_ranks_trouble_stops_both(trouble, code, saved):
    on_second = (None, partial(troubles.at_step, 2, *trouble))
    ranks = processes.ranks(
        "train", *RUN, "train.steps=50", "parallel=fsdp", "run.dir=run", prepare=on_second
    )
    assert exit_codes(ranks) == [code, code], ranks[1].output
    assert saved_steps("run") == saved


def test_one_rank_out_of_memory_ends_the_job_and_resume_plans_lower(capsys):
    on_second = (None, partial(troubles.at_step, 2, troubles.exhaust_device))
    ranks = processes.ranks("train", *RUN, "checkpoint.every_steps=1", "run.dir=run", prepare=on_second)
    assert exit_codes(ranks) == [1, 3]
    assert cli("resume", "ckpt=run", "train.steps=2") == 0
    assert "ran out of memory" in capsys.readouterr().err


def test_a_full_disk_under_fsdp_leaves_no_rank_waiting():
    on_first = (partial(troubles.at_step, 2, troubles.cap_file_size, 2**20), None)
    ranks = processes.ranks(
        "train", *RUN, "parallel=fsdp", "checkpoint.every_steps=1", "run.dir=run", prepare=on_first
    )
    assert exit_codes(ranks) == [1, 1]
    assert "Cannot write" in ranks[0].output and saved_steps("run") == [1]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_killed_rank_ends_the_other_and_the_run_resumes_exactly(strategy):
    words = (*RUN, f"parallel={strategy}", "checkpoint.every_steps=2")
    assert exit_codes(processes.ranks("train", *words, "run.dir=unbroken")) == [0, 0]
    on_second = (None, partial(troubles.at_step, 4, troubles.send_self, signal.SIGKILL))
    ranks = processes.ranks("train", *words, "run.dir=run", prepare=on_second)
    assert exit_codes(ranks) == [1, -signal.SIGKILL]
    assert "lost touch" in ranks[0].output and "Traceback" not in ranks[0].output
    assert exit_codes(processes.ranks("resume", "ckpt=run")) == [0, 0]
    assert_same_run("run", "unbroken")


def test_procs_starts_local_ranks_and_passes_a_signal_on():
    launcher = processes.command("train", *RUN, "train.steps=10000", "parallel.procs=2", "run.dir=run")
    launcher.wait_for_step("run", 2)
    ranks = psutil.Process(launcher.pid).children()
    os.kill(launcher.pid, signal.SIGINT)
    assert launcher.wait() == 128 + signal.SIGINT
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)
    assert saved_steps("run") == [summary("run")["steps"]]


def torchrun(*words):
    from torch.distributed.run import main

    main(words)


def test_torchrun_restarts_from_the_last_checkpoint():
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ("--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}")
    # Forked ranks have the same agent, store and environment as fresh ones, and no libraries to import.
    program = ("--start-method=fork", "--run-path", str(Path(clipft.__file__).with_name("__main__.py")))
    words = ("train", *RUN, "train.steps=20", "checkpoint.every_steps=5", "run.dir=run")
    agent = processes.Process(torchrun, "--nproc-per-node=2", "--max-restarts=1", *place, *program, *words)
    agent.wait_for_step("run", 7)
    psutil.Process(agent.pid).children()[-1].kill()
    assert agent.wait() == 0, agent.output
    assert "from step" in agent.output and "from step 0" not in agent.output
    assert [step for step, _ in losses("run")] == list(range(1, 21))


def test_ranks_agree_on_a_new_name_in_a_store_that_outlives_their_launch():
    store, wait = torch.distributed.FileStore("store", -1), timedelta(seconds=20)
    with ThreadPoolExecutor(3) as pool:
        launches = [
            set(
                pool.map(
                    lambda rank: launch_id(torch.distributed.FileStore("store", -1), Job(rank, 3), wait),
                    range(3),
                )
            )
            for _ in range(2)
        ]
    assert [len(names) for names in launches] == [1, 1] and launches[0] != launches[1]
    with pytest.raises(torch.distributed.DistStoreError, match="not every rank joined"):
        launch_id(store, Job(0, 3), timedelta(seconds=0.2))


def test_ranks_resume_together_when_only_one_machine_knows_of_the_restart():
    assert cli("train", *RUN, "train.steps=2", "run.dir=run") == 0
    first, second = processes.rank_environments()
    ranks = [
        processes.command("train", *RUN, "train.steps=3", "run.dir=run", env=env)
        for env in (first, second | {"TORCHELASTIC_RESTART_COUNT": "1"})
    ]
    assert exit_codes(ranks) == [0, 0], ranks[0].output
    assert "from step 2" in ranks[0].output and saved_steps("run") == [2, 3]


def test_slurm_tasks_find_their_places(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert Job.from_environment() == Job()
    slurm = {"STEP_NUM_TASKS": 8, "STEP_NUM_NODES": 2, "PROCID": 5, "LOCALID": 1, "RESTART_COUNT": 2}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert Job.from_environment() == Job(rank=5, world=8, local_rank=1, local_world=4, restarts=2)


def test_a_combination_that_cannot_work_is_refused_before_any_process_starts(monkeypatch, capsys):
    monkeypatch.setattr(subprocess, "Popen", None)
    assert cli("train", *ON_CPU, "parallel=fsdp", "parallel.procs=2", "optim=adamw-8bit") == 2
    assert "parallel=ddp" in capsys.readouterr().err
