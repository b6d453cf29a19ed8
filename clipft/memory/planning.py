"""Settle a launch's memory plan: the one it resumes with, a leaner one, or a new one for all ranks."""

from dataclasses import replace

from clipft.checkpoint.locate import Origin
from clipft.config.convert import from_plain
from clipft.config.schema import Config
from clipft.memory import advice
from clipft.memory.forecast import forecast
from clipft.memory.measure import Measurements
from clipft.memory.planner import HEADROOM, Planner
from clipft.memory.readings import report_last_launch
from clipft.memory.watch import ALARM
from clipft.memory.workload import Plan
from clipft.parallel.group import Group
from clipft.reporting import console

_LOWERED = 0.85


def new_plan(config: Config, measured: Measurements, planner: Planner, group: Group) -> Plan:
    """The leanest of the ranks' choices. A run that cannot fit is refused, with the settings that would."""
    with group.together():
        plan = planner.choose()
        if not planner.fits(plan):
            fitting = advice.overrides_that_fit(measured, config, planner, plan)
            refusal = advice.does_not_fit(planner, plan, fitting)
            if config.memory.auto or config.memory.budget or config.memory.host_budget:
                raise refusal
            console.warn(str(refusal))
    return min(group.gather(plan), key=planner.share)


def inherited_plan(config: Config, origin: Origin | None, planner: Planner, planned_for: str) -> Plan | None:
    """A resume keeps its plan, since the chunk size decides the rounding, unless memory ran out."""
    if not origin:
        return None
    state = origin.checkpoint.state if origin.checkpoint else None
    last = report_last_launch(origin.run) if origin.run else None
    if last and last.short_of:
        return _lower(planner, Plan(**last.plan), last.short_of)
    is_same_memory = from_plain(Config, origin.saved_config()[0]).memory == config.memory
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
