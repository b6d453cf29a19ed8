"""What this machine really offers, container limits included. Imports no torch."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")

# The limit, the usage, and the prefix of the `memory.stat` rows that count the page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def cache_root(configured: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "clipft"
    return Path(configured or os.environ.get("CLIPFT_CACHE") or default).expanduser()


def available_memory() -> int:
    """The bytes that this process tree could still take."""
    room = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit, usage = _words(folder / limit_file), _words(folder / usage_file)
            if limit and usage and limit[0].isdigit():
                words = _words(folder / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=False))
                reclaimable = sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                room.append(int(limit[0]) - int(usage[0]) + reclaimable)
    return max(0, min(room))


def usable_cores() -> int:
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        share = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(share) == 2 and share[0].isdigit():
            cores.append(math.ceil(int(share[0]) / int(share[1])))
    return max(1, min(cores))


class ProcessTree:
    """This process's descendants, or with `from_parent` its parent's."""

    def __init__(self, from_parent: bool = False) -> None:
        self.me = psutil.Process()
        self.root = (self.me.parent() if from_parent else None) or self.me
        self.others: list[psutil.Process] = []
        self.refresh()

    def refresh(self) -> None:
        """Reads every process of the machine, which is too slow to do in each step."""
        with contextlib.suppress(psutil.NoSuchProcess):  # the parent may have been killed
            members = [self.root, *self.root.children(recursive=True)]
            self.others = [process for process in members if process != self.me]

    def own_memory(self) -> int:
        return self.me.memory_info().rss

    def others_memory(self) -> int:
        total = 0
        for process in self.others:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                # Between vfork and exec a child reports its parent's memory as its own.
                if process is self.root or psutil.Process(process.ppid()).memory_info().vms != memory.vms:
                    total += memory.rss
        return total

    def ceiling(self) -> int:
        """The resident size that the tree could reach. Mapped libraries are both resident and available."""
        resident = self.own_memory() + self.others_memory()
        return resident - getattr(self.me.memory_info(), "shared", 0) + available_memory()


def tree_memory() -> tuple[int, int]:
    """Resident bytes of this process, and of its descendants."""
    tree = ProcessTree()
    return tree.own_memory(), tree.others_memory()


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory since it booted, where it says."""
    words = _words(Path("/proc/vmstat"))
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else None


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, under v1 and v2: any of them may hold the limit."""
    for line in _words(CGROUP_MEMBERSHIP):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controllers and controller not in controllers.split(","):
            continue
        mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
        relative = Path(path.lstrip("/"))
        yield from (mount / part for part in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def is_busy() -> bool:
    """Whether other programs leave less room than the cores that this process will use."""
    idle_cores = (os.cpu_count() or 1) * (1 - psutil.cpu_percent(interval=0.1) / 100)
    return idle_cores < usable_cores() - 0.5
