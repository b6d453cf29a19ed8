"""Explain why torch cannot use an NVIDIA GPU, and give the command that fixes it. Imports no torch."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

_DRIVER_SECONDS = 30
# torch's builds, newest first: the CUDA version that each needs, and its range of compute capabilities.
_BUILDS = {"cu130": (13, (7, 5), (12, 9)), "cu126": (12, (5, 0), (9, 0))}


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int] | None  # an old driver does not report it


class Problem(NamedTuple):
    detail: str
    fix: str


def unseen_gpu(torch_version: str, torch_cuda: str | None) -> Problem | None:
    """Why torch sees no GPU. Returns None if the driver lists none either."""
    if not (listed := re.search(r"^GPU \d+: (.*?) \(UUID", ask_driver("-L") or "", re.MULTILINE)):
        return None
    found = re.match(r"(\d+)\.(\d)", ask_driver("--query-gpu=compute_cap", "--format=csv,noheader") or "")
    gpu, driver = Gpu(listed[1], (int(found[1]), int(found[2])) if found else None), _driver_cuda()
    start = f"This machine has a {gpu.name}, but torch {torch_version}"
    if not torch_cuda:
        return Problem(f"{start} is a CPU build.", _install_advice(gpu, driver))
    if driver and int(torch_cuda.partition(".")[0]) > driver:
        detail = f"{start} is built for CUDA {torch_cuda}, and the driver runs only CUDA {driver}."
        return Problem(detail, _install_advice(gpu, driver))
    return Problem(
        f"{start} sees none.", "Check CUDA_VISIBLE_DEVICES, and start a container with --gpus all."
    )


def unsupported_gpu(torch_version: str, architectures: Sequence[str], gpu: Gpu) -> Problem | None:
    """Check that torch has kernels for the GPU. `architectures` is `torch.cuda.get_arch_list()`.

    An `sm_` binary runs on later GPUs of the same major version, and `compute_` PTX runs on any later GPU.
    """
    built = [
        (found[1], divmod(int(found[2]), 10))
        for name in architectures
        if (found := re.match(r"(sm|compute)_(\d+)", name))
    ]
    own = gpu.capability
    if not built or not own:  # a ROCm build names its architectures in another way
        return None
    if any(needed <= own and (kind == "compute" or needed[0] == own[0]) for kind, needed in built):
        return None
    detail = (
        f"torch {torch_version} has no kernels for the {gpu.name} (compute capability {own[0]}.{own[1]})."
    )
    return Problem(detail, _install_advice(gpu, _driver_cuda()))


def ask_driver(*arguments: str) -> str | None:
    """What nvidia-smi prints, or None where there is no such program."""
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_DRIVER_SECONDS,
        )
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        return "it does not answer"
    return done.stdout + done.stderr


def _driver_cuda() -> int | None:
    found = re.search(r"CUDA(?: UMD)? Version: *(\d+)", ask_driver() or "")
    return int(found[1]) if found else None


def _install_advice(gpu: Gpu, driver: int | None) -> str:
    suited = {
        build: cuda
        for build, (cuda, oldest, newest) in _BUILDS.items()
        if not gpu.capability or oldest <= gpu.capability <= newest
    }
    if not suited:
        return "No current build of torch supports this GPU."
    build = next((build for build, cuda in suited.items() if cuda <= (driver or cuda)), None)
    if not build:
        return f"Update the NVIDIA driver to one that runs CUDA {min(suited.values())}, and try again."
    python = shlex.quote(sys.executable)
    return (
        f"Install a build that runs on it:\n  {python} -m pip install --upgrade uv && "
        f"{python} -m uv pip install --reinstall-package torch --reinstall-package torchvision "
        f"--torch-backend={build} torch torchvision"
    )
