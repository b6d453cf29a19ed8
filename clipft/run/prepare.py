"""Everything that can refuse a run, cheapest first. Nothing here writes to the run folder."""

import dataclasses
from dataclasses import replace
from functools import partial

import torch

from clipft.checkpoint.state import RunState
from clipft.config.saved import to_saved
from clipft.config.schema import Config
from clipft.data.datasets import Datasets, open_datasets
from clipft.errors import ConfigError, DataError
from clipft.memory import advice
from clipft.memory.dry_step import confirm_chunk
from clipft.memory.forecast import forecast
from clipft.memory.planner import Planner
from clipft.memory.planning import Survey
from clipft.memory.replan import inherited_plan
from clipft.memory.watch import ALARM, Watchdog
from clipft.memory.workload import Plan
from clipft.models import build as model
from clipft.models.precision import choose_precision
from clipft.optim import schedule
from clipft.parallel.group import Group
from clipft.parallel.strategies import choose_strategy
from clipft.reporting import console
from clipft.run.build_learner import build_learner, join_ranks, load_encoder, restore
from clipft.run.build_loop import Prepared, Surroundings
from clipft.run.request import Request
from clipft.training.learner import Learner
from clipft.util import allocator
from clipft.util.devices import is_gpu, runtime
from clipft.util.units import format_bytes

_ROOMY = 0.5  # of the limit: below this, no error of the forecast matters on a CPU


def prepare(request: Request, device: torch.device, around: Surroundings) -> Prepared:
    config, checkpoint, group = request.config, request.checkpoint, around.group
    datasets = group.each(partial(open_datasets, config.data, config.cache, config.seed))
    state = _state(request, datasets, device)
    _tie_to_validation(state, datasets)
    _describe_data(config, datasets)

    stored = group.each(partial(model.stored_model, config, checkpoint))
    encoder = group.each(partial(model.tuned_skeleton, config, stored.source))
    survey = group.each(partial(Survey.of, config, stored.source, datasets, device, group.job))
    planner = group.each(partial(survey.planner, config, encoder))
    planned_for = f"{group.world} x {device.type}"
    inherited = group.first(partial(inherited_plan, request, planner, planned_for))
    plan = inherited or _agreed_plan(survey, config, planner, group)

    strategy = choose_strategy(config.parallel.strategy, group, device)
    load_encoder(config, encoder, stored, planner.work, plan, strategy, state)
    allocator.trim()
    learner = group.each(partial(build_learner, config, encoder, planner.work, plan, strategy, around.stack))
    if checkpoint:
        restore(learner, checkpoint)
    if config.memory.auto and planner.work.can_chunk and not (inherited or strategy.is_sharded):
        group.each(partial(_dry_step, learner, survey, planner, plan, around.watchdog))
    join_ranks(learner)

    plan = replace(plan, chunk_size=learner.step.chunker.size)
    state.plan, state.planned_for = dataclasses.asdict(plan), planned_for
    _describe_plan(config, state, planner, plan)
    if (
        is_gpu(device)
        and group.world == 1
        and config.device == "auto"
        and (gpus := runtime(device).device_count()) > 1
    ):
        console.say(
            f"This machine has {gpus} GPUs, and the run uses one. parallel.procs={gpus} uses them all."
        )
    return Prepared(
        config, state, stored.source, datasets, survey.general, planner.work, plan, planner.limits, learner
    )


