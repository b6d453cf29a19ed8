"""Measure how well and how fast copies are found.

    python scripts/bench_copies.py [--sizes 10000 100000] [FOLDER ...]

The times are for generated JPEG files, of which a tenth are smaller, mirrored copies. For each folder, it
counts the pictures that are joined to another, and the copies of them that are missed.
"""

import argparse
import io
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import clipft
from clipft.data.datasets import open_datasets
from clipft.data.images import as_viewed, is_image_name
from clipft.data.kinship import kinship
from clipft.data.loading.decode import thumbnails
from clipft.data.survey import ROW, looks
from clipft.reporting import console
from harness import row

COPIES = {
    "half size, JPEG": (lambda image: ImageOps.scale(image, 0.5), "JPEG"),
    "1.5 times, WebP": (lambda image: ImageOps.scale(image, 1.5), "WEBP"),
    "mirrored, PNG": (ImageOps.mirror, "PNG"),
    "grey, JPEG": (ImageOps.grayscale, "JPEG"),
    "GIF": (lambda image: image, "GIF"),
}
COPIED = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--sizes", nargs="*", type=int, default=[10_000, 100_000])
    options = parser.parse_args()
    row("Data", "Pictures", "Joined", *(f"Missed: {name}" for name in COPIES))
    for folder in options.folders:
        accuracy(folder)
    row("Pictures", "First time, s", "Another seed, s", "Again, s", "Copies split")
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as home:
            speed(Path(home), size)


def clusters_of(pictures: list[bytes]) -> np.ndarray:
    heads = (np.array([number + 1, 0, 0], "<u8").tobytes() + b"\1" for number in range(len(pictures)))
    return kinship(np.frombuffer(b"".join(map(bytes.__add__, heads, pictures)), ROW)).copies


def accuracy(folder: Path) -> None:
    paths = sorted(path for path in folder.rglob("*") if is_image_name(path.name))
    own = [looks(*thumbnails(path.read_bytes())) for path in paths]
    found, chosen, missed = clusters_of(own), np.random.default_rng(0).permutation(len(paths))[:COPIED], []
    for change, kind in COPIES.values():
        copies = []
        for number in chosen:
            change(as_viewed(Image.open(paths[number]))).save(file := io.BytesIO(), kind)
            copies.append(looks(*thumbnails(file.getvalue())))
        together = clusters_of(own + copies)
        missed.append(f"{(together[chosen] != together[len(own) :]).mean():.1%}")
    row(folder.name, len(paths), int((np.bincount(found)[found] > 1).sum()), *missed)


def speed(home: Path, size: int) -> None:
    random = np.random.default_rng(0)
    for number in range(size * 10 // 11 + 1):
        image = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).resize((256, 192))
        (folder := home / f"pictures/{number % 100}").mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}-own.jpg")
        if number % 10 == 0:
            ImageOps.mirror(ImageOps.scale(image, 0.5)).save(folder / f"{number}-copy.jpg")

    def opened(*words: str):
        config = clipft.load_config("data=folder", f"data.train={home}/pictures", f"cache.dir={home}", *words)
        started = time.monotonic()
        with console.quiet():
            data = open_datasets(config.data, config.cache, config.seed)
        return data, f"{time.monotonic() - started:.1f}"

    opened()  # the index, which every run needs
    results = [opened("data.val_fraction=0.2", f"seed={seed}") for seed in (0, 1, 1)]
    data = results[0][0]
    sides = [
        {each.sample(slot).key.split("-")[0] for slot in each.in_order()} for each in (data.train, data.val)
    ]
    row(f"{size:,}", *(seconds for _, seconds in results), len(sides[0] & sides[1]))


if __name__ == "__main__":
    main()
