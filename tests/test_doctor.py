import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from clipft.doctor.checks import check_machine, check_packages, gpu_finding
from clipft.models.source import ModelSource
from clipft.util.devices import choose_device
from support import cli

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
P100, V100, T4 = ("Tesla P100", (6, 0)), ("Tesla V100", (7, 0)), ("Tesla T4", (7, 5))
TRAIN = ("train", "model=tiny", "data=demo", "data.workers=0", "train.batch_size=4", "train.steps=1")


def driver(gpu, cuda):
    """The body of a stand-in nvidia-smi."""
    name, (major, minor) = gpu
    return f"""case "$1" in
    -L) echo "GPU 0: {name} (UUID: GPU-1234)" ;;
    --query-gpu=compute_cap) echo {major}.{minor} ;;
    *) echo "| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: {cuda} |" ;;
esac"""


@pytest.fixture
def nvidia_smi(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def write(body):
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{body}\n")
        (folder / "nvidia-smi").chmod(0o755)

    return write


@pytest.fixture
def torch_build(monkeypatch):
    def pretend(cuda, sees=None):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(sees))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(sees)))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CU130)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: sees[0])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: sees[1])

    return pretend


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
    ("cuda", "gpus", "script", "told"),
    [
        (None, [], driver(T4, "12.4"), "CPU build"),
        ("13.0", [], driver(T4, "12.4"), "driver runs only CUDA 12"),
        ("12.8", [], driver(T4, "12.4"), "sees none"),
        ("12.8", [], "echo Failed to initialize NVML: Driver/library version mismatch", "version mismatch"),
        ("13.0", [T4, V100], driver(T4, "13.0"), "no kernels for the Tesla V100"),
        ("12.8", [T4], driver(T4, "12.4"), ""),
        (None, [], None, ""),
    ],
    ids=["cpu-build", "old-driver", "hidden", "broken-driver", "old-gpu", "works", "no-driver"],
)
def test_a_gpu_that_torch_cannot_use_is_explained(cuda, gpus, script, told, nvidia_smi):
    if script:
        nvidia_smi(script)
    found = faults([gpu_finding({"version": "2.14.1", "cuda": cuda, "gpus": gpus, "architectures": CU130})])
    assert told in found
    assert bool(told) == bool(found)


@pytest.mark.parametrize(
    ("gpu", "driver_cuda", "torch_cuda", "is_seen", "told", "build"),
    [
        (T4, "13.0", None, False, "is a CPU build", "cu130"),
        (P100, "13.0", None, False, "is a CPU build", "cu126"),
        (T4, "12.4", "13.0", False, "the driver runs only CUDA 12", "cu126"),
        (P100, "13.0", "13.0", True, "no kernels for the Tesla P100 (compute capability 6.0)", "cu126"),
        (V100, "13.0", "13.0", True, "no kernels for the Tesla V100 (compute capability 7.0)", "cu126"),
    ],
)
def test_train_stops_before_loading_with_the_line_that_installs_a_suitable_torch(
    gpu, driver_cuda, torch_cuda, is_seen, told, build, nvidia_smi, torch_build, monkeypatch, capsys
):
    nvidia_smi(driver(gpu, driver_cuda))
    torch_build(torch_cuda, sees=gpu if is_seen else None)
    for loads in ("skeleton", "base_weights"):
        monkeypatch.setattr(ModelSource, loads, lambda _: pytest.fail("The model was loaded."))
    assert cli(*TRAIN) == 2
    error = capsys.readouterr().err
    assert told in error
    assert "device=cpu" in error
    assert not os.listdir()
    (line,) = [line for line in error.splitlines() if "pip install" in line]
    reinstall = "--reinstall-package torch --reinstall-package torchvision"
    assert [shlex.split(command) for command in line.split("&&")] == [
        [sys.executable, *arguments.split()]
        for arguments in (
            "-m pip install --upgrade uv",
            f"-m uv pip install {reinstall} --torch-backend={build} torch torchvision",
        )
    ]


def test_a_driver_that_is_too_old_for_every_build_must_be_updated(nvidia_smi, torch_build, capsys):
    nvidia_smi(driver(T4, "11.4"))
    torch_build("13.0")
    assert cli(*TRAIN) == 2
    assert "Update the NVIDIA driver to one that runs CUDA 12" in capsys.readouterr().err


@pytest.mark.parametrize("is_hidden", [False, True], ids=["device=cpu", "CUDA_VISIBLE_DEVICES="])
def test_train_goes_on_when_the_gpu_is_left_out_on_purpose(is_hidden, nvidia_smi, torch_build, monkeypatch):
    nvidia_smi(driver(T4, "13.0"))
    torch_build(None)
    if is_hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cli(*TRAIN, "precision=fp32", "device=auto" if is_hidden else "device=cpu") == 0


def test_a_t4_passes_under_a_current_build(nvidia_smi, torch_build):
    nvidia_smi(driver(T4, "13.0"))
    torch_build("13.0", sees=T4)
    assert choose_device("auto") == torch.device("cuda:0")


def test_little_ram_and_an_unwritable_cache_are_warned_of(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("CLIPFT_CACHE", "file/cache")
    monkeypatch.setattr("clipft.util.host.available_memory", lambda: 2**30)
    found = faults(check_machine())
    assert "1.00 GiB available" in found
    assert "cannot be written" in found
