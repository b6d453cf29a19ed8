"""What the benchmarks share: their command line, their data, the peer, and measurement from outside."""

import argparse
import contextlib
import csv
import functools
import inspect
import itertools
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
PEER_PACKAGES = (
    "open_clip_torch[training]==4.3.0",
    "webdataset==0.2.86",
    "datasets",
    "pytorch-metric-learning",
)
MIB, GIB = 2**20, 2**30
PLAN_HEADINGS = ("chunk size", "recomputed blocks", "offload")
SIGLIP = "google/siglip-base-patch16-224"
CALL = """
import json, os, runpy, sys
path, name, arguments, out = sys.argv[1:]
sys.path.insert(0, os.path.dirname(path))
with open(out, "w") as file:
    json.dump(runpy.run_path(path)[name](*json.loads(arguments)), file)
"""
Part = Callable[[argparse.Namespace, Path], bool | None]  # False where it misses a target

sys.path.append(str(ROOT / "tests"))  # for the simulated GPU, and the step that the tests build


@dataclass(frozen=True)
class Measured:
    output: str
    seconds: float
    host_peak: int  # resident bytes, summed over the process tree
    largest_process: int
    device_peak: int | None


@dataclass(frozen=True)
class Trained:
    cost: Measured
    summary: dict[str, Any]
    rates: list[float]  # samples a second, of each step

    @property
    def plan(self) -> str:
        """The cells under `PLAN_HEADINGS`."""
        plan = self.summary["plan"]
        recomputed = plan["recompute_image_blocks"] + plan["recompute_text_blocks"]
        return f"{plan['chunk_size']} | {recomputed} | {plan['offload']}"


def parser_for(description: str | None, *, devices: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, help="captioned photographs, as a table or a folder; else pictures are made up"
    )
    if devices:
        parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
        parser.add_argument("--siglip", default=SIGLIP, help="or a folder with its config")
    parser.add_argument("--peer-python", type=Path, help="else the peer is installed in .venv-peer")
    return parser


def run_parts(parser: argparse.ArgumentParser, parts: Mapping[str, Part], usual: Sequence[str] = ()) -> None:
    """Runs those that the command names, or else the usual ones or all, each in a scratch folder."""
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    options, missed = parser.parse_intermixed_args(), []
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{min(unknown)} is not one of {', '.join(parts)}")
    describe_machine()
    for name in options.parts or usual or parts:
        with scratch_folder() as scratch:
            missed += [name] * (parts[name](options, scratch) not in (None, True))
        print(flush=True)
    sys.exit(f"A target is missed in: {', '.join(missed)}." if missed else 0)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Beside the project, since /tmp may be RAM. It holds the cache too, so every run starts cold."""
    (ROOT / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=ROOT / "runs") as folder:
        os.environ["CLIPFT_CACHE"] = f"{folder}/cache"
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # nvidia-smi's order
        yield Path(folder)


def measure(command: Sequence[object], *, every: float = 0.02, watch_gpu: bool = False) -> Measured:
    """Samples the tree's resident sizes, and also takes the kernel's own high-water mark."""
    idle_gpu = gpu_bytes() if watch_gpu else 0
    with tempfile.TemporaryFile("w+") as log:
        started = time.monotonic()
        process = psutil.Popen([str(word) for word in command], stdout=log, stderr=log)
        peak = device_peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, _tree_bytes(process))
            device_peak = max(device_peak, gpu_bytes() - idle_gpu if watch_gpu else 0)
            time.sleep(every)
        seconds = time.monotonic() - started
        log.seek(0)
        output = log.read()
    if ended[1]:
        sys.exit(f"This failed: {' '.join(map(str, command))}\n{output[-3000:]}")
    largest = ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measured(output, seconds, max(peak, largest), largest, device_peak if watch_gpu else None)


def called(
    function: Callable[..., Any], *arguments: object, python: object = sys.executable
) -> tuple[Any, Measured]:
    """A script's function, in a new process. What it takes and gives travels as JSON."""
    with tempfile.NamedTemporaryFile("r") as out:
        call = inspect.getfile(function), function.__name__, json.dumps(arguments, default=str), out.name
        cost = measure([python, "-c", CALL, *call], every=0.25)
        return json.load(out), cost


def train(
    run: Path, *words: object, program: Sequence[object] = (), keep: bool = False, **watching: Any
) -> Trained:
    """`clipft train`, or another program that takes its words."""
    cost = measure([*(program or clipft()), "train", *words, f"run.dir={run}"], **{"every": 0.25} | watching)
    rates = [line["samples_per_second"] for line in read_lines(run / "metrics.jsonl") if "loss" in line]
    trained = Trained(cost, json.loads((run / "summary.json").read_text()), rates)
    if not keep:
        shutil.rmtree(run)
    return trained


def clipft(*words: object) -> list[object]:
    return [sys.executable, "-m", "clipft", *words]


def clipft_json(*words: object) -> Any:
    command = [str(word) for word in clipft(*words, "--json")]
    done = subprocess.run(command, capture_output=True, text=True)
    return json.loads(done.stdout or sys.exit(done.stderr))


def usable_samples(source: Path, **data: Any) -> Iterator[Any]:
    from clipft.config.schema import CacheConfig, DataConfig
    from clipft.data.datasets import open_dataset

    if not source.exists():
        sys.exit(f"{source} is missing. Name captioned photographs with --data.")
    dataset = open_dataset((str(source.absolute()),), DataConfig(**data), CacheConfig())
    return (sample for sample in map(dataset.sample, dataset.in_order()) if not sample.problem)


