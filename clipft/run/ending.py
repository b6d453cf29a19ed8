"""What a launch leaves behind: `model/`, `summary.json` and `report.html`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from clipft.checkpoint.run_folder import SUMMARY, RunFolder
from clipft.checkpoint.state import RunState
from clipft.config.recipes import as_overrides
from clipft.config.schema import Config
from clipft.errors import ClipftError, DivergedError, DoesNotFitError, Interrupted
from clipft.inference.verdict import measure_change, verdict_of
from clipft.memory.watch import Watchdog
from clipft.memory.workload import Limits
from clipft.models.build import stored_model
from clipft.parallel.group import Group
from clipft.reporting import console
from clipft.reporting.fit_text import Record, train_command
from clipft.reporting.report import write_report
from clipft.reporting.score_table import score_rows
from clipft.reporting.verdict_text import command, verdict_lines
from clipft.run.request import Request
from clipft.training.stops import OutOfTime
from clipft.util import files

_STATUSES = {
    Interrupted: "interrupted",
    OutOfTime: "out_of_time",
    DivergedError: "diverged",
    DoesNotFitError: "out_of_memory",
}


@dataclass(frozen=True)
class Ending:
    state: RunState
    limits: Limits
    error: ClipftError | None
    metric: str | None
    best_step: int | None
    shared_pictures: int
    reading: Sequence[str]

    @property
    def best_score(self) -> float:
        lines = (line for line in self.state.evaluations if line["step"] == self.best_step)
        return next((line["eval"].get(self.metric, 0.0) for line in lines), 0.0)

    @property
    def status(self) -> str:
        if self.error:
            return _STATUSES.get(type(self.error), "failed")
        return "finished" if self.state.is_complete else "stopped_early"


def conclude(request: Request, run: RunFolder, ending: Ending, watchdog: Watchdog) -> dict[str, Any]:
    config, fit = request.config, asdict(request.fit) if request.fit else None
    if not ending.error:
        stored = stored_model(config, run.checkpoints()[ending.state.step])
        with files.replacing(run.path / "model") as folder:
            stored.source.write_model(folder, stored.table.with_aliases(stored.weights()))
    summary = _summary(config, run, ending, watchdog)
    if fit:
        summary["chosen"] = as_overrides(fit["chosen"])
    verdict = verdict_lines(config, summary, ending.best_score, fit)
    try:
        files.write_json(run.path / SUMMARY, summary)
        write_report(run.path, summary, verdict, ending.reading, fit)
    except ClipftError as error:
        if not ending.error:
            raise
        console.warn(str(error).splitlines()[0])  # the run's own failure matters more
    _announce(config, run, ending, summary, fit)
    if not ending.error:
        console.say("\n" + "\n".join(verdict))
    return summary


def conclude_search(config: Config, run: RunFolder, stop: ClipftError, group: Group) -> dict[str, Any]:
    """For a launch of `fit` that stops before it has chosen."""
    summary = {"status": _STATUSES[type(stop)], "verdict": None, "chosen": None, "steps": 0}
    summary |= {"model": config.model.name, "run_dir": str(run.path), "message": str(stop)}
    group.first(partial(files.write_json, run.path / SUMMARY, summary))
    console.say(
        f"The trials so far are saved. Continue with: {command(config, 'resume', f'ckpt={run.path}')}"
    )
    if not isinstance(stop, OutOfTime):
        raise stop
    return summary


def _summary(config: Config, run: RunFolder, ending: Ending, watchdog: Watchdog) -> dict[str, Any]:
    state = ending.state
    scores = {line["step"]: line["eval"] for line in state.evaluations}
    before, after, change = scores.get(0), scores.get(state.step) if state.step else None, None
    if before and after and ending.metric:
        change = measure_change(run.path, ending.metric, state.step, before, after)
    watchdog.read()
    return {
        "status": ending.status,
        "verdict": change and verdict_of(change),
        "change": change,
        "steps": state.step,
        "total_steps": state.total_steps,
        "before": before,
        "after": after,
        "metric": ending.metric,
        "best_step": ending.best_step,
        "shared_pictures": ending.shared_pictures,
        "samples": state.seen - state.skipped,
        "skipped": state.skipped,
        "seconds": state.seconds,
        "host_peak_bytes": watchdog.peak,
        "device_peak_bytes": watchdog.device_peak,
        "host_limit_bytes": ending.limits.host,
        "device_limit_bytes": ending.limits.device,
        "model": config.model.name,
        "precision": state.precision,
        "plan": state.plan,
        "run_dir": str(run.path),
        "message": str(ending.error) if ending.error else None,
    }


def _announce(
    config: Config, run: RunFolder, ending: Ending, summary: dict[str, Any], fit: Record | None
) -> None:
    if summary["skipped"]:
        console.warn(
            f"{summary['skipped']:,} samples were left out; {run.path / 'skipped.jsonl'} names them."
        )
    if ending.error:
        if checkpoints := run.checkpoints():
            console.say(f"The last checkpoint is {checkpoints[max(checkpoints)].path}")
        if isinstance(ending.error, OutOfTime):
            console.say(str(ending.error))
        if isinstance(ending.error, OutOfTime | Interrupted):
            console.say(f"Continue with: {command(config, 'resume', f'ckpt={run.path}')}")
        return
    if summary["before"] and summary["after"]:
        console.table("Scores", ["", "before", "after"], score_rows(summary["before"], summary["after"]))
    if ending.status == "stopped_early":
        console.say(f"Stopped early, after {config.eval.patience} evaluations without a new best.")
    if fit and fit["winner"] is not None:
        console.say(f"Chosen: {train_command(fit)}")
    console.say(f"Model: {run.path / 'model'}\nReport: {run.path / 'report.html'}")
