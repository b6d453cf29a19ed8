"""Speed on a CPU, beside open_clip's trainer and sentence-transformers.

    python scripts/bench_speed.py [train] [encode] [step] [loader] [--data captions.csv] [--avx2]

train   samples a second on ViT-B-32, beside open_clip's trainer on the same shards, threads and workers
encode  JPEG files to a file of the real SigLIP B/16's embeddings, from the start of the command
step    a step of SigLIP B/16 at the default precision, of all the weights and of LoRA
loader  JPEG files that are decoded, cropped and batched in a second of CPU time, with no workers

The two sides take turns. Each one's own log times its steps, waiting for data included, and the first step
of a launch is left out. The limit is the rate of one large matrix product.
"""

import argparse
import io
import itertools
import math
import os
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import harness
from harness import SIGLIP, called, clipft, gib, measure, row, spread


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
AVX2_ONLY = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
WITH_PEERS_BLAS = """
from clipft.util import allocator
allocator.configure()
import sys, clipft.cli, clipft.models.linear
clipft.models.linear.USE_ONEDNN = False
sys.exit(clipft.cli.main())
"""
STEP_BATCH, STEPS = 16, 4
WIDTH, BLOCKS, PATCHES, TOKENS = 768, 12, 196, 64  # of SigLIP B/16
LOADER_TARGETS = {(640, 480): 2.0, (2048, 1536): 6.0}
LOADER_BATCH, LOADER_PICTURES, LOADER_TURNS = 32, 96, 7


def train(options: argparse.Namespace, scratch: Path) -> bool:
    shards = harness.make_shards(options.data, 384, scratch)
    row("measure", *harness.PLAN_HEADINGS, "samples/s", "peer", "ratio", "target", "GiB", "peer")
    contests = [each for each in CONTESTS if options.batch in (None, each.batch)]
    held, rates = zip(*(run_contest(contest, shards, options) for contest in contests), strict=True)
    done, possible = rates[0] * useful_flops(shards), matrix_rate("fp32")
    print(f"\nThe first row is {done / 1e9:.0f} GFLOP/s, {done / possible:.0%} of {possible / 1e9:.0f}.")
    return all(held)


def run_contest(contest: Contest, shards: Path, options: argparse.Namespace) -> tuple[bool, float]:
    """Prints a row for each entry. Returns whether the targets hold, and the first entry's rate."""
    from clipft.models.linear import USE_ONEDNN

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
    words = ["model=vit-b-32", "model.pretrained=null", "precision=fp32", "device=cpu"]
    words += [f"data.train={shards}", f"data.workers={options.workers}"]
    words += [f"train.batch_size={contest.batch}", f"train.steps={contest.steps}", *entry.words]
    if contest.accumulate > 1 and budget:
        words.append(f"memory.host_budget={budget}")
    program = [sys.executable, "-c", WITH_PEERS_BLAS] if entry.on_peers_blas else ()
    run = harness.train(shards.parent / "run", *words, program=program)
    return Launch(statistics.harmonic_mean(run.rates[1:]), run.cost.host_peak, run.plan)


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


def encode(options: argparse.Namespace, scratch: Path) -> None:
    (pictures := scratch / "pictures").mkdir()
    samples = harness.usable_samples(options.data or harness.made_up_pictures(scratch))
    distinct = {sample.digest: sample.picture.read() for sample in samples}
    for number, data in enumerate(itertools.islice(itertools.cycle(distinct.values()), options.pictures)):
        # Bytes after a JPEG's end make each file another picture to a cache.
        (pictures / f"{number:05}.jpg").write_bytes(data + str(number).encode())
    _, theirs = called(peer_encodes, pictures, out := scratch / "embeddings.npz")
    expected = np.load(out)["embeddings"]
    row("precision", "seconds", "peer, in fp32", "ratio", "of the limit", "least cosine", "GiB", "peer")
    for precision in fast_precisions():
        out.unlink()
        words = "model=siglip-b-16", f"images={pictures}", f"out={out}", f"precision={precision}"
        ours = measure(clipft("embed", *words), every=0.25)
        cosines = (np.load(out)["embeddings"] * expected).sum(1) / np.linalg.norm(expected, axis=1)
        share = options.pictures * sum(forward_flops(PATCHES)) / ours.seconds / matrix_rate(precision)
        times = (f"{value:.2f}" for value in (ours.seconds, theirs.seconds, theirs.seconds / ours.seconds))
        peaks = (gib(each.host_peak) for each in (ours, theirs))
        row(precision, *times, f"{share:.0%}", f"{cosines.min():.6f}", *peaks)


