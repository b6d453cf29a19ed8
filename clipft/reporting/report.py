"""`report.html`: one self-contained page, made from the other files of a run folder."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from clipft.reporting import fit_text
from clipft.reporting.charts import line_chart
from clipft.reporting.console import escape_html
from clipft.reporting.journal import METRICS, SKIPPED, read_lines
from clipft.reporting.report_examples import example_sections, table
from clipft.reporting.score_table import score_name, score_rows
from clipft.reporting.verdict_text import headline
from clipft.util.files import read_json, replacing
from clipft.util.units import GIB, format_bytes, format_seconds

EXAMPLES = "examples.json"
_SKIPS_SHOWN = 200
_CURVES = ("loss", "lr", "samples_per_second", "host_bytes", "device_bytes")
_IN_A_NOTEBOOK = (
    ".clipft figure {display: inline-block; width: 20em; max-width: 100%; margin: 0 1em 1em 0} "
    ".clipft text {font-size: 16px; fill: currentColor} .clipft circle {fill: #3b82f6} "
    ".clipft polyline {fill: none; stroke: #3b82f6; stroke-width: 2} .clipft .grid {stroke: #8884} "
    ".clipft .limit {stroke: #ea580c; stroke-dasharray: 6 4}"
)


def write_report(
    folder: Path,
    summary: Mapping[str, Any],
    verdict: Sequence[str],
    reading: Sequence[str],
    fit: fit_text.Record | None,
) -> None:
    facts = (
        f"{summary['model']} · {summary['status'].replace('_', ' ')} at step {summary['steps']:,} of "
        f"{summary['total_steps']:,} · {format_seconds(summary['seconds'])} · "
        f"peak RAM {format_bytes(summary['host_peak_bytes'])}"
    )
    config = (folder / "config.yaml").read_text("utf-8")
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; """
        """style-src 'unsafe-inline'">""",
        f"<title>{escape_html(folder.name)} · clipft</title>",
        f"<style>{resources.files('clipft.reporting').joinpath('report.css').read_text()}</style>",
        f"<h1>{escape_html(folder.name)}</h1><p>{escape_html(facts)}</p>",
        f'<div class="verdict {summary["verdict"] or ""}">',
        *(f"<p>{escape_html(line)}</p>" for line in verdict),
        "</div>",
        _scores(summary),
        *example_sections(read_json(folder / EXAMPLES)),
        _trials(fit),
        f"<h2>How the data was read</h2><pre>{escape_html(chr(10).join(reading))}</pre>",
        f'<h2>Training, by step</h2><div class="charts">{_charts(folder, summary)}</div>',
        _skipped(folder),
        f"<details><summary>Config</summary><pre>{escape_html(config)}</pre></details>",
    ]
    with replacing(folder / "report.html") as temporary:
        temporary.write_text("\n".join(page) + "</html>\n", "utf-8")


class Summary(dict[str, Any]):
    """What `summary.json` holds. A notebook shows it as the verdict and the curves."""

    def _repr_html_(self) -> str:
        said = (
            headline(self)
            if self.get("verdict")
            else f"No verdict. The run is {self['status'].replace('_', ' ')}."
        )
        charts = _charts(Path(self["run_dir"]), self) if "metric" in self else ""
        return (
            f'<div class="clipft"><style>{_IN_A_NOTEBOOK}</style><p><b>{escape_html(said)}</b></p>{charts}'
            f"<p>The report is {escape_html(Path(self['run_dir']) / 'report.html')}</p></div>"
        )


def _charts(folder: Path, summary: Mapping[str, Any]) -> str:
    curves: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for line in read_lines(folder / METRICS):
        values = {name: line.get(name) for name in _CURVES} | {
            "score": line.get("eval", {}).get(summary["metric"])
        }
        for name, value in values.items():
            if isinstance(value, int | float):
                curves[name].append((line["step"], value / GIB if name.endswith("bytes") else value))
    charts = [
        line_chart("Loss", curves["loss"]),
        line_chart(f"Validation: {score_name(summary['metric'])}", curves["score"])
        if curves["score"]
        else "",
        line_chart("Learning rate", curves["lr"]),
        line_chart("Samples a second", curves["samples_per_second"]),
    ]
    for side, name in (("host", "RAM"), ("device", "GPU memory")):
        if limit := summary[f"{side}_limit_bytes"]:
            title = f"{name} in GiB, of {format_bytes(limit)}"
            charts.append(line_chart(title, curves[f"{side}_bytes"], limit=limit / GIB, keep_peaks=True))
    return "".join(charts)


def _scores(summary: Mapping[str, Any]) -> str:
    names = [name for name in ("before", "after") if summary[name]]
    if not names:
        return ""
    rows = ([escape_html(cell) for cell in row] for row in score_rows(*(summary[name] for name in names)))
    return "<h2>Scores</h2><p>Brackets hold the 95% interval.</p>" + table(["", *names], rows)


def _trials(fit: fit_text.Record | None) -> str:
    if not fit:
        return ""
    note = (
        f"Each trial was judged on {fit['held_out']:,} pictures that were set aside from the training data. "
        "The score is the probability given to a right answer, and drift is how far the embeddings of "
        "unrelated pictures and captions moved. "
        "The winner was chosen by these figures, so they flatter it."
    )
    rows = (map(escape_html, row) for row in fit_text.trial_rows(fit))
    command = f"<pre>{escape_html(fit_text.train_command(fit))}</pre>" if fit["winner"] is not None else ""
    return f"<h2>What fit tried</h2><p>{note}</p>{table(fit_text.TRIAL_HEADINGS, rows)}{command}"


def _skipped(folder: Path) -> str:
    lines = read_lines(folder / SKIPPED)
    shown = [
        [escape_html(line.get(name)) for name in ("key", "source", "reason")]
        for line in itertools.islice(lines, _SKIPS_SHOWN)
    ]
    if not shown:
        return "<h2>Skipped samples</h2><p>None.</p>"
    note = f"<p>{len(shown) + sum(1 for _ in lines):,} in all; {SKIPPED} lists every one.</p>"
    return "<h2>Skipped samples</h2>" + note + table(["key", "source", "reason"], shown)
