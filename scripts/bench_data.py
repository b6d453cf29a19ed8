"""The data path at scale: its RAM, its time to the first batch, and its search for copies.

    python scripts/bench_data.py [growth] [epochs] [million] [forms] [copies] [--folders FOLDER ...]

growth, epochs  RAM grows neither with the data nor with time
million, forms  the time to the first batch, for tables and shards, and for workbooks and URLs
copies          the CPU time for generated JPEG files, of which a tenth are smaller, mirrored copies. For each
                folder, the pictures that are taken for true copies, the added ones that are missed, and a
                hold-out of 15%.

The first four run the loader with two workers in a new process. Their data repeats through links, so that a
million samples need little disk.
"""

import argparse
import contextlib
import functools
import io
import itertools
import resource
import sys
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import psutil
from PIL import Image, ImageEnhance, ImageOps

import clipft
import harness
from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.datasets import open_dataset, open_datasets
from clipft.data.holdout.copies import looks
from clipft.data.holdout.survey import ROW, Kinship, kinship
from clipft.data.images import as_viewed, is_image_name
from clipft.data.sample import Position
from clipft.data.stream.loader import Loader
from clipft.reporting import console
from clipft.util.host import tree_memory
from clipft.util.preprocessing import ImageSpec, Preprocessing
from harness import row

BATCH_SIZE, WORKERS, PREFETCH = 32, 2, 2
MB = 10**6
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


def growth(_: argparse.Namespace, folder: Path) -> bool:
    small, large = (in_fresh_process(table(folder, count, (1024, 768)), epochs=1) for count in (500, 5000))
    for count, result in ((500, small), (5000, large)):
        print(f"{count:,} images: peak {result['peak'] / MB:.1f} MB, workers {result['workers'] / MB:.1f} MB")
    change = large["peak"] / small["peak"] - 1
    return verdict(f"growth {change:+.1%}, target at most 5%", change <= 0.05)


def epochs(_: argparse.Namespace, folder: Path) -> bool:
    ends = in_fresh_process(table(folder, 200, (1024, 768)), epochs=30)["epoch_ends"]
    for epoch in (1, 2, 10, 20, 30):
        print(f"after epoch {epoch}: {ends[epoch - 1][0] / MB:.1f} MB, {ends[epoch - 1][1]} open files")
    (early_bytes, early_files), (late_bytes, late_files) = np.median(ends[1:6], 0), np.median(ends[-5:], 0)
    change = late_bytes / early_bytes - 1
    return verdict(
        f"from epochs 2-6 to 26-30: RAM {change:+.1%}, open files {late_files - early_files:+.0f}",
        change <= 0.02 and late_files <= early_files + WORKERS,  # a worker may be reading a picture
    )


def million(_: argparse.Namespace, folder: Path) -> bool:
    met = []
    for form, make in (("table", table), ("shards", shards)):
        small, large = (make(folder / form, count, (32, 32)) for count in (10_000, 1_000_000))
        in_fresh_process(small)
        base, cold, warm = in_fresh_process(small), in_fresh_process(large), in_fresh_process(large)
        added, added_cold = ((result["peak"] - base["peak"]) / MB for result in (warm, cold))
        print(
            f"{form} of {warm['size']:,}, first use: {cold['start']:.0f} s, {added_cold:+.0f} MB over 10,000"
        )
        summary = (
            f"once indexed: first batch in {warm['start']:.1f} s, {added:+.0f} MB; targets 10 s and 150 MB"
        )
        met.append(verdict(summary, warm["start"] < 10 and added < 150))
    return all(met)


def forms(_: argparse.Namespace, folder: Path) -> bool:
    """Workbooks and URLs, at a usual size and at ten times that."""
    met = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Photographs) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        makers = {
            "xlsx": (workbook, 10_000),
            "urls": (functools.partial(addresses, server.server_port), 1000),
        }
        for form, (make, usual) in makers.items():
            small, large = (in_fresh_process(make(folder / form, count)) for count in (usual, 10 * usual))
            for result in (small, large):
                print(
                    f"{form}, {result['size']:,}: {result['start']:.1f} s, peak {result['peak'] / MB:.0f} MB"
                )
            slower, growth = large["start"] / small["start"], large["peak"] / small["peak"] - 1
            summary = f"{slower:.1f} times the time, RAM {growth:+.1%}; targets 12 times and 5%"
            met.append(verdict(summary, slower <= 12 and growth <= 0.05))
        server.shutdown()
    return all(met)


def workbook(folder: Path, count: int) -> Path:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for line in table(folder, count, (32, 32)).read_text().splitlines():
        sheet.append(line.split(","))
    book.save(path := folder / f"{count}.xlsx")
    return path


def addresses(port: int, folder: Path, count: int) -> Path:
    rows = (f"http://127.0.0.1:{port}/{count}/{row}.jpg,{caption(row)}\n" for row in range(count))
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / f"{count}.csv").write_text("url,caption\n" + "".join(rows))
    return path


