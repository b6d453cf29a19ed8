"""One launch of a run, as each rank goes through it. It reads from top to bottom."""

import contextlib
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from clipft.checkpoint.format import OPTIMIZER, WEIGHTS
from clipft.checkpoint.manager import CheckpointManager
from clipft.checkpoint.run_folder import RunFolder
from clipft.checkpoint.state import RunState, Stateful
from clipft.config.schema import Config
from clipft.data.batch import Position
from clipft.data.datasets import Datasets, open_datasets
from clipft.data.loading.loader import Loader
from clipft.data.skips import check_skipped
from clipft.errors import ClipftError, DoesNotFitError
from clipft.inference.examples import write_examples
from clipft.inference.session import build_evaluator
from clipft.inference.verdict import write_ranks
from clipft.losses.objective import Objective
from clipft.memory import readings
from clipft.memory.dry_step import confirm_plan
from clipft.memory.forecast import checkpoint_parts, scoring_batch, update_sizes
from clipft.memory.limits import device_budget
from clipft.memory.measure import Measurements, measure
from clipft.memory.planning import inherited_plan, new_plan
from clipft.memory.trimmer import held_to_forecast
from clipft.memory.watch import Watchdog
from clipft.memory.workload import Plan, Workload
from clipft.models import build
from clipft.models.encoder import Chunk, Encoder
from clipft.models.precision import choose_precision, cuda_arithmetic
from clipft.models.stored import StoredModel
from clipft.models.tuning import narrow_frozen_matrices
from clipft.models.weights import digest_of_weights
from clipft.optim.optimizer import Optimizer
from clipft.optim.schedule import Schedule
from clipft.optim.stores import open_store
from clipft.parallel.group import Group, joined
from clipft.parallel.job import Job
from clipft.parallel.strategies import Strategy, choose_strategy
from clipft.reporting.journal import Journal
from clipft.reporting.report import EXAMPLES
from clipft.run import folder, messages
from clipft.run.ending import Ending, conclude
from clipft.run.request import Request
from clipft.run.state import starting_state
from clipft.training.chunks import Chunker
from clipft.training.feed import GlobalBatch, feed
from clipft.training.health import Health
from clipft.training.loop import Loop
from clipft.training.step import TrainStep
from clipft.training.step_log import StepLog
from clipft.training.stops import NearRamLimit, OutOfTime, StopConditions
from clipft.training.validator import Validator
from clipft.util import allocator
from clipft.util.devices import (
    choose_device,
    explaining_out_of_memory,
    forked_generators,
    is_gpu,
    release_cached_memory,
)
from clipft.util.host import cache_root
from clipft.util.signals import StopSignals


@dataclass(frozen=True)
class Prepared:
    """A run that is ready for its first step, and has written nothing yet."""

    state: RunState
    datasets: Datasets
    measured: Measurements
    work: Workload
    plan: Plan
    step: TrainStep
    stateful: dict[str, Stateful]


def launch(request: Request, job: Job) -> dict[str, Any]:
    memory, device = request.config.memory, choose_device(request.config.device, job.local_rank)
    with ExitStack() as stack:
        group = stack.enter_context(joined(job, device, request.config.parallel.timeout))
        request, run = folder.claim(request, group, stack)
        # All of these are global, so a program that calls us gets them back as it left them.
        stack.enter_context(device_budget(memory.budget, device))
        stack.enter_context(forked_generators(device))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(cuda_arithmetic(tf32=request.config.precision.tf32))
        ram_budget = memory.host_budget or (None if is_gpu(device) else memory.budget)
        watchdog = stack.enter_context(Watchdog(ram_budget, device, shares_machine=job.local_world > 1))
        try:
            ending = _train(request, run, group, device, watchdog)
        finally:
            allocator.give_back()
            release_cached_memory(device)
        finish = partial(conclude, request.config, run, ending, watchdog)
        if ending.error and not ending.error.on_every_rank:
            summary = finish() if group.is_first else {}
        else:  # the others wait, since torchrun kills every rank as soon as one exits with an error
            summary = group.first(finish)
        if ending.error and not isinstance(ending.error, OutOfTime):
            raise ending.error
        return summary


