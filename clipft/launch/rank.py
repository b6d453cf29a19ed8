"""A launch as one rank lives it."""

import contextlib
from functools import partial
from pathlib import Path
from typing import Any

import torch

from clipft import host
from clipft.build.loop import Surroundings, build_loop
from clipft.checkpoint.run_folder import RunFolder
from clipft.checkpoint.state import RunState
from clipft.devices import choose_device, release_cached_memory
from clipft.errors import ClipftError, DoesNotFitError
from clipft.launch import folder
from clipft.launch.ending import Ending, conclude
from clipft.launch.prepare import prepare
from clipft.launch.replan import leave_reading
from clipft.launch.requests import Request
from clipft.memory import allocator
from clipft.memory.limits import device_budget, is_out_of_memory
from clipft.memory.watch import Watchdog
from clipft.parallel.group import Group, joined
from clipft.parallel.job import Job
from clipft.reporting.journal import Journal
from clipft.schema.convert import replaced
from clipft.signals import StopSignals
from clipft.training.stops import OutOfTime


def launch(request: Request, job: Job) -> dict[str, Any]:
    config, memory = request.config, request.config.memory
    device = choose_device(config.device, job.local_rank)
    budget = memory.host_budget or (memory.budget if device.type != "cuda" else None)
    with contextlib.ExitStack() as stack:
        group = stack.enter_context(joined(job, device, config.parallel.timeout))
        run = RunFolder(Path(group.first(partial(folder.claim, request, stack))))
        request = Request(replaced(config, {"run.dir": str(run.path)}), request.origin, request.started)
        stack.enter_context(device_budget(memory.budget, device))
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        watchdog = stack.enter_context(Watchdog(budget, device, shares_machine=job.local_world > 1))
        try:
            ending = _train(request, device, run, group, watchdog)
        finally:
            allocator.give_back()
            release_cached_memory(device)
        summary = conclude(request.config, run, ending, watchdog) if group.is_first else {}
    if ending.error and not isinstance(ending.error, OutOfTime):
        raise ending.error
    return summary


def _train(
    request: Request,
    device: torch.device,
    run: RunFolder,
    group: Group,
    watchdog: Watchdog,
) -> Ending:
    """Nothing that holds the model outlives this call, not even an error's traceback."""
    with contextlib.ExitStack() as stack:
        around = Surroundings(run, group, watchdog, StopSignals(), request.started, stack)
        try:
            ready, limits = prepare(request, device, around)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise DoesNotFitError(
                "Memory ran out while the model was loading; something else may be using it.\n"
                "State what is really free with memory.budget or memory.host_budget."
            ) from None
        stack.enter_context(around.signals)  # until here a signal had nothing to save
        state = ready.state
        state.evaluations[:] = group.first(partial(folder.begin, request, run, state))
        journal = folder.open_journal(request.config, run, state, stack) if group.is_first else Journal(None)
        journal.skips(ready.datasets.train.skipped)
        loop = build_loop(ready, around, journal)
        ending = Ending(state, limits)
        with _leaving_readings(run, state, group, watchdog, ending):
            try:
                loop.run()
            except ClipftError as error:
                error.__context__ = error.__cause__ = None
                ending.error = error.with_traceback(None)
        ending.metric, ending.best_step = loop.scoreboard.metric, loop.scoreboard.best_step
        return ending


@contextlib.contextmanager
def _leaving_readings(
    run: RunFolder, state: RunState, group: Group, watchdog: Watchdog, ending: Ending
) -> Any:
    def leave(host_bytes: int, ran_out: bool = False) -> None:
        with contextlib.suppress(ClipftError):  # a full disk is the checkpoint's to report
            leave_reading(run, state.plan, host_bytes, host.memory_ceiling(watchdog.shares_machine), ran_out)

    if group.is_first:
        leave(watchdog.read().total)
        watchdog.report = leave
    try:
        yield
    finally:
        watchdog.stop_reporting()
    if isinstance(ending.error, DoesNotFitError) and (group.is_first or not ending.error.on_every_rank):
        leave(watchdog.peak, ran_out=True)
    elif group.is_first:
        run.last_reading.unlink(missing_ok=True)
