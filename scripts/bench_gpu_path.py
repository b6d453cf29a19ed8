"""What can be measured of the CUDA path without a GPU.

    python scripts/bench_gpu_path.py [step] [graphs] [host] [captions] [--data captions.csv]

step      launches, syncs and live bytes of one step on the simulated device, beside the forecast
graphs    how many of 200 steps of ViT-B-32 are replays, of how many graphs, and what else each one launches
host      samples for each second of the trainer's CPU time, in a simulated run whose kernels take no time
captions  the error of the 16-bit text gradient, with and without 800 copies of one caption
"""

import contextlib
import io
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import clipft
import harness
from clipft.models import build
from clipft.models.encoder import Chunk
from clipft.models.precision import Precision
from clipft.training.loop import Loop
from harness import gib, row
from simulate_gpu import simulated_gpu

ON_A_T4 = ("train.batch_size=256", "precision=fp16", "memory.budget=15GiB", "model.pretrained=null")
SETTINGS = (
    "model=vit-b-32",
    "model=vit-l-14",
    "model=siglip-b-16 tune=lora",
    "model=vit-b-32 optim=adamw-8bit memory.offload=host",
)
BATCH, SAMPLES, STEPS, WARM_STEPS = 256, 2048, 200, 20


class Step(NamedTuple):
    cpu_seconds: float  # at its end
    simulator_seconds: float  # of those
    replays: int
    launches: int
    syncs: int
    graphs: int


def step(_: Path | None) -> None:
    row("setting", "plan", "replays", "other launches", "syncs", "live GiB", "forecast", "error")
    for setting in SETTINGS:
        command = [sys.executable, Path(__file__).with_name("simulate_gpu.py"), *setting.split(), *ON_A_T4]
        found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
        live, expected = found["peak_bytes"], found["forecast_tensor_bytes"]
        counts = found["replays"], f"{found['kernels'] + found['transfers']:,}", found["syncs"]
        row(f"`{setting}`", found["plan"], *counts, gib(live), gib(expected), f"{expected / live - 1:+.1%}")


def simulated_steps(shards: Path, steps: int, *words: str) -> list[Step]:
    """Each pass of the loop, from its batch to its line in the log."""
    found, train = [], Loop._train

    def noting(loop: Loop, number: int) -> None:
        tally.reset()
        train(loop, number)
        graphs = len(loop.step._examples)
        found.append(
            Step(
                time.process_time(),
                tally.seconds,
                tally.replays,
                tally.kernels + tally.transfers,
                tally.syncs,
                graphs,
            )
        )
        if number == steps:
            raise KeyboardInterrupt  # before 2 GB of zeros are saved

    words += (f"data.train={shards}", f"run.dir={shards.parent}/run-{time.time()}", "train.steps=1000")
    with (
        simulated_gpu() as tally,
        mock.patch.object(Loop, "_train", noting),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(KeyboardInterrupt),
    ):
        clipft.train("model=vit-b-32", *ON_A_T4, "device=cuda", *words)
    return found


@contextlib.contextmanager
def shards_of(data: Path | None) -> Iterator[Path]:
    with harness.scratch_folder() as folder:
        yield harness.make_shards(data, SAMPLES, folder)


def graphs(data: Path | None) -> None:
    row("setting", "replays that wait for nothing", "graphs", "most other launches")
    with shards_of(data) as shards:
        for setting in (
            "train.batch_size=256",
            "train.batch_size=60",
            "memory.chunk_size=100 train.ema=0.99",
        ):
            steps = simulated_steps(shards, STEPS, *setting.split())
            clean = [each for each in steps if each.replays == 1 and not each.syncs]
            row(
                f"`{setting}`",
                f"{len(clean)} of {STEPS}",
                steps[-1].graphs,
                max(each.launches for each in clean),
            )


def host(data: Path | None) -> None:
    """CPU time leaves out the waiting for workers, so it is the rate with batches ready."""
    row("pictures", "samples a CPU second", "without the simulator's own time")
    with shards_of(data) as shards:
        for home, count in (("device", STEPS), ("host", STEPS), ("none", 2 * WARM_STEPS)):
            steps = simulated_steps(shards, count, f"memory.resident={home}", "data.decode=host")[WARM_STEPS:]
            span = len(steps) // 5
            whole, simulating = np.diff([each[:2] for each in steps[::span]], axis=0).T
            rates = (harness.spread(BATCH * span / seconds) for seconds in (whole, whole - simulating))
            row(f"`memory.resident={home}`", *rates)


def captions(_: Path | None) -> None:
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
    parts = {"step": step, "graphs": graphs, "host": host, "captions": captions}
    parser = harness.parser_for(__doc__, devices=False)
    parser.add_argument("parts", nargs="*", choices=[*parts, []])
    options = parser.parse_args()
    harness.describe_machine()
    for name in options.parts or parts:
        parts[name](options.data)
