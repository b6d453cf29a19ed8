"""What `clipft fit` tried and chose, in words."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

from clipft.config.recipes import as_overrides
from clipft.config.schema import Config
from clipft.fitting.record import FitRecord, Trial
from clipft.reporting.report import Plot, Section
from clipft.reporting.verdict_text import command
from clipft.run.launch import Launch
from clipft.run.result import Remarks, Result
from clipft.util.units import format_seconds

_HEADINGS = ("trial", "judged on", "blend", "score", "accuracy", "time")
_WORTH_LABELLING = 0.01  # of accuracy, for twice the pictures
FIRST_MODEL = "Until the run ends, {} holds a first model, with fitted heads."
ONLY_HEADS = "There was time only for the heads. With {}, deeper layers train too."
NO_GAIN = "The deeper layers gained nothing on the items that were set aside, so they are not kept."
TOO_FEW_PICTURES = "There was time for only {:,} pictures. A higher fit.max_time uses more."
THE_BASE = (
    "No trial clearly beat the base model on the pictures that were set aside, so the result is the base "
    "model. Unless it was already good, check the pictures' captions or items, or bring more pictures or "
    "more time."
)


def trial_line(record: FitRecord, trial: Trial, seconds_left: float) -> str:
    name, judged, _, score, accuracy, _ = _row(record, trial)
    result = trial.failure
    if not result:
        base = trial.judged(0.0)
        result = f"score {base.score:.3f} to {score}, accuracy {base.accuracy:.3f} to {accuracy} on {judged}"
    return f"Trial of {name}: {result}; {format_seconds(max(0, seconds_left))} left"


def outlook(record: FitRecord, result: Result) -> str:
    if not record.most_steps:
        return record.outlook
    if (state := result.state).step >= 0.9 * record.most_steps or result.status != "finished":
        return ""
    needed = state.seconds * record.most_steps / state.step
    return (
        f"The time cut the run short, at {state.step:,} of the recipe's {record.most_steps:,} steps. "
        f"With {max_time(needed)}, it makes them all."
    )


def remarks(record: FitRecord, launch: Launch) -> Remarks:
    def advise(config: Config, summary: Mapping[str, Any]) -> list[str]:
        if record.is_base or summary["verdict"] in ("better", None):
            return [THE_BASE] * record.is_base
        advice = "Check that the validation data is of the same kind, or bring more of both."
        advice = advice if config.data.val else "More pictures would give a firmer verdict."
        return [f"It was better on a part of the training data. {advice}"]

    note = (
        "Each trial was judged on training pictures that were left out of it. The score is the probability "
        "given to a right answer."
    )
    chosen, curve, trials = "" if record.is_base else _train_command(record), record.curve, record.trials
    rows = [*record.earlier_rows, *(_row(record, trial) for trial in trials)]
    if first := next((trial for trial in trials if trial.folds), None):
        rows.insert(0, ["the base model", *_row(record, first, 0.0)[1:-1], ""])
    sections = [Section("What fit tried", note, _HEADINGS, rows, chosen)]
    lines = [f"Chosen: {chosen}"] if chosen else []
    if not record.is_repeatable:
        lines.append("The run's length changed late, so that line gives a slightly different model.")
    if record.outlook:
        more = command(launch.config, "resume", f"ckpt={launch.folder.path}", "fit.max_time=TIME")
        lines += [record.outlook, f"Go on with: {more}"]
    if curve:
        method = "Each point is the accuracy of fitted heads on the same held-out training pictures."
        plot, advice = Plot(curve, "training pictures", "accuracy"), labelling_advice(curve)
        sections.insert(0, Section("Would more pictures help?", f"{advice} {method}", plot=plot))
        lines.append(advice)
    summary: dict[str, Any] = {
        "chosen": as_overrides(record.chosen or {}),
        "learning_curve": [*map(list, curve)],
    }
    summary["cut_short"] = bool(record.outlook)
    return Remarks(summary, lines, sections, advise, takes_last=not launch.config.eval.every_steps)


def labelling_advice(curve: list[tuple[int, float]]) -> str:
    """A curve flattens, so only its last stretch says what lies ahead."""
    (few, low), (many, high) = curve[-2:][0], curve[-1]
    is_rising = min((high - low) / math.log2(max(2, many / few)), 1 - high) >= _WORTH_LABELLING
    advice = "more pictures " + ("would probably help" if is_rising else "of the same kind may not help")
    return f"Accuracy went from {low:.3f} with {few:,} pictures to {high:.3f} with {many:,}, so {advice}."


def _row(record: FitRecord, trial: Trial, blend: float | None = None) -> list[str]:
    name = "the deep run" if trial is record.deep else "the heads"
    name += f" on {trial.share:.0%} of the pictures" if trial.share < 1 else ""
    if trial.failure:
        return [name, "", "", trial.failure, "", ""]
    judged = trial.judged(blend)
    kind = "held out" if record.is_held_out else "that the starting model may know"
    figures = f"{trial.blend if blend is None else blend:g}", f"{judged.score:.3f}", f"{judged.accuracy:.3f}"
    seconds = format_seconds(sum(fold.seconds for fold in trial.folds))
    return [name, f"{len(judged.probability):,} {kind}", *figures, seconds]


def _train_command(record: FitRecord) -> str:
    chosen = as_overrides(record.chosen or {})
    keys = {word.partition("=")[0] for word in chosen}
    typed = [word for word in record.typed if word.partition("=")[0] not in keys]
    return shlex.join(["clipft", "train", *typed, *chosen])


def max_time(seconds: float) -> str:
    minutes = math.ceil(seconds / 60)
    return f"fit.max_time={minutes + -minutes % (5 if minutes > 10 else 1)}m"
