"""Time every command and every Python call, with an empty cache and again, and a query of a large index.

    python scripts/bench_calls.py
    python scripts/bench_calls.py calls --model siglip-b-16 --sizes 100 --only embed Model.search

Each call is forked from a process that has imported the libraries, whose time is given once. A cell has the
CPU seconds of the call and its workers, then the pictures that it encoded and the towers that it loaded.
"""

import argparse
import contextlib
import csv
import multiprocessing
import os
import resource
import shlex
import shutil
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import clipft
from harness import MIB, row, run_parts, smooth_noise

DATA = "data=table data.train=shop.csv data.caption_key=title"
TRAIN = f"model={{model}} {DATA} tune=head train.steps=2 train.batch_size=8"
FIT = f"model={{model}} {DATA} fit.max_time={{fit_time}}"
SCORED = "ckpt=run data.val=shop.csv data.caption_key=title"
COMMANDS = {
    "embed": "embed ckpt=run images=shop.csv out=out.parquet",
    "search a folder": "search ckpt=run images=photos query=boat",
    "search a table": "search ckpt=run images=shop.csv query=boat distinct=sku",
    "search a file": "search ckpt=run images=shop.parquet query=boat distinct=sku",
    "classify": "classify ckpt=run images=photos classes=[boat,dog] out=out.csv",
    "caption": "caption model={coca} images=photos/0",
    "eval": f"eval {SCORED}",
    "audit": f"audit ckpt=run {DATA} out=out",
    "inspect": f"inspect model={{model}} {DATA}",
    "pack": "pack src=shop.csv data.caption_key=title out=out",
    "plan": f"plan {TRAIN}",
    "train": f"train {TRAIN} run.dir=out",
    "fit": f"fit {FIT} run.dir=out",
    "resume": "resume ckpt=out.run train.steps=3",
    "export": "export ckpt=run out=out",
    "compare": "compare run run",
    "doctor": "doctor",
}
# Each is a command's own code behind another name, so only the smallest size is timed.
FUNCTIONS = {
    "load": "run",
    "load_config": TRAIN,
    "evaluate": SCORED,
    **{name: COMMANDS[name].partition(" ")[2] for name in ("audit", "train", "fit", "resume", "export")},
}
METHODS: dict[str, Callable[[Any], object]] = {
    "index": lambda model: model.index("shop.csv"),
    "search": lambda model: model.search("photos", "boat"),
    "classify": lambda model: model.classify("photos", ["boat", "dog"]),
    "encode_images": lambda model: model.encode_images("photos"),
    "encode_texts": lambda model: model.encode_texts(Path("shop.csv").read_text().splitlines()),
}
WITHOUT_DATA = ("caption", "resume", "export", "compare", "doctor")
ROWS, WIDTH, TARGET_MS = 100_000, 768, 20


def write_shop(name: str, size: int) -> None:
    """Small pictures, four for each product, so that what shows is not the decoder."""
    with open(name, "w", newline="") as file:
        (table := csv.writer(file)).writerow(["image", "sku", "title"])
        for number in range(size):
            (path := Path(f"photos/{number // 4}/{number}.jpg")).parent.mkdir(parents=True, exist_ok=True)
            smooth_noise(number, (64, 64), 16).save(path)
            table.writerow([path, f"{number // 4:05}", f"the product number {number // 4}"])


def command(line: str) -> None:
    from clipft.cli import main

    if main(shlex.split(line)):
        sys.exit(f"This failed: clipft {line}")


def train_briefly(model: str) -> None:
    write_shop("few.csv", 16)
    command(f"train {TRAIN.format(model=model)} data.train=few.csv run.dir=run")


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def forked(work: Callable[[], Any]) -> Any:
    def send() -> None:
        with open("log", "w") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            results.put(work())

    context = multiprocessing.get_context("fork")
    results, process = context.SimpleQueue(), context.Process(target=send)
    process.start()
    process.join()
    return sys.exit(Path("log").read_text()[-3000:]) if results.empty() else results.get()


def counted(call: Callable[..., object], takes_model: bool) -> str:
    """It patches the encoder for good, so it runs in a fork."""
    from clipft.models.encoder import Encoder
    from clipft.models.towers import Pixels
    from clipft.models.weights import DeferredWeights

    def count(kind: Any, name: str, what: str, amount: Callable[..., int]) -> None:
        def counting(*arguments: Any, **keywords: Any) -> Any:
            counts[what] += amount(*arguments)
            return original(*arguments, **keywords)

        original = getattr(kind, name)
        setattr(kind, name, counting)

    given, counts = [clipft.load("run")] if takes_model else [], Counter[str]()
    count(Pixels, "__call__", "pictures", lambda _, images, device: len(images) * (device.type != "meta"))
    count(Encoder, "load", "towers", lambda self, *_: sum(not each.deferred for each in self.towers.values()))
    count(DeferredWeights, "_load", "towers", lambda _: 1)
    started = cpu_seconds()
    call(*given)
    return f"{cpu_seconds() - started:.1f} ({counts['pictures']:,}, {counts['towers']})"