def smooth_noise(seed: int, size: tuple[int, int], grain: int) -> Image.Image:
    """About as hard to decode as a photograph whose details are `grain` pixels wide."""
    coarse = np.random.default_rng(seed).integers(0, 256, (size[1] // grain, size[0] // grain, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def made_up_pictures(folder: Path, side: int = 640) -> Path:
    """A table of smooth noise as JPEG files, with captions about as long as COCO's."""
    rng, lines = np.random.default_rng(0), ["image,caption"]
    words = "a the red small dog bus plate table street people sits on near with of two old".split()  # noqa: SIM905
    for number in range(256):
        smooth_noise(number, (side, side * 3 // 4), 8).save(folder / f"{number}.jpg", quality=90)
        lines.append(f"{number}.jpg,{' '.join(rng.choice(words, rng.integers(8, 16)))}")
    (folder / "made-up.csv").write_text("\n".join(lines))
    return folder / "made-up.csv"


def make_shards(source: Path | None, samples: int, folder: Path) -> Path:
    measure(clipft("pack", f"src={make_table(source, samples, folder)}", f"out={folder}/shards"))
    shutil.rmtree(folder / "pairs")
    return folder / "shards"


def make_table(source: Path | None, samples: int, folder: Path) -> Path:
    """One sample for each caption of each picture, repeated if there are too few."""
    source = source or made_up_pictures(folder)
    every = ((sample.picture, caption) for sample in usable_samples(source) for caption in sample.captions)
    pairs = list(itertools.islice(every, samples))
    (folder / "pairs").mkdir()
    with (folder / "pairs.csv").open("w", newline="", encoding="utf-8") as table:
        rows = csv.writer(table)
        rows.writerow(["image", "caption"])
        for number in range(samples):
            turn, place = divmod(number, len(pairs))
            picture, caption = pairs[place]
            (folder / f"pairs/{number}.jpg").write_bytes(picture.read())
            # clipft encodes equal captions once, which must not count in its favour here.
            rows.writerow([f"{folder}/pairs/{number}.jpg", f"{caption} {turn}" if turn else caption])
    return folder / "pairs.csv"


@functools.cache
def peer_python(given: Path | None) -> Path | None:
    """The peer needs an older webdataset. Its environment sees ours behind it, so both use one torch."""
    folder = ROOT / ".venv-peer"
    if not given and not (folder / "ready").exists():
        venv.create(folder)
        (next(folder.glob("lib/*/site-packages")) / "ours.pth").write_text(sysconfig.get_path("purelib"))
        quick = ("--retries", "0", "--timeout", "10")  # there may be no network
        install = [
            sys.executable,
            "-m",
            "pip",
            "--python",
            folder / "bin/python",
            "install",
            "-q",
            "--no-warn-conflicts",
            *quick,
            *PEER_PACKAGES,
        ]
        if subprocess.run(install).returncode:
            print("open_clip's trainer cannot be installed, and is left out. See --peer-python.", flush=True)
            return None
        (folder / "ready").touch()
    return given or folder / "bin/python"


def peer(
    python: Path, shards: Path, device: str, batch: int, accumulate: int, steps: int, *more: object
) -> list[object]:
    """open_clip's trainer on ViT-B-32 from random weights."""
    return [
        *(python, "-m", "open_clip_train.main", "--model", "ViT-B-32", "--device", device, "--epochs", 1),
        *("--dataset-type", "webdataset", "--train-data", "::".join(map(str, sorted(shards.glob("*.tar"))))),
        *("--dataset-resampled", "--train-num-samples", batch * steps, "--lr", 1e-5, "--warmup", 1),
        *("--batch-size", batch // accumulate, "--accum-freq", accumulate, "--grad-clip-norm", 1),
        *("--logs", tempfile.mkdtemp(dir=shards.parent), "--save-frequency", 0, "--log-every-n-steps", 1),
        *("--precision", "fp32" if device == "cpu" else "amp", *more),
    ]


def peer_rates(output: str) -> list[float]:
    return [float(rate) for rate in re.findall(r"Batch \(t\): [\d.]+, ([\d.e+]+)/s", output)]


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


def gib(size: float) -> str:
    return f"{size / GIB:.2f}"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def describe_machine() -> None:
    from importlib.metadata import version

    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    named, flags = re.search(r"model name\s*: (.*)", text), set(text.split())
    sets = " ".join(sorted(flags & {"avx2", "avx512f", "avx512_bf16", "avx512_vnni", "avx_vnni", "amx_tile"}))
    ram = gib(psutil.virtual_memory().total)
    print(
        f"{named[1] if named else platform.processor()} ({sets}), {os.cpu_count()} cores, {ram} GiB, "
        f"torch {version('torch')}\n"
    )


def _tree_bytes(root: psutil.Process) -> int:
    sizes = set()
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            memory = process.memory_info()
            # A child that has not yet left vfork reports its parent's very figures.
            if process is root or memory.vms != process.parent().memory_info().vms:
                sizes.add((process.pid, memory.rss))
    return sum(rss for _, rss in sizes)


def gpu_bytes(field: str = "used") -> int:
    """Of the card that torch calls cuda:0."""
    card = (os.environ.get("CUDA_VISIBLE_DEVICES") or "0").split(",")[0]
    query = ["nvidia-smi", f"--id={card}", f"--query-gpu=memory.{field}", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    if not answer.isdigit():
        sys.exit(f"nvidia-smi gives no memory figure for GPU {card}: {answer}")
    return int(answer) * MIB
