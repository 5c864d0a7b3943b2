"""Draws the cells of a genotype as one SVG picture.

Each edge is drawn on its own horizontal line, and each node's output runs down a vertical line.
This keeps lines from covering the labels.
"""

from html import escape

from hvdarts.models.genotype.wiring import Cells, Wiring

# In pixels: a row's height; the widths of an operation's box, a node's and an input's; the gap
# between vertical lines; the margin.
ROW, PILL, NODE, INPUT, LANE, MARGIN = 28, 104, 28, 56, 9, 12
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
INPUT_NAMES = ("c[k-2]", "c[k-1]")
CELL_TITLES = {"normal": "normal cell", "reduce": "reduction cell"}


def _box(
    x: float, y: float, width: float, height: float, label: str, fill: str, text_colour: str
) -> str:
    """Return the SVG of a labelled box with its left edge at `x` and its centre at height `y`."""
    return (
        f'<rect x="{x:g}" y="{y - height / 2:g}" width="{width:g}" height="{height:g}" rx="5" '
        f'fill="{fill}" stroke="#444"/><text x="{x + width / 2:g}" y="{y + 4:g}" '
        f'fill="{text_colour}" text-anchor="middle">{escape(label)}</text>'
    )


def _line(path: str, colour: str, dashed: bool = False) -> str:
    dashes = ' stroke-dasharray="4 3"' if dashed else ""
    return f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="1.6"{dashes}/>'


def _draw_cell(title: str, wiring: Wiring, top: float) -> tuple[str, float, float]:
    """Draw a DARTS cell starting at y = `top`; return its SVG, its largest x and its largest y."""
    depths = [0] * wiring.inputs
    for node in wiring.nodes:
        depths.append(1 + max(depths[source] for _, source in node))
    gutter = LANE * (1 + max(map(depths.count, depths)))
    column = gutter + PILL + 12 + NODE
    rights = [MARGIN + INPUT + depth * column for depth in depths]
    lanes = [rights[i] + LANE * (1 + depths[:i].count(depth)) for i, depth in enumerate(depths)]
    colours = [COLOURS[i % len(COLOURS)] for i in range(len(depths))]
    heights = [top + 40 + i * ROW for i in range(wiring.inputs)]
    lines, boxes, y = [], [], heights[-1] + ROW
    for state, node in enumerate(wiring.nodes, wiring.inputs):
        heights.append(y + ROW * (len(node) - 1) / 2)
        left = rights[state] - NODE
        for name, source in node:
            route = f"M{rights[source]} {heights[source]:g}H{lanes[source]}V{y:g}H{left}"
            lines.append(_line(route, colours[source]))
            boxes.append(_box(left - 12 - PILL, y, PILL, 20, name, "#fff", "#111"))
            y += ROW
        boxes.append(
            _box(
                left, heights[state], NODE, ROW * len(node) - 6, str(state), colours[state], "#fff"
            )
        )
    output_x = max(lanes) + 2 * LANE
    lines += [
        _line(f"M{rights[i]} {heights[i]:g}H{output_x}", colours[i], dashed=True)
        for i in wiring.concat
    ]
    low, high = (pick(heights[i] for i in wiring.concat) for pick in (min, max))
    boxes.append(_box(output_x, (low + high) / 2, INPUT, high - low + 22, "c[k]", "#eee", "#111"))
    boxes += [
        _box(MARGIN, heights[i], INPUT, 22, name, colours[i], "#fff")
        for i, name in enumerate(INPUT_NAMES[-wiring.inputs :])
    ]
    heading = f'<text x="{MARGIN}" y="{top + 16:g}" font-weight="bold">{escape(title)}</text>'
    return "\n".join([heading, *lines, *boxes]), output_x + INPUT + MARGIN, y


def cell_picture(name: str, cells: Cells) -> str:
    """Return an SVG document that shows the normal and reduction cells, one above the other."""
    drawings, width, bottom = "", 0.0, 0.0
    for cell_type, wiring in cells.kinds.items():
        drawing, right, bottom = _draw_cell(f"{name}: {CELL_TITLES[cell_type]}", wiring, bottom)
        drawings, width = f"{drawings}{drawing}\n", max(width, right)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" height="{bottom:g}" '
        f'viewBox="0 0 {width:g} {bottom:g}" font-family="sans-serif" font-size="12" role="img">\n'
        f"<title>The cells of {escape(name)}</title>\n"
        f'<rect width="100%" height="100%" fill="#fff"/>\n{drawings}</svg>\n'
    )
