"""Samples a second on ViT-B-32, beside open_clip's trainer.

    python scripts/bench_speed.py [--data photos/] [--device cuda]

The two take turns on the same shards, threads and workers. Each one's own log gives the wall-clock rate
of every step, waiting for data included, and the first step of each launch is left out.
"""

import argparse
import os
import shutil
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import harness
from harness import Measured, clipft, gib, measure, row, spread


@dataclass(frozen=True)
class Contest:
    name: str
    batch: int
    accumulate: int  # the peer's; above 1, clipft gets the peer's peak memory as its budget
    steps: int
    target: float


CONTESTS = {
    "cpu": [Contest("batch 32", 32, 1, 4, 1.5), Contest("batch 128 in the peer's memory", 128, 32, 2, 1.7)],
    "cuda": [
        Contest("batch 128", 128, 1, 16, 1.0),
        Contest("batch 512 in the peer's memory", 512, 4, 6, 1.0),
    ],
}


WITH_PEERS_BLAS = """
from clipft import allocator
allocator.configure()
import sys, clipft.cli, clipft.models.products
clipft.models.products.USE_ONEDNN = False
sys.exit(clipft.cli.main())
"""


def run_peer(contest: Contest, shards: Path, options: argparse.Namespace) -> tuple[float, Measured]:
    more = ["--workers", options.workers, *["--grad-checkpointing"] * (contest.accumulate > 1)]
    python = harness.peer_python(options.peer_python)
    command = harness.peer(
        python, shards, options.device, contest.batch, contest.accumulate, contest.steps, *more
    )
    measured = measure(command, every=0.25, watch_gpu=options.device == "cuda")
    return statistics.median(harness.peer_rates(measured.output)[1:]), measured


def run_ours(
    contest: Contest, shards: Path, options: argparse.Namespace, budget: int
) -> tuple[float, Measured]:
    run, on_gpu = shards.parent / "run", options.device == "cuda"
    words = ["model=vit-b-32", "model.pretrained=null", f"precision={'fp16' if on_gpu else 'fp32'}"]
    words += [f"data.train={shards}", f"data.workers={options.workers}", f"device={options.device}"]
    words += [f"train.batch_size={contest.batch}", f"train.steps={contest.steps}", f"run.dir={run}"]
    if contest.accumulate > 1:
        words.append(f"memory.{'budget' if on_gpu else 'host_budget'}={budget}")
    command = (
        [sys.executable, "-c", WITH_PEERS_BLAS, "train", *words]
        if options.same_blas
        else clipft("train", *words)
    )
    measured = measure(command, every=0.25, watch_gpu=on_gpu)
    rates = [line["samples_per_second"] for line in harness.read_lines(run / "metrics.jsonl")]
    shutil.rmtree(run)
    return statistics.median(rates[1:]), measured


def useful_flops(shards: Path) -> float:
    """Of one sample's forward and backward pass, without padding and without a second forward."""
    import open_clip

    from clipft.data.datasets import open_dataset
    from clipft.schema.data import CacheConfig, DataConfig

    captions = open_dataset((str(shards),), DataConfig(), CacheConfig()).sample_captions(400)
    tokens = (open_clip.tokenize(captions) > 0).sum(1).float().mean().item()

    def tower(rows: float, width: int) -> float:
        # Of 12 × width² weights in a block, the last block applies only the keys' and values' to every row.
        return width**2 * (11 * 12 * rows + 2 * rows + 10)

    patches = 49 * 768 * 3 * 32**2  # no gradient goes back to the pixels
    return 2 * (3 * (tower(50, 768) + tower(tokens, 512)) + 2 * patches)


def matrix_rate(device: str) -> float:
    """FLOP a second of a large product, at its best, by the faster library."""
    import torch

    from clipft.models.products import product

    side, dtype = (8192, torch.float16) if device == "cuda" else (2048, torch.float32)
    matrix, best = torch.randn(side, side, device=device, dtype=dtype), 0.0
    for linear in (torch.nn.functional.linear, product) * 5:
        started = time.perf_counter()
        linear(matrix, matrix, None)[0, 0].item()
        best = max(best, 2 * side**3 / (time.perf_counter() - started))
    return best


def main() -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=max(1, min(8, (os.cpu_count() or 1) // 2)))
    parser.add_argument(
        "--same-blas",
        action="store_true",
        help="the first measure only, with clipft on MKL on an AMD processor too",
    )
    options = parser.parse_args()
    harness.describe_machine()
    held, plain_rate = [], 0.0
    with harness.scratch_folder() as folder:
        shards = harness.make_shards(options.data, 2048 if options.device == "cuda" else 384, folder)
        row("measure", "clipft, samples/s", "peer", "ratio", "target", "clipft, GiB", "peer")
        for contest in CONTESTS[options.device][: 1 if options.same_blas else None]:
            rounds = []
            for _ in range(options.rounds):
                their_rate, theirs = run_peer(contest, shards, options)
                # The peer's forked workers share most of their pages, so only its largest process counts.
                their_peak = theirs.device_peak or theirs.largest_process
                our_rate, ours = run_ours(contest, shards, options, their_peak)
                rounds.append(
                    (
                        our_rate,
                        their_rate,
                        our_rate / their_rate,
                        ours.device_peak or ours.host_peak,
                        their_peak,
                    )
                )
            *rates, our_peaks, their_peaks = zip(*rounds, strict=True)
            row(contest.name, *map(spread, rates), contest.target, gib(max(our_peaks)), gib(max(their_peaks)))
            held.append(statistics.median(rates[2]) >= contest.target)
            plain_rate = plain_rate or statistics.median(rates[0])
        done, possible = plain_rate * useful_flops(shards), matrix_rate(options.device)
    print(
        f"\nIn one chunk: {done / 1e9:.0f} GFLOP/s of useful products, "
        f"{done / possible:.0%} of {possible / 1e9:.0f}."
    )
    sys.exit(0 if all(held) else "A ratio is below its target.")


if __name__ == "__main__":
    main()
