"""What can be measured of the CUDA path without a GPU.

    python scripts/bench_gpu_path.py [step] [captions] [host]

step      kernels, syncs and live bytes of one step on the simulated device, beside the forecast
host      samples for each second of the trainer's CPU time, in a simulated run whose step has no model,
          beside an earlier release
captions  the error of the 16-bit text gradient, with and without 800 copies of one caption
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
import timeit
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
    with harness.scratch_folder() as folder:
        shards = harness.make_shards(harness.made_up_pictures(folder, side=64), 2048, folder)
        pythons = [sys.executable], harness.python_of(harness.RELEASE, folder)
        outputs = (
            harness.measure([*each, __file__, "--feed", shards], every=1).output for each in pythons * 3
        )
        ours, earlier = np.array([float(output.split()[-1]) for output in outputs]).reshape(-1, 2).T
    pixels = np.ones((2, 256, 224, 224, 3), np.uint8)
    limit = 256 / min(timeit.repeat(lambda: np.copyto(*pixels), number=1, repeat=10)) / 2
    row("samples a CPU second", harness.RELEASE, "ratio", "of the rate of two plain copies")
    row(
        *map(harness.spread, (ours, earlier, ours / earlier)),
        f"{np.median(ours) / limit:.0%} of {limit:,.0f}",
    )


def feed(shards: str) -> None:
    """CPU time leaves out the waiting for workers, so it is the rate with batches ready."""
    clocks = []

    def without_a_model(self, batch, number, lr):
        clocks.append(time.process_time())
        if len(clocks) > WARM_STEPS + TIMED_STEPS:
            raise KeyboardInterrupt
        for chunk in self.chunker.split(batch, number):
            self.encoder.text.distinct(chunk.inputs().tokens)
        return metrics

    with tempfile.TemporaryDirectory() as folder, simulated_gpu():
        names = ("loss", "temperature", "similarity", "grad_norm", "skipped", "loss_scale")
        metrics = dict.fromkeys(names, torch.zeros((), device=GPU))
        metrics["agreement"] = torch.zeros(256, device=GPU)
        words = (f"data.train={shards}", f"run.dir={folder}/run", "train.steps=1000", "device=cuda")
        with (
            mock.patch.object(TrainStep, "__call__", without_a_model),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.suppress(KeyboardInterrupt),
        ):
            clipft.train("model=vit-b-32", *ON_A_T4, *words)
    print(256 * TIMED_STEPS / (clocks[-1] - clocks[WARM_STEPS]))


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
    parts = {"step": step, "captions": captions, "host": host}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=[*parts, []])
    parser.add_argument("--feed", help=argparse.SUPPRESS)
    if (options := parser.parse_args()).feed:
        sys.exit(feed(options.feed))
    harness.describe_machine()
    for name in options.parts or parts:
        parts[name]()