def peer_encodes(folder: str, out: str) -> None:
    from sentence_transformers import SentenceTransformer

    pictures = [Image.open(path) for path in sorted(Path(folder).iterdir())]
    np.savez(out, embeddings=SentenceTransformer(SIGLIP, device="cpu").encode(pictures))


def step(options: argparse.Namespace, scratch: Path) -> None:
    table, run = harness.make_table(options.data, STEP_BATCH * STEPS, scratch), scratch / "run"
    python, precision = harness.peer_python(options.peer_python) or sys.exit(1), fast_precisions()[0]
    # Only one token passes through most of the text tower's last block.
    (image, image_attention), (text, text_attention) = forward_flops(PATCHES), forward_flops(TOKENS)
    products, attention = image + text * (1 - 10 / 12 / BLOCKS), image_attention + text_attention

    def theirs(mode: str) -> float:
        peer = python, Path(__file__).with_name("peer_finetune.py"), "sentence-transformers"
        seconds = float(measure([*peer, SIGLIP, table, STEPS, run, mode], every=0.25).output.split()[-1])
        shutil.rmtree(run)
        return seconds

    def ours(mode: str) -> float:
        words = "model=siglip-b-16", "data=table", f"data.train={table}", f"tune={mode}"
        rates = harness.train(run, *words, f"train.batch_size={STEP_BATCH}", f"train.steps={STEPS}").rates
        return STEP_BATCH / statistics.median(rates[1:])

    row("tune", "precision", "seconds", "peer", "ratio", "of the limit")
    for mode, passes in (("full", 3), ("lora", 2)):
        turns = np.array([(ours(mode), theirs(mode)) for _ in range(options.rounds)]).T
        rate = STEP_BATCH * (passes * products + 3 * attention) / np.median(turns[0])
        share = f"{rate / matrix_rate(precision):.0%}"
        row(mode, precision, *map(spread, turns), spread(turns[1] / turns[0]), share)


def forward_flops(rows: int) -> tuple[float, float]:
    """Of a tower's blocks: the products with weights, and those of attention."""
    return 2 * BLOCKS * 12 * rows * WIDTH**2, 2 * BLOCKS * 2 * rows**2 * WIDTH


def fast_precisions() -> list[str]:
    import torch

    from clipft.models.precision import fast_dtypes

    return fast_dtypes(torch.device("cpu"))


def matrix_rate(precision: str) -> float:
    """The machine's limit: the FLOP a second of a large product, at its best, by the faster library."""
    import torch

    from clipft.models.linear import product
    from clipft.models.precision import Precision

    side = 2048
    matrix, best = torch.randn(side, side, dtype=Precision(precision).dtype), 0.0
    for linear in (torch.nn.functional.linear, product) * 10:
        started = time.perf_counter()
        linear(matrix, matrix, None)[0, 0].item()
        best = max(best, 2 * side**3 / (time.perf_counter() - started))
    return best


