"""Draws the cells of a genotype.

Each edge is drawn on its own horizontal line, and each node's output runs down a vertical line.
This keeps lines from covering the labels.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from hvdarts.models.genotype.wiring import Cells, Wiring
from hvdarts.tools.figures.style import COLOURS, COLUMN_WIDTH, to_svg
from hvdarts.utils.errors import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INPUT_NAMES = ("c[k-2]", "c[k-1]")
CELL_TITLES = {"normal": "normal cell", "reduce": "reduction cell"}
# In points: the font's size and a letter's mean width; a row's height; the widths of a node's box
# and an input's; the gap between vertical lines; the margin.
FONT, LETTER, ROW, NODE, INPUT, LANE, MARGIN = 8, 3.95, 15, 11, 25, 3.5, 2
_MIN_SCALE = 0.65  # A deeper cell gets wider than a column, rather than illegible.
_SCREEN_SCALE = 1.35


class _Box(NamedTuple):
    left: float
    middle: float  # The y of its centre, counted downwards.
    width: float
    height: float
    label: str
    colour: str = ""  # That of a state. An operation has none.


class _Line(NamedTuple):
    points: list[tuple[float, float]]
    colour: str
    is_dashed: bool = False


@dataclass
class _Layout:
    """The positions, in points, of everything in a picture of cells."""

    boxes: list[_Box] = field(default_factory=list)
    lines: list[_Line] = field(default_factory=list)
    headings: list[tuple[float, str]] = field(default_factory=list)  # Each with its y.
    height: float = 0

    @property
    def width(self) -> float:
        return max(box.left + box.width for box in self.boxes) + MARGIN

    def add_cell(self, title: str, wiring: Wiring) -> None:
        """Lay out one cell below the earlier ones."""
        depths = [0] * wiring.inputs
        for node in wiring.nodes:
            depths.append(1 + max(depths[source] for _, source in node))
        label_width = LETTER * max(len(name) for name, _ in wiring.edges) + 4
        column = LANE * (1 + max(map(depths.count, depths))) + label_width + LANE + NODE
        rights = [MARGIN + INPUT + depth * column for depth in depths]
        lanes = [rights[i] + LANE * (1 + depths[:i].count(depth)) for i, depth in enumerate(depths)]
        colours = [COLOURS[i % len(COLOURS)] for i in range(len(depths))]
        self.headings.append((self.height + ROW / 2, printable(title)))
        heights = [self.height + (i + 1.5) * ROW for i in range(wiring.inputs)]
        for i, name in enumerate(INPUT_NAMES[-wiring.inputs :]):
            self.boxes.append(_Box(MARGIN, heights[i], INPUT, ROW - 4, name, colours[i]))
        y = heights[-1] + ROW
        for state, node in enumerate(wiring.nodes, wiring.inputs):
            heights.append(y + ROW * (len(node) - 1) / 2)
            left = rights[state] - NODE
            for name, source in node:
                start, lane = heights[source], lanes[source]
                route = [(rights[source], start), (lane, start), (lane, y), (left, y)]
                self.lines.append(_Line(route, colours[source]))
                self.boxes.append(_Box(left - LANE - label_width, y, label_width, ROW - 4, name))
                y += ROW
            size = NODE, ROW * len(node) - 4
            self.boxes.append(_Box(left, heights[state], *size, str(state), colours[state]))
        output = max(lanes) + LANE
        for i in wiring.concat:
            self.lines.append(
                _Line([(rights[i], heights[i]), (output, heights[i])], colours[i], True)
            )
        low, high = (pick(heights[i] for i in wiring.concat) for pick in (min, max))
        self.boxes.append(_Box(output, (low + high) / 2, 18, high - low + ROW - 4, "c[k]", "#777"))
        self.height = y


def draw_cells(name: str, cells: Cells, figure: "Figure", scale: float | None = None) -> None:
    """Draw the normal cell above the reduction cell. By default they are scaled to fit a column."""
    from matplotlib.collections import LineCollection, PatchCollection
    from matplotlib.patches import FancyBboxPatch

    layout = _Layout()
    for cell_type, wiring in cells.kinds.items():
        layout.add_cell(f"{name}: {CELL_TITLES[cell_type]}", wiring)
    column = 72 * COLUMN_WIDTH
    factor = scale or max(_MIN_SCALE, min(1, column / layout.width))
    width = layout.width if scale else max(layout.width, column / factor)
    figure.set_size_inches(width * factor / 72, layout.height * factor / 72)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(layout.height, 0))
    axes.set_axis_off()
    lines = LineCollection(
        [line.points for line in layout.lines],
        colors=[line.colour for line in layout.lines],
        linestyles=["--" if line.is_dashed else "-" for line in layout.lines],
        linewidths=0.9 * factor,
        zorder=1,
    )
    boxes = [
        FancyBboxPatch(
            (box.left, box.middle - box.height / 2),
            box.width,
            box.height,
            "round,pad=0,rounding_size=2",
            facecolor="#eeeeee" if box.colour else "white",
            edgecolor=box.colour or "#444444",
            linewidth=factor * (1.1 if box.colour else 0.5),
        )
        for box in layout.boxes
    ]
    axes.add_collection(lines, autolim=False)
    axes.add_collection(PatchCollection(boxes, match_original=True, zorder=2), autolim=False)
    # Dots tell a branch from a crossing, also in grey.
    branches = [line for line in layout.lines if not line.is_dashed]
    xs, ys = zip(*(line.points[2] for line in branches), strict=True)
    axes.scatter(xs, ys, s=5 * factor**2, c=[line.colour for line in branches], linewidths=0)
    write = partial(axes.text, fontsize=FONT * factor, va="center_baseline")
    for box in layout.boxes:
        write(box.left + box.width / 2, box.middle, printable(box.label), ha="center")
    for y, heading in layout.headings:
        room = (width - MARGIN) / (len(heading) * LETTER * 1.1)  # A long heading gets a small font.
        write(MARGIN, y, heading, fontweight="bold", fontsize=FONT * factor * min(1, room))


def cell_picture(name: str, cells: Cells) -> str:
    """Return an SVG of the cells, at a size for a screen."""
    return to_svg(partial(draw_cells, name, cells, scale=_SCREEN_SCALE))
