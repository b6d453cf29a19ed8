"""Only the rows of a big token table that the captions use train, and the result is that of the whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import processes
from clipft.models import token_rows
from support import ON_CPU, class_folders, cli, final_weights, summary

RUN = ("model=tiny", "data=folder", "data.train=train", *ON_CPU, "train.batch_size=2", "train.steps=6")
RUN += ("checkpoint.every_steps=3", "optim.eps=1e-4")
TABLE = "token_embedding.weight"


def call_it_big(patch=setattr):
    patch(token_rows, "BIG_VOCABULARY", 1000)


@pytest.fixture(autouse=True)
def data():
    class_folders("train", 2)


@pytest.mark.parametrize(
    "words",
    [
        (),
        ("memory.chunk_size=1", "memory.offload=disk", "train.ema=0.5", "train.blend=0.5", "data.val=train"),
    ],
)
def test_the_result_is_dense_adamws_and_a_resume_is_exact(words, monkeypatch):
    assert cli("train", *RUN, *words, "run.dir=dense") == 0
    call_it_big(monkeypatch.setattr)
    assert cli("train", *RUN, *words, "run.dir=rows") == 0
    torch.testing.assert_close(final_weights("rows"), final_weights("dense"), atol=2e-6, rtol=0)
    assert summary("rows")["after"] == summary("dense")["after"]
    for run, rows in (("rows", 256), ("dense", 49408)):  # each goes on as it began
        first = shutil.copytree(f"{run}/checkpoints/step-00000003", f"first-{run}")
        assert cli("resume", f"ckpt={first}", f"run.dir=resumed-{run}") == 0
        torch.testing.assert_close(final_weights(f"resumed-{run}"), final_weights(run), atol=0, rtol=0)
        state = load_file(f"resumed-{run}/checkpoints/step-00000006/optimizer.safetensors")
        assert [len(moment) for name, moment in state.items() if TABLE in name] == [rows * 12] * 2


def test_tokens_of_changed_data_get_rows_too(monkeypatch):
    def train_then_rename(run):
        assert cli("train", *RUN, f"run.dir={run}") == 0
        Path("train/blue").rename("train/ultramarine")
        assert cli("resume", f"ckpt={run}", "train.steps=10", "data.allow_changes=true") == 0
        Path("train/ultramarine").rename("train/blue")
        return final_weights(run)

    dense = train_then_rename("dense")
    call_it_big(monkeypatch.setattr)
    torch.testing.assert_close(train_then_rename("rows"), dense, atol=2e-6, rtol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_give_the_same(strategy):
    ranks = processes.ranks("train", *RUN, f"parallel={strategy}", "run.dir=ranks", prepare=[call_it_big] * 2)
    assert cli("train", *RUN, "run.dir=dense") == 0
    assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output
    assert Path("ranks/checkpoints/step-00000006/token_rows.safetensors").exists()
    torch.testing.assert_close(final_weights("ranks"), final_weights("dense"), atol=2e-5, rtol=0)


def test_the_forecast_counts_only_those_rows(monkeypatch, capsys):
    def state_bytes():
        assert cli("plan", *RUN, "--json") == 0
        return json.loads(capsys.readouterr().out)["checkpoint_parts"]["optimizer state"]

    whole = state_bytes()
    call_it_big(monkeypatch.setattr)
    assert whole - state_bytes() == (49408 - 256) * 12 * 8
