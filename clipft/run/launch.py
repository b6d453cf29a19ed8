"""One launch of a run, as each rank goes through it. It reads from top to bottom."""

import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from clipft.checkpoint.manager import CheckpointManager
from clipft.checkpoint.run_folder import RunFolder
from clipft.config.schema import Config
from clipft.data.datasets import Datasets
from clipft.data.loading.loader import Loader
from clipft.errors import ClipftError, DoesNotFitError, Interrupted
from clipft.inference.examples import write_review, write_suspects
from clipft.inference.session import build_evaluator
from clipft.inference.verdict import write_ranks
from clipft.memory import readings
from clipft.memory.forecast import checkpoint_parts, scoring_batch
from clipft.memory.limits import device_budget
from clipft.memory.watch import Watchdog
from clipft.models.precision import cuda_arithmetic
from clipft.parallel.group import Group, joined
from clipft.parallel.job import Job
from clipft.reporting.journal import Journal
from clipft.reporting.report import EXAMPLES
from clipft.run import folder
from clipft.run.data import open_data
from clipft.run.ending import Ending, conclude, conclude_search
from clipft.run.fit.driver import choose_recipe
from clipft.run.prepare import Prepared, open_batches, open_loader, prepare, schedule_of
from clipft.run.request import Request
from clipft.training.health import Health
from clipft.training.loop import Loop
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
from clipft.util.signals import StopSignals

_SUSPECTS_SHOWN = 24
_MOST_SAMPLES_SEARCHED = 200_000  # for their thumbnails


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
        with group.together():
            request, datasets = open_data(request)
        try:
            if request.fit and not request.checkpoint:
                try:
                    request, datasets = choose_recipe(request, run, datasets, group, device, watchdog)
                except (Interrupted, OutOfTime) as stop:
                    return conclude_search(request.config, run, stop, group)
            ending = _train(request, run, datasets, group, device, watchdog)
        finally:
            allocator.give_back()
            release_cached_memory(device)
        finish = partial(conclude, request, run, ending, watchdog)
        if ending.error and not ending.error.on_every_rank:
            summary = finish() if group.is_first else {}
        else:  # the others wait, since torchrun kills every rank as soon as one exits with an error
            summary = group.first(finish)
        if ending.error and not isinstance(ending.error, OutOfTime):
            raise ending.error
        return summary


def _train(
    request: Request,
    run: RunFolder,
    datasets: Datasets,
    group: Group,
    device: torch.device,
    watchdog: Watchdog,
) -> Ending:
    """Nothing that holds the model outlives this call, not even an error's traceback."""
    with ExitStack() as stack:
        with explaining_out_of_memory("while the model was loading"):
            ready = prepare(request, datasets, group, device, watchdog, stack)
        signals = stack.enter_context(StopSignals())  # until here a signal had nothing to save
        state, failure = ready.state, None
        state.evaluations = group.first(partial(folder.begin, request, run, state))
        loop = _build_loop(request, ready, run, signals, watchdog, stack)
        leave_reading = partial(readings.leave_reading, run, state.plan) if group.is_first else None
        try:
            with watchdog.reporting(leave_reading), explaining_out_of_memory("between two steps"):
                loop.run()
            group.first(partial(_write_suspects, run, ready))
        except ClipftError as error:
            error.__context__ = error.__cause__ = None
            failure = error.with_traceback(None)
        if isinstance(failure, DoesNotFitError):
            readings.note_ran_out(run, "host" if isinstance(failure, NearRamLimit) else "device")
        elif group.is_first:
            readings.clear(run)
        best = loop.validator.metric, loop.validator.best_step
        return Ending(
            state, ready.measured.limits, failure, *best, datasets.shared_pictures, datasets.reading
        )


def _write_suspects(run: RunFolder, ready: Prepared) -> None:
    is_staged = any(part.staged for parts in ready.datasets.sources for part in parts)
    is_at_hand = not is_staged and (ready.datasets.train.size or 0) <= _MOST_SAMPLES_SEARCHED
    suspects = ready.suspects.worst(_SUSPECTS_SHOWN)
    write_suspects(run.path / EXAMPLES, suspects, ready.datasets.train if is_at_hand else None)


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
    loader = open_loader(ready, stack)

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
    limit = "fit.max_time" if request.deadline == request.fit_deadline else "train.max_time"
    check_ram = partial(watchdog.check, loader.shed)
    stops = StopConditions(signals, request.deadline, checkpoints, check_ram, group, limit)
    health = Health(lr, step.encoder, step.strategy, step.chunker.filler, state.total_steps)
    return Loop(
        state=state,
        batches=stack.enter_context(open_batches(config, ready, loader, journal)),
        schedule=schedule_of(config, state),
        step=step,
        checkpoints=checkpoints,
        validator=_build_validator(config, ready, run, loader, journal, stops),
        stops=stops,
        health=health,
        log=StepLog(config.log, state, journal, health, ready.suspects, watchdog.recent_peak),
    )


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
        is_base = not ready.state.step
        with ready.handing_back(1.0 if is_base else config.train.blend):
            scores = evaluator.score(ready.step.encoder, val, ready.measured.general)
        group.first(partial(write_review, run.path / EXAMPLES, scores.review, val, is_base=is_base))
        group.first(partial(write_ranks, run.path, scores, ready.state.step))
        return scores.plain()

    return Validator(config.eval, ready.state, score, journal)
