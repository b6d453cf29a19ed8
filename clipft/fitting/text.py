"""What `clipft fit` tried and chose, in words."""

import math
import shlex
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clipft.config.recipes import as_overrides
from clipft.config.schema import Config
from clipft.fitting.record import Candidate, FitRecord
from clipft.reporting.report import Plot, Section
from clipft.run.result import Remarks
from clipft.util.units import format_seconds

MAY_HAVE_FORGOTTEN = (
    "Only a large change to the model gave this gain, so it may have forgotten other subjects. eval.general "
    "measures that, and a lower train.blend limits it."
)
_HEADINGS = ("trial", "settings", "judged on", "blend", "score", "accuracy", "drift", "time")
_SHOWN = ("tune.mode", "tune.text_blocks", "optim.lr", "train.steps")
_WORTH_LABELLING = 0.01  # of accuracy, for twice the pictures


def plan_line(record: FitRecord, seconds_left: float) -> str:
    return (
        f"Fit: the trials are cross-validated on {record.pictures:,} pictures of the training data; "
        f"{format_seconds(max(0, seconds_left))} left"
    )


def too_little_time(missing: float, config: Config) -> str:
    minutes = math.ceil((config.fit.max_time + missing) / 60)
    return (
        f"This model cannot be trained here in {format_seconds(config.fit.max_time)}.\n"
        f"Use fit.max_time={minutes}m or more, or a smaller model."
    )


def base_line(base: Candidate) -> str:
    return f"Base model: score {base.score:.3f}, accuracy {base.accuracy:.3f}"


def trial_line(record: FitRecord, seconds_left: float) -> str:
    number, settings, judged, blend, score, accuracy, *_ = _trial_row(record, len(record.trials))
    result = f"score {score}, accuracy {accuracy} on {judged}" if blend else score
    return f"Trial {number} ({settings}): {result}; {format_seconds(max(0, seconds_left))} left"


def first_answer_line(folder: Path) -> str:
    return f"Until the run ends, {folder / 'model'} holds a first model, with fitted heads."


def choice_lines(record: FitRecord) -> list[str]:
    training = f"Now training: {' '.join(as_overrides(record.chosen or {}))}"
    if record.fallback:
        return ["The rest of the time goes to one long run, which is judged at its end.", training]
    if record.winner is None:
        return [_why_the_base(record)]
    score = _winning_candidate(record).score
    return [
        f"Trial {record.winner + 1} wins at a blend of {record.blend:g}, with a score of {score:.3f}.",
        training,
    ]


def remarks(record: FitRecord) -> Remarks:
    curve = _learning_curve(record)

    def advise(config: Config, summary: Mapping[str, Any]) -> list[str]:
        if record.winner is None:
            return [_why_the_base(record)]
        if summary["verdict"] in ("better", None):
            return []
        advice = "Check that the validation data is of the same kind, or bring more of both."
        advice = advice if config.data.val else "More pictures would give a firmer verdict."
        return [f"It was better on a part of the training data. {advice}"]

    note = (
        "Each trial was judged on training pictures that were left out of it. The score is the probability "
        "given to a right answer, and drift is how far the embeddings of unrelated pictures and captions "
        "moved. The winner was chosen by these figures, so they flatter it."
    )
    command = _train_command(record) if record.winner is not None and not record.fallback else ""
    sections = [Section("What fit tried", note, _HEADINGS, _trial_rows(record), command)]
    lines = [f"Chosen: {command}", record.outlook] if command else []
    if command and (limit := (record.chosen or {}).get("data.max_pictures")):
        lines.append(f"There was time for only {limit:,} pictures. A higher fit.max_time uses more.")
    if curve:
        method = "Each point is the accuracy of fitted heads on the same held-out training pictures."
        plot = Plot(curve, "training pictures", "accuracy")
        sections.insert(
            0, Section("Would more pictures help?", f"{_labelling_advice(curve)} {method}", plot=plot)
        )
        lines.append(_labelling_advice(curve))
    summary = {
        "chosen": as_overrides(record.chosen or {}),
        "learning_curve": [list(point) for point in curve],
    }
    return Remarks(summary, list(filter(None, lines)), sections, advise)


