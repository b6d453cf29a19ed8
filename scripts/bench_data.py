"""Shows that the data stream's RAM does not grow with the data, or with time.

    python scripts/bench_data.py [growth] [epochs] [million] [objects] [forms]

Each figure but that of `objects` comes from a fresh process that runs the loader with two workers. The data
is generated, and repeats through links, so that a million samples need little disk. The exit code is 1 where
a target is missed.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import psutil
from PIL import Image

import harness
from clipft.config.schema import CacheConfig, DataConfig
from clipft.data.batch import Position
from clipft.data.datasets import open_dataset
from clipft.data.stream.loader import Loader
from clipft.util.host import tree_memory
from clipft.util.preprocessing import ImageSpec, Preprocessing

BATCH_SIZE, WORKERS, PREFETCH = 32, 2, 2
MB = 10**6
FROM_A_GENERATOR = """
import sys, clipft
from PIL import Image
cloud = lambda: Image.effect_noise((32, 32), 60).convert("RGB").resize((1024, 1024))
pairs = ((cloud(), f"cloud {number}") for number in range(int(sys.argv[1])))
clipft.train("model=tiny", "train.batch_size=20", "data.workers=1", f"run.dir={sys.argv[2]}", data=pairs)
"""


def main() -> int:
    checks = {"growth": growth, "epochs": epochs, "million": million, "objects": objects, "forms": forms}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="the checks to run; all by default")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure[0], int(options.measure[1]))))
        return 0
    if unknown := set(options.checks) - set(checks):
        parser.error(f"{unknown.pop()} is not one of {', '.join(checks)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CLIPFT_CACHE"] = f"{scratch}/cache"
        met = [checks[name](Path(scratch, name)) for name in options.checks or checks]
    return 0 if all(met) else 1


def growth(folder: Path) -> bool:
    small, large = (in_fresh_process(table(folder, count, (1024, 768)), epochs=1) for count in (500, 5000))
    for count, result in ((500, small), (5000, large)):
        print(f"{count:,} images: peak {result['peak'] / MB:.1f} MB, workers {result['workers'] / MB:.1f} MB")
    change = large["peak"] / small["peak"] - 1
    return verdict(f"growth {change:+.1%}, target at most 5%", change <= 0.05)


def epochs(folder: Path) -> bool:
    ends = in_fresh_process(table(folder, 200, (1024, 768)), epochs=30)["epoch_ends"]
    for epoch in (1, 2, 10, 20, 30):
        print(f"after epoch {epoch}: {ends[epoch - 1][0] / MB:.1f} MB, {ends[epoch - 1][1]} open files")
    (early_bytes, early_files), (late_bytes, late_files) = np.median(ends[1:6], 0), np.median(ends[-5:], 0)
    change = late_bytes / early_bytes - 1
    return verdict(
        f"from epochs 2-6 to 26-30: RAM {change:+.1%}, open files {late_files - early_files:+.0f}",
        change <= 0.02 and late_files <= early_files + WORKERS,  # a worker may be reading a picture
    )


def million(folder: Path) -> bool:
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


def objects(folder: Path) -> bool:
    """A whole run of the tiny model, on a generator of pictures that exist only in memory."""
    peaks = [
        harness.measure([sys.executable, "-c", FROM_A_GENERATOR, count, folder / str(count)]).host_peak
        for count in (100, 1000)
    ]
    print(f"A generator of 100 and of 1,000 pictures: peak {peaks[0] / MB:.1f} MB and {peaks[1] / MB:.1f} MB")
    return verdict(f"growth {peaks[1] / peaks[0] - 1:+.1%}, target at most 5%", peaks[1] <= 1.05 * peaks[0])


def forms(folder: Path) -> bool:
    """Workbooks, archives and URLs, at a usual size and at ten times that."""
    met = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Photographs) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        makers: dict[str, Any] = {
            "xlsx": (workbook, 10_000),
            "zip": (archive, 1000),
            "tar.gz": (archive, 1000),
        }
        makers["urls"] = functools.partial(addresses, server.server_port), 1000
        for form, (make, usual) in makers.items():
            small, large = (
                in_fresh_process(make(folder / form / "set", form, count)) for count in (usual, 10 * usual)
            )
            for result in (small, large):
                print(
                    f"{form}, {result['size']:,}: {result['start']:.1f} s, peak {result['peak'] / MB:.0f} MB"
                )
            slower, growth = large["start"] / small["start"], large["peak"] / small["peak"] - 1
            summary = f"{slower:.1f} times the time, RAM {growth:+.1%}; targets 12 times and 5%"
            met.append(verdict(summary, slower <= 12 and growth <= 0.05))
        server.shutdown()
    return all(met)


def workbook(folder: Path, form: str, count: int) -> Path:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for line in table(folder, count, (32, 32)).read_text().splitlines():
        sheet.append(line.split(","))
    book.save(path := folder / f"{count}.{form}")
    return path


def archive(folder: Path, form: str, count: int) -> Path:
    for number in range(count):
        (own := folder / f"classes{count}" / f"kind {number % 10}").mkdir(parents=True, exist_ok=True)
        (own / f"{number}.jpg").write_bytes(photograph(number, (64, 64)))
    kind = "zip" if form == "zip" else "gztar"
    return Path(shutil.make_archive(str(folder / f"archive{count}"), kind, folder, f"classes{count}"))


def addresses(port: int, folder: Path, form: str, count: int) -> Path:
    rows = (f"http://127.0.0.1:{port}/{count}/{row}.jpg,{caption(row)}\n" for row in range(count))
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / f"{form}{count}.csv").write_text("url,caption\n" + "".join(rows))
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
    coarse = np.random.default_rng(seed).integers(0, 256, (size[1] // 16, size[0] // 16, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=85)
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
    command = [sys.executable, __file__, "--measure", str(location), str(epochs)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def measure(location: str, epochs: int) -> dict[str, Any]:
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


if __name__ == "__main__":
    sys.exit(main())
