"""What `clipft fit` tried and chose, in words. Each function takes the contents of `fit.json`."""

import shlex
from collections.abc import Mapping
from typing import Any

from clipft.config.recipes import as_overrides
from clipft.util.units import format_seconds

Record = Mapping[str, Any]
TRIAL_HEADINGS = ("trial", "settings", "blend", "score", "accuracy", "drift", "time")
_SAME_IN_EVERY_TRIAL = ("train.batch_size", "loss.extra_captions")


def plan_line(record: Record, max_time: float) -> str:
    trained = record["pictures"] - record["held_out"]
    return (
        f"Fit: trials train on {trained:,} pictures, and are judged on {record['held_out']:,} others from "
        f"the training data. The time allowed is {format_seconds(max_time)}."
    )


def base_line(record: Record) -> str:
    return f"Base model: score {record['base']['score']:.3f}, accuracy {record['base']['accuracy']:.3f}"


def trial_line(record: Record, seconds_left: float) -> str:
    number, settings, blend, score, accuracy, *_ = trial_rows(record)[-1]
    result = f"score {score}, accuracy {accuracy}" if blend else score
    return f"Trial {number} ({settings}): {result}; {format_seconds(max(0, seconds_left))} left"


def trial_rows(record: Record) -> list[list[str]]:
    """Each trial at its best blend, and then the winner."""
    rows = [["", "the base model", *_figures(record["base"]), ""]] if record["base"] else []
    for number, trial in enumerate(record["trials"], 1):
        shown = {key: value for key, value in trial["recipe"].items() if key not in _SAME_IN_EVERY_TRIAL}
        best = max(trial["candidates"], key=lambda candidate: candidate["merit"], default=None)
        figures = _figures(best) if best else ["", trial["failure"], "", ""]
        settings = " ".join(as_overrides({key: value for key, value in shown.items() if value is not None}))
        rows.append([str(number), settings, *figures, format_seconds(trial["seconds"])])
    if record["winner"] is not None:
        rows.append(["chosen", f"trial {record['winner'] + 1}", *_figures(_chosen_candidate(record)), ""])
    return rows


def _figures(candidate: Record) -> list[str]:
    return [f"{candidate['blend']:g}", *(f"{candidate[name]:.3f}" for name in ("score", "accuracy", "drift"))]


def _chosen_candidate(record: Record) -> Record:
    candidates = record["trials"][record["winner"]]["candidates"]
    return next(candidate for candidate in candidates if candidate["blend"] == record["blend"])


def choice_lines(record: Record) -> list[str]:
    if record["winner"] is None:
        return [why_the_base(record)]
    lines = [
        f"Trial {record['winner'] + 1} wins at a blend of {record['blend']:g}, with a score of "
        f"{_chosen_candidate(record)['score']:.3f}.",
        f"Now training: {' '.join(as_overrides(record['chosen']))}",
    ]
    if limit := record["chosen"].get("data.max_pictures"):
        lines.append(
            f"The time allows training on only {limit:,} of the pictures. A higher fit.max_time uses more."
        )
    return lines


def why_the_base(record: Record) -> str:
    if not any(trial["probability"] for trial in record["trials"]):
        reason = "No trial could be finished, so the result is the base model."
        is_time = all("time" in trial["failure"] for trial in record["trials"])
        return reason + " Raise fit.max_time." * is_time
    return (
        f"No trial clearly beat the base model on the {record['held_out']:,} pictures that were set aside, "
        "so the result is the base model. Check that the captions match their pictures, or "
        "bring more pictures or more time."
    )


def train_command(record: Record) -> str:
    chosen = as_overrides(record["chosen"])
    replaced = {word.partition("=")[0] for word in chosen}
    if record["chosen"].get("tune.mode", "lora") != "lora":  # `train` refuses settings with no effect
        replaced |= {"tune.rank", "tune.alpha"}
    typed = [word for word in record["typed"] if word.partition("=")[0] not in replaced]
    return shlex.join(["clipft", "train", *typed, *chosen])
