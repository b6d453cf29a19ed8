"""The CUDA path: on a real card, and what can be measured of it without one.

    python scripts/bench_gpu.py card [--data captions.csv] [--siglip FOLDER]
    python scripts/bench_gpu.py [step] [graphs] [host] [--data captions.csv]

card    samples a second beside open_clip's trainer, which `gpu_check` runs. The first third of a launch is
        left out, in which both set themselves up and use up what they have prefetched.
step    launches, syncs and live bytes of one step on the simulated device, beside the forecast
graphs  how many of 200 simulated steps are replays, of how many graphs, and what else each one launches
host    samples for each second of the trainer's CPU time, in a simulated run whose kernels take no time
"""

import argparse
import contextlib
import io
import math
import os
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

import clipft
import harness
from harness import gib, row

PEERS_FASTEST = ("--opt-kwargs", "fused=True", "--torchcompile", "--torchcompile-strategy", "blocks")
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


def card(options: argparse.Namespace, scratch: Path) -> bool:
    """The shards are read as a stream, as a large set is. clipft's runs are too short to compile."""
    shards = harness.make_shards(options.data, SAMPLES, scratch)
    python, cores = harness.peer_python(options.peer_python), sorted(os.sched_getaffinity(0))
    common = ("model.pretrained=null", f"data.train={shards}", "device=cuda")
    words = ("model=vit-b-32", "train.batch_size=256", "memory.resident=none", *common)
    can_compile, rows = torch.cuda.get_device_capability()[0] >= 8, []
    for count, steps, target in ((len(cores), 96, 2.5), (2, 18, 10)):
        prefix = ("taskset", "-c", ",".join(map(str, cores[:count])))
        flags = PEERS_FASTEST if count > 2 and can_compile else PEERS_FASTEST[:2]  # two cores only decode
        theirs = run_peer_on_gpu(prefix, shards, python, steps, "--workers", min(16, count), *flags)
        ours, peak = run_on_gpu(prefix, shards, *words, "train.steps=180")
        name = f"ViT-B-32, batch 256, {count} cores: {ours:,.0f} samples/s, as a multiple of {theirs:,.0f}"
        rows.append((name, f"{ours / theirs:.2f}", target, not ours / theirs < target))
    error = peak / harness.clipft_json("plan", *words, "data.workers=2")["device_peak_bytes"] - 1
    rows.append(
        (f"Its peak of {gib(peak)} GiB, against the forecast", f"{error:+.1%}", "5%", abs(error) <= 0.05)
    )
    try:
        words = ("model=siglip-b-16", f"model.name={options.siglip}", "train.batch_size=16", "train.epochs=8")
        table = harness.make_table(options.data, 600, scratch)
        rate, _ = run_on_gpu((), shards, *words, *common, "data=table", f"data.train={table}")
        rows.append(
            ("SigLIP B/16, batch 16, all weights, 600 pictures: samples/s", f"{rate:,.0f}", 900, rate >= 900)
        )
    finally:  # without a network, SigLIP's config may be missing
        row("measure", "result", "target")
        for *cells, _ in rows:
            row(*cells)
    return all(each[-1] for each in rows)


def run_on_gpu(prefix: Sequence[str], shards: Path, *words: str) -> tuple[float, int]:
    """The steady rate, and the peak on the card."""
    program = [*prefix, *harness.clipft()]
    run = harness.train(shards.parent / "run", *words, program=program, every=0.5, watch_gpu=True)
    said = [line for line in run.cost.output.splitlines() if line.startswith(("Plan:", "Step:", "Warning:"))]
    replays = f"{run.summary['replayed_steps']} of {len(run.rates)} steps were replays."
    print(*said, replays, sep="\n", flush=True)
    return steady(run.rates), run.cost.device_peak or 0


def run_peer_on_gpu(
    prefix: Sequence[str], shards: Path, python: Path | None, steps: int, *more: object
) -> float:
    if not python:
        return math.nan
    precision = "amp_bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "amp"
    command = harness.peer(python, shards, "cuda", 256, 1, steps, "--precision", precision, *more)
    return steady(harness.peer_rates(harness.measure([*prefix, *command], every=0.5).output))


def steady(rates: Sequence[float]) -> float:
    return statistics.harmonic_mean(rates[len(rates) // 3 :])


def step(*_: object) -> None:
    row("setting", "plan", "replays", "other launches", "syncs", "live GiB", "forecast", "error")
    for setting in SETTINGS:
        found = harness.called(probed, *setting.split(), *ON_A_T4)[0]
        live, expected = found["peak_bytes"], found["forecast_tensor_bytes"]
        counts = found["replays"], f"{found['kernels'] + found['transfers']:,}", found["syncs"]
        row(f"`{setting}`", found["plan"], *counts, gib(live), gib(expected), f"{expected / live - 1:+.1%}")


def probed(*words: str) -> dict[str, Any]:
    from simulate_gpu import probe_clipft

    return probe_clipft(words)


def simulated_steps(shards: Path, steps: int, *words: str) -> list[Step]:
    """Each pass of the loop, from its batch to its line in the log."""
    from clipft.training.loop import Loop
    from simulate_gpu import simulated_gpu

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


def graphs(options: argparse.Namespace, scratch: Path) -> None:
    shards = harness.make_shards(options.data, SAMPLES, scratch)
    row("setting", "replays that wait for nothing", "graphs", "most other launches")
    for setting in ("train.batch_size=256", "train.batch_size=60", "memory.chunk_size=100 train.ema=0.99"):
        steps = simulated_steps(shards, STEPS, *setting.split())
        launches = [each.launches for each in steps if each.replays == 1 and not each.syncs]
        row(f"`{setting}`", f"{len(launches)} of {STEPS}", steps[-1].graphs, max(launches))


def host(options: argparse.Namespace, scratch: Path) -> None:
    """CPU time leaves out the waiting for workers, so it is the rate with batches ready."""
    shards = harness.make_shards(options.data, SAMPLES, scratch)
    row("pictures", "samples a CPU second", "without the simulator's own time")
    for home, count in (("device", STEPS), ("host", STEPS), ("none", 2 * WARM_STEPS)):
        steps = simulated_steps(shards, count, f"memory.resident={home}", "data.decode=host")[WARM_STEPS:]
        span = len(steps) // 5
        whole, simulating = np.diff([each[:2] for each in steps[::span]], axis=0).T
        rates = (harness.spread(BATCH * span / seconds) for seconds in (whole, whole - simulating))
        row(f"`memory.resident={home}`", *rates)


if __name__ == "__main__":
    simulated = {"step": step, "graphs": graphs, "host": host}
    harness.run_parts(harness.parser_for(__doc__), {"card": card} | simulated, usual=list(simulated))
