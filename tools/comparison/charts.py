"""Line charts as inline SVG."""

import math
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

from hvdarts.tools.cell_picture import COLOURS

LEFT, TOP, RIGHT_MARGIN, BOTTOM_MARGIN = 52, 28, 10, 38
PALETTE = (*COLOURS, "#882255")
DASHES = ("none", "6 4", "1 4")  # For lines whose colours come round again.


class Curve(NamedTuple):
    style: int
    name: str
    points: list[tuple[float, float]]  # An epoch and a value.


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Round numbers that cover the range."""
    rough = (high - low) / 4 or abs(high) / 10 or 1
    power = 10 ** math.floor(math.log10(rough))
    step = max(least_step, next(power * n for n in (1, 2, 5, 10) if power * n >= rough))
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _stroke(style: int) -> str:
    turn, colour = divmod(style, len(PALETTE))
    return f'stroke="{PALETTE[colour]}" stroke-dasharray="{DASHES[turn % len(DASHES)]}"'


def swatch(style: int) -> str:
    line = f'<path d="M0 9H20" stroke-width="4" {_stroke(style)}/>'
    return f'<svg class="swatch" width="20" height="16">{line}</svg>'


def chart(
    title: str,
    curves: list[Curve],
    size: tuple[int, int] = (300, 220),
    covering: tuple[float, ...] = (),
    marks: Iterable[float] = (),
) -> str:
    """Charts that are `covering` the same values have the same axis. `marks` are epochs."""
    points = [point for curve in curves for point in curve.points]
    if not points:
        return ""
    (width, height), values = size, [*covering, *(y for _, y in points)]
    right, bottom = width - RIGHT_MARGIN, height - BOTTOM_MARGIN
    across = _ticks(0, max(x for x, _ in points), least_step=1)
    up = _ticks(min(values), max(values))

    def x_at(value: float) -> float:
        return round(LEFT + (right - LEFT) * value / across[-1], 1)

    def y_at(value: float) -> float:
        return round(bottom - (bottom - TOP) * (value - up[0]) / (up[-1] - up[0]), 1)

    parts = [f'<text x="20" y="14" font-weight="bold" font-size="13">{escape(title)}</text>']
    for tick in up:
        parts.append(f'<path d="M{LEFT} {y_at(tick)}H{right}" stroke="#ddd"/>')
        parts.append(f'<text x="{LEFT - 5}" y="{y_at(tick) + 4}" text-anchor="end">{tick:g}</text>')
    parts += [
        f'<text x="{x_at(t)}" y="{bottom + 15}" text-anchor="middle">{t:g}</text>' for t in across
    ]
    parts.append(
        f'<text x="{(LEFT + right) / 2}" y="{height - 8}" text-anchor="middle">Epoch</text>'
    )
    parts += [
        f'<path d="M{x_at(mark)} {TOP}V{bottom}" stroke="#888" stroke-dasharray="3 3">'
        "<title>A new stage begins</title></path>"
        for mark in marks
    ]
    for style, name, own in curves:
        # The first point comes twice, so that a run of one epoch shows as a dot.
        path = " ".join(f"{x_at(x)},{y_at(y)}" for x, y in own[:1] + own)
        parts.append(
            f'<polyline points="{path}" fill="none" {_stroke(style)} stroke-linecap="round" '
            f'stroke-width="{2 if len(own) > 1 else 6}"><title>{escape(name)}</title></polyline>'
        )
    box = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<svg {box} font-size="11">{"".join(parts)}</svg>'
