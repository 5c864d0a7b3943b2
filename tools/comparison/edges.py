"""Draws a search's results for the HTML report: the cell found, and operation weights by epoch."""

import math
from functools import partial
from html import escape

from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.results import collapse_advice
from hvdarts.nas.spaces.rules import has_collapsed
from hvdarts.nas.spaces.space import SearchSpace
from hvdarts.tools.comparison.results import validation_rows
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.tools.figures.cells import CELL_TITLES, INPUT_NAMES, cell_picture
from hvdarts.tools.figures.charts import Chart, Point, Series, draw_grid
from hvdarts.tools.figures.style import to_svg

EDGES_PER_ROW, EDGE_WIDTH = 5, 1.9  # The width is in inches.


def _kept_operation_suffix(
    cell_type: str, cells: Cells, space: SearchSpace, edge: tuple[int, int]
) -> str:
    """Return the operation that a search chose for `edge`, as a title suffix: ": sep_conv_3x3".

    Return "" if the search's final cell does not use that edge.
    """
    nodes, (node, source) = cells.kinds[cell_type].nodes, edge
    # A cell that has lost nodes is renumbered, so its edges no longer match the search space's.
    if len(nodes) != space.nodes:
        return ""
    names = [name for name, input_state in nodes[node] if input_state == source]
    return f": {', '.join(names)}" if names else ""


def edge_charts(run: RunSummary, cell_type: str) -> list[Chart]:
    """Return a chart for each edge of a search's supernet, with its operations' weights by epoch.

    `cell_type` is "normal" or "reduce".
    """
    assert run.experiment and run.cells and isinstance(run.options, ResolvedSearch)
    space = run.options.first_space
    steps = math.ceil(run.experiment.data.counts["train"] / run.options.global_batch_size)
    rows = [(min(row["step"] / steps, row["epoch"]), row) for row in validation_rows(run.progress)]

    def points(edge: int, column: int) -> list[Point]:
        pairs = ((epoch, row["weights"][cell_type][edge][column]) for epoch, row in rows)
        return [Point(x, y) for x, y in pairs if y is not None and math.isfinite(y)]

    curves = [
        [Series(name, i, points(edge, i)) for i, name in enumerate(space.candidates)]
        for edge in range(len(space.edges))
    ]
    weights = [point.y for lines in curves for line in lines for point in line.points]
    low, high = min(weights, default=0), max(weights, default=1)
    margin = (high - low) / 15 or 0.01
    charts, inputs = [], INPUT_NAMES[-space.inputs :]
    for (node, source), lines in zip(space.edges, curves, strict=True):
        title = f"{inputs[source] if source < space.inputs else source} → {node + space.inputs}"
        title += _kept_operation_suffix(cell_type, run.cells, space, (node, source))
        drawn = [line for line in lines if line.points]
        y_range = low - margin, high + margin
        charts.append(
            Chart("curve", "Epoch", "", drawn, title, stage_ends=run.stage_ends, y_range=y_range)
        )
    return charts


def _edge_grid(run: RunSummary, cell_type: str) -> str:
    charts = edge_charts(run, cell_type)
    columns = min(EDGES_PER_ROW, max(2, math.ceil(len(charts) / 2)))
    grid = to_svg(partial(draw_grid, charts, columns, EDGE_WIDTH))
    return f'<h3>{CELL_TITLES[cell_type].capitalize()}</h3>\n<div class="charts">{grid}</div>'


def search_section(run: RunSummary) -> list[str]:
    """Return HTML that shows the cell which `run` found, and its architecture weights by epoch.

    Return [] unless `run` is a search that trained a supernet.
    """
    options, cells = run.options, run.cells
    if not (cells and run.experiment and isinstance(options, ResolvedSearch)):
        return []
    caption = "The weights of each edge's candidates. A title names what the cell keeps."
    if run.stage_ends:
        caption += " A dashed line begins a stage, and a candidate's curve ends where it is pruned."
    if options.edge_normalisation:
        caption += " An edge's strength includes its own weight, which is not drawn."
    if options.max_skips is not None:
        caption += f" The normal cell keeps at most {options.max_skips} skip connections."
    if options.has_budget:
        caption += " The budget may have ruled a stronger candidate out."
    warning = f"The cell has collapsed. {collapse_advice(cells, options)}"
    return [
        f"<h2>Search {escape(run.label)}</h2>",
        *([f"<p><b>{escape(warning)}</b></p>"] if has_collapsed(cells) else []),
        cell_picture(run.cell_name, cells),
        f"<p>{caption}</p>",
        *(_edge_grid(run, cell_type) for cell_type in options.first_space.kinds),
    ]