class Photographs(BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_GET(self) -> None:
        content = photograph(len(self.path), (64, 64))
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        pass


def verdict(text: str, met: bool) -> bool:
    print(f"  {text}: {'met' if met else 'MISSED'}", flush=True)
    return met


def photograph(seed: int, size: tuple[int, int]) -> bytes:
    harness.smooth_noise(seed, size, 16).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def caption(number: int) -> str:
    return f"photograph number {number} shows a dog that runs along a beach at sunset"


def table(folder: Path, count: int, size: tuple[int, int]) -> Path:
    """Every row has a path of its own, through links to one folder of 100 pictures."""
    if not (pictures := folder / "pictures").exists():
        pictures.mkdir(parents=True)
        for number in range(100):
            (pictures / f"{number}.jpg").write_bytes(photograph(number, size))
    for link in range(count // 100):
        with contextlib.suppress(FileExistsError):
            (folder / str(link)).symlink_to(pictures)
    with open(path := folder / f"{count}.csv", "w") as file:
        file.write("image,caption\n")
        file.writelines(f"{row // 100}/{row % 100}.jpg,{caption(row)}\n" for row in range(count))
    return path


def shards(folder: Path, count: int, size: tuple[int, int]) -> Path:
    """Links to one shard of 1,000 samples, each of which is indexed separately."""
    (out := folder / str(count)).mkdir(parents=True)
    with tarfile.open(out / "0.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for number in range(1000):
            for extension, content in (("jpg", photograph(number, size)), ("txt", caption(number).encode())):
                header = tarfile.TarInfo(f"{number:09d}.{extension}")
                header.size = len(content)
                tar.addfile(header, io.BytesIO(content))
    for number in range(1, count // 1000):
        (out / f"{number}.tar").symlink_to(out / "0.tar")
    return out


def in_fresh_process(location: Path, epochs: int = 0) -> dict[str, Any]:
    return harness.called(stream, location, epochs)[0]


def stream(location: str, epochs: int) -> dict[str, Any]:
    """With no epochs, 20 batches. The time runs from the opening of the data to the first batch."""
    import webdataset  # noqa: F401  (it brings torch, which a run has loaded before it opens its data)

    spec = ImageSpec((224, 224), (0.5,) * 3, (0.5,) * 3)
    preprocessing = Preprocessing(spec, lambda texts: np.zeros((len(texts), 77), np.int64), len, 77)
    began, start, workers, epoch_ends = time.perf_counter(), None, 0, []
    dataset = open_dataset((location,), DataConfig(private_urls=True), CacheConfig())
    me = psutil.Process()
    with Loader(preprocessing, WORKERS, PREFETCH) as loader:
        batches = loader.batches(dataset, batch_size=BATCH_SIZE, seed=0, start=Position(), augment=True)
        for batch in itertools.islice(batches, None if epochs else 20):
            start = start or time.perf_counter() - began
            own, descendants = tree_memory()
            workers = max(workers, descendants)
            if batch.following.epoch > batch.epoch:
                epoch_ends.append((own + descendants, sum(p.num_fds() for p in (me, *me.children()))))
                if len(epoch_ends) == epochs:
                    break
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "size": dataset.size,
        "start": start,
        "peak": peak + workers,
        "workers": workers,
        "epoch_ends": epoch_ends,
    }


def copies(options: argparse.Namespace, scratch: Path) -> None:
    row("Data", "Pictures", "Joined", "Held out", *(f"Missed: {name}" for name in COPIES | NEAR_COPIES))
    for folder in options.folders:
        count_misses(folder)
    row("Pictures", "First time, s", "Another seed, s", "Again, s", "Copies split")
    for size in options.sizes:
        time_search(scratch / str(size), size)


def kinship_of(pictures: list[bytes], labels: list[int]) -> Kinship:
    heads = (
        np.array([number + 1, 0, label, 0], "<u8").tobytes() + b"\1" for number, label in enumerate(labels)
    )
    return kinship(np.frombuffer(b"".join(map(bytes.__add__, heads, pictures)), ROW))


def count_misses(folder: Path) -> None:
    paths = sorted(path for path in folder.rglob("*") if is_image_name(path.name))
    own = [looks(path.read_bytes()) for path in paths]
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    found, missed = kinship_of(own, [*labels]).copies, []
    chosen = np.random.default_rng(0).permutation(len(paths))[:COPIED]
    for name, (change, kind) in (COPIES | NEAR_COPIES).items():
        copies = []
        for number in chosen:
            change(as_viewed(Image.open(paths[number]))).save(file := io.BytesIO(), kind)
            copies.append(looks(file.getvalue()))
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


def time_search(home: Path, size: int) -> None:
    for number in range(size * 10 // 11 + 1):
        image = harness.smooth_noise(number, (256, 192), 32)
        (folder := home / f"pictures/{number % 100}").mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}-own.jpg")
        if number % 10 == 0:
            ImageOps.mirror(ImageOps.scale(image, 0.5)).save(folder / f"{number}-copy.jpg")

    def opened(*words: str) -> tuple[Any, str]:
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folders", nargs="+", type=Path, default=[], help="of real pictures, for `copies`")
    parser.add_argument("--sizes", nargs="*", type=int, default=[10_000, 100_000], help="for `copies`")
    harness.run_parts(parser, {part.__name__: part for part in (growth, epochs, million, forms, copies)})
