"""Samples a second on ViT-B-32, beside open_clip's trainer.

    python scripts/bench_speed.py [--data photos/] [--avx2]
    python scripts/bench_speed.py [--data photos/] --device cuda [--siglip FOLDER]

The two take turns on the same shards, threads and workers. Each one's own log gives the wall-clock rate
of every step, waiting for data included. On a CPU the first step of each launch is left out, and on a GPU
the first third, in which both set themselves up and use up what they have prefetched.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import harness
from harness import clipft, gib, measure, row, spread


@dataclass(frozen=True)
class Entry:
    """One way of running clipft against the peer."""

    name: str
    target: float | None = None
    words: tuple[str, ...] = ()
    on_peers_blas: bool = False  # differs only where clipft prefers oneDNN to MKL


@dataclass(frozen=True)
class Contest:
    batch: int
    accumulate: int  # the peer's; above 1, clipft gets the peer's peak memory as its budget
    steps: int
    entries: tuple[Entry, ...]


class Launch(NamedTuple):
    rate: float
    peak: int
    plan: str = ""


CONTESTS = [
    Contest(32, 1, 5, (Entry("", 1.6), Entry(", both on MKL", on_peers_blas=True))),
    Contest(128, 32, 2, (Entry(" in chunks", 1.7, ("memory.chunk_size=32",)), Entry(" as planned"))),
]
PEERS_FASTEST = ("--opt-kwargs", "fused=True", "--torchcompile", "--torchcompile-strategy", "blocks")
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
WITH_PEERS_BLAS = """
from clipft.util import allocator
allocator.configure()
import sys, clipft.cli, clipft.models.cpu_kernels
clipft.models.cpu_kernels.USE_ONEDNN = False
sys.exit(clipft.cli.main())
"""


def run_peer(contest: Contest, shards: Path, options: argparse.Namespace) -> Launch:
    more = ["--workers", options.workers, *["--grad-checkpointing"] * (contest.accumulate > 1)]
    if not (python := harness.peer_python(options.peer_python)):
        return Launch(math.nan, 0)
    command = harness.peer(python, shards, "cpu", contest.batch, contest.accumulate, contest.steps, *more)
    measured = measure(command, every=0.25)
    # Its forked workers share most of their pages, so only its largest process counts.
    return Launch(statistics.harmonic_mean(harness.peer_rates(measured.output)[1:]), measured.largest_process)


def run_ours(
    contest: Contest, entry: Entry, shards: Path, options: argparse.Namespace, budget: int
) -> Launch:
    run, words = shards.parent / "run", ["model=vit-b-32", "model.pretrained=null", "precision=fp32"]
    words += [f"data.train={shards}", f"data.workers={options.workers}", "device=cpu"]
    words += [f"train.batch_size={contest.batch}", f"train.steps={contest.steps}", f"run.dir={run}"]
    if contest.accumulate > 1 and budget:
        words.append(f"memory.host_budget={budget}")
    program = [sys.executable, "-c", WITH_PEERS_BLAS] if entry.on_peers_blas else clipft()
    measured = measure([*program, "train", *words, *entry.words], every=0.25)
    rates = [line["samples_per_second"] for line in harness.read_lines(run / "metrics.jsonl")]
    plan = harness.plan_of(run)
    shutil.rmtree(run)
    return Launch(statistics.harmonic_mean(rates[1:]), measured.host_peak, plan)


def run_contest(contest: Contest, shards: Path, options: argparse.Namespace) -> tuple[bool, float]:
    """Prints a row for each entry. Returns whether the targets hold, and the first entry's rate."""
    from clipft.models.cpu_kernels import USE_ONEDNN

    theirs: list[Launch] = []
    ours: dict[Entry, list[Launch]] = {e: [] for e in contest.entries if USE_ONEDNN or not e.on_peers_blas}
    for _ in range(options.rounds):
        theirs.append(run_peer(contest, shards, options))
        for entry, launches in ours.items():
            launches.append(run_ours(contest, entry, shards, options, theirs[-1].peak))
            print(f"Batch {contest.batch}{entry.name}: {launches[-1].rate:.2f} samples/s", flush=True)
    held = True
    for entry, launches in ours.items():
        ratios = [one.rate / other.rate for one, other in zip(launches, theirs, strict=True)]
        rates = (spread([launch.rate for launch in side]) for side in (launches, theirs))
        peaks = (gib(max(launch.peak for launch in side)) for side in (launches, theirs))
        row(
            f"Batch {contest.batch}{entry.name}",
            launches[-1].plan,
            *rates,
            spread(ratios),
            entry.target or "",
            *peaks,
        )
        held = held and not statistics.median(ratios) < (entry.target or 0)  # NaN with no peer
    return held, statistics.median(launch.rate for launch in ours[contest.entries[0]])