def loader(options: argparse.Namespace, scratch: Path) -> bool:
    sides = ("clipft", sys.executable), ("peer", harness.peer_python(options.peer_python) or sys.exit(1))
    samples, held = list(harness.usable_samples(options.data or harness.made_up_pictures(scratch))), True
    row("pixels", "samples a CPU second", "peer", "ratio", "target")
    for size, target in LOADER_TARGETS.items():
        (folder := scratch / str(size[0])).mkdir()
        for number, sample in enumerate(itertools.islice(itertools.cycle(samples), LOADER_PICTURES)):
            picture = Image.open(io.BytesIO(sample.picture.read())).convert("RGB")
            picture.resize(size, Image.Resampling.LANCZOS).save(folder / f"{number}.jpg", quality=90)
            (folder / f"{number}.txt").write_text(sample.captions[0], encoding="utf-8")
        measure(clipft("pack", f"src={folder}", f"out={folder}-shards"))
        (shard,) = Path(f"{folder}-shards").glob("*.tar")
        turns = [
            [called(loader_rate, side, shard, python=python)[0] for side, python in sides]
            for _ in range(LOADER_TURNS)
        ]
        ours, theirs = np.transpose(turns)
        row(f"{size[0]} × {size[1]}", spread(ours), spread(theirs), spread(ours / theirs), target)
        held = held and np.median(ours / theirs) >= target
    return held


def loader_rate(side: str, shard: str) -> float:
    """Of the second pass over the pictures, since the first warms up."""
    os.environ["OMP_NUM_THREADS"] = "1"
    batches = our_batches(shard) if side == "clipft" else peer_batches(shard)
    for _ in range(2):
        started = time.process_time()
        samples = sum(map(len, itertools.islice(batches, LOADER_PICTURES // LOADER_BATCH)))
    return samples / (time.process_time() - started)


def our_batches(shard: str) -> Iterator[Any]:
    import open_clip

    from clipft.config.schema import CacheConfig, DataConfig
    from clipft.data.datasets import open_dataset
    from clipft.data.sample import Position
    from clipft.data.stream.loader import Loader
    from clipft.util.preprocessing import ImageSpec, Preprocessing

    tokenizer = open_clip.get_tokenizer("ViT-B-32")
    spec = ImageSpec((224, 224), open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    preprocessing = Preprocessing(
        spec, lambda texts: tokenizer(list(texts)).numpy(), lambda text: len(tokenizer.encode(text)), 77
    )
    dataset = open_dataset((shard,), DataConfig(), CacheConfig())
    with Loader(preprocessing, workers=0, prefetch=0) as loader:
        for batch in loader.batches(dataset, batch_size=LOADER_BATCH, seed=0, start=Position(), augment=True):
            yield batch.images


def peer_batches(shard: str) -> Iterator[Any]:
    # A long epoch and a small shuffle buffer keep the filling of that buffer out of the timing.
    os.environ.update(OPENCLIP_WDS_SAMPLE_SHUFFLE_SIZE="64", OPENCLIP_WDS_SAMPLE_SHUFFLE_INITIAL="64")
    import open_clip
    from open_clip_train.data import get_wds_dataset
    from open_clip_train.params import parse_args

    words = ["--train-data", "::".join([shard] * 200), "--dataset-type", "webdataset"]
    words += ["--train-num-samples", str(LOADER_PICTURES * 200), "--batch-size", str(LOADER_BATCH)]
    arguments = parse_args([*words, "--model", "ViT-B-32", "--workers", "0"])
    arguments.world_size, arguments.rank, arguments.distributed = 1, 0, False
    transform = open_clip.image_transform(224, is_train=True)
    tokenizer = open_clip.get_tokenizer("ViT-B-32")
    traits = open_clip.get_model_traits(open_clip.create_model("ViT-B-32"))
    data = get_wds_dataset(arguments, transform, is_train=True, tokenizer=tokenizer, model_traits=traits)
    for batch in data.dataloader:
        yield batch["image"] if isinstance(batch, dict) else batch[0]


if __name__ == "__main__":
    parser = harness.parser_for(__doc__, devices=False)
    parser.add_argument("--rounds", type=int, default=3, help="of `train` and `step`")
    parser.add_argument("--workers", type=int, default=max(1, min(8, (os.cpu_count() or 1) // 2)))
    parser.add_argument("--batch", type=int, choices=[each.batch for each in CONTESTS], help="of `train`")
    parser.add_argument("--pictures", type=int, default=1000, help="of `encode`")
    parser.add_argument("--avx2", action="store_true", help="limit both sides to these instructions")
    os.environ |= AVX2_ONLY if parser.parse_known_args()[0].avx2 else {}
    harness.run_parts(parser, {"train": train, "encode": encode, "step": step, "loader": loader})
