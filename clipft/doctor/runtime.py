"""Whether torch works here, and sees the GPUs that the driver does."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from clipft.doctor import probe
from clipft.doctor.finding import Finding
from clipft.doctor.packages import REINSTALL_TORCH

PROBE_SECONDS, DRIVER_SECONDS = 300, 30


def check_runtime() -> Iterator[Finding]:
    for check, outcome in _run_probe().items():
        if "error" in outcome:
            yield _failure(check, outcome["error"])
        elif check == "import torch":
            yield Finding(check, "ok", outcome["result"]["version"])
            yield gpu_finding(outcome["result"], _driver_report())
        else:
            yield Finding(check, "ok", outcome["result"])


def gpu_finding(torch: Mapping[str, Any], driver: str | None) -> Finding:
    """`driver` is what nvidia-smi prints; None where there is no such program."""
    if torch["gpus"]:
        return Finding("GPU", "ok", ", ".join(torch["gpus"]))
    if driver is None:
        return Finding("GPU", "ok", "no NVIDIA driver is installed")
    newest = re.search(r"CUDA(?: UMD)? Version: *(\d+)\.\d+", driver)
    if not newest:
        detail = f"nvidia-smi fails: {' '.join(driver.split())[:200]}"
        return Finding(
            "GPU", "warning", detail, "If this machine has a GPU, reboot, or reinstall its driver."
        )
    suited = (
        f"reinstall torch and torchvision in a build for CUDA {newest[1]}, as pytorch.org/get-started shows."
    )
    if not torch["cuda"]:
        detail = f"This machine has an NVIDIA GPU, but torch {torch['version']} is a CPU build."
        return Finding("GPU", "problem", detail, f"To use it, {suited}")
    if int(torch["cuda"].partition(".")[0]) > int(newest[1]):
        detail = f"torch is built for CUDA {torch['cuda']}, and the driver runs only CUDA {newest[1]}."
        return Finding("GPU", "problem", detail, f"Update the driver, or {suited}")
    fix = "Check CUDA_VISIBLE_DEVICES, and start a container with --gpus all."
    return Finding("GPU", "problem", "The driver sees a GPU, and torch sees none.", fix)


def _failure(check: str, error: str) -> Finding:
    if check.endswith("float16"):  # bfloat16 too
        return Finding(check, "warning", error, "Use another precision=… on this device.")
    fix = "pip install --force-reinstall open_clip_torch timm" if "open_clip" in check else REINSTALL_TORCH
    return Finding(check, "problem", error, fix)


def _run_probe() -> dict[str, dict[str, Any]]:
    """A broken torch can abort or hang its process, and not only raise."""
    try:
        # -P keeps this package's folder off the path, where its modules would shadow others.
        done = subprocess.run(
            [sys.executable, "-P", probe.__file__], capture_output=True, timeout=PROBE_SECONDS
        )
        printed, last_words = done.stdout, done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        ending = " ".join([f"The process died with code {done.returncode}.", *last_words])
    except subprocess.TimeoutExpired as late:
        printed, ending = late.stdout or b"", f"It did not finish in {PROBE_SECONDS} seconds."
    outcomes = {"import torch": {"error": ending}}
    for line in re.findall(f"{probe.MARK}(.*)", printed.decode(errors="replace")):
        outcome = json.loads(line)
        outcomes[outcome["check"]] = outcome if len(outcome) > 1 else {"error": ending}
    return outcomes


def _driver_report() -> str | None:
    try:
        done = subprocess.run(
            ["nvidia-smi"], capture_output=True, text=True, errors="replace", timeout=DRIVER_SECONDS
        )
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        return "it does not answer"
    return done.stdout + done.stderr