def _state(request: Request, datasets: Datasets, device: torch.device) -> RunState:
    config, fingerprint = request.config, datasets.train.fingerprint
    total = schedule.total_steps(config.train, datasets.train.size)
    precision = choose_precision(config.precision, device)
    plain, withheld = to_saved(config)
    if not request.checkpoint:
        return RunState(
            plain, withheld, fingerprint, precision.name, schedule.warmup_steps(config.optim, total), total
        )
    state = request.checkpoint.state
    if state.data_fingerprint != fingerprint:
        raise DataError(
            "The training data is not what this run was trained on: samples, captions or their order differ, "
            "so the run cannot continue exactly.\n"
            "Name the original data with data.train=…, or start a new run."
        )
    if total < state.step:
        raise ConfigError(
            f"This run is at step {state.step}, past the {total} asked for. "
            "Raise train.steps or train.epochs."
        )
    if precision.name != state.precision:
        console.warn(f"The run was in {state.precision}, and goes on in {precision.name}.")
    return replace(
        state,
        config=plain,
        withheld=withheld,
        total_steps=total,
        precision=precision.name,
        evaluations=[*state.evaluations],
    )


def _tie_to_validation(state: RunState, datasets: Datasets) -> None:
    if datasets.val and state.validation_fingerprint not in ("", datasets.val.fingerprint):
        raise DataError(
            "The validation data is not what this run was scored on, so its scores could not be compared.\n"
            "Name the original with data.val=…, or none with data.val=[]. `clipft eval` scores on any data."
        )
    state.validation_fingerprint = datasets.val.fingerprint if datasets.val else state.validation_fingerprint


def _agreed_plan(survey: Survey, config: Config, planner: Planner, group: Group) -> Plan:
    def choose() -> Plan:
        plan = planner.choose()
        is_bound = config.memory.auto or config.memory.budget or config.memory.host_budget
        if not planner.fits(plan):
            fitting = advice.overrides_that_fit(survey, config, planner, plan)
            refusal = advice.does_not_fit(planner, plan, fitting)
            if is_bound:
                raise refusal
            console.warn(str(refusal))
        return plan

    return min(group.gather(group.each(choose)), key=planner.share)


def _dry_step(learner: Learner, survey: Survey, planner: Planner, plan: Plan, watchdog: Watchdog) -> None:
    # The workers have not started yet, and will need their room too.
    room = ALARM * planner.limits.host - forecast(planner.work, plan).host["loader"]
    is_roomy = not planner.work.has_own_memory and planner.share(plan) < _ROOMY
    pairs = min(planner.work.own_batch, 2) if is_roomy else planner.work.own_batch

    def had_room() -> bool:
        peak = watchdog.recent_peak()
        watchdog.forget_peak()
        return peak <= room

    watchdog.forget_peak()
    confirm_chunk(learner.step, planner.work, plan, survey.captions or ["a"], pairs, had_room)


def _describe_data(config: Config, datasets: Datasets) -> None:
    size, val = datasets.train.size, datasets.val
    for note in (*datasets.train.notes, *(val.notes if val else ())):
        console.warn(note)
    if size and size < config.train.batch_size:
        console.warn(f"There are only {size} samples, fewer than train.batch_size: each step takes them all.")
    held_out = (
        f"{val.size or 'some'} held out"
        if val
        else "none held out (data.val_fraction=0.1 would score the run)"
    )
    console.say(f"Data: {f'{size:,}' if size else 'an unstated number of'} samples, {held_out}")


def _describe_plan(config: Config, state: RunState, planner: Planner, plan: Plan) -> None:
    work, expected, limits = planner.work, forecast(planner.work, plan), planner.limits
    name = f"{config.model.name}{' with random weights' * (config.model.pretrained is None)}"
    trained = f"{sum(work.model.trained) / 1e6:.1f}M of {work.model.weights / 1e6:.1f}M weights"
    console.say(
        f"Model: {name}, training {trained} in {state.precision} on {state.planned_for.removeprefix('1 x ')}"
    )
    memory = f"{format_bytes(expected.host_peak)} of {format_bytes(limits.host)} RAM"
    if expected.device_peak and limits.device:
        memory += f", {format_bytes(expected.device_peak)} of {format_bytes(limits.device)} on the GPU"
    console.say(f"Plan: batch {work.batch_size}, {plan.describe(work.own_batch)}; about {memory}")
