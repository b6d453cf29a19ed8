"""What the benchmarks share: their data, the two trainers' command lines, and measurement from outside."""

import argparse
import compileall
import contextlib
import csv
import functools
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
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
PEER_PACKAGES = ("open_clip_torch[training]==4.3.0", "webdataset==0.2.86", "datasets")
RELEASE = "1d8ab78"  # that start-up is compared with
MIB, GIB = 2**20, 2**30
PLAN_HEADINGS = ("chunk size", "recomputed blocks", "offload")


@dataclass(frozen=True)
class Measured:
    output: str
    seconds: float
    host_peak: int  # resident bytes, summed over the process tree
    largest_process: int
    device_peak: int | None


def parser_for(description: str | None, *, devices: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, help="captioned photographs, as a table or a folder; else pictures are made up"
    )
    if devices:
        parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
        parser.add_argument(
            "--siglip", default="google/siglip-base-patch16-224", help="or a folder with its config"
        )
    parser.add_argument("--peer-python", type=Path, help="else the peer is installed in .venv-peer")
    return parser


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


def clipft(*words: object) -> list[object]:
    return [sys.executable, "-m", "clipft", *words]


def python_of(commit: str, folder: Path) -> list[object]:
    """A command for Python that imports clipft as it was at that commit, from `folder/COMMIT`."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    (tree := folder / commit).mkdir()
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    compileall.compile_dir(tree / "clipft", quiet=1)
    return ["env", f"PYTHONPATH={tree}:{tree}/scripts", sys.executable, "-P"]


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


def made_up_pictures(folder: Path, side: int = 640) -> Path:
    """A table of smooth noise as JPEG files, with captions about as long as COCO's."""
    import numpy as np
    from PIL import Image

    rng, lines = np.random.default_rng(0), ["image,caption"]
    words = "a the red small dog bus plate table street people sits on near with of two old".split()  # noqa: SIM905
    for number in range(256):
        coarse = Image.fromarray(rng.integers(256, size=(side // 10, side // 8, 3), dtype=np.uint8))
        coarse.resize((side, side * 3 // 4), Image.Resampling.BICUBIC).save(
            folder / f"{number}.jpg", quality=90
        )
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


def fast_precisions() -> list[str]:
    import torch

    from clipft.models.precision import fast_dtypes

    return fast_dtypes(torch.device("cpu"))


def matrix_rate(precision: str) -> float:
    """The machine's limit: the FLOP a second of a large product, at its best, by the faster library."""
    import torch

    from clipft.models.cpu_kernels import product
    from clipft.models.precision import Precision

    side = 2048
    matrix, best = torch.randn(side, side, dtype=Precision(precision).dtype), 0.0
    for linear in (torch.nn.functional.linear, product) * 10:
        started = time.perf_counter()
        linear(matrix, matrix, None)[0, 0].item()
        best = max(best, 2 * side**3 / (time.perf_counter() - started))
    return best


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def plan_of(run: Path) -> str:
    plan = json.loads((run / "summary.json").read_text())["plan"]
    recomputed = plan["recompute_image_blocks"] + plan["recompute_text_blocks"]
    return f"{plan['chunk_size']} | {recomputed} | {plan['offload']}"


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