def _train(
    request: Request, run: RunFolder, group: Group, device: torch.device, watchdog: Watchdog
) -> Ending:
    """Nothing that holds the model outlives this call, not even an error's traceback."""
    with ExitStack() as stack:
        with explaining_out_of_memory("while the model was loading"):
            ready = prepare(request, group, device, watchdog, stack)
        signals = stack.enter_context(StopSignals())  # until here a signal had nothing to save
        state, failure = ready.state, None
        state.evaluations = group.first(partial(folder.begin, request, run, state))
        loop = _build_loop(request, ready, run, signals, watchdog, stack)
        leave_reading = partial(readings.leave_reading, run, state.plan) if group.is_first else None
        try:
            with watchdog.reporting(leave_reading), explaining_out_of_memory("between two steps"):
                loop.run()
        except ClipftError as error:
            error.__context__ = error.__cause__ = None
            failure = error.with_traceback(None)
        if isinstance(failure, DoesNotFitError):
            readings.note_ran_out(run, "host" if isinstance(failure, NearRamLimit) else "device")
        elif group.is_first:
            readings.clear(run)
        best = loop.validator.metric, loop.validator.best_step
        return Ending(state, ready.measured.limits, failure, *best, ready.datasets.shared_pictures)


def prepare(
    request: Request, group: Group, device: torch.device, watchdog: Watchdog, stack: ExitStack
) -> Prepared:
    """Everything that can refuse a run, the cheapest first."""
    config = request.config
    with group.together():
        datasets = open_datasets(config.data, config.cache, config.seed)
        state = starting_state(request, datasets, choose_precision(config.precision, device).name)
        messages.describe_data(config, datasets)
        stored = build.stored_model(config, request.checkpoint)
        encoder = build.tuned_skeleton(config, stored.source)
        measured = measure(config, stored.source, datasets, device, group.job)
        planner = measured.planner(config, encoder)

    work, planned_for = planner.work, f"{group.world} x {device.type}"
    inherited = group.first(partial(inherited_plan, config, request.origin, planner, planned_for))
    plan = inherited or new_plan(config, measured, planner, group)

    strategy = choose_strategy(config.parallel.strategy, group, device)
    state = load_encoder(config, encoder, stored, work, plan, strategy, state)
    with group.together():
        optimizer = build_optimizer(config, encoder, work, plan, strategy, stack)
    stateful: dict[str, Stateful] = {
        WEIGHTS: build.TrainedWeights(encoder, strategy, state.leaves_out_frozen),
        OPTIMIZER: optimizer,
        "updates": optimizer.updates,
        "scaler": optimizer.scaler,
    }
    if request.checkpoint:
        request.checkpoint.restore(stateful)
    allocator.trim()

    if config.memory.auto and work.can_chunk and not (inherited or strategy.is_sharded):
        with group.together():
            alone = build_step(config, encoder, optimizer, work, plan, Strategy(Group(), device))
            plan = confirm_plan(plan, alone, planner, measured.captions, watchdog)
        plan = replace(plan, chunk_size=min(group.gather(plan.chunk_size)))
    messages.describe_plan(config, planner, plan, device)
    step = build_step(config, encoder, optimizer, work, plan, strategy)
    state = replace(state, plan=asdict(plan), planned_for=planned_for)
    return Prepared(state, datasets, measured, work, plan, step, stateful)


def load_encoder(
    config: Config,
    encoder: Encoder,
    stored: StoredModel,
    work: Workload,
    plan: Plan,
    strategy: Strategy,
    state: RunState,
) -> RunState:
    """Transform the skeleton in the one order that works, and load the weights that no checkpoint holds."""
    with strategy.group.together():
        base = {name: lazy for name, lazy in stored.unmerged().items() if name not in (stored.tuned or {})}
    if stored.tuned is None:
        state = replace(
            state,
            frozen_digest=digest_of_weights(base, encoder.weights.frozen()),
            leaves_out_frozen=stored.source.has_stored_base,
            initial_log_scale=base["logit_scale"].read().item(),
        )
    encoder.initial_log_scale = state.initial_log_scale
    encoder.run_on(strategy.device, choose_precision(config.precision, strategy.device))
    encoder.recompute(plan.recompute_image_blocks, plan.recompute_text_blocks)
    if plan.frozen_bf16:
        narrow_frozen_matrices(encoder)
    for tower in encoder.towers.values() if config.train.compile else ():
        tower.compile()
    strategy.shard(encoder, [block for tower in encoder.towers.values() for block in tower.layers.blocks])
    encoder.load(base, strategy.place)
    build.attach_feature_caches(config, encoder, stored.source, state.frozen_digest, work.cached_towers)
    encoder.train()
    return state


def build_optimizer(
    config: Config, encoder: Encoder, work: Workload, plan: Plan, strategy: Strategy, stack: ExitStack
) -> Optimizer:
    allocator.trim()  # what loading left behind
    offload_dir = Path(config.memory.offload_dir or cache_root(config.cache.dir)).expanduser()
    store = partial(open_store, plan.offload, offload_dir, strategy.device)
    optimizer = Optimizer(config.optim, encoder, strategy, store, *update_sizes(work, plan))
    stack.callback(optimizer.store.close)
    stack.callback(encoder.close)
    return optimizer


