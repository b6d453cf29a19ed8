"""What `clipft fit` tried and chose, in words."""

import shlex
from collections.abc import Mapping
from typing import Any

from clipft.config.recipes import as_overrides
from clipft.config.schema import Config
from clipft.fitting.criterion import Judgement
from clipft.fitting.record import Candidate, FitRecord
from clipft.fitting.search import TOO_SLOW
from clipft.reporting.report import Section
from clipft.run.result import Remarks
from clipft.util.units import format_seconds

_HEADINGS = ("trial", "settings", "blend", "score", "accuracy", "drift", "time")
_SAME_IN_EVERY_TRIAL = ("train.batch_size", "loss.extra_captions")


def plan_line(record: FitRecord, max_time: float) -> str:
    return (
        f"Fit: trials use {record.pictures:,} pictures of the training data, and are judged on about "
        f"{record.held_out:,} of them that they do not train on. "
        f"The time allowed is {format_seconds(max_time)}."
    )


def base_line(base: Candidate) -> str:
    return f"Base model: score {base.score:.3f}, accuracy {base.accuracy:.3f}"


def trial_line(record: FitRecord, seconds_left: float) -> str:
    number, settings, blend, score, accuracy, *_ = _trial_rows(record)[-1]
    result = f"score {score}, accuracy {accuracy}" if blend else score
    return f"Trial {number} ({settings}): {result}; {format_seconds(max(0, seconds_left))} left"


def cross_validation_line(base: Judgement, tuned: Judgement, is_better: bool) -> str:
    gain = "a clear gain" if is_better else "no clear gain"
    return (
        f"Cross-validation of the best trial, on the other training pictures: accuracy "
        f"{base.accuracy:.3f} to {tuned.accuracy:.3f}, which is {gain}."
    )


def choice_lines(record: FitRecord) -> list[str]:
    if record.winner is None or not record.chosen:
        return [_why_the_base(record)]
    lines = [
        f"Trial {record.winner + 1} wins at a blend of {record.blend:g}, with a score of "
        f"{_winning_candidate(record).score:.3f}.",
        f"Now training: {' '.join(as_overrides(record.chosen))}",
    ]
    if limit := record.chosen.get("data.max_pictures"):
        lines.append(
            f"The time allows training on only {limit:,} of the pictures. A higher fit.max_time uses more."
        )
    return lines


def remarks(record: FitRecord) -> Remarks:
    def advise(config: Config, summary: Mapping[str, Any]) -> list[str]:
        if record.winner is None:
            return [_why_the_base(record)]
        if summary["verdict"] in ("better", None):
            return []
        return [
            "It was better on a part of the training data. Check that the validation data is of the same "
            "kind, or bring more of both."
        ]

    note = (
        f"Each trial was judged on about {record.held_out:,} pictures that were set aside from the "
        "training data. The score is the probability given to a right answer, and drift is how far the "
        "embeddings of unrelated pictures and captions moved. "
        "The winner was chosen by these figures, so they flatter it."
    )
    command = "" if record.winner is None else _train_command(record)
    return Remarks(
        {"chosen": as_overrides(record.chosen or {})},
        [f"Chosen: {command}"] if command else [],
        [Section("What fit tried", note, _HEADINGS, _trial_rows(record), command)],
        advise,
    )


def _trial_rows(record: FitRecord) -> list[list[str]]:
    """Each trial at its best blend, and then the winner."""
    rows = [["", "the base model", *_figures(record.base), ""]] if record.base else []
    for number, trial in enumerate(record.trials, 1):
        shown = {
            key: value
            for key, value in trial.recipe.items()
            if key not in _SAME_IN_EVERY_TRIAL and value is not None
        }
        figures = _figures(trial.best) if trial.candidates else ["", trial.failure or "", "", ""]
        rows.append([str(number), " ".join(as_overrides(shown)), *figures, format_seconds(trial.seconds)])
    if record.winner is not None:
        rows.append(["chosen", f"trial {record.winner + 1}", *_figures(_winning_candidate(record)), ""])
    return rows


def _figures(candidate: Candidate) -> list[str]:
    figures = candidate.score, candidate.accuracy, candidate.drift
    return [f"{candidate.blend:g}", *(f"{figure:.3f}" for figure in figures)]


def _winning_candidate(record: FitRecord) -> Candidate:
    return next(each for each in record.trials[record.winner or 0].candidates if each.blend == record.blend)


def _why_the_base(record: FitRecord) -> str:
    if not any(trial.probability for trial in record.trials):
        reason = "No trial could be finished, so the result is the base model."
        is_time = all(trial.failure == TOO_SLOW for trial in record.trials)
        return f"{reason} Raise fit.max_time." if is_time else reason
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
    typed = [word for word in record.typed if word.partition("=")[0] not in replaced]
    return shlex.join(["clipft", "train", *typed, *chosen])
