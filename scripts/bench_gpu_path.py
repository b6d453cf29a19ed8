"""What can be measured of the CUDA path without a GPU.

    python scripts/bench_gpu_path.py [step] [captions] [host]

step      kernels, syncs and live bytes of one step on the simulated device, beside the forecast
host      samples for each second of the trainer's CPU time, in a simulated run whose step has no model
captions  the error of the 16-bit text gradient, with and without 800 copies of one caption
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import clipft
import harness
from clipft.models import build
from clipft.models.encoder import Chunk
from clipft.models.precision import Precision
from clipft.training.step import TrainStep
from harness import gib, row
from simulate_gpu import GPU, simulated_gpu

ON_A_T4 = ("train.batch_size=256", "precision=fp16", "memory.budget=15GiB", "model.pretrained=null")
SETTINGS = (
    "model=vit-b-32",
    "model=vit-l-14",
    "model=siglip-b-16 tune=lora",
    "model=vit-b-32 optim=adamw-8bit memory.offload=host",
)
WARM_STEPS, TIMED_STEPS = 5, 40


def step() -> None:
    row("setting", "plan", "kernels", "syncs", "live GiB", "forecast", "error")
    for setting in SETTINGS:
        command = [sys.executable, Path(__file__).with_name("simulate_gpu.py"), *setting.split(), *ON_A_T4]
        found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
        live, expected = found["peak_bytes"], found["forecast_tensor_bytes"]
        counts = f"{found['kernels']:,}", found["syncs"]
        row(f"`{setting}`", found["plan"], *counts, gib(live), gib(expected), f"{expected / live - 1:+.1%}")


def host() -> None:
    """CPU time leaves out the waiting for workers, so it is the rate with batches ready."""
    clocks = []

    def without_a_model(self, batch, number, lr):
        clocks.append((time.thread_time(), time.process_time()))
        if len(clocks) > WARM_STEPS + TIMED_STEPS:
            raise KeyboardInterrupt
        for chunk in self.chunker.split(batch, number):
            self.encoder.text.distinct(chunk.inputs().tokens)
        return metrics

    with harness.scratch_folder() as folder, simulated_gpu():
        shards = harness.make_shards(harness.made_up_pictures(folder, side=64), 2048, folder)
        names = ("loss", "temperature", "similarity", "grad_norm", "skipped", "loss_scale")
        metrics = dict.fromkeys(names, torch.zeros((), device=GPU))
        words = (f"data.train={shards}", f"run.dir={folder}/run", "train.steps=1000", "device=cuda")
        with (
            mock.patch.object(TrainStep, "__call__", without_a_model),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.suppress(KeyboardInterrupt),
        ):
            clipft.train("model=vit-b-32", *ON_A_T4, *words)
    thread, process = 256 * TIMED_STEPS / np.subtract(clocks[-1], clocks[WARM_STEPS])
    print(f"Samples a second: {thread:,.0f} for the trainer's thread, {process:,.0f} for all its threads.")


def captions() -> None:
    config = clipft.load_config("model=tiny")
    stored = build.stored_model(config, None)
    encoder = build.tuned_skeleton(config, stored.source, torch.device("cpu"))
    encoder.load(stored.base(), lambda _, value: value)
    tokenize, weights = stored.source.preprocessing.tokenize, list(encoder.train().parameters())

    def gradient(texts: list[str], precision: str) -> torch.Tensor:
        encoder.precision = Precision(precision)
        embeddings = encoder(Chunk(tokens=tokenize(texts))).text
        pull = torch.randn(embeddings.shape[1], generator=torch.Generator().manual_seed(0)) / 100
        grads = torch.autograd.grad((embeddings * pull).sum(), weights, allow_unused=True)
        return torch.cat([grad.flatten() for grad in grads if grad is not None])

    row("precision", "one copy", "800 copies")
    for precision in ("bf16", "fp16"):
        pairs = [[gradient(["a photo of a dog"] * n, each) for each in (precision, "fp32")] for n in (1, 800)]
        row(precision, *(f"{(ours - exact).norm() / exact.norm():.2%}" for ours, exact in pairs))


if __name__ == "__main__":
    parts = {"step": step, "captions": captions, "host": host}  # the last leaves the device registered
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=[*parts, []])
    harness.describe_machine()
    for name in parser.parse_args().parts or parts:
        parts[name]()
