"""RAM, shared memory and disk, as a container's limits leave them."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from clipft.doctor.finding import Finding
from clipft.util import host
from clipft.util.units import GIB, MIB, format_bytes

LITTLE_RAM, LITTLE_SHARED_MEMORY, LITTLE_DISK = 4 * GIB, 512 * MIB, 10 * GIB


def check_machine() -> Iterator[Finding]:
    free, total = host.available_memory(), psutil.virtual_memory().total
    detail = (
        f"{format_bytes(free)} available of the machine's {format_bytes(total)}, {host.usable_cores()} cores"
    )
    fix = "Raise the container's or the job's limit, or train with memory=low or tune=lora."
    yield _enough("RAM", free >= LITTLE_RAM, detail, fix)
    if os.path.isdir("/dev/shm"):
        free = shutil.disk_usage("/dev/shm").free
        fix = "Training on several GPUs needs more: start the container with --shm-size=2g."
        yield _enough("/dev/shm", free >= LITTLE_SHARED_MEMORY, f"{format_bytes(free)} free", fix)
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
    return _enough(check, free >= LITTLE_DISK, f"{format_bytes(free)} free in {folder}", fix)


def _enough(check: str, is_enough: bool, detail: str, fix: str) -> Finding:
    return Finding(check, "ok", detail) if is_enough else Finding(check, "warning", detail, fix)
