"""A launch as one rank lives it."""

import contextlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from clipft.checkpoint.run_folder import RunFolder
from clipft.config.convert import replaced
from clipft.errors import ClipftError, ConfigError, DoesNotFitError
from clipft.memory import readings
from clipft.memory.limits import device_budget
from clipft.memory.watch import Watchdog
from clipft.models.precision import cuda_arithmetic
from clipft.parallel.group import Group, joined
from clipft.parallel.job import Job
from clipft.reporting.journal import Journal
from clipft.run import folder
from clipft.run.build_loop import Surroundings, build_loop
from clipft.run.ending import Ending, conclude
from clipft.run.prepare import prepare
from clipft.run.request import Request, after_restart
from clipft.training.stops import NearRamLimit, OutOfTime
from clipft.util import allocator
from clipft.util.devices import choose_device, explaining_out_of_memory, is_gpu, release_cached_memory
from clipft.util.signals import StopSignals


def launch(request: Request, job: Job) -> dict[str, Any]:
    config, memory = request.config, request.config.memory
    device = choose_device(config.device, job.local_rank)
    budget = memory.host_budget or (None if is_gpu(device) else memory.budget)
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(joined(job, device, config.parallel.timeout))
        request = _agreed(request, group)
        run = RunFolder(Path(group.first(partial(folder.claim, request, stack))))
        request = Request(
            replaced(request.config, {"run.dir": str(run.path)}), request.origin, request.started
        )
        stack.enter_context(device_budget(memory.budget, device))
        stack.enter_context(
            torch.random.fork_rng([device], device_type=device.type)
            if is_gpu(device)
            else torch.random.fork_rng([])
        )
        stack.enter_context(torch.enable_grad())
        stack.enter_context(cuda_arithmetic(tf32=config.precision.tf32))
        watchdog = stack.enter_context(Watchdog(budget, device, shares_machine=job.local_world > 1))
        try:
            ending = _train(request, device, run, group, watchdog)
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


def _agreed(request: Request, group: Group) -> Request:
    """The first rank chooses the checkpoint, since machines differ in their restart counts and listings."""
    was_restarted = any(group.gather(group.job.restarts))
    agreed = group.first(lambda: after_restart(request) if was_restarted else request)

    def check_visible() -> None:
        if agreed.checkpoint and not agreed.checkpoint.path.is_dir():
            raise ConfigError(
                f"Rank {group.rank} cannot see {agreed.checkpoint.path}. Put run.dir on a shared disk."
            )

    group.each(check_visible)
    return replace(request, config=replace(request.config, run=agreed.config.run), origin=agreed.origin)


def _train(
    request: Request, device: torch.device, run: RunFolder, group: Group, watchdog: Watchdog
) -> Ending:
    """Nothing that holds the model outlives this call, not even an error's traceback."""
    with contextlib.ExitStack() as stack:
        around = Surroundings(run, group, watchdog, StopSignals(), request.started, stack)
        with explaining_out_of_memory("while the model was loading"):
            ready = prepare(request, device, around)
        stack.enter_context(around.signals)  # until here a signal had nothing to save
        state, ending = ready.state, Ending(ready.state, ready.limits)
        state.evaluations[:] = group.first(partial(folder.begin, request, run, state))
        journal = (
            folder.open_journal(request.config, run, state, is_gpu(device), stack)
            if group.is_first
            else Journal(None)
        )
        journal.skips(ready.datasets.train.skipped)
        loop = build_loop(ready, around, journal)
        leave = partial(readings.leave_reading, run, state.plan) if group.is_first else None
        try:
            with watchdog.reporting(leave), explaining_out_of_memory("between two steps"):
                loop.run()
        except ClipftError as error:
            error.__context__ = error.__cause__ = None
            ending.error = error.with_traceback(None)
        if isinstance(ending.error, DoesNotFitError):
            readings.note_ran_out(run, "host" if isinstance(ending.error, NearRamLimit) else "device")
        elif group.is_first:
            readings.clear(run)
        ending.metric, ending.best_step = loop.scoreboard.metric, loop.scoreboard.best_step
        return ending
