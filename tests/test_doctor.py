import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from clipft.doctor.machine import check_machine
from clipft.doctor.packages import check_packages
from clipft.doctor.runtime import gpu_finding
from support import cli


def install(folder, name, version, *requires, installer="pip"):
    info = Path(folder) / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {wanted}" for wanted in requires)]
    (info / "METADATA").write_text("\n".join(lines))
    (info / "INSTALLER").write_text(installer)


def faults(findings):
    found = [finding for finding in findings if finding.status != "ok"]
    assert all(finding.fix for finding in found)
    return "\n".join(finding.detail for finding in found)


def test_this_environment_runs_attention_in_every_dtype(capsys):
    code = cli("doctor", "--json")
    report = json.loads(capsys.readouterr().out)
    statuses = {finding["check"]: finding["status"] for finding in report["findings"]}
    assert code == (0 if report["ok"] else 1)
    assert {statuses[f"attention on cpu in {dtype}"] for dtype in ("float32", "bfloat16", "float16")} == {
        "ok"
    }
    assert statuses["import torchvision"] == statuses["import open_clip"] == "ok"


@pytest.mark.parametrize(
    ("code", "told"),
    [("raise ImportError('libcudnn.so.9 is missing')", "libcudnn"), ("import os; os._exit(134)", "code 134")],
)
def test_it_works_when_torch_does_not(code, told, tmp_path):
    Path("broken").mkdir()
    Path("broken/torch.py").write_text(code)
    path = os.pathsep.join([str(tmp_path / "broken"), *sys.path])
    done = subprocess.run(
        [sys.executable, "-m", "clipft", "doctor"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert told in done.stdout
    assert "Fix: Install the two together" in done.stdout
    assert "Traceback" not in done.stderr


def test_torch_and_torchvision_must_match():
    install("site", "torch", "2.12.0+cpu")
    install("site", "torchvision", "0.29.1+cu130", "torch (==2.14.1)", installer="conda")
    found = faults(check_packages(["site"], Path()))
    assert "torchvision 0.29.1+cu130 needs torch==2.14.1, but 2.12.0+cpu is installed" in found
    assert "built for different devices" in found
    assert "only one came from conda" in found
    assert "Not installed: open-clip-torch" in found


def test_a_second_copy_from_pip_or_conda_is_found():
    install("site", "torch", "2.14.1+cpu")
    install("site", "torchvision", "0.29.1+cpu", "torch==2.14.1")
    assert "torch " not in faults(check_packages(["site", "./site"], Path())).replace("clip-torch", "")
    install("user", "torch", "2.11.0")
    Path("conda-meta").mkdir()
    Path("conda-meta/pytorch-2.5.1-cuda_0.json").write_text('{"version": "2.5.1"}')
    found = faults(check_packages(["site", "user"], Path()))
    assert "torch is installed 2 times" in found
    assert "conda installed pytorch 2.5.1, and pip torch 2.14.1+cpu" in found


@pytest.mark.parametrize(
    ("cuda", "gpus", "driver", "told"),
    [
        (None, [], "Driver Version: 550.54  CUDA Version: 12.4", "CPU build"),
        ("13.0", [], "Driver Version: 550.54  CUDA Version: 12.4", "driver runs only CUDA 12"),
        ("12.8", [], "Driver Version: 550.54  CUDA Version: 12.4", "torch sees none"),
        ("12.8", [], "Failed to initialize NVML: Driver/library version mismatch", "version mismatch"),
        ("12.8", ["A10"], "Driver Version: 550.54  CUDA Version: 12.4", ""),
        (None, [], None, ""),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(cuda, gpus, driver, told):
    found = faults([gpu_finding({"version": "2.14.1", "cuda": cuda, "gpus": gpus}, driver)])
    assert told in found
    assert bool(told) == bool(found)


def test_little_ram_and_an_unwritable_cache_are_warned_of(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("CLIPFT_CACHE", "file/cache")
    monkeypatch.setattr("clipft.util.host.available_memory", lambda: 2**30)
    found = faults(check_machine())
    assert "1.00 GiB available" in found
    assert "cannot be written" in found
