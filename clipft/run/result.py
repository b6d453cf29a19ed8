"""What a launch leaves behind: `model/`, `summary.json` and `report.html`, which all describe one step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from clipft.checkpoint.classifier import Classifier
from clipft.checkpoint.format import RunState
from clipft.checkpoint.run_folder import OWN_WEIGHTS, SUMMARY
from clipft.config.schema import Config
from clipft.data.datasets import Datasets
from clipft.data.sources.labels import class_of
from clipft.errors import ClipftError, DivergedError, DoesNotFitError, Interrupted
from clipft.inference.classifying import training_classes
from clipft.inference.open_model import OpenModel
from clipft.inference.scores import verdict_of
from clipft.memory.workload import Limits
from clipft.reporting import console
from clipft.reporting.classes import changes_since_earlier, say_classes
from clipft.reporting.journal import SKIPPED, read_lines
from clipft.reporting.report import Section, write_report
from clipft.reporting.score_table import score_rows
from clipft.reporting.verdict_text import advice_on_training, command, verdict_lines
from clipft.run.launch import Launch
from clipft.run.verdict import classes_compared, keep_scores, kept_scores, score_blends
from clipft.training.loop import OutOfTime
from clipft.util import files

STATUSES = {
    Interrupted: "interrupted",
    OutOfTime: "out_of_time",
    DivergedError: "diverged",
    DoesNotFitError: "out_of_memory",
}


@dataclass(frozen=True)
class Result:
    state: RunState
    data: Datasets
    limits: Limits
    error: ClipftError | None
    metric: str | None

    @property
    def status(self) -> str:
        if self.error:
            return next((name for kind, name in STATUSES.items() if isinstance(self.error, kind)), "failed")
        return "finished" if self.state.is_complete else "stopped_early"


@dataclass(frozen=True)
class Remarks:
    """What a caller that chose the settings adds to the result."""

    summary: Mapping[str, Any] = field(default_factory=dict)
    lines: Sequence[str] = ()
    sections: Sequence[Section] = ()
    advise: Callable[[Config, Mapping[str, Any]], list[str]] = advice_on_training
    takes_last: bool = False  # even if a run that was extended had scored better before


def conclude(launch: Launch, result: Result, remarks: Remarks | None = None) -> dict[str, Any]:
    """Returns the summary. The run's error is raised, unless it only ran out of time."""
    write = partial(_write_results, launch, result, remarks or Remarks())
    if result.error and not result.error.on_every_rank:
        summary = write() if launch.group.is_first else {}
    else:  # the others wait, since torchrun kills every rank as soon as one exits with an error
        summary = launch.group.first(write)
    if result.error and not isinstance(result.error, OutOfTime):
        raise result.error
    return summary


def _write_results(launch: Launch, result: Result, remarks: Remarks) -> dict[str, Any]:
    folder, model_step = launch.folder, None
    scores = {line["step"]: line["eval"] for line in result.state.evaluations}
    comparison = {"verdict": None, "change": None, "before": scores.get(0), "after": None}
    if not result.error:
        model_step = result.state.step if remarks.takes_last else _model_step(launch, result)
        model = OpenModel(launch.config, folder.checkpoints()[model_step])
        with files.replacing(folder.path / "model") as target:
            model.stored.write(target)
        classifier = training_classes(launch.config, result.data.train, result.data.val)
        if result.data.val and result.metric:
            comparison, calibrated = _compare(launch, result, model, classifier)
            classifier = calibrated or classifier
        if classifier:
            classifier.write(folder.path / "model")
        comparison["classes"] = classifier and classifier.classes
    summary = {"status": result.status, **comparison, "model_step": model_step, **_facts(launch, result)}
    summary |= remarks.summary
    verdict = verdict_lines(launch.config, summary, remarks.advise)
    verdict += _since_earlier_run(launch.config, summary)
    try:
        files.write_json(folder.path / SUMMARY, summary)
        write_report(folder.path, summary, verdict, result.data.reading, remarks.sections)
    except ClipftError as error:
        if not result.error:
            raise
        console.warn(str(error).splitlines()[0])  # the run's own failure matters more
    if summary["skipped"]:
        console.warn(
            f"Left out {console.counted(summary['skipped'], 'sample')}: see {folder.path / SKIPPED}."
        )
    if result.error:
        _say_how_to_go_on(launch, result.error)
    else:
        _announce(launch, summary, [*remarks.lines], verdict)
    return summary


def _since_earlier_run(config: Config, summary: Mapping[str, Any]) -> list[str]:
    weights = config.model.pretrained or "none"
    earlier = Classifier.read(Path(weights))
    if not (summary.get("classes") and (earlier or weights.endswith(OWN_WEIGHTS))):
        return []
    now = set(map(class_of, summary["classes"]))
    dropped = [name for name in (earlier.classes if earlier else ()) if class_of(name) not in now]
    return list(changes_since_earlier(summary.get("by_class", ()), dropped))


