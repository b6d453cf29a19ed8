"""A run's verdict in words, for the end of the console's output and the top of the report."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from clipft.config.schema import Config
from clipft.reporting.fit_text import Record, why_the_base
from clipft.reporting.score_table import score_name

_FEW_PICTURES = 100  # with fewer, an accuracy's interval is about ten points wide on each side


def verdict_lines(
    config: Config, summary: Mapping[str, Any], best_score: float, fit: Record | None = None
) -> list[str]:
    """The verdict first, then the reasons to doubt it, then what to try."""
    if fit and fit["winner"] is None:
        return [*verdict_lines(config, summary, best_score)[:1] * bool(summary["verdict"]), why_the_base(fit)]
    evaluate = command(config, "eval", f"ckpt={summary['run_dir']}")
    if not (summary["before"] or summary["after"]):
        return [
            "Nothing was measured, so it is not known whether the model is better.",
            f"To measure it, add data.val_fraction=0.1, or run: {evaluate} data.val=HELD_OUT_DATA",
        ]
    if not summary["verdict"]:
        return [f"There is no verdict, since only one end of the run was scored. Run: {evaluate}"]
    return [headline(summary), *_doubts(summary), *_advice(config, summary, best_score)]


def headline(summary: Mapping[str, Any]) -> str:
    metric, change = summary["metric"], summary["change"]
    before, after = (summary[when][metric] for when in ("before", "after"))
    low, high = change["interval"]
    return (
        f"{summary['verdict'].capitalize()}: {score_name(metric)} went from {before:.3f} to {after:.3f}, "
        f"a change of {change['value']:+.3f} (95% interval {low:+.3f} to {high:+.3f})."
    )


def _doubts(summary: Mapping[str, Any]) -> Iterator[str]:
    if shared := summary["shared_pictures"]:
        yield (
            f"The training data holds {shared:,} of the validation pictures too, which flatters the score. "
            "Take them out, or use data.val_fraction."
        )
    if summary["verdict"] == "unclear":
        yield from size_doubts(summary["after"])


def size_doubts(scores: Mapping[str, Any]) -> Iterator[str]:
    if (pictures := scores["images"]) < _FEW_PICTURES:
        yield f"A validation set of {pictures} picture{'s' * (pictures != 1)} is too small to tell."
    if min(scores["captions"], scores.get("classes", 2)) == 1:
        yield "There is only one possible answer, so any model scores 1.000."


def _advice(config: Config, summary: Mapping[str, Any], best_score: float) -> Iterator[str]:
    run, best = summary["run_dir"], summary["best_step"]
    if best not in (None, summary["steps"]) and best_score > summary["before"][summary["metric"]]:
        export = command(config, "export", "ckpt=best", f"run.dir={run}", "out=best-model")
        yield f"Step {best} scored best, and model/ holds the last step. To get it: {export}"
    elif "chosen" in summary:
        if summary["verdict"] != "better":
            yield (
                "It was better on a part of the training data. Check that the validation data is of the same "
                "kind, or bring more of both."
            )
    elif summary["verdict"] == "worse":
        lower = (config.optim.lr or 0.0) / 5
        yield (
            f"Keep the base model, or train again with a lower rate, such as optim.lr={lower:.1g}. "
            "`clipft fit` chooses the rate, and `clipft inspect` shows what is wrong with the data."
        )
    elif summary["verdict"] == "unclear":
        longer = command(config, "resume", f"ckpt={run}", f"train.steps={4 * summary['steps']}")
        yield f"To see whether more training helps: {longer}"


def command(config: Config, name: str, *arguments: str) -> str:
    """A command for this run. It repeats the settings that a saved config may not switch on."""
    words = ["clipft", name, *arguments]
    words += [f"parallel.procs={config.parallel.procs}"] * (name == "resume" and config.parallel.procs > 1)
    words += ["model.trust_remote_code=true"] * config.model.runs_own_code
    return shlex.join(words)
