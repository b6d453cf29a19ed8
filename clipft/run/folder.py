"""Claim a run folder, and bring it to the step that a launch starts from. Only the first rank writes."""

import contextlib
import os
import shutil
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from clipft.checkpoint.bucket import Bucket, is_bucket
from clipft.checkpoint.fit_record import FIT
from clipft.checkpoint.format import OPTIMIZER
from clipft.checkpoint.mirror import Mirror
from clipft.checkpoint.run_folder import OWN_DATA, OWN_WEIGHTS, SUMMARY, RunFolder
from clipft.checkpoint.state import RunState
from clipft.config.convert import replaced
from clipft.config.model_folders import run_around
from clipft.config.schema import LogConfig
from clipft.errors import ConfigError
from clipft.inference.verdict import RANKS
from clipft.memory import readings
from clipft.parallel.group import Group
from clipft.reporting import console
from clipft.reporting.journal import METRICS, Journal, carry_over, read_lines
from clipft.reporting.report import EXAMPLES
from clipft.reporting.trackers import Trackers
from clipft.run.placing import folder_for, refuse_if_used
from clipft.run.request import Request, after_restart
from clipft.util import files


def claim(request: Request, group: Group, stack: contextlib.ExitStack) -> tuple[Request, RunFolder]:
    """The first rank chooses the folder and the checkpoint for all, since machines can disagree on them."""
    was_restarted = any(group.gather(group.job.restarts))
    first = group.first(lambda: after_restart(request) if was_restarted else request)
    with group.together():
        if first.checkpoint and not first.checkpoint.path.is_dir():
            raise ConfigError(
                f"Rank {group.rank} cannot see {first.checkpoint.path}. Put run.dir on a shared disk."
            )
    run = group.first(lambda: _lock(first, stack))
    request = replace(request, origin=first.origin, fit=first.fit)
    if not first.origin and (kept := group.first(partial(_keep_starting_weights, request, run))):
        first = request = replace(request, config=replaced(request.config, {"model.pretrained": kept}))
    if was_restarted:  # it may have found the recipe chosen, or an earlier reader
        request = replace(request, config=first.config)
    return request.in_folder(str(run.path)), run


def begin(request: Request, run: RunFolder, state: RunState) -> list[dict[str, Any]]:
    """Returns the evaluations so far, with those made after the checkpoint was written."""
    earlier = request.origin.run if request.origin and request.origin.run else run
    if _is_in_place(request, run):
        run.set_aside_after(state.step)
    elif request.checkpoint:
        _bring_along(request.checkpoint.path, earlier, run, state.step)
    run.write_config(state.config, state.withheld)
    # Trackers know a run by its id. A new folder is a new run, which may branch off an earlier one.
    run.note(id=(_is_in_place(request, run) and run.header.get("id")) or uuid.uuid4().hex[:12])
    readings.clear(run)
    if request.fit:
        request.fit.write(run.path)
    else:  # a `fit` that failed to start in this folder must not be taken for this run's
        (run.path / FIT).unlink(missing_ok=True)
    has_history = request.checkpoint is not None and (earlier != run or _is_in_place(request, run))
    is_rescored = request.checkpoint and request.checkpoint.state.validation_fingerprint not in (
        "",
        state.validation_fingerprint,
    )
    carry_over(earlier.path, run.path, state.step if has_history else None, outdates_scores=bool(is_rescored))
    if is_rescored:
        run.note(best_step=0)
    for stale in (SUMMARY, "report.html"):
        (run.path / stale).unlink(missing_ok=True)
    console.say(f"Run: {run.path}" + (f", from step {state.step}" if request.origin else ""))
    logged = [line for line in read_lines(run.path / METRICS) if "eval" in line]
    by_step = {line["step"]: line for line in (*state.evaluations, *logged)}
    return [by_step[step] for step in sorted(by_step)]


def open_journal(
    config: LogConfig, run: RunFolder, state: RunState, on_gpu: bool, stack: contextlib.ExitStack
) -> Journal:
    trackers = Trackers(config.trackers, run.path, run.header["id"], state.step, state.config)
    stack.callback(trackers.close)
    return stack.enter_context(contextlib.closing(Journal(run.path, trackers, in_background=on_gpu)))


def _lock(request: Request, stack: contextlib.ExitStack) -> RunFolder:
    run, named = folder_for(request.config), request.config.run.dir
    stack.enter_context(run.locked())
    if not (is_in_place := _is_in_place(request, run)):
        refuse_if_used(run, named)
        if request.origin and request.origin.run and (data := request.origin.run.path / OWN_DATA).is_dir():
            _link_folder(data, run.path / OWN_DATA)
    if named and is_bucket(named):
        Bucket(named).mark()
    if bucket := Bucket.of(run):
        stack.enter_context(Mirror(run, bucket, request.config.checkpoint.keep, is_in_place))
    return run


def _keep_starting_weights(request: Request, run: RunFolder) -> str | None:
    """The run that they come from overwrites its `model/` and deletes its checkpoints if it goes on."""
    weights = Path(request.config.model.pretrained or "")
    if not (weights.is_absolute() and weights.is_dir() and run_around(weights)):
        return None
    _link_folder(weights, run.path / OWN_WEIGHTS, without=OPTIMIZER)
    return str(run.path / OWN_WEIGHTS)


def _is_in_place(request: Request, run: RunFolder) -> bool:
    return bool(request.origin and request.origin.run and request.origin.run.path.samefile(run.path))


def _bring_along(checkpoint: Path, earlier: RunFolder, run: RunFolder, step: int) -> None:
    """The new folder must stand on its own, even if this launch is killed before it saves."""
    sources = {step: checkpoint}
    best = earlier.header.get("best_step")
    if best in earlier.checkpoints() and best <= step:
        sources[best] = earlier.checkpoint_path(best)
    for number, source in sources.items():
        _link_folder(source, run.checkpoint_path(number))
    if best in sources:
        run.note(best_step=best)
    for name in (EXAMPLES, RANKS):
        # Written even if empty, since a start that failed in this folder may have left another model's.
        files.write_json(run.path / name, files.read_json(earlier.path / name) if earlier != run else {})


def _link_folder(source: Path, path: Path, without: str = "") -> None:
    with files.replacing(path) as target:
        for file in (file for file in source.rglob("*") if file.is_file() and file.name != without):
            _link_or_copy(file, target / file.relative_to(source))


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