def _model_step(launch: Launch, result: Result) -> int:
    """The best scored step that has a whole checkpoint, or else the last."""
    checkpoints, last = launch.folder.checkpoints(), result.state.step
    scored = (line for line in result.state.evaluations if line["step"] in checkpoints)
    for line in (
        sorted(scored, key=lambda line: -line["eval"].get(result.metric, 0)) if result.data.val else ()
    ):
        if line["step"] == last or not (damage := checkpoints[line["step"]].damage(with_optimizer=False)):
            return line["step"]
        console.warn(f"Step {line['step']} scored better, but its checkpoint is damaged: {damage}.")
    return last


def _compare(
    launch: Launch, result: Result, model: OpenModel, classes: Classifier | None
) -> tuple[dict[str, Any], Classifier | None]:
    """With the classifier that was calibrated on the way."""
    assert model.checkpoint and result.data.val and result.metric
    folder, step = launch.folder.path, model.checkpoint.state.step
    logged = {line["step"]: line["eval"] for line in result.state.evaluations}
    base, tuned = kept_scores(folder, 0), kept_scores(folder, step)
    is_kept = base and tuned and base.pictures_digest == tuned.pictures_digest and logged.keys() >= {0, step}
    if base and tuned and is_kept and (tuned.classifier or not classes):
        before, after = logged[0], logged[step]
    else:  # the run came from a lone checkpoint or an earlier release, or its validation data has changed
        base, tuned = score_blends(model, result.data.validation, (0.0, 1.0), classes).values()
        before, after = base.plain(), tuned.plain()
        keep_scores(folder, 0, base, result.data.val)
        keep_scores(folder, step, tuned, result.data.val)
    picked_from = max(1, len(logged.keys() - {0}))
    change = tuned.change_from(base, picked_from)[result.metric]
    comparison = {
        "verdict": verdict_of(change),
        "change": change,
        "picked_from": picked_from,
        "before": before,
        "after": after,
    }
    if by_class := classes_compared(base, tuned):
        comparison["by_class"] = by_class
    return comparison, tuned.classifier


def _facts(launch: Launch, result: Result) -> dict[str, Any]:
    state, watchdog = result.state, launch.watchdog
    watchdog.read()
    return {
        "steps": state.step,
        "total_steps": state.total_steps,
        "replayed_steps": state.replayed_steps,
        "metric": result.metric,
        "best_step": launch.folder.header.get("best_step") or None,
        "shared_pictures": result.data.validation.shared_pictures,
        "samples": state.seen - state.skipped,
        "skipped": sum(line.get("key") != "*" for line in read_lines(launch.folder.path / SKIPPED)),
        "seconds": state.seconds,
        "host_peak_bytes": watchdog.peak,
        "device_peak_bytes": watchdog.device_peak,
        "host_limit_bytes": result.limits.host,
        "device_limit_bytes": result.limits.device,
        "model": launch.config.model.name,
        "precision": state.precision,
        "plan": state.plan,
        "run_dir": str(launch.folder.path),
        "message": str(result.error) if result.error else None,
    }


def _say_how_to_go_on(launch: Launch, error: ClipftError) -> None:
    if checkpoints := launch.folder.checkpoints():
        console.say(f"The last checkpoint is {checkpoints[max(checkpoints)].path}")
    if isinstance(error, OutOfTime):
        console.say(str(error))
    if isinstance(error, OutOfTime | Interrupted):
        console.say(f"Continue with: {command(launch.config, 'resume', f'ckpt={launch.folder.path}')}")


def _announce(launch: Launch, summary: dict[str, Any], lines: list[str], verdict: list[str]) -> None:
    if summary["after"]:
        console.table("Scores", ["", "before", "after"], score_rows(summary["before"], summary["after"]))
    say_classes(summary.get("by_class", ()))
    if summary["status"] == "stopped_early":
        lines.insert(0, f"Stopped early, after {launch.config.eval.patience} evaluations without a new best.")
    places = f"Model: {launch.folder.path / 'model'}", f"Report: {launch.folder.path / 'report.html'}"
    name, *wanted = ("classify", "out=labels.csv") if summary["classes"] else ("search", "query=TEXT")
    if launch.config.data.has_items:
        name, *wanted = "search", "query=PICTURE"
    use = command(launch.config, name, f"ckpt={launch.folder.path}", "images=FOLDER", *wanted)
    following = [] if summary["verdict"] == "worse" else [f"Use it with: {use}"]
    console.say("\n".join([*lines, *places, *following, "", *verdict]))
