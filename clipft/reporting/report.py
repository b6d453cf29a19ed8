"""`report.html`: one self-contained page, made from the other files of a run folder."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from clipft.reporting.classes import class_table, confusion_matrix
from clipft.reporting.journal import METRICS, SKIPPED, read_lines
from clipft.reporting.pages import relative, render
from clipft.reporting.score_table import score_name, score_rows
from clipft.reporting.verdict_text import headline
from clipft.util.files import read_json, replacing
from clipft.util.units import GIB, format_bytes

EXAMPLES = "examples.json"
_SKIPS_SHOWN, _MAX_POINTS = 200, 400


class Plot(NamedTuple):
    """A curve whose axes both start at 0."""

    points: Sequence[tuple[int, float]]
    x_label: str
    y_label: str

    def chart(self) -> dict[str, Any]:
        return _chart(self.y_label, sorted(self.points), 0) | {"x_label": self.x_label}


class Section(NamedTuple):
    """A further table or plot in the report, as plain text."""

    title: str
    note: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    command: str = ""
    plot: Plot | None = None


def write_report(
    folder: Path,
    summary: Mapping[str, Any],
    verdict: Sequence[str],
    reading: Sequence[str],
    sections: Sequence[Section],
) -> None:
    examples, retrievals = read_json(folder / EXAMPLES), defaultdict(list)
    for when in ("before", "after"):
        for found in examples.get(when) or ():
            retrievals[found["query"]].append((when, found))
    scored = [when for when in ("before", "after") if summary[when]]
    skips = (
        [
            relative(line.get("name", ""), line.get("source", ""))
            or f"{line.get('key')} in {line.get('source')}",
            line.get("reason"),
        ]
        for line in read_lines(folder / SKIPPED)
    )
    page = render(
        "report.html",
        title=folder.name,
        summary=summary,
        verdict=verdict,
        scored=scored,
        scores=scored and score_rows(*(summary[when] for when in scored)),
        classes=class_table(summary.get("by_class", ())),
        matrix=confusion_matrix(summary.get("by_class", ())),
        examples=examples,
        retrievals=retrievals,
        sections=sections,
        reading=reading,
        charts=_charts(folder, summary),
        skips=(shown := list(itertools.islice(skips, _SKIPS_SHOWN))),
        skip_count=len(shown) + sum(1 for _ in skips),
        config=(folder / "config.yaml").read_text("utf-8"),
    )
    with replacing(folder / "report.html") as temporary:
        temporary.write_text(page, "utf-8")


class Summary(dict[str, Any]):
    """What `summary.json` holds. A notebook shows it as the verdict and the curves."""

    def _repr_html_(self) -> str:
        charts = _charts(Path(self["run_dir"]), self) if "metric" in self else ()
        return render(
            "notebook.html", summary=self, headline=self.get("verdict") and headline(self), charts=charts
        )


def _charts(folder: Path, summary: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    titles = {"loss": "Loss", "score": f"Validation: {summary['metric'] and score_name(summary['metric'])}"}
    titles |= {"lr": "Learning rate", "samples_per_second": "Samples a second"}
    limits = {}
    for side, memory in (("host", "RAM"), ("device", "GPU memory")):
        if limit := summary[f"{side}_limit_bytes"]:
            titles[f"{side}_bytes"] = f"{memory} in GiB, of {format_bytes(limit)}"
            limits[f"{side}_bytes"] = limit / GIB
    curves = defaultdict(list)
    for line in read_lines(folder / METRICS):
        line["score"] = line.get("eval", {}).get(summary["metric"])
        for name in titles:
            if isinstance(value := line.get(name), int | float):
                curves[name].append((line["step"], value / GIB if name in limits else value))
    return (
        _chart(title, curves[name], limits.get(name, 0)) for name, title in titles.items() if curves[name]
    )


def _chart(title: str, points: list[tuple[int, float]], limit: float) -> dict[str, Any]:
    """A curve with a limit keeps its peaks. The limit is drawn unless it would flatten the curve."""
    size, merge = math.ceil(len(points) / _MAX_POINTS), max if limit else statistics.fmean
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    points = [(group[-1][0], merge([value for _, value in group])) for group in groups]
    highest, last_step = max(value for _, value in points), max(points[-1][0], 1)
    limit = limit if limit < 4 * highest else 0
    ticks = {"x_ticks": _ticks(last_step, least=1), "y_ticks": _ticks(max(highest, limit))}
    return {"title": title, "points": points, "limit": limit, "last_step": last_step, "x_label": "", **ticks}


def _ticks(highest: float, least: float = 0) -> list[float]:
    """Round values from 0 to `highest` or just past it."""
    rough = (highest if highest > 0 else 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = max(least, next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough))
    return [step * count for count in range(max(1, math.ceil(highest / step - 1e-9)) + 1)]