def run_on_gpu(prefix: Sequence[str], shards: Path, *words: str) -> tuple[float, int]:
    """The steady rate, and the peak on the card."""
    run = shards.parent / "run"
    measured = measure([*prefix, *clipft("train", *words, f"run.dir={run}")], every=0.5, watch_gpu=True)
    rates = [line["samples_per_second"] for line in harness.read_lines(run / "metrics.jsonl")]
    replayed = json.loads((run / "summary.json").read_text())["replayed_steps"]
    said = [line for line in measured.output.splitlines() if line.startswith(("Plan:", "Step:", "Warning:"))]
    print(*said, f"{replayed} of {len(rates)} steps were replays.", sep="\n", flush=True)
    shutil.rmtree(run)
    return statistics.harmonic_mean(rates[len(rates) // 3 :]), measured.device_peak or 0


def run_peer_on_gpu(
    prefix: Sequence[str], shards: Path, python: Path | None, steps: int, *more: object
) -> float:
    import torch

    if not python:
        return math.nan
    precision = "amp_bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "amp"
    command = harness.peer(python, shards, "cuda", 256, 1, steps, "--precision", precision, *more)
    rates = harness.peer_rates(measure([*prefix, *command], every=0.5).output)
    return statistics.harmonic_mean(rates[len(rates) // 3 :])


def compare_on_gpu(shards: Path, options: argparse.Namespace) -> bool:
    """The shards are read as a stream, as a large set is. clipft's runs are too short to compile."""
    import torch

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
        table = harness.make_table(options.data, 600, shards.parent)
        rate, _ = run_on_gpu((), shards, *words, *common, "data=table", f"data.train={table}")
        rows.append(
            ("SigLIP B/16, batch 16, all weights, 600 pictures: samples/s", f"{rate:,.0f}", 900, rate >= 900)
        )
    finally:  # without a network, SigLIP's config may be missing
        row("measure", "result", "target")
        for *cells, _ in rows:
            row(*cells)
    return all(each[-1] for each in rows)


def useful_flops(shards: Path) -> float:
    """Of one sample's forward and backward pass, without padding and without a second forward."""
    import open_clip

    from clipft.config.schema import CacheConfig, DataConfig
    from clipft.data.datasets import open_dataset

    captions = open_dataset((str(shards),), DataConfig(), CacheConfig()).sample_captions(400)
    tokens = (open_clip.tokenize(captions) > 0).sum(1).float().mean().item()

    def tower(rows: float, width: int) -> float:
        # Of 12 × width² weights in a block, the last block applies only the keys' and values' to every row.
        return width**2 * (11 * 12 * rows + 2 * rows + 10)

    patches = 49 * 768 * 3 * 32**2  # no gradient goes back to the pixels
    return 2 * (3 * (tower(50, 768) + tower(tokens, 512)) + 2 * patches)


def main() -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=max(1, min(8, (os.cpu_count() or 1) // 2)))
    parser.add_argument("--batch", type=int, help="only the contest at this batch size")
    parser.add_argument("--avx2", action="store_true", help="limit both trainers to these instructions")
    options = parser.parse_args()
    os.environ |= AVX2_ONLY if options.avx2 else {}
    contests = [each for each in CONTESTS if options.batch in (None, each.batch)]
    harness.describe_machine()
    with harness.scratch_folder() as folder:
        shards = harness.make_shards(options.data, 2048 if options.device == "cuda" else 384, folder)
        if options.device == "cuda":
            sys.exit(0 if compare_on_gpu(shards, options) else "A figure misses its target.")
        row(
            "measure",
            *harness.PLAN_HEADINGS,
            "clipft, samples/s",
            "peer",
            "ratio",
            "target",
            "clipft, GiB",
            "peer",
        )
        held, rates = zip(*(run_contest(contest, shards, options) for contest in contests), strict=True)
        done = rates[0] * useful_flops(shards)
        possible = harness.matrix_rate("fp32")
    print(
        f"\nIn one chunk: {done / 1e9:.0f} GFLOP/s of useful products, "
        f"{done / possible:.0%} of {possible / 1e9:.0f}."
    )
    sys.exit(0 if all(held) else "A ratio is below its target.")


if __name__ == "__main__":
    main()