def cases(options: argparse.Namespace, is_smallest: bool) -> dict[str, Callable[..., object]]:
    def filled(line: str) -> str:
        return line.format(model=options.model, coca=options.coca, fit_time=options.fit_time)

    found: dict[str, Callable[..., object]] = {}
    for name, line in COMMANDS.items():
        if (is_smallest or name not in WITHOUT_DATA) and (options.coca or name != "caption"):
            found[name] = lambda line=line: command(filled(line))
    found |= {f"Model.{name}": call for name, call in METHODS.items()}
    for name, line in FUNCTIONS.items() if is_smallest else ():
        found[f"clipft.{name}"] = lambda name=name, line=line: getattr(clipft, name)(*filled(line).split())
    return {name: call for name, call in found.items() if not options.only or name in options.only}


def cold_and_warm(name: str, call: Callable[..., object]) -> list[str]:
    cells = []
    shutil.rmtree(os.environ["CLIPFT_CACHE"], ignore_errors=True)
    for _ in range(2):
        if "resume" in name:
            shutil.copytree("run", "out.run")
        cells.append(forked(lambda: counted(call, name.startswith("Model."))))
        if name == "embed":
            Path("out.parquet").replace("shop.parquet")
        for path in Path().glob("out*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return cells


def calls(options: argparse.Namespace, scratch: Path) -> None:
    started = cpu_seconds()
    import open_clip  # noqa: F401
    import webdataset  # noqa: F401

    import clipft.run.loaded  # noqa: F401

    print(f"The imports take {cpu_seconds() - started:.1f} s. The load is {os.getloadavg()[0]:.1f}.")
    row("Call", "Pictures", "Cold", "Warm")
    for size in sorted(options.sizes):
        (scratch / str(size)).mkdir()
        with contextlib.chdir(scratch / str(size)):
            forked(lambda: train_briefly(options.model))
            write_shop("shop.csv", size)
            for name, call in cases(options, size == min(options.sizes)).items():
                row(name, f"{size:,}", *cold_and_warm(name, call))


def query(_: argparse.Namespace, scratch: Path) -> bool:
    """Random embeddings in a real file. The query is an embedding, so its encoding is left out."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write() -> None:
        train_briefly("tiny")
        write_shop("shop.csv", 4)
        command(COMMANDS["embed"])
        vectors = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        rows = pq.read_table("out.parquet").take(np.zeros(ROWS, int))
        rows = rows.set_column(1, "embedding", pa.FixedSizeListArray.from_arrays(vectors.ravel(), WIDTH))
        rows = rows.set_column(2, "sku", pa.array(f"{number // 4:05}" for number in range(ROWS)))
        pq.write_table(rows, "shop.parquet", row_group_size=5000, use_dictionary=False)

    def measure() -> list[Any]:
        model, process = clipft.load("run"), psutil.Process()
        model.index("out.parquet")
        before, started = process.memory_info().rss, time.perf_counter()
        index = model.index("shop.parquet")
        opened, found = time.perf_counter() - started, []
        for distinct in (None, "sku"):
            times = []
            for embedding in np.random.default_rng(1).standard_normal((100, WIDTH), np.float32):
                started = time.perf_counter()
                index.search(embedding, 10, distinct)
                times.append(1000 * (time.perf_counter() - started))
            found.append((distinct, statistics.median(times), times[0]))
        return [opened, process.memory_info().rss - before, found]

    with contextlib.chdir(scratch):
        forked(write)
        opened, grown, found = forked(measure)
    print(f"{ROWS:,} embeddings are {4 * ROWS * WIDTH // MIB} MiB. The load is {os.getloadavg()[0]:.1f}.")
    print(f"Their index opens in {opened:.1f} s, and takes {grown // MIB} MiB.")
    for distinct, median, first in found:
        print(
            f"With distinct={distinct}, the median query takes {median:.1f} ms, and the first {first:.1f} ms."
        )
    return all(median < TARGET_MS for _, median, _ in found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--coca", help="a model for `caption`, which is otherwise left out")
    parser.add_argument("--fit-time", default="1m")
    parser.add_argument("--sizes", nargs="+", type=int, default=[100, 10_000])
    parser.add_argument("--only", nargs="+", metavar="CALL", help="`search a file` needs `embed`")
    run_parts(parser, {"calls": calls, "query": query})
