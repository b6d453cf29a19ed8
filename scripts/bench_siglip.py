"""The speed of the real SigLIP B/16, beside sentence-transformers and an earlier release.

    python scripts/bench_siglip.py --data coco/captions.csv [encode] [step] [search]

encode  JPEG files to a file of embeddings, from the start of the command
step    a training step at the default precision, of all the weights and of LoRA
search  a second search of the same pictures, beside the release and beside only loading the text tower
"""

import argparse
import itertools
import os
import shutil
import statistics
import sys
from pathlib import Path

import numpy as np

import harness
from harness import clipft, measure, row, spread

MODEL, BATCH_SIZE, STEPS = "google/siglip-base-patch16-224", 16, 4
WIDTH, BLOCKS, PATCHES, TOKENS = 768, 12, 196, 64
PEER_ENCODES = """
import sys, numpy, pathlib, PIL.Image, sentence_transformers
model = sentence_transformers.SentenceTransformer(sys.argv[1], device="cpu")
pictures = [PIL.Image.open(path) for path in sorted(pathlib.Path(sys.argv[2]).iterdir())]
numpy.savez(sys.argv[3], embeddings=model.encode(pictures))
"""
TEXT_TOWER = """
import sys, torch, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
transformers.SiglipTextModel.from_pretrained(sys.argv[1])
"""
# Only later searches are timed, so the first fills the cache without running the blocks.
WITHOUT_BLOCKS = """
import sys, clipft.cli, clipft.models.transformer_towers as towers
towers.VisionTower.embed = lambda self, inputs, *_: towers.torch.randn(len(inputs), 768)
towers.VisionTower._run_blocks = lambda self, x, *_: x
sys.exit(clipft.cli.main())
"""


def forward_flops(rows: int) -> tuple[float, float]:
    """Of a tower's blocks: the products with weights, and those of attention."""
    return 2 * BLOCKS * 12 * rows * WIDTH**2, 2 * BLOCKS * 2 * rows**2 * WIDTH


def jpegs(source: Path, count: int, folder: Path) -> Path:
    """Bytes after a JPEG's end make each file another picture to a cache."""
    folder.mkdir()
    distinct = {sample.digest: sample.picture.read() for sample in harness.usable_samples(source)}
    for number, data in enumerate(itertools.islice(itertools.cycle(distinct.values()), count)):
        (folder / f"{number:05}.jpg").write_bytes(data + str(number).encode())
    return folder


def encode(options: argparse.Namespace, scratch: Path) -> None:
    pictures = jpegs(options.data or harness.made_up_pictures(scratch), options.pictures, scratch / "encode")
    out = scratch / "embeddings.npz"
    theirs = measure([sys.executable, "-c", PEER_ENCODES, MODEL, pictures, out], every=0.25)
    expected = np.load(out)["embeddings"]
    row("precision", "seconds", "peer, in fp32", "ratio", "of the limit", "least cosine", "GiB", "peer")
    for precision in harness.fast_precisions():
        out.unlink()
        words = "model=siglip-b-16", f"images={pictures}", f"out={out}", f"precision={precision}"
        ours = measure(clipft("embed", *words), every=0.25)
        cosines = (np.load(out)["embeddings"] * expected).sum(1) / np.linalg.norm(expected, axis=1)
        share = options.pictures * sum(forward_flops(PATCHES)) / ours.seconds / harness.matrix_rate(precision)
        times = (f"{value:.2f}" for value in (ours.seconds, theirs.seconds, theirs.seconds / ours.seconds))
        peaks = (harness.gib(each.host_peak) for each in (ours, theirs))
        row(precision, *times, f"{share:.0%}", f"{cosines.min():.6f}", *peaks)


def step(options: argparse.Namespace, scratch: Path) -> None:
    table, run = harness.make_table(options.data, BATCH_SIZE * STEPS, scratch), scratch / "run"
    python = harness.peer_python(options.peer_python) or sys.exit(1)
    precision = harness.fast_precisions()[0]
    # Only one token passes through most of the text tower's last block.
    (image, image_attention), (text, text_attention) = forward_flops(PATCHES), forward_flops(TOKENS)
    products, attention = image + text * (1 - 10 / 12 / BLOCKS), image_attention + text_attention

    def theirs(mode: str) -> float:
        command = [
            python,
            Path(__file__).with_name("peer_finetune.py"),
            "sentence-transformers",
            MODEL,
            table,
            STEPS,
            run,
            mode,
        ]
        seconds = float(measure(command, every=0.25).output.split()[-1])
        shutil.rmtree(run)
        return seconds

    def ours(mode: str) -> float:
        words = "model=siglip-b-16", "data=table", f"data.train={table}", f"tune={mode}", f"run.dir={run}"
        measure(clipft("train", *words, f"train.batch_size={BATCH_SIZE}", f"train.steps={STEPS}"), every=0.25)
        rates = [line["samples_per_second"] for line in harness.read_lines(run / "metrics.jsonl")]
        shutil.rmtree(run)
        return BATCH_SIZE / statistics.median(rates[1:])

    row("tune", "precision", "seconds", "peer", "ratio", "of the limit")
    for mode, passes in (("full", 3), ("lora", 2)):
        turns = np.array([(ours(mode), theirs(mode)) for _ in range(options.rounds)]).T
        rate = BATCH_SIZE * (passes * products + 3 * attention) / np.median(turns[0])
        share = f"{rate / harness.matrix_rate(precision):.0%}"
        row(mode, precision, *map(spread, turns), spread(turns[1] / turns[0]), share)


def search(options: argparse.Namespace, scratch: Path) -> None:
    pictures = jpegs(harness.made_up_pictures(scratch, side=64), 10 * options.pictures, scratch / "search")
    words = "search", "model=siglip-b-16", f"images={pictures}", "query=a red bus"
    pythons = {"clipft": [sys.executable], options.release: harness.python_of(options.release, scratch)}
    commands = {}
    for name, python in pythons.items():
        own = *words, f"cache.dir={os.environ['CLIPFT_CACHE']}/{name}"
        measure([*python, "-c", WITHOUT_BLOCKS, *own], every=0.25)
        commands[name] = [*python, "-m", "clipft", *own]
    commands["torch and the text tower"] = [sys.executable, "-c", TEXT_TOWER, MODEL]
    turns = [[measure(each).seconds for each in commands.values()] for _ in range(options.rounds + 2)]
    row("command", "seconds", "over clipft's")
    for name, seconds in zip(commands, np.transpose(turns), strict=True):
        row(name, spread(seconds), spread(seconds / np.transpose(turns)[0]))


def main() -> None:
    parts = {"encode": encode, "step": step, "search": search}
    parser = harness.parser_for(__doc__, devices=False)
    parser.add_argument("parts", nargs="*", choices=[*parts, []])
    parser.add_argument("--pictures", type=int, default=1000, help="`search` has ten times as many")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--release", default=harness.RELEASE, help="a commit")
    options = parser.parse_args()
    harness.describe_machine()
    for name in options.parts or parts:
        with harness.scratch_folder() as scratch:
            parts[name](options, scratch)


if __name__ == "__main__":
    main()
