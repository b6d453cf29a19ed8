"""Put runs side by side: their scores, and the settings in which they differ.

clipft compare runs/first runs/second
"""

from typing import Any

from clipft.checkpoint.locate import run_named
from clipft.commands.call import Call
from clipft.config.convert import lookup, walk
from clipft.config.schema import Config
from clipft.errors import ConfigError
from clipft.reporting import console
from clipft.reporting.score_table import score_name, score_rows
from clipft.util.units import format_seconds

JSON = True
WORDS = "RUN", "run folders"


def run(call: Call) -> None:
    from clipft.config.recipes import as_typed
    from clipft.config.saved import from_saved

    names = call.options.words
    if len(names) < 2:
        raise ConfigError("Name two run folders or more: clipft compare runs/first runs/second")
    runs = [run_named(name) for name in names]
    configs, summaries = [from_saved(run.read_config()[0]) for run in runs], [run.summary for run in runs]
    keys = [
        key for key, _, _ in walk(Config) if key != "run.dir" and len({lookup(c, key) for c in configs}) > 1
    ]
    settings = [{key: lookup(config, key) for key in keys} for config in configs]
    newest = (max(run.checkpoints().items(), default=(0, None))[1] for run in runs)
    if len({checkpoint.state.validation_fingerprint for checkpoint in newest if checkpoint} - {""}) > 1:
        console.warn("These runs were scored on different validation data, so their scores do not compare.")
    if call.json:
        call.emit(
            [
                {"run": name, "summary": s, "settings": own}
                for name, s, own in zip(names, summaries, settings, strict=True)
            ]
        )
        return
    facts = [_facts(summary) for summary in summaries]
    rows = [
        [name, *(each.get(name, "") for each in facts)] for name in dict.fromkeys(n for f in facts for n in f)
    ]
    console.table(
        "Results", ["", *names], rows + score_rows(*(each.get("after") or {} for each in summaries))
    )
    if keys:
        rows = [[key, *(as_typed(key, own[key]) for own in settings)] for key in keys]
        console.table("Settings that differ", ["", *names], rows)
    else:
        console.say("The settings are the same.")


def _facts(summary: dict[str, Any]) -> dict[str, str]:
    """A run that was killed, or is still going, has no summary."""
    facts = {"status": summary.get("status", "unfinished").replace("_", " ")}
    if "seconds" in summary:
        facts |= {"steps": f"{summary['steps']:,}", "time": format_seconds(summary["seconds"])}
    if summary.get("model_step"):
        facts["the model's step"] = f"{summary['model_step']:,}"
    if summary.get("before") and (metric := summary["metric"]):
        facts[f"base model's {score_name(metric)}"] = f"{summary['before'][metric]:.3f}"
    if change := summary.get("change"):
        low, high = change["interval"]
        facts |= {
            "verdict": summary["verdict"],
            "change": f"{change['value']:+.3f} [{low:+.2f}, {high:+.2f}]",
        }
    return facts
