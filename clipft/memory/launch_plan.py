"""Settle a launch's memory plan: the one it resumes with, a leaner one, or a new one for all ranks."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from clipft.checkpoint.format import RunState
from clipft.checkpoint.locate import Origin
from clipft.config.saved import from_saved
from clipft.config.schema import Config
from clipft.data.stream.census import Census
from clipft.errors import ConfigError
from clipft.memory import advice
from clipft.memory.forecast import forecast
from clipft.memory.measure import Measurements, measure
from clipft.memory.planner import HEADROOM, Planner
from clipft.memory.readings import report_last_launch
from clipft.memory.watchdog import ALARM
from clipft.memory.workload import Plan, Workload
from clipft.models import build
from clipft.models.precision import choose_precision, fast_dtypes
from clipft.models.source import ModelSource
from clipft.parallel.group import Group
from clipft.reporting import console
from clipft.util.devices import is_gpu, runtime
from clipft.util.units import format_bytes

_LOWERED = 0.85


@dataclass(frozen=True)
class MemoryPlan:
    measured: Measurements
    planner: Planner
    plan: Plan
    is_inherited: bool

    @property
    def work(self) -> Workload:
        return self.planner.work


def plan_memory(
    config: Config,
    origin: Origin | None,
    source: ModelSource,
    census: Census | None,
    device: torch.device,
    group: Group,
) -> MemoryPlan:
    """From a model with no weights, so that a run which cannot fit is refused before they are loaded."""
    checkpoint = origin.checkpoint if origin else None
    with group.together():
        skeleton = build.tuned_skeleton(config, source, device)
        if not checkpoint:
            build.refuse_idle_losses(config, skeleton, census.train.size if census else None)
        measured = measure(config, source, census, device, group.job)
        measured = replace(measured, pixels=checkpoint.state.pixels) if checkpoint else measured
        build.keep_to_used_rows(config, skeleton, measured.used_tokens, checkpoint)
        planner = measured.planner(config, skeleton)
    inherited = group.first(partial(_inherited_plan, config, origin, planner, planned_for(group, device)))
    plan = inherited or _new_plan(config, measured, planner, group)
    if planner.work.needs_graph and (reason := planner.work.why_eager(plan)):
        with group.together():
            raise ConfigError(
                f"train.graph=true, but the step cannot be replayed: {reason}.\nUse train.graph=auto."
            )
    return MemoryPlan(measured, planner, plan, inherited is not None)


def planned_for(group: Group, device: torch.device) -> str:
    return f"{group.world} x {device.type}"


def describe_step(work: Workload, plan: Plan, state: RunState | None = None) -> str:
    """What keeps a GPU busy, or why it cannot. The decoder and the compiler are chosen only by a run."""
    parts = [f"eager, because {reason}" if (reason := work.why_eager(plan)) else "replayed as a CUDA graph"]
    if state and state.is_compiled:
        parts.append("blocks are compiled")
    if work.tables(plan):
        kept = "frozen features" if plan.resident_features else "decoded pictures"
        parts.append(f"{kept} stay {'on the GPU' if plan.resident == 'device' else 'in RAM'}")
    elif state:
        parts.append(f"pictures are decoded on the {'GPU' if state.pixels == 'nvjpeg' else 'host'}")
    return f"Step: {'; '.join(parts)}"


def describe_plan(
    config: Config, planner: Planner, plan: Plan, state: RunState, device: torch.device
) -> None:
    work, expected, limits = planner.work, forecast(planner.work, plan), planner.limits
    name = config.model.name if config.model.pretrained else f"{config.model.name} with random weights"
    trained = f"{sum(work.model.trained) / 1e6:.1f}M of {work.model.weights / 1e6:.1f}M weights"
    if work.model.token_table:
        trained += " (the others are of tokens that no caption uses)"
    devices = f"{work.world} x {device.type}" if work.world > 1 else device.type
    console.say(f"Model: {name}, training {trained} in {work.precision} on {devices}")
    memory = f"{format_bytes(expected.host_peak)} of {format_bytes(limits.host)} RAM"
    if expected.device_peak and limits.device:
        memory += f", {format_bytes(expected.device_peak)} of {format_bytes(limits.device)} on the GPU"
    console.say(f"Plan: batch {work.batch_size}, {plan.describe(work.own_batch)}; about {memory}")
    if work.on_gpu:
        console.say(describe_step(work, plan, state))
    elif state.pixels == "nvjpeg":
        console.say(
            "A GPU has decoded this run's JPEGs so far. The host's decoder rounds a little differently."
        )
    if not choose_precision(config.precision, device).is_fast:
        fast = fast_dtypes(device)[0]
        console.warn(
            f"This hardware runs {work.precision} slowly. Use precision={fast}, as precision=auto does."
        )
    gpus = runtime(device).device_count() if is_gpu(device) and config.device == "auto" else 0
    if work.world == 1 < gpus:
        console.say(f"This machine has {gpus} GPUs, and the run uses one. parallel.procs={gpus} uses all.")


def _new_plan(config: Config, measured: Measurements, planner: Planner, group: Group) -> Plan:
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


def _inherited_plan(config: Config, origin: Origin | None, planner: Planner, machine: str) -> Plan | None:
    """A resume keeps its plan, since the chunk size decides the rounding, unless memory ran out."""
    if not origin:
        return None
    state = origin.checkpoint.state if origin.checkpoint else None
    last = report_last_launch(origin.run) if origin.run else None
    if last and last.short_of:
        return _lower(planner, Plan(**last.plan), last.short_of)
    is_same_memory = from_saved(origin.saved_config()[0]).memory == config.memory
    if not (state and is_same_memory and state.planned_for == machine):
        return None
    plan = replace(Plan(**state.plan), **planner.loader_for(Plan(**state.plan)))
    if last:  # only what cannot change a bit of the result
        prefetch = config.data.prefetch or min(1, plan.prefetch)
        plan = replace(plan, prefetch=prefetch, background_save=bool(config.memory.background_save))
    is_allowed = planner.work.can_freeze_in_bf16 or not plan.frozen_bf16
    is_allowed &= plan.offload == "none" or not planner.work.needs_graph
    return plan if is_allowed and planner.share(plan) <= ALARM else None


def _lower(planner: Planner, plan: Plan, side: str) -> Plan | None:
    before, limits = forecast(planner.work, plan), planner.limits
    if side == "device" and before.device_peak and limits.device:
        limits = replace(limits, device=min(limits.device, int(_LOWERED * before.device_peak / HEADROOM)))
    else:
        limits = replace(limits, host=min(limits.host, int(_LOWERED * before.host_peak / HEADROOM)))
    chosen = replace(planner, limits=limits).choose()
    return chosen if planner.fits(chosen) else None