def build_step(
    config: Config, encoder: Encoder, optimizer: Optimizer, work: Workload, plan: Plan, strategy: Strategy
) -> TrainStep:
    loss, filler = config.loss, Chunk.blank(work.inputs)
    chunker = Chunker(
        plan.chunk_size,
        work.can_chunk,
        plan.text_limit,
        encoder.text.activation_cost,
        filler,
        config.seed,
        strategy,
    )
    kind = build.loss_kind(config, encoder)
    objective = Objective(kind, plan.loss_tile, loss.contrastive_weight, loss.caption_weight, loss.matryoshka)
    return TrainStep(encoder, strategy.wrap(encoder), strategy, chunker, objective, optimizer)


def _build_loop(
    request: Request,
    ready: Prepared,
    run: RunFolder,
    signals: StopSignals,
    watchdog: Watchdog,
    stack: ExitStack,
) -> Loop:
    config, state, work, plan, step = request.config, ready.state, ready.work, ready.plan, ready.step
    group, lr, clock_start = step.strategy.group, config.optim.lr or 0.0, request.started - state.seconds
    journal = Journal(None)
    if group.is_first:
        journal = folder.open_journal(config.log, run, state, work.has_own_memory, stack)
    loader = stack.enter_context(
        Loader(
            work.inputs,
            plan.workers,
            plan.prefetch,
            group.rank,
            group.world,
            tokenizer_worker=plan.tokenizer_worker,
        )
    )
    if work.device == "cpu":
        stack.enter_context(held_to_forecast(work, plan, ready.measured.limits))

    def note_usage() -> None:
        state.seconds = time.time() - clock_start
        state.host_peak_bytes, state.device_peak_bytes = watchdog.peak, watchdog.device_peak

    checkpoints = CheckpointManager(
        config.checkpoint,
        run,
        state,
        ready.stateful,
        step.strategy,
        write_base=ready.measured.source.write_config,
        before_saving=note_usage,
        in_background=plan.background_save,
        expected_bytes=sum(checkpoint_parts(work).values()),
    )
    stack.callback(checkpoints.close)
    stack.callback(note_usage)
    deadline = config.train.max_time and request.started + config.train.max_time
    stops = StopConditions(signals, deadline, checkpoints, partial(watchdog.check, loader.shed), group)
    health = Health(lr, step.encoder, step.strategy, step.chunker.filler, state.total_steps)
    return Loop(
        state=state,
        batches=stack.enter_context(_open_batches(config, ready, loader, journal)),
        schedule=Schedule(lr, state.warmup_steps, state.total_steps, config.optim.schedule == "cosine"),
        step=step,
        checkpoints=checkpoints,
        validator=_build_validator(config, ready, run, loader, journal, stops),
        stops=stops,
        health=health,
        log=StepLog(config.log, state, journal, health, watchdog.recent_peak),
    )


def _open_batches(
    config: Config, ready: Prepared, loader: Loader, journal: Journal
) -> contextlib.AbstractContextManager[Iterator[GlobalBatch]]:
    state, train, encoder = ready.state, ready.datasets.train, ready.step.encoder
    journal.skips(train.skipped)

    def record_skips(batch: GlobalBatch) -> None:
        journal.skips(batch.skipped)
        skipped, seen = state.skipped + len(batch.skipped), state.seen + len(batch.skipped) + batch.size
        check_skipped(skipped, seen, train.size, config.data.max_skipped, batch.skipped)

    batches = loader.batches(
        train,
        batch_size=config.train.batch_size,
        seed=config.seed,
        start=Position(state.epoch, state.sample),
        augment=bool(config.data.augment),
        cached=encoder.cached_images,
    )
    ahead = ready.work.has_own_memory and ready.plan.workers > 0
    return contextlib.closing(feed(batches, encoder, ready.step.strategy.group, record_skips, ahead=ahead))


def _build_validator(
    config: Config, ready: Prepared, run: RunFolder, loader: Loader, journal: Journal, stops: StopConditions
) -> Validator:
    val, group = ready.datasets.val, ready.step.strategy.group
    if not val:
        return Validator(config.eval, ready.state, None, journal)
    evaluator = build_evaluator(
        config,
        loader,
        scoring_batch(ready.work, ready.plan),
        group=group,
        is_sharded=ready.work.is_sharded,
        on_skips=journal.skips,
        between_batches=stops.check,
    )

    def score() -> dict[str, Any]:
        scores = evaluator.score(ready.step.encoder, val, ready.measured.general)
        group.first(partial(write_examples, run.path / EXAMPLES, scores, val, is_base=not ready.state.step))
        group.first(partial(write_ranks, run.path, scores, ready.state.step))
        return scores.plain()

    return Validator(config.eval, ready.state, score, journal)
