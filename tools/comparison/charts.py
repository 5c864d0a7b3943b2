"""Draws the line charts of the HTML report as inline SVG."""

import math
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

from hvdarts.tools.cell_picture import COLOURS

LEFT, TOP, RIGHT_MARGIN, BOTTOM_MARGIN = 52, 28, 10, 38
PALETTE = (*COLOURS, "#882255")
DASHES = ("none", "6 4", "1 4")  # These tell lines apart once the colours run out.


class Curve(NamedTuple):
    """One line of a chart. `style` is an index that selects its colour and dash pattern."""

    style: int
    name: str
    points: list[tuple[float, float]]  # An epoch and a value.
    faint: bool = False


def _ticks(low: float, high: float, min_step: float = 0) -> list[float]:
    """Return evenly spaced, round axis ticks that cover the range from `low` to `high`."""
    rough = (high - low) / 4 or abs(high) / 10 or 1
    power = 10 ** math.floor(math.log10(rough))
    step = max(min_step, next(power * n for n in (1, 2, 5, 10) if power * n >= rough))
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _stroke(style: int) -> str:
    """Return the SVG colour and dash attributes for a chart's curve. `style` is its index."""
    cycle, colour = divmod(style, len(PALETTE))
    return f'stroke="{PALETTE[colour]}" stroke-dasharray="{DASHES[cycle % len(DASHES)]}"'


def swatch(style: int) -> str:
    """Return a short SVG line for a legend, in the colour and dashes of curve number `style`."""
    line = f'<path d="M0 9H20" stroke-width="4" {_stroke(style)}/>'
    return f'<svg class="swatch" width="20" height="16">{line}</svg>'


def line_chart(
    title: str,
    curves: list[Curve],
    size: tuple[int, int] = (300, 220),
    y_range: tuple[float, ...] = (),
    stage_ends: Iterable[float] = (),
) -> str:
    """Return an SVG line chart of `curves` against the epoch, or "" if they have no points.

    The y axis also spans the values in `y_range`, so that several charts can share one scale. A
    dashed vertical line is drawn at each epoch in `stage_ends`.
    """
    points = [point for curve in curves for point in curve.points]
    if not points:
        return ""
    (width, height), values = size, [*y_range, *(y for _, y in points)]
    right, bottom = width - RIGHT_MARGIN, height - BOTTOM_MARGIN
    x_ticks = _ticks(0, max(x for x, _ in points), min_step=1)
    y_ticks = _ticks(min(values), max(values))

    def x_at(value: float) -> float:
        return round(LEFT + (right - LEFT) * value / x_ticks[-1], 1)

    def y_at(value: float) -> float:
        return round(bottom - (bottom - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    parts = [f'<text x="20" y="14" font-weight="bold" font-size="13">{escape(title)}</text>']
    for tick in y_ticks:
        parts.append(f'<path d="M{LEFT} {y_at(tick)}H{right}" stroke="#ddd"/>')
        parts.append(f'<text x="{LEFT - 5}" y="{y_at(tick) + 4}" text-anchor="end">{tick:g}</text>')
    parts += [
        f'<text x="{x_at(t)}" y="{bottom + 15}" text-anchor="middle">{t:g}</text>' for t in x_ticks
    ]
    parts.append(
        f'<text x="{(LEFT + right) / 2}" y="{height - 8}" text-anchor="middle">Epoch</text>'
    )
    parts += [
        f'<path d="M{x_at(epoch)} {TOP}V{bottom}" stroke="#888" stroke-dasharray="3 3">'
        "<title>A new stage begins</title></path>"
        for epoch in stage_ends
    ]
    for style, name, curve_points, faint in (curve for curve in curves if curve.points):
        # The first point comes twice, so that a run of one epoch shows as a dot.
        path = " ".join(f"{x_at(x)},{y_at(y)}" for x, y in curve_points[:1] + curve_points)
        parts.append(
            f'<polyline points="{path}" fill="none" {_stroke(style)} stroke-linecap="round" '
            f'stroke-width="{2 if len(curve_points) > 1 else 6}" opacity="{0.3 if faint else 1}">'
            f"<title>{escape(name)}</title></polyline>"
        )
    box = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<svg {box} font-size="11">{"".join(parts)}</svg>'
