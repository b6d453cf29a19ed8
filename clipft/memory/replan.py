"""The plan of a resume: the one before, since the chunk size decides the rounding, unless memory ran out."""

from dataclasses import replace

from clipft.config.convert import from_plain
from clipft.config.schema import Config
from clipft.memory.forecast import forecast
from clipft.memory.planner import HEADROOM, Planner
from clipft.memory.readings import report_last_launch
from clipft.memory.watch import ALARM
from clipft.memory.workload import Plan
from clipft.run.request import Request

_LOWERED = 0.85


def inherited_plan(request: Request, planner: Planner, planned_for: str) -> Plan | None:
    """None leaves the choice to the planner."""
    if not request.origin:
        return None
    config, state = request.config, request.checkpoint.state if request.checkpoint else None
    last = report_last_launch(request.origin.run) if request.origin.run else None
    if last and last.short_of:
        return _lower(planner, Plan(**last.plan), last.short_of)
    is_same_memory = from_plain(Config, request.origin.saved_config()[0]).memory == config.memory
    if not (state and is_same_memory and state.planned_for == planned_for):
        return None
    plan = replace(Plan(**state.plan), **planner.loader_for(Plan(**state.plan)))
    if last:  # only what cannot change a bit of the result
        prefetch = config.data.prefetch or min(1, plan.prefetch)
        plan = replace(plan, prefetch=prefetch, background_save=bool(config.memory.background_save))
    is_allowed = planner.work.can_narrow or not plan.frozen_bf16
    return plan if is_allowed and planner.share(plan) <= ALARM else None


def _lower(planner: Planner, plan: Plan, side: str) -> Plan | None:
    before, limits = forecast(planner.work, plan), planner.limits
    if side == "device" and before.device_peak and limits.device:
        limits = replace(limits, device=min(limits.device, int(_LOWERED * before.device_peak / HEADROOM)))
    else:
        limits = replace(limits, host=min(limits.host, int(_LOWERED * before.host_peak / HEADROOM)))
    chosen = replace(planner, limits=limits).choose()
    return chosen if planner.fits(chosen) else None
