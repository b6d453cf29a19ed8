"""What is installed, read from metadata alone: a broken package is never imported."""

import platform
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from clipft.doctor.finding import Finding
from clipft.util.files import read_json
from clipft.version import __version__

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


def check_packages(search_path: Sequence[str], prefix: Path) -> Iterator[Finding]:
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
    """Every copy of each package, the one that imports first."""
    found = defaultdict(list)
    folders = dict.fromkeys(str(Path(folder).resolve()) for folder in search_path)
    for distribution in metadata.distributions(path=list(folders)):
        if distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"):
            found[str(canonicalize_name(distribution.name or ""))].append(distribution)
    return dict(found)


def _unmet_requirements(installed: Installed) -> Iterator[Finding]:
    for name in ("clipft", "torchvision", "open-clip-torch"):
        for wanted in map(Requirement, installed[name][0].requires or () if name in installed else ()):
            copies = installed.get(canonicalize_name(wanted.name))
            if (
                copies
                and not wanted.marker
                and not wanted.specifier.contains(copies[0].version, prereleases=True)
            ):
                own, found = installed[name][0].version, copies[0].version
                detail = f"{name} {own} needs {wanted}, but {found} is installed."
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
