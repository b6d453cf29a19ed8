"""The checks of `clipft doctor`: the installed packages, the machine's resources, and torch itself."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import psutil
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from clipft.doctor import torch_checks
from clipft.util import host, nvidia
from clipft.util.files import read_json
from clipft.util.units import GIB, MIB, format_bytes
from clipft.version import __version__

LITTLE_RAM, LITTLE_SHARED_MEMORY, LITTLE_DISK = 4 * GIB, 512 * MIB, 10 * GIB
TIMEOUT_SECONDS = 300
_CORE = (
    "torch",
    "torchvision",
    "open-clip-torch",
    "timm",
    "numpy",
    "pillow",
    "hydra-core",
    "webdataset",
    "safetensors",
)
_OPTIONAL = ("transformers", "sentence-transformers", "peft", "onnxruntime", "bitsandbytes")
_CONDA_NAMES = {"torch": "pytorch"}
REINSTALL_TORCH = (
    "Install the two together, with one tool: pip uninstall torch torchvision (until none is left), "
    "then pip install torch torchvision. A fresh virtual environment is surest."
)

Installed = dict[str, list[metadata.Distribution]]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    fix: str | None = None


def check_packages(search_path: Sequence[str], prefix: Path) -> Iterator[Finding]:
    """Reads only metadata, so that a broken package is never imported."""
    installed = _installed(search_path)
    versions = [f"{name} {installed[name][0].version}" for name in (*_CORE, *_OPTIONAL) if name in installed]
    python = f"Python {platform.python_version()} ({sys.executable})"
    yield Finding("versions", "ok", ", ".join([f"clipft {__version__}", python, *versions]))
    if missing := [name for name in _CORE if name not in installed]:
        yield Finding(
            "packages", "problem", f"Not installed: {', '.join(missing)}.", f"pip install {' '.join(missing)}"
        )
    yield from _unmet_requirements(installed)
    yield from _mixed_builds(installed)
    yield from _duplicates(installed, prefix)


def _installed(search_path: Sequence[str]) -> Installed:
    """Every installed copy of each package. The one that Python would import comes first."""
    found = defaultdict(list)
    folders = dict.fromkeys(str(Path(folder).resolve()) for folder in search_path)
    for distribution in metadata.distributions(path=list(folders)):
        if distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"):
            found[str(canonicalize_name(distribution.name or ""))].append(distribution)
    return dict(found)


def _unmet_requirements(installed: Installed) -> Iterator[Finding]:
    for name in ("clipft", "torchvision", "open-clip-torch"):
        if name not in installed:
            continue
        package = installed[name][0]
        for wanted in map(Requirement, package.requires or ()):
            copies = installed.get(canonicalize_name(wanted.name))
            if not copies or wanted.marker or wanted.specifier.contains(copies[0].version, prereleases=True):
                continue
            detail = f"{name} {package.version} needs {wanted}, but {copies[0].version} is installed."
            fix = REINSTALL_TORCH if wanted.name.startswith("torch") else f'pip install "{wanted}"'
            yield Finding("packages", "problem", detail, fix)


def _mixed_builds(installed: Installed) -> Iterator[Finding]:
    pair = [installed[name][0] for name in ("torch", "torchvision") if name in installed]
    builds = {found[1] for copy in pair if (found := re.search(r"\+(cpu|cu\d+|rocm[\d.]+)", copy.version))}
    described = " and ".join(f"{copy.name} {copy.version}" for copy in pair)
    if len(builds) > 1:
        yield Finding("packages", "problem", f"{described} are built for different devices.", REINSTALL_TORCH)
    if len({(copy.read_text("INSTALLER") or "").strip() == "conda" for copy in pair}) > 1:
        yield Finding("packages", "warning", f"Of {described}, only one came from conda.", REINSTALL_TORCH)


def _duplicates(installed: Installed, prefix: Path) -> Iterator[Finding]:
    for name in (name for name in (*_CORE, *_OPTIONAL) if name in installed):
        copies, conda_name = installed[name], _CONDA_NAMES.get(name, name)
        if len(copies) > 1:
            places = "; ".join(f"{copy.version} in {copy.locate_file('')}" for copy in copies)
            fix = f"pip uninstall {name} (until none is left), then install it once."
            yield Finding("duplicates", "warning", f"{name} is installed {len(copies)} times: {places}.", fix)
        for record in map(read_json, prefix.glob(f"conda-meta/{conda_name}-[0-9]*.json")):
            if record.get("version") != copies[0].version.partition("+")[0]:
                detail = f"conda installed {conda_name} {record.get('version')}, "
                detail += f"and pip {name} {copies[0].version}."
                fix = f"conda remove --force {conda_name}, then pip install --force-reinstall {name}"
                yield Finding("duplicates", "problem", detail, fix)


def check_machine() -> Iterator[Finding]:
    free, total = host.available_memory(), psutil.virtual_memory().total
    detail = (
        f"{format_bytes(free)} available of the machine's {format_bytes(total)}, {host.usable_cores()} cores"
    )
    fix = "Raise the container's or the job's limit, or train with memory=low or tune=lora."
    yield _warn_unless("RAM", free >= LITTLE_RAM, detail, fix)
    if os.path.isdir("/dev/shm"):
        free = shutil.disk_usage("/dev/shm").free
        fix = "Training on several GPUs needs more: start the container with --shm-size=2g."
        yield _warn_unless("/dev/shm", free >= LITTLE_SHARED_MEMORY, f"{format_bytes(free)} free", fix)
    yield _disk("disk for runs", Path.cwd(), "run.dir=…")
    yield _disk("disk for the cache", host.cache_root(None).absolute(), "cache.dir=…")


def _disk(check: str, folder: Path, override: str) -> Finding:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding(
            check, "warning", f"{folder} cannot be written", f"Name another folder with {override}."
        )
    free = shutil.disk_usage(existing).free
    fix = f"Free some space, or name a folder on another disk with {override}."
    return _warn_unless(check, free >= LITTLE_DISK, f"{format_bytes(free)} free in {folder}", fix)


def _warn_unless(check: str, is_enough: bool, detail: str, fix: str) -> Finding:
    return Finding(check, "ok", detail) if is_enough else Finding(check, "warning", detail, fix)


def check_runtime() -> Iterator[Finding]:
    for check, outcome in _run_torch_checks().items():
        if "error" in outcome:
            yield _failure(check, outcome["error"])
        elif check == "import torch":
            yield Finding(check, "ok", outcome["result"]["version"])
            yield gpu_finding(outcome["result"])
        else:
            yield Finding(check, "ok", outcome["result"])


def gpu_finding(torch: Mapping[str, Any]) -> Finding:
    gpus = [nvidia.Gpu(name, tuple(capability)) for name, capability in torch["gpus"]]
    problems = [nvidia.unsupported_gpu(torch["version"], torch["architectures"], gpu) for gpu in gpus]
    if problem := next(filter(None, problems or [nvidia.unseen_gpu(torch["version"], torch["cuda"])]), None):
        return Finding("GPU", "problem", *problem)
    if gpus:
        return Finding("GPU", "ok", ", ".join(gpu.name for gpu in gpus))
    if (driver := nvidia.ask_driver("-L")) is None:
        return Finding("GPU", "ok", "no NVIDIA driver is installed")
    detail = f"nvidia-smi fails: {' '.join(driver.split())[:200]}"
    return Finding("GPU", "warning", detail, "If this machine has a GPU, reboot, or reinstall its driver.")


def _failure(check: str, error: str) -> Finding:
    if check.endswith("float16"):  # bfloat16 too
        return Finding(check, "warning", error, "Use another precision=… on this device.")
    fix = "pip install --force-reinstall open_clip_torch timm" if "open_clip" in check else REINSTALL_TORCH
    return Finding(check, "problem", error, fix)


def _run_torch_checks() -> dict[str, dict[str, Any]]:
    """Runs them in a child process, because a broken torch can abort or hang instead of raising."""
    try:
        # -P keeps this package's folder off the path, where its modules would shadow others.
        done = subprocess.run(
            [sys.executable, "-P", torch_checks.__file__], capture_output=True, timeout=TIMEOUT_SECONDS
        )
        printed, last_line = done.stdout, done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        ending = " ".join([f"The process died with code {done.returncode}.", *last_line])
    except subprocess.TimeoutExpired as late:
        printed, ending = late.stdout or b"", f"It did not finish in {TIMEOUT_SECONDS} seconds."
    outcomes = {"import torch": {"error": ending}}
    for line in re.findall(f"{torch_checks.MARK}(.*)", printed.decode(errors="replace")):
        outcome = json.loads(line)
        outcomes[outcome["check"]] = outcome if len(outcome) > 1 else {"error": ending}
    return outcomes