def _learning_curve(record: FitRecord) -> list[tuple[int, float]]:
    """All the points are from one recipe, and from the folds that they have in common."""
    smaller = [trial for trial in record.tried("curve") if trial.candidates]
    if not (smaller and record.is_held_out):
        return []
    trials = [*smaller, record.trials[smaller[0].part_of or 0]]
    folds = min(len(trial.accuracies) for trial in trials)
    return sorted({trial.pictures: statistics.fmean(trial.accuracies[:folds]) for trial in trials}.items())


def _labelling_advice(curve: list[tuple[int, float]]) -> str:
    """A curve flattens, so only its last stretch says what lies ahead."""
    (few, low), (many, high) = curve[-2:][0], curve[-1]
    is_rising = min((high - low) / math.log2(max(2, many / few)), 1 - high) >= _WORTH_LABELLING
    advice = (
        "more pictures would probably help" if is_rising else "more pictures of the same kind may not help"
    )
    return f"Accuracy went from {low:.3f} with {few:,} pictures to {high:.3f} with {many:,}, so {advice}."


def _trial_rows(record: FitRecord) -> list[list[str]]:
    """Each trial at its best blend, and then the winner."""
    rows = [["", "the base model", "", *_figures(record.base), ""]] if record.base else []
    rows += [_trial_row(record, number + 1) for number in range(len(record.trials))]
    if record.winner is not None and not record.fallback:
        rows.append(["chosen", f"trial {record.winner + 1}", "", *_figures(_winning_candidate(record)), ""])
    return rows


def _trial_row(record: FitRecord, number: int) -> list[str]:
    trial = record.trials[number - 1]
    words = as_overrides({key: trial.recipe[key] for key in _SHOWN if trial.recipe.get(key) is not None})
    settings = " ".join(words) + (f", on {trial.share:.0%} of the pictures" if trial.share < 1 else "")
    if not trial.candidates:
        return [str(number), settings, "", "", trial.failure or "", "", "", format_seconds(trial.seconds)]
    kind = "held out" if record.is_held_out else "that the starting model may know"
    judged = f"{len(trial.probability):,} {'reserved' if trial.stage == 'reserve' else kind}"
    return [str(number), settings, judged, *_figures(trial.best), format_seconds(trial.seconds)]


def _figures(candidate: Candidate) -> list[str]:
    figures = candidate.score, candidate.accuracy, candidate.drift
    return [f"{candidate.blend:g}", *(f"{figure:.3f}" for figure in figures)]


def _winning_candidate(record: FitRecord) -> Candidate:
    return next(each for each in record.trials[record.winner or 0].candidates if each.blend == record.blend)


def _why_the_base(record: FitRecord) -> str:
    if not any(trial.probability for trial in record.trials):
        return "No trial could be finished, so the result is the base model. The report has the reasons."
    return (
        "No trial clearly beat the base model on the pictures that were set aside, so the result is the base "
        "model. Check that the captions match their pictures, or bring more pictures or more time."
    )


def _train_command(record: FitRecord) -> str:
    recipe = record.chosen or {}
    chosen = as_overrides(recipe)
    replaced = {word.partition("=")[0] for word in chosen}
    if recipe.get("tune.mode", "lora") != "lora":  # `train` refuses settings with no effect
        replaced |= {"tune.rank", "tune.alpha"}
    if recipe.get("tune.mode") == "head":
        replaced |= {"tune.head_steps", "optim.head_lr"}
    typed = [word for word in record.typed if word.partition("=")[0] not in replaced]
    return shlex.join(["clipft", "train", *typed, *chosen])
