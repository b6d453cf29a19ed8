"""The loader alone, per core, against the webdataset training pipeline of open_clip's trainer.

    python scripts/bench_loader.py

Both sides read the same shards, written by `clipft pack`, in one process with no workers, and crop, resize,
tokenize and batch for ViT-B-32. They take turns, and each is timed by its process's CPU time.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

import harness
from harness import spread

TARGETS = {(640, 480): 2.0, (2048, 1536): 6.0}
MODEL, SIDE, BATCH_SIZE = "ViT-B-32", 224, 32
PICTURES = 96
# A long epoch and a small shuffle buffer keep the peer's filling of that buffer out of the timing.
SHARD_REPEATS = 200
PEER_SHUFFLE = {"OPENCLIP_WDS_SAMPLE_SHUFFLE_SIZE": "64", "OPENCLIP_WDS_SAMPLE_SHUFFLE_INITIAL": "64"}


def main() -> None:
    parser = harness.parser_for(__doc__, devices=False)
    parser.add_argument("--quality", type=int, default=90, help="of the JPEG files made from them")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batches", type=int, default=3, help="in a round")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(*options.serve, options.batches)
    pythons = {"clipft": sys.executable, "peer": str(harness.peer_python(options.peer_python) or sys.exit(1))}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"CLIPFT_CACHE": f"{scratch}/cache", "OMP_NUM_THREADS": "1"} | PEER_SHUFFLE
        for size, target in TARGETS.items():
            shard = make_shard(
                options.data or harness.made_up_pictures(Path(scratch)),
                size,
                options.quality,
                Path(scratch, str(size[0])),
            )
            rates = take_turns(pythons, shard, options)
            kilobytes = shard.stat().st_size / PICTURES / 1000
            print(f"\n{size[0]} x {size[1]}, JPEG quality {options.quality}, {kilobytes:.0f} kB a sample")
            for side, values in rates.items():
                print(f"  {side:<7}{spread(values)} samples a CPU second")
            ratios = [ours / theirs for ours, theirs in zip(rates["clipft"], rates["peer"], strict=True)]
            print(f"  ratio  {spread(ratios)}; the target is {target:g}")
            floor = least_decoding_seconds(shard.parent.parent / "source")
            best = 1 / floor / statistics.median(rates["peer"])
            print(
                f"  decoding at 1/8 scale and nothing else takes {floor * 1000:.2f} ms, a ratio of {best:.2f}"
            )


def make_shard(source: Path, size: tuple[int, int], quality: int, folder: Path) -> Path:
    from clipft.config.schema import CacheConfig, DataConfig
    from clipft.data.datasets import open_dataset
    from clipft.data.images import as_viewed, opened
    from clipft.data.pack import PackOptions, pack

    data, cache = DataConfig(), CacheConfig()
    usable = harness.usable_samples(source)
    (folder / "source").mkdir(parents=True)
    for number, sample in enumerate(itertools.islice(itertools.cycle(usable), PICTURES)):
        with opened(sample.picture.read()) as image:
            resized = as_viewed(image).resize(size, Image.Resampling.LANCZOS)
        resized.save(folder / "source" / f"{number}.jpg", quality=quality)
        (folder / "source" / f"{number}.txt").write_text(sample.captions[0], encoding="utf-8")
    made = open_dataset((str(folder / "source"),), data, cache)
    (name,) = pack(made, folder / "shards", PackOptions(PICTURES, 2**40), cache).shards
    return folder / "shards" / name


def least_decoding_seconds(folder: Path) -> float:
    """Nearly all Huffman decoding, which no scale or crop spares."""
    passes = []
    for _ in range(3):
        start = time.process_time()
        for path in folder.glob("*.jpg"):
            with Image.open(path) as image:
                image.draft(None, (1, 1))
                image.load()
        passes.append((time.process_time() - start) / PICTURES)
    return statistics.median(passes)


def take_turns(pythons: dict[str, str], shard: Path, options: argparse.Namespace) -> dict[str, list[float]]:
    def one_round(side: str) -> float:
        process = processes[side]
        assert process.stdin and process.stdout
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline() or sys.exit(f"The {side} side stopped; see above."))

    processes = {
        side: subprocess.Popen(
            [python, __file__, "--serve", side, str(shard), "--batches", str(options.batches)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for side, python in pythons.items()
    }
    try:
        rounds = [{side: one_round(side) for side in pythons} for _ in range(1 + options.rounds)]
    finally:
        for process in processes.values():
            process.communicate()
    return {side: [rates[side] for rates in rounds[1:]] for side in pythons}  # the first round warms up


def serve(side: str, shard: str, batches: int) -> None:
    """One round for each line of standard input."""
    replies, sys.stdout = sys.stdout, sys.stderr
    stream = None
    for _ in sys.stdin:
        stream = stream or (our_batches(shard) if side == "clipft" else peer_batches(shard))
        start = time.process_time()
        samples = sum(len(images) for images in itertools.islice(stream, batches))
        print(samples / (time.process_time() - start), file=replies, flush=True)


def our_batches(shard: str) -> Iterator[Any]:
    import open_clip

    from clipft.config.schema import CacheConfig, DataConfig
    from clipft.data.batch import Position
    from clipft.data.datasets import open_dataset
    from clipft.data.stream.loader import Loader
    from clipft.util.preprocessing import ImageSpec, Preprocessing

    tokenizer = open_clip.get_tokenizer(MODEL)
    spec = ImageSpec((SIDE, SIDE), open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    preprocessing = Preprocessing(
        spec, lambda texts: tokenizer(list(texts)).numpy(), lambda text: len(tokenizer.encode(text)), 77
    )
    dataset = open_dataset((shard,), DataConfig(), CacheConfig())
    with Loader(preprocessing, workers=0, prefetch=0) as loader:
        for batch in loader.batches(dataset, batch_size=BATCH_SIZE, seed=0, start=Position(), augment=True):
            yield batch.images


def peer_batches(shard: str) -> Iterator[Any]:
    import open_clip
    from open_clip_train.data import get_wds_dataset
    from open_clip_train.params import parse_args

    words = ["--train-data", "::".join([shard] * SHARD_REPEATS), "--dataset-type", "webdataset"]
    words += ["--train-num-samples", str(PICTURES * SHARD_REPEATS), "--batch-size", str(BATCH_SIZE)]
    arguments = parse_args([*words, "--model", MODEL, "--workers", "0"])
    arguments.world_size, arguments.rank, arguments.distributed = 1, 0, False
    transform = open_clip.image_transform(SIDE, is_train=True)
    tokenizer = open_clip.get_tokenizer(MODEL)
    traits = open_clip.get_model_traits(open_clip.create_model(MODEL))
    data = get_wds_dataset(arguments, transform, is_train=True, tokenizer=tokenizer, model_traits=traits)
    for batch in data.dataloader:
        yield batch["image"] if isinstance(batch, dict) else batch[0]


if __name__ == "__main__":
    main()
