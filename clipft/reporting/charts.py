"""A line chart as inline SVG, so that the report needs no script and no network."""

import math
import statistics
from collections.abc import Sequence
from html import escape

_WIDTH, _HEIGHT = 480, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 12, 26
_MAX_POINTS = 400

Points = Sequence[tuple[float, float]]


def line_chart(title: str, points: Points, *, limit: float | None = None, keep_peaks: bool = False) -> str:
    """`limit` is drawn as a dashed line, unless it is so far above that it would flatten the curve."""
    if not points:
        return ""
    points = _downsampled(points, keep_peaks)
    highest = max(value for _, value in points)
    shown_limit = limit if limit and limit < 4 * highest else None
    x_ticks, y_ticks = _ticks(points[-1][0], least=1), _ticks(max(highest, shown_limit or 0))
    x_end = max(points[-1][0], 1)

    def x(step: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * step / x_end

    def y(value: float) -> float:
        return _HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * value / y_ticks[-1]

    def horizontal_line(value: float, kind: str) -> str:
        return f'<path class="{kind}" d="M{_LEFT} {y(value):.1f}H{_WIDTH - _RIGHT}"/>'

    marks = [horizontal_line(tick, "grid") for tick in y_ticks]
    if shown_limit:
        marks.append(horizontal_line(shown_limit, "limit"))
    marks += [f'<text x="{_LEFT - 6}" y="{y(t) + 4:.1f}" text-anchor="end">{t:.4g}</text>' for t in y_ticks]
    marks += [
        f'<text x="{x(t):.1f}" y="{_HEIGHT - 8}" text-anchor="middle">{t:.0f}</text>'
        for t in x_ticks
        if t <= x_end
    ]
    marks.append(f'<polyline points="{" ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in points)}"/>')
    marks += [f'<circle cx="{x(a):.1f}" cy="{y(b):.1f}" r="3"/>' for a, b in points if len(points) <= 30]
    label = escape(title)
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(marks)}</svg>'
    return f"<figure><figcaption>{label}</figcaption>{svg}</figure>"


def _downsampled(points: Points, keep_peaks: bool) -> Points:
    size, summary = math.ceil(len(points) / _MAX_POINTS), max if keep_peaks else statistics.fmean
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(group[-1][0], summary([value for _, value in group])) for group in groups]


def _ticks(highest: float, least: float = 0) -> list[float]:
    """Round values from 0 to `highest` or just past it."""
    rough = (highest if highest > 0 else 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = max(least, next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough))
    return [step * count for count in range(max(1, math.ceil(highest / step - 1e-9)) + 1)]
