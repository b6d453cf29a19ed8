"""The memory reading that a launch leaves in its run folder, for a resume to learn how it ended."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any

from clipft.checkpoint.run_folder import RunFolder
from clipft.errors import ClipftError
from clipft.reporting import console
from clipft.util import host
from clipft.util.files import read_json, write_json
from clipft.util.units import format_bytes

_READING = "memory.json"
_RAN_OUT = "memory.ran-out"  # apart, since any rank may write it while the first rewrites the reading
_NEAR_CEILING = 0.85
_FALL_SECONDS = 300  # a rise is written at once, and a fall only this long after the last reading


@dataclass(frozen=True)
class LastLaunch:
    plan: dict[str, Any]
    short_of: str | None  # `host` or `device`; None where nothing says that memory was the cause


def leave_reading(run: RunFolder, plan: dict[str, Any], host_bytes: int, ceiling: int) -> None:
    """Only if it tells a resume something new, since a mounted drive uploads each version of a file."""
    reading = {
        "host_bytes": host_bytes,
        "ceiling_bytes": ceiling,
        "oom_kills": host.oom_kills(),
        "plan": plan,
    }
    path = run.path / _READING
    with contextlib.suppress(ClipftError, OSError):  # a full disk is the checkpoint's to report
        if (last := read_json(path)) and all(last[name] == reading[name] for name in ("plan", "oom_kills")):
            rise = _level(reading) - _level(last)
            if rise == 0 or (rise < 0 and time.time() - path.stat().st_mtime < _FALL_SECONDS):
                return
        write_json(path, reading)


def _level(reading: dict[str, Any]) -> int:
    """In twentieths of the ceiling, on which the thresholds of `report_last_launch` fall."""
    return 20 * reading["host_bytes"] // reading["ceiling_bytes"]


def note_ran_out(run: RunFolder, side: str) -> None:
    with contextlib.suppress(OSError):
        (run.path / _RAN_OUT).write_text(side)


def clear(run: RunFolder) -> None:
    for name in (_READING, _RAN_OUT):
        (run.path / name).unlink(missing_ok=True)


def report_last_launch(run: RunFolder) -> LastLaunch | None:
    """None if it ended normally."""
    if not (reading := read_json(run.path / _READING)):
        return None
    used, ceiling = reading["host_bytes"], reading["ceiling_bytes"]
    kernel_killed = (host.oom_kills() or 0) > (reading["oom_kills"] or 0) and used > ceiling / 2
    if (run.path / _RAN_OUT).exists():
        cause, short_of = "ran out of memory", (run.path / _RAN_OUT).read_text()
    elif kernel_killed or used > _NEAR_CEILING * ceiling:
        cause, short_of = "was killed, most likely for memory", "host"
    else:
        cause, short_of = "was killed", None
    lowered = "Planning lower." if short_of else "Keeping prefetch low; if it recurs, set memory.host_budget."
    console.warn(
        f"The last launch {cause}. Its last memory reading was {format_bytes(used)} of "
        f"{format_bytes(ceiling)}. {lowered}"
    )
    return LastLaunch(reading["plan"], short_of)
