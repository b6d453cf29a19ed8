"""These need CUDA. `scripts/gpu_check` runs them."""

import signal
from pathlib import Path

import pytest
import torch

from clipft.models.encoder import Encoder
from clipft.models.precision import cuda_arithmetic
from clipft.training.step_log import PendingMetrics
from processes import ranks, stopped_at
from support import (
    TINY,
    assert_same_gradients,
    built_step,
    class_folders,
    cli,
    dense_gradients,
    lines,
    losses,
    random_batch,
    saved_steps,
    shared,
    step_gradients,
    summary,
)

pytestmark = pytest.mark.gpu
CUDA = (*TINY, "device=cuda", "precision.tf32=false")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1), ("fp16", 0.1)])
def test_chunks_give_the_dense_gradient(precision, tolerance):
    if precision == "bf16" and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bf16")
    with (
        cuda_arithmetic(tf32=False),
        built_step(*CUDA, f"precision={precision}", "memory=low") as (step, source),
    ):
        assert_same_gradients(step_gradients(step, random_batch(source))[1], dense_gradients()[1], tolerance)


@pytest.mark.parametrize(
    "words",
    [
        ("precision=fp32", "train.ema=0.9", "memory.chunk_size=5", "memory.recompute_image_blocks=1"),
        ("precision=fp16", "tune=lora", "loss.extra_captions=8"),
        ("precision=auto", "tune=head", "data.max_pictures=20", "eval.every_steps=7"),
        ("precision=auto", "train.compile=true"),
    ],
    ids=["chunks", "fp16 lora", "resident features", "compiled"],
)
def test_replays_train_as_the_eager_step_does(words, capsys):
    words = (*CUDA, *words, "train.steps=20", "optim.lr=1e-3", "data.workers=1")
    assert cli("train", *words, "train.graph=true", "run.dir=replayed") == 0
    assert cli("train", *words, "train.graph=false", "train.compile=false", "run.dir=eager") == 0
    assert summary("replayed")["replayed_steps"] >= 18 and "uncompiled" not in capsys.readouterr().err
    assert dict(losses("replayed")) == pytest.approx(dict(losses("eager")), abs=0.05)


def test_fit_cross_validates_and_trains_on_the_replayed_path():
    class_folders("train", 30)
    assert cli("export", "model=tiny", "out=base") == 0
    words = "model=open-clip", "model.name=local-dir:base", "data=folder", "data.train=train", "tune=last"
    assert cli("fit", *words, "device=cuda", "run.dir=run") == 0
    result = summary("run")
    assert result["verdict"] == "better" and result["replayed_steps"] >= 0.9 * result["steps"] > 1


def test_nvjpeg_trains_as_the_hosts_decoder_does(capsys):
    class_folders("train", 8, "jpg")
    Path("train/blue/0.jpg").write_bytes(Path("train/blue/0.jpg").read_bytes()[:700])
    words = (
        *CUDA,
        "data=folder",
        "data.train=train",
        "train.epochs=3",
        "data.workers=1",
        "data.max_skipped=1",
    )
    assert [
        cli("train", *words, f"data.decode={side}", f"run.dir={side}") for side in ("host", "device")
    ] == [0, 0]
    assert dict(losses("device")) == pytest.approx(dict(losses("host")), abs=0.05)
    assert summary("device")["skipped"] == summary("host")["skipped"] == 1
    assert "that the GPU does not" not in capsys.readouterr().err


def test_a_capture_that_cuda_breaks_off_leaks_nothing(monkeypatch):
    encode = Encoder._encode

    def waiting(self, inputs):
        if torch._C._cuda_isCurrentStreamCapturing():
            self.logit_scale.item()
        return encode(self, inputs)

    monkeypatch.setattr(Encoder, "_encode", waiting)
    words = (*CUDA, "train.batch_size=256", "train.steps=60", "memory.resident=none", "run.dir=run")
    assert cli("train", *words) == 0
    reserved = [line["device_bytes"] for line in lines("run") if "device_bytes" in line]
    assert summary("run")["replayed_steps"] == 0 and reserved[-1] <= reserved[10] + 2**24


def test_a_step_never_makes_the_host_wait():
    with built_step(*CUDA, "precision=fp16", "memory.chunk_size=4") as (step, source):
        batch = shared(step, random_batch(source))
        step(batch, 1, 1e-3)
        torch.cuda.set_sync_debug_mode("error")
        try:
            metrics = PendingMetrics(step(batch, 2, 1e-3))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert metrics.read()["loss"] > 0


@pytest.mark.parametrize(
    "word",
    [
        "precision=auto",
        "precision=fp16",
        "memory.offload=host",
        "memory.offload=disk",
        "optim=adamw-8bit",
        "tune=lora",
    ],
)
def test_a_stopped_run_resumes_on_the_gpu_and_then_on_the_cpu(word):
    words = (*CUDA, word, "train.steps=6", "checkpoint.every_steps=2")
    assert stopped_at(3, signal.SIGTERM, *words, "run.dir=stopped").wait() == 128 + signal.SIGTERM
    assert cli("train", *words, "run.dir=unbroken") == 0
    assert cli("resume", "ckpt=stopped") == 0
    assert dict(losses("stopped")) == pytest.approx(dict(losses("unbroken")), abs=0.02)
    assert cli("resume", "ckpt=stopped", "device=cpu", "precision=fp32", "train.steps=7") == 0
    assert saved_steps("stopped")[-1] == 7


def test_a_real_out_of_memory_error_is_retried_smaller():
    words = (*CUDA, "train.batch_size=1920", "train.steps=2", "memory=none", "memory.loss_tile=256")
    assert cli("train", *words, "run.dir=roomy") == 0
    torch.cuda.empty_cache()
    limit = 0.75 * summary("roomy")["device_peak_bytes"]
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        assert cli("train", *words, "run.dir=run") == 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert summary("run")["plan"]["chunk_size"] < 1920


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_train_as_one_does(strategy):
    words = (*CUDA, "train.steps=3")
    assert cli("train", *words, "run.dir=one") == 0
    assert [rank.wait() for rank in ranks("train", *words, f"parallel={strategy}", "run.dir=two")] == [0, 0]
    assert dict(losses("two")) == pytest.approx(dict(losses("one")), abs=1e-3)


def test_training_gives_the_gpus_memory_back():
    assert cli("train", *CUDA, "train.steps=2") == 0
    held = torch.cuda.memory_allocated()
    assert cli("train", *CUDA, "train.steps=2") == 0
    assert torch.cuda.memory_allocated() == held
