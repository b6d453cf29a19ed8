"""A run's verdict in words, for the end of the console's output and the top of the report."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from clipft.config.schema import Config
from clipft.reporting.console import counted
from clipft.reporting.score_table import score_name

_FEW = 100  # pictures or groups. With fewer, an accuracy's interval is about ten points wide on each side

Summary = Mapping[str, Any]


def verdict_lines(
    config: Config, summary: Summary, advise: Callable[[Config, Summary], list[str]]
) -> list[str]:
    """The verdict first, then what it rests on, then what to try."""
    if summary["verdict"]:
        return [headline(summary), *_grounds(summary), *advise(config, summary)]
    evaluate = command(config, "eval", f"ckpt={summary['run_dir']}")
    if summary["model_step"] is None:
        return [f"There is no verdict until the run has finished. To score it as it is, run: {evaluate}"]
    if summary["shared_pictures"]:
        reason = f"There is no verdict. {left_out(summary['shared_pictures'], 0)}"
        return [reason, f"To measure it on other pictures, run: {evaluate} data.val=HELD_OUT_DATA"]
    return [
        "Nothing was measured, so it is not known whether the model is better.",
        f"To measure it, add data.val_fraction=0.1, or run: {evaluate} data.val=HELD_OUT_DATA",
        *advise(config, summary),
    ]


def left_out(shared: int, scored: int) -> str:
    reason = "the model trains on them, on copies of them, or on their groups"
    if not scored:
        return f"None of the {shared:,} validation pictures can be scored, because {reason}."
    return (
        f"The scores leave out {shared:,} of the {shared + scored:,} validation pictures, because {reason}. "
        "`clipft audit` names them."
    )


def headline(summary: Summary) -> str:
    metric, change = summary["metric"], summary["change"]
    before, after = (summary[when][metric] for when in ("before", "after"))
    low, high = change["interval"]
    return (
        f"{summary['verdict'].capitalize()}: {score_name(metric)} went from {before:.3f} to {after:.3f}, "
        f"a change of {change['value']:+.3f} (95% interval {low:+.3f} to {high:+.3f})."
    )


def _grounds(summary: Summary) -> Iterator[str]:
    before, after = summary["before"], summary["after"]
    if summary["picked_from"] > 1:
        yield (
            f"The model is step {summary['model_step']:,}, the best of {summary['picked_from']} that were "
            "scored. The interval is wider to allow for that choice."
        )
    if summary["shared_pictures"]:
        yield left_out(summary["shared_pictures"], after["images"])
    if summary["verdict"] != "unclear":
        return
    low, high = summary["change"]["interval"]
    if low > 0 or high < 0:
        yield "The change may come only from giving the common answers more or less often."
        if "balanced_top1" in before:
            was, now = before["balanced_top1"], after["balanced_top1"]
            yield f"Balanced accuracy went from {was:.3f} to {now:.3f}."
    yield from size_doubts(after, [summary["change"]])


def size_doubts(scores: Summary, changes: Iterable[Summary]) -> Iterator[str]:
    """A set that shows any of the `changes` is large enough."""
    pictures, groups = scores["images"], scores.get("groups", scores["images"])
    if groups < _FEW and all(change["interval"][0] <= 0 <= change["interval"][1] for change in changes):
        size = counted(pictures, "picture")
        apart = f", of which only {groups} are independent," if groups < pictures else ""
        yield f"A validation set of {size}{apart} is too small to tell."
    if scores.get("items", scores.get("classes", scores["captions"])) == 1:
        yield "There is only one possible answer, so any model scores 1.000."


def advice_on_training(config: Config, summary: Summary) -> list[str]:
    if summary["verdict"] == "worse":
        lower = (config.optim.lr or 0.0) / 5
        return [
            f"Keep the base model, or train again with a lower rate, such as optim.lr={lower:.1g}. "
            "`clipft fit` chooses the rate, and `clipft inspect` shows what is wrong with the data."
        ]
    if summary["verdict"] == "unclear" and summary["model_step"] == summary["steps"]:
        longer = command(
            config, "resume", f"ckpt={summary['run_dir']}", f"train.steps={4 * summary['steps']}"
        )
        return [f"To see whether more training helps: {longer}"]
    return []


def command(config: Config, name: str, *arguments: str) -> str:
    """A command for this run. It repeats the settings that a saved config may not switch on."""
    words = ["clipft", name, *arguments]
    if name == "resume" and config.parallel.procs > 1:
        words.append(f"parallel.procs={config.parallel.procs}")
    if config.model.runs_own_code:
        words.append("model.trust_remote_code=true")
    return shlex.join(words)
