"""Claim a run folder, and bring it to the step that a launch starts from. Only the first rank writes."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from clipft.checkpoint.bucket import Bucket, is_bucket
from clipft.checkpoint.classifier import ARRAYS, SETTINGS
from clipft.checkpoint.format import OPTIMIZER, Checkpoint, RunState
from clipft.checkpoint.locate import Origin
from clipft.checkpoint.mirror import Mirror
from clipft.checkpoint.run_folder import CORRECTIONS, OWN_DATA, OWN_WEIGHTS, RECORDS, SUMMARY, RunFolder
from clipft.config.model_folders import is_checkpoint, run_around
from clipft.config.schema import Config
from clipft.data.datasets import Datasets
from clipft.data.holdout.apart import PICTURES
from clipft.data.holdout.corrections import write_rows
from clipft.reporting import console
from clipft.reporting.journal import carry_over, logged_evaluations
from clipft.reporting.report import EXAMPLES
from clipft.run.request import Request
from clipft.util import files

RANKS = "ranks.json"


def folder_for(config: Config) -> RunFolder:
    """For a run in a bucket, this is its local copy."""
    if not (named := config.run.dir):
        return RunFolder.named_after(config.model.name or "")
    return Bucket(named).local if is_bucket(named) else RunFolder(Path(named).expanduser().absolute())


def refuse_if_used(run: RunFolder, named: str | None) -> None:
    if named and is_bucket(named):
        Bucket(named).refuse_if_used()
    run.refuse_if_used()


def earlier_run(config: Config) -> Origin | None:
    weights = Path(config.model.pretrained or "")
    if not (weights.is_absolute() and weights.is_dir() and (run := run_around(weights))):
        return None
    return Origin(RunFolder(run), Checkpoint(weights) if is_checkpoint(weights) else None)


def claim(request: Request, stack: contextlib.ExitStack) -> tuple[RunFolder, dict[str, str]]:
    """The locked folder, and the keys of the config that now point into it."""
    run, named, origin = folder_for(request.config), request.config.run.dir, request.origin
    stack.enter_context(run.locked())
    if not _is_in_place(origin, run):
        refuse_if_used(run, named)
        for name in RECORDS:  # of a start that failed here
            (run.path / name).unlink(missing_ok=True)
        if origin and origin.run and (data := origin.run.path / OWN_DATA).is_dir():
            _link_folder(data, run.path / OWN_DATA)
    if named and is_bucket(named):
        Bucket(named).mark()
    changes = {"run.dir": str(run.path)}
    if not origin and earlier_run(request.config):
        # That run overwrites its `model/` and deletes its checkpoints if it goes on.
        _link_folder(Path(request.config.model.pretrained or ""), run.path / OWN_WEIGHTS, without=OPTIMIZER)
        changes["model.pretrained"] = str(run.path / OWN_WEIGHTS)
    return run, changes


def open_mirror(request: Request, run: RunFolder, stack: contextlib.ExitStack) -> Mirror | None:
    if not (bucket := Bucket.of(run)):
        return None
    mirror = Mirror(run, bucket, request.config.checkpoint.keep, _is_in_place(request.origin, run))
    return stack.enter_context(mirror)


def describe(run: RunFolder, config: dict[str, Any], withheld: list[str], data: Datasets) -> None:
    """From here on, the folder is a run that `resume` can continue."""
    run.note()
    if (pictures := data.validation.pictures) and pictures != run.path / PICTURES:
        with files.replacing(run.path / PICTURES) as temporary:
            shutil.copyfile(pictures, temporary)  # a link would share the cache's fate
    if config["data"]["corrections"]:
        with files.replacing(run.path / CORRECTIONS) as temporary:
            write_rows(temporary, data.train.sources_read[0].corrections)
    else:
        (run.path / CORRECTIONS).unlink(missing_ok=True)
    run.write_config(config, withheld)
    for stale in (SUMMARY, "report.html"):
        (run.path / stale).unlink(missing_ok=True)


def begin(run: RunFolder, origin: Origin | None, state: RunState, data: Datasets) -> list[dict[str, Any]]:
    """Returns the evaluations so far, with those made after the checkpoint was written."""
    earlier, checkpoint = origin.run if origin else None, origin.checkpoint if origin else None
    run.note()
    if is_in_place := _is_in_place(origin, run):
        run.set_aside_after(state.step)
    elif checkpoint:
        _bring_along(checkpoint.path, earlier, run, state.step)
    describe(run, state.config, state.withheld, data)
    # Trackers know a run by its id. A new folder is a new run, which may branch off an earlier one.
    run.note(id=(is_in_place and run.header.get("id")) or uuid.uuid4().hex[:12])
    is_rescored = bool(
        checkpoint and checkpoint.state.validation_fingerprint not in ("", state.validation_fingerprint)
    )
    history = state.step if checkpoint and earlier else None
    carry_over((earlier or run).path, run.path, history, outdates_scores=is_rescored)
    if is_rescored:
        run.note(best_step=0)
    console.say(f"Run: {run.path}, from step {state.step}" if origin else f"Run: {run.path}")
    by_step = {line["step"]: line for line in (*state.evaluations, *logged_evaluations(run.path))}
    return [by_step[step] for step in sorted(by_step)]


def _is_in_place(origin: Origin | None, run: RunFolder) -> bool:
    return bool(origin and origin.run and origin.run.path.samefile(run.path))


def _bring_along(checkpoint: Path, earlier: RunFolder | None, run: RunFolder, step: int) -> None:
    """The new folder must stand on its own, even if this launch is killed before it saves."""
    _link_folder(checkpoint, run.checkpoint_path(step))
    if not earlier:
        return
    if (best := earlier.header.get("best_step")) in earlier.checkpoints() and best <= step:
        _link_folder(earlier.checkpoint_path(best), run.checkpoint_path(best))
        run.note(best_step=best)
    for name in (EXAMPLES, RANKS, PICTURES, ARRAYS, SETTINGS):
        if (earlier.path / name).exists():
            _link_or_copy(earlier.path / name, run.path / name)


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
