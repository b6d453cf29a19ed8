"""Take a run folder, and bring it to the step that a launch starts from. For the first rank only."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from clipft.checkpoint.run_folder import RunFolder
from clipft.checkpoint.state import RunState
from clipft.config.schema import Config
from clipft.memory import readings
from clipft.reporting import console
from clipft.reporting.journal import METRICS, Journal, carry_over, read_lines
from clipft.reporting.report import EXAMPLES
from clipft.reporting.trackers import Trackers
from clipft.run.request import Request
from clipft.util import files


def claim(request: Request, stack: contextlib.ExitStack) -> str:
    config = request.config
    run = (
        RunFolder(Path(config.run.dir).expanduser().absolute())
        if config.run.dir
        else RunFolder.named_after(config.model.name or "")
    )
    stack.enter_context(run.locked())
    if not _is_in_place(request, run):
        run.refuse_if_used()
    return str(run.path)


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
    has_history = request.checkpoint is not None and (earlier != run or _is_in_place(request, run))
    carry_over(earlier.path, run.path, state.step if has_history else None)
    for stale in ("summary.json", "report.html"):
        (run.path / stale).unlink(missing_ok=True)
    console.say(f"Run: {run.path}" + (f", from step {state.step}" if request.origin else ""))
    logged = [line for line in read_lines(run.path / METRICS) if "eval" in line]
    by_step = {line["step"]: line for line in (*state.evaluations, *logged)}
    return [by_step[step] for step in sorted(by_step)]


def open_journal(
    config: Config, run: RunFolder, state: RunState, on_gpu: bool, stack: contextlib.ExitStack
) -> Journal:
    trackers = Trackers(config.log.trackers, run.path, run.header["id"], state.step, state.config)
    stack.callback(trackers.close)
    return stack.enter_context(contextlib.closing(Journal(run.path, trackers, in_background=on_gpu)))


def _is_in_place(request: Request, run: RunFolder) -> bool:
    return bool(request.origin and request.origin.run and request.origin.run.path.samefile(run.path))


def _bring_along(checkpoint: Path, earlier: RunFolder, run: RunFolder, step: int) -> None:
    """The new folder must stand on its own, even if this launch is killed before it saves."""
    sources = {step: checkpoint}
    best = earlier.header.get("best_step")
    if best in earlier.checkpoints() and best <= step:
        sources[best] = earlier.checkpoint_path(best)
    for number, source in sources.items():
        with files.replacing(run.checkpoint_path(number)) as target:
            for file in filter(Path.is_file, source.rglob("*")):
                _link_or_copy(file, target / file.relative_to(source))
    if best in sources:
        run.note(best_step=best)
    if examples := files.read_json(earlier.path / EXAMPLES):
        files.write_json(run.path / EXAMPLES, examples)


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
