"""`train.blend` and `train.ema`, against the same arithmetic on the weights of a plain run."""

import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import clipft
import processes
from support import ON_CPU, TINY, assert_same_run, cli, final_weights, losses, summary

RUN = (*TINY, "train.steps=4", "optim=sgd", "optim.lr=0.3")
BOTH = ("train.ema=0.5", "train.blend=0.6")


def exported(*words, **arguments):
    return load_file(next(clipft.export(*words, **arguments).glob("*.safetensors")))


def assert_scored_as_stored(run):
    assert summary(run)["after"] == clipft.evaluate(*ON_CPU, "base=false", ckpt=run)


@pytest.mark.parametrize("mode", ["full", "lora", "head"])
def test_a_blend_changes_what_is_scored_and_written_but_not_the_training(mode):
    assert cli("train", *RUN, f"tune={mode}", "run.dir=plain") == 0
    assert cli("train", *RUN, f"tune={mode}", "train.blend=0.4", "run.dir=run") == 0
    assert losses("run") == losses("plain") and summary("run")["after"] != summary("plain")["after"]
    base, tuned = exported("model=tiny", out="base"), final_weights("plain")
    torch.testing.assert_close(final_weights("run"), {k: 0.6 * base[k] + 0.4 * tuned[k] for k in base})
    halved = exported(ckpt="run", alpha=0.5, out="halved")
    torch.testing.assert_close(halved, {k: 0.8 * base[k] + 0.2 * tuned[k] for k in base})
    assert_scored_as_stored("run")
    assert cli("eval", "ckpt=run", "train.blend=1") == 2


def test_the_average_weighs_each_step_by_its_decay_and_leaves_out_the_base():
    words = (*RUN, "train.ema=0.5", "checkpoint.every_steps=1", "checkpoint.keep=4", "run.dir=run")
    assert cli("train", *words) == 0
    steps = [load_file(path) for path in sorted(Path("run").glob("checkpoints/*/weights.safetensors"))]
    expected = {k: sum(2**n * step[k] for n, step in enumerate(steps)) / 15 for k in steps[0]}
    torch.testing.assert_close(final_weights("run"), expected)
    assert_scored_as_stored("run")


def test_an_average_resumes_bit_for_bit_and_is_the_same_when_sharded():
    stopped = processes.stopped_at(3, signal.SIGTERM, *RUN, *BOTH, "run.dir=run")
    ranks = processes.ranks("train", *RUN, *BOTH, "parallel=fsdp", "run.dir=sharded")
    assert cli("train", *RUN, *BOTH, "run.dir=whole") == 0
    assert stopped.wait() == 128 + signal.SIGTERM
    assert cli("resume", "ckpt=run") == 0
    assert_same_run("run", "whole")
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    torch.testing.assert_close(final_weights("sharded"), final_weights("whole"), rtol=1e-3, atol=1e-4)
    assert_scored_as_stored("sharded")
