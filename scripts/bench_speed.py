"""Samples a second on ViT-B-32, beside open_clip's trainer.

    python scripts/bench_speed.py [--data photos/] [--device cuda] [--avx2]

The two take turns on the same shards, threads and workers. Each one's own log gives the wall-clock rate
of every step, waiting for data included, and the first step of each launch is left out.
"""

import argparse
import math
import os
import shutil
import statistics
import sys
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


CONTESTS = {
    "cpu": [
        Contest(32, 1, 5, (Entry("", 1.6), Entry(", both on MKL", on_peers_blas=True))),
        Contest(128, 32, 2, (Entry(" in chunks", 1.7, ("memory.chunk_size=32",)), Entry(" as planned"))),
    ],
    "cuda": [
        Contest(128, 1, 60, (Entry("", 1.0),)),
        Contest(512, 4, 16, (Entry(" in chunks", 1.0, ("memory.chunk_size=128",)),)),
    ],
}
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
    command = harness.peer(
        python, shards, options.device, contest.batch, contest.accumulate, contest.steps, *more
    )
    measured = measure(command, every=0.25, watch_gpu=options.device == "cuda")
    # Its forked workers share most of their pages, so only its largest process counts.
    peak = measured.device_peak or measured.largest_process
    return Launch(statistics.harmonic_mean(harness.peer_rates(measured.output)[1:]), peak)


def run_ours(
    contest: Contest, entry: Entry, shards: Path, options: argparse.Namespace, budget: int
) -> Launch:
    run, on_gpu = shards.parent / "run", options.device == "cuda"
    words = ["model=vit-b-32", "model.pretrained=null", f"precision={'fp16' if on_gpu else 'fp32'}"]
    words += [f"data.train={shards}", f"data.workers={options.workers}", f"device={options.device}"]
    words += [f"train.batch_size={contest.batch}", f"train.steps={contest.steps}", f"run.dir={run}"]
    if contest.accumulate > 1 and budget:
        words.append(f"memory.{'budget' if on_gpu else 'host_budget'}={budget}")
    program = [sys.executable, "-c", WITH_PEERS_BLAS] if entry.on_peers_blas else clipft()
    measured = measure([*program, "train", *words, *entry.words], every=0.25, watch_gpu=on_gpu)
    rates = [line["samples_per_second"] for line in harness.read_lines(run / "metrics.jsonl")]
    plan = harness.plan_of(run)
    shutil.rmtree(run)
    return Launch(statistics.harmonic_mean(rates[1:]), measured.device_peak or measured.host_peak, plan)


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
    contests = [each for each in CONTESTS[options.device] if options.batch in (None, each.batch)]
    harness.describe_machine()
    with harness.scratch_folder() as folder:
        shards = harness.make_shards(options.data, 2048 if options.device == "cuda" else 384, folder)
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
        possible = harness.matrix_rate("fp16" if options.device == "cuda" else "fp32", options.device)
    print(
        f"\nIn one chunk: {done / 1e9:.0f} GFLOP/s of useful products, "
        f"{done / possible:.0%} of {possible / 1e9:.0f}."
    )
    sys.exit(0 if all(held) else "A ratio is below its target.")


if __name__ == "__main__":
    main()
