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
from clipft.util import nvidia

PROBE_SECONDS = 300


def check_runtime() -> Iterator[Finding]:
    for check, outcome in _run_probe().items():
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
