"""The plan of a resume: the one before, since the chunk size decides the rounding, unless memory ran out."""

from dataclasses import replace
from typing import Any

from clipft import host
from clipft.checkpoint.run_folder import RunFolder
from clipft.files import read_json, write_json
from clipft.launch.requests import Request
from clipft.memory.forecast import forecast
from clipft.memory.planner import HEADROOM, Planner
from clipft.memory.watch import ALARM
from clipft.memory.workload import Limits, Plan
from clipft.reporting import console
from clipft.schema import Config
from clipft.schema.convert import from_plain
from clipft.units import format_bytes

_NEAR_CEILING = 0.85
_LOWERED = 0.85


def leave_reading(
    run: RunFolder, plan: dict[str, Any], host_bytes: int, ceiling: int, ran_out: bool = False
) -> None:
    reading = {
        "host_bytes": host_bytes,
        "ceiling_bytes": ceiling,
        "oom_kills": host.oom_kills(),
        "ran_out": ran_out,
    }
    write_json(run.last_reading, reading | {"plan": plan})


def inherited_plan(request: Request, planner: Planner, planned_for: str) -> Plan | None:
    """None leaves the choice to the planner."""
    if not request.origin:
        return None
    reading = read_json(request.origin.run.last_reading) if request.origin.run else {}
    state = request.checkpoint and request.checkpoint.state
    is_same_launch = from_plain(
        Config, request.origin.saved_config()[0]
    ).memory == request.config.memory and (not state or state.planned_for == planned_for)
    was_memory = bool(reading) and _report(reading)
    earlier = reading["plan"] if was_memory or (reading and not state) else state and state.plan
    if not (is_same_launch and earlier):
        return None
    plan = replace(Plan(**earlier), **planner.loader_for(Plan(**earlier)))
    if was_memory:
        return _lower(planner, plan)
    if reading:  # only what cannot change a bit of the result
        stated = request.config.data.prefetch, request.config.memory.background_save
        plan = replace(plan, prefetch=stated[0] or min(1, plan.prefetch), background_save=bool(stated[1]))
    is_allowed = planner.work.can_narrow or not plan.frozen_bf16
    return plan if is_allowed and planner.share(plan) <= ALARM else None


def _report(reading: dict[str, Any]) -> bool:
    """Say how the last launch ended; returns whether that was for lack of memory."""
    used, ceiling = reading["host_bytes"], reading["ceiling_bytes"]
    kernel_killed = (host.oom_kills() or 0) > (reading["oom_kills"] or 0) and used > ceiling / 2
    was_memory = reading["ran_out"] or kernel_killed or used > _NEAR_CEILING * ceiling
    cause = (
        "ran out of memory" if reading["ran_out"] else "was killed" + ", most likely for memory" * was_memory
    )
    advice = (
        "Planning lower."
        if was_memory
        else "Planning with the least prefetch; if it recurs, lower memory.host_budget."
    )
    console.warn(
        f"The last launch {cause}. Its last memory reading was {format_bytes(used)} of "
        f"{format_bytes(ceiling)}. {advice}"
    )
    return was_memory


def _lower(planner: Planner, plan: Plan) -> Plan | None:
    before, limits = forecast(planner.work, plan), planner.limits
    on_device = (before.device_peak or 0) / (limits.device or 1) > before.host_peak / limits.host
    if on_device and before.device_peak and limits.device:
        lower = Limits(limits.host, min(limits.device, int(_LOWERED * before.device_peak / HEADROOM)))
    else:
        lower = Limits(min(limits.host, int(_LOWERED * before.host_peak / HEADROOM)), limits.device)
    chosen = replace(planner, limits=lower).choose()
    return chosen if planner.fits(chosen) else None
