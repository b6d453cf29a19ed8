"""Measure how well and how fast copies and near copies are found.

    python scripts/bench_copies.py [--sizes 10000 100000] [FOLDER ...]

The CPU times are for generated JPEG files, of which a tenth are smaller, mirrored copies. For each folder,
it counts the pictures that are taken for true copies, and the added copies and near copies that are missed.
It also holds out 15% of a folder of classes.
"""

import argparse
import io
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

import clipft
from clipft.data.datasets import open_datasets
from clipft.data.holdout.kinship import Kinship, kinship
from clipft.data.holdout.survey import ROW, looks
from clipft.data.images import as_viewed, is_image_name
from clipft.data.stream.decode import thumbnails
from clipft.reporting import console
from harness import row

COPIES = {
    "half size, JPEG": (lambda image: ImageOps.scale(image, 0.5), "JPEG"),
    "1.5 times, WebP": (lambda image: ImageOps.scale(image, 1.5), "WEBP"),
    "mirrored, PNG": (ImageOps.mirror, "PNG"),
    "grey, JPEG": (ImageOps.grayscale, "JPEG"),
    "GIF": (lambda image: image, "GIF"),
}
NEAR_COPIES = {
    "a twentieth cut off": (lambda image: image.crop((image.width // 20, 0, *image.size)), "JPEG"),
    "turned by 3°": (lambda image: image.rotate(3, Image.Resampling.BICUBIC), "JPEG"),
    "zoomed by a tenth": (lambda image: ImageOps.crop(image, min(image.size) // 20), "JPEG"),
    "a stop darker": (lambda image: ImageEnhance.Brightness(image).enhance(0.73), "JPEG"),
}
COPIED = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--sizes", nargs="*", type=int, default=[10_000, 100_000])
    options = parser.parse_args()
    row("Data", "Pictures", "Joined", "Held out", *(f"Missed: {name}" for name in COPIES | NEAR_COPIES))
    for folder in options.folders:
        accuracy(folder)
    row("Pictures", "First time, s", "Another seed, s", "Again, s", "Copies split")
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as home:
            speed(Path(home), size)


def kinship_of(pictures: list[bytes], labels: list[int]) -> Kinship:
    heads = (np.array([number + 1, 0, label], "<u8").tobytes() + b"\1" for number, label in enumerate(labels))
    return kinship(np.frombuffer(b"".join(map(bytes.__add__, heads, pictures)), ROW))


def accuracy(folder: Path) -> None:
    paths = sorted(path for path in folder.rglob("*") if is_image_name(path.name))
    own = [looks(*thumbnails(path.read_bytes())) for path in paths]
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    found, missed = kinship_of(own, [*labels]).copies, []
    chosen = np.random.default_rng(0).permutation(len(paths))[:COPIED]
    for name, (change, kind) in (COPIES | NEAR_COPIES).items():
        copies = []
        for number in chosen:
            change(as_viewed(Image.open(paths[number]))).save(file := io.BytesIO(), kind)
            copies.append(looks(*thumbnails(file.getvalue())))
        kin = kinship_of(own + copies, [*labels, *labels[chosen]])
        together = kin.copies if name in COPIES else kin.sides
        missed.append(f"{(together[chosen] != together[len(own) :]).mean():.1%}")
    held_out = hold_out(folder / "train") if len(set(labels)) > 2 else ""
    row(folder.name, len(paths), int((np.bincount(found)[found] > 1).sum()), held_out, *missed)


def hold_out(folder: Path) -> str:
    config = clipft.load_config("data=folder", f"data.train={folder}", "data.val_fraction=0.15")
    with console.quiet():
        data = open_datasets(config.data, config.cache, config.seed)
    train, val = ([each.sample(slot).label for slot in each.in_order()] for each in (data.train, data.val))
    return f"{len(val)} of {len(train + val)}, in {len(set(val))} of {len(set(train + val))} classes"


def speed(home: Path, size: int) -> None:
    random = np.random.default_rng(0)
    for number in range(size * 10 // 11 + 1):
        image = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).resize((256, 192))
        (folder := home / f"pictures/{number % 100}").mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}-own.jpg")
        if number % 10 == 0:
            ImageOps.mirror(ImageOps.scale(image, 0.5)).save(folder / f"{number}-copy.jpg")

    def opened(*words: str):
        config = clipft.load_config(
            "data=folder", f"data.train={home}/pictures", f"cache.dir={home}", "data.workers=0", *words
        )
        started = time.process_time()
        with console.quiet():
            data = open_datasets(config.data, config.cache, config.seed)
        return data, f"{time.process_time() - started:.1f}"

    opened()  # the index, which every run needs
    results = [opened("data.val_fraction=0.2", f"seed={seed}") for seed in (0, 1, 1)]
    data = results[0][0]
    sides = [
        {each.sample(slot).key.split("-")[0] for slot in each.in_order()} for each in (data.train, data.val)
    ]
    row(f"{size:,}", *(seconds for _, seconds in results), len(sides[0] & sides[1]))


if __name__ == "__main__":
    main()
