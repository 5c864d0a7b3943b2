"""Defines a chart as plain data, and draws one chart for a paper or a grid of them for a page."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from hvdarts.tools.figures.style import COLUMN_WIDTH, line_style
from hvdarts.utils.errors import printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_GREY, _PALE_GREY = "#555555", "#d9d9d9"
_LINE_HEIGHT = 0.145  # In inches, of a line of a legend.
_MAX_MARKERS = 10  # On one curve.
_LegendEntries = dict[str, "Artist"]  # By label.


class Point(NamedTuple):
    x: float
    y: float
    bounds: tuple[float, float] | None = None  # An interval or a range around `y`.
    samples: Sequence[float] = ()  # The values whose mean is `y`.


@dataclass(frozen=True)
class Series:
    """The points of one line. `style` is an index that selects its colour, marker and dashes."""

    label: str
    style: int
    points: list[Point]
    is_faint: bool = False


@dataclass(frozen=True)
class Chart:
    """The content of one chart, of one of these kinds:

    - "curve": lines over epochs, with a band for the bounds;
    - "sweep": lines over `categories`, which `x` indexes, with error bars;
    - "scatter": points with error bars;
    - "ranking": as "scatter", but turned, so that each of `categories` is a row.
    """

    kind: Literal["curve", "sweep", "scatter", "ranking"]
    x_label: str
    y_label: str
    series: list[Series]
    title: str = ""
    categories: Sequence[str] = ()
    reference: tuple[str, float] | None = None  # A label and a value of y, drawn as a line.
    background: Series | None = None  # Its bounds are drawn as pale bars behind the rest.
    stage_ends: Sequence[float] = ()  # Values of x, drawn as dashed lines.
    y_range: tuple[float, float] | None = None
    is_log_x: bool = False


def _wrap(text: str, width: int) -> str:
    """Break `text` into lines of about `width` characters. Only a very long word is split."""
    longest = min(max(map(len, text.split()), default=0), width + 10)
    return textwrap.fill(printable(text), max(width, longest), max_lines=4, placeholder=" …")


def _draw_curve(axes: "Axes", series: Series) -> "Artist":
    x, y = [point.x for point in series.points], [point.y for point in series.points]
    style, spacing = line_style(series.style), math.ceil(len(x) / _MAX_MARKERS)
    if any(point.bounds for point in series.points):
        low, high = zip(*(p.bounds or (p.y, p.y) for p in series.points), strict=True)
        axes.fill_between(x, low, high, color=style["color"], alpha=0.13, linewidth=0)
    return axes.plot(x, y, markevery=spacing, alpha=0.3 if series.is_faint else 1, **style)[0]


def _draw_points(axes: "Axes", chart: Chart, series: Series, shift: float) -> "Artist":
    """Draw the means of `series` as markers, its bounds as bars, and its samples as small dots."""
    style = line_style(series.style) | ({} if chart.kind == "sweep" else {"linestyle": "none"})
    colour, is_turned = style["color"], chart.kind == "ranking"

    def plot(x: Sequence[float], y: Sequence[float], **look: Any) -> "Artist":
        shifted = [value + shift for value in x]
        return axes.plot(*((y, shifted) if is_turned else (shifted, y)), **look)[0]

    for point in series.points:
        if point.bounds:
            cap = "|" if is_turned else "_"
            plot([point.x] * 2, point.bounds, color=colour, linewidth=0.8, marker=cap, mew=0.8)
        if len(point.samples) > 1:
            beside = point.x + (0.24 if is_turned else 0.04)
            dots = {"marker": ".", "markersize": 2.5, "linestyle": "none", "color": colour}
            plot([beside] * len(point.samples), point.samples, **dots)
    return plot([p.x for p in series.points], [p.y for p in series.points], **style)


def _label_axes(axes: "Axes", chart: Chart) -> None:
    from matplotlib import ticker

    positions = range(len(chart.categories))
    if chart.kind == "ranking":
        axes.set_yticks(positions, [_wrap(name, 24) for name in chart.categories])
        axes.set(xlabel=_wrap(chart.y_label, 36), ylim=(len(positions) - 0.4, -0.6))
        axes.grid(axis="x")
        return
    axes.set(xlabel=_wrap(chart.x_label, 50), ylabel=_wrap(chart.y_label, 34), ylim=chart.y_range)
    axes.grid(axis="y")
    if chart.kind == "sweep":
        is_crowded = max(map(len, chart.categories)) * len(positions) > 40
        turn: dict[str, Any] = {"rotation": 40, "ha": "right"} if is_crowded else {}
        axes.set_xticks(positions, [_wrap(name, 16) for name in chart.categories], **turn)
        axes.set_xlim(-0.4, len(positions) - 0.6)
    elif chart.kind == "curve":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    elif chart.is_log_x:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.minorticks_off()


def _draw(axes: "Axes", chart: Chart) -> _LegendEntries:
    """Draw `chart` in `axes`, and return what its legend should show."""
    entries: _LegendEntries = {}
    for index, series in enumerate(chart.series):
        # A sweep's lines stand side by side, so that their error bars do not hide each other.
        offset = (index - (len(chart.series) - 1) / 2) * min(0.16, 0.6 / len(chart.series))
        if chart.kind == "curve":
            line = _draw_curve(axes, series)
        else:
            line = _draw_points(axes, chart, series, offset if chart.kind == "sweep" else 0)
        if series.label:
            entries.setdefault(series.label, line)
    if chart.background:
        bars = [(point.x, *point.bounds) for point in chart.background.points if point.bounds]
        x, low, high = zip(*bars, strict=True)
        entries[chart.background.label] = axes.vlines(x, low, high, _PALE_GREY, lw=2.5, zorder=0.5)
    if chart.reference:
        draw_line = axes.axvline if chart.kind == "ranking" else axes.axhline
        label, value = chart.reference
        entries[label] = draw_line(value, color=_GREY, linewidth=0.7, dashes=(7, 2), zorder=1)
    for epoch in chart.stage_ends:
        entries["A new stage begins"] = axes.axvline(
            epoch, color=_GREY, linewidth=0.6, dashes=(2, 2)
        )
    _label_axes(axes, chart)
    axes.set_axisbelow(True)
    if chart.title:
        axes.set_title(_wrap(chart.title, 50))
    return entries


def _add_legend(figure: "Figure", entries: _LegendEntries, width: float, location: Any) -> float:
    """Add a legend that fits into `width` inches, and return its height in inches."""
    if not entries:
        return 0
    labels = [_wrap(label, 52) for label in entries]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    columns = max(1, min(len(labels), int(width / (0.48 + 0.05 * longest))))
    # The texts are set afterwards, because matplotlib would drop one that starts with "_".
    legend = figure.legend(entries.values(), [""] * len(labels), loc=location, ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    lines = max(label.count("\n") + 1 for label in labels)
    return 0.1 + math.ceil(len(labels) / columns) * lines * _LINE_HEIGHT


def draw_chart(chart: Chart, figure: "Figure") -> None:
    """Draw `chart` one column wide, with its legend below it."""
    figure.set_layout_engine("constrained", h_pad=0.02, w_pad=0.03)
    entries = _draw(figure.add_subplot(), chart)
    height = 2.0
    if chart.kind == "ranking":
        lines = max(_wrap(name, 24).count("\n") + 1 for name in chart.categories)
        height = 0.6 + len(chart.categories) * (0.09 + 0.13 * lines)
    legend_height = _add_legend(figure, entries, COLUMN_WIDTH, "outside lower center")
    figure.set_size_inches(COLUMN_WIDTH, height + legend_height)


def draw_grid(charts: Sequence[Chart], columns: int, width: float, figure: "Figure") -> None:
    """Draw `charts` in rows of `columns`, each `width` inches wide, with one legend on top."""
    # The layout is fixed, since computing one takes longer than drawing a supernet's 28 edges.
    rows, height, entries = math.ceil(len(charts) / columns), 0.78 * width, _LegendEntries()
    all_axes = [figure.add_axes((0, 0, 1, 1)) for _ in charts]
    for axes, chart in zip(all_axes, charts, strict=True):
        entries = entries | _draw(axes, chart)
        axes.locator_params("y", nbins=4)
    total_width = columns * width
    total_height = rows * height + _add_legend(figure, entries, total_width, "upper left")
    figure.set_size_inches(total_width, total_height)
    for index, axes in enumerate(all_axes):
        row, column = divmod(index, columns)
        left, bottom = column * width + 0.55, (rows - 1 - row) * height + 0.42
        size = (width - 0.65) / total_width, (height - 0.68) / total_height
        axes.set_position((left / total_width, bottom / total_height, *size))
