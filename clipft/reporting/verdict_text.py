"""A run's verdict in words, for the end of the console's output and the top of the report."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from clipft.config.schema import Config
from clipft.reporting.score_table import score_name

_FEW_PICTURES = 100  # with fewer, an accuracy's interval is about ten points wide on each side


def verdict_lines(config: Config, summary: Mapping[str, Any], best_score: float) -> list[str]:
    """The verdict first, then the reasons to doubt it, then what to try."""
    evaluate = command(config, "eval", f"ckpt={summary['run_dir']}")
    if not (summary["before"] or summary["after"]):
        return [
            "Nothing was measured, so it is not known whether the model is better.",
            f"To measure it, train with data.val_fraction=0.1, or run: {evaluate} data.val=HELD_OUT_DATA",
        ]
    if not summary["verdict"]:
        return [f"There is no verdict, since only one end of the run was scored. Run: {evaluate}"]
    metric, change = summary["metric"], summary["change"]
    before, after = (summary[when][metric] for when in ("before", "after"))
    low, high = change["interval"]
    headline = (
        f"{summary['verdict'].capitalize()}: {score_name(metric)} went from {before:.3f} to {after:.3f}, "
        f"a change of {change['value']:+.3f} (95% interval {low:+.3f} to {high:+.3f})."
    )
    return [headline, *_doubts(summary), *_advice(config, summary, best_score)]


def _doubts(summary: Mapping[str, Any]) -> Iterator[str]:
    if shared := summary["shared_pictures"]:
        yield (
            f"The training data holds {shared:,} of the validation pictures too, which flatters the score. "
            "Take them out, or use data.val_fraction."
        )
    if (pictures := summary["after"]["images"]) < _FEW_PICTURES and summary["verdict"] == "unclear":
        yield f"A validation set of {pictures} picture{'s' * (pictures != 1)} is too small to tell."


def _advice(config: Config, summary: Mapping[str, Any], best_score: float) -> Iterator[str]:
    run, best = summary["run_dir"], summary["best_step"]
    if best not in (None, summary["steps"]) and best_score > summary["before"][summary["metric"]]:
        export = command(config, "export", "ckpt=best", f"run.dir={run}", "out=best-model")
        yield f"Step {best} scored best, and model/ holds the last step. To get it: {export}"
    elif summary["verdict"] == "worse":
        lower = (config.optim.lr or 0.0) / 5
        yield (
            f"Keep the base model, or train again with a lower rate, such as optim.lr={lower:.1g}. "
            "`clipft inspect` shows whether the captions match their pictures."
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
