"""Draws a search's results for the HTML report: the cell found, and operation weights by epoch."""

import math
from html import escape

from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.results import collapse_advice
from hvdarts.nas.spaces.rules import has_collapsed
from hvdarts.nas.spaces.space import SearchSpace
from hvdarts.runfolder.progress import MetricsRow
from hvdarts.tools.cell_picture import CELL_TITLES, INPUT_NAMES, cell_picture
from hvdarts.tools.comparison.charts import Curve, line_chart, swatch
from hvdarts.tools.comparison.results import validation_rows
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.utils.errors import printable

EDGE_SIZE = (236, 170)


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


def _edge_charts(
    cell_type: str,
    cells: Cells,
    space: SearchSpace,
    rows: list[tuple[float, MetricsRow]],
    stage_ends: list[int],
) -> list[str]:
    """Return HTML with one chart per supernet edge, showing its operations' weights by epoch.

    `cell_type` is "normal" or "reduce". `rows` holds an (epoch, metrics) pair for each validation
    of the search, and the metrics include the weights.
    """

    def points(edge: int, column: int) -> list[tuple[float, float]]:
        pairs = ((epoch, row["weights"][cell_type][edge][column]) for epoch, row in rows)
        return [
            (epoch, weight)
            for epoch, weight in pairs
            if weight is not None and math.isfinite(weight)
        ]

    curves = [
        [Curve(i, printable(name), points(edge, i)) for i, name in enumerate(space.candidates)]
        for edge in range(len(space.edges))
    ]
    curves = [[curve for curve in lines if curve.points] for lines in curves]
    weights = [weight for lines in curves for curve in lines for _, weight in curve.points]
    y_range = (min(weights, default=0), max(weights, default=1))
    parts = [f"<h3>{CELL_TITLES[cell_type].capitalize()}</h3>"]
    inputs = INPUT_NAMES[-space.inputs :]
    for (node, source), lines in zip(space.edges, curves, strict=True):
        title = f"{inputs[source] if source < space.inputs else source} → {node + space.inputs}"
        title += _kept_operation_suffix(cell_type, cells, space, (node, source))
        if node > 0 and source == 0:  # Each node's edges start a new line.
            parts.append("<br>")
        parts.append(line_chart(title, lines, EDGE_SIZE, y_range, stage_ends))
    return parts


def search_section(run: RunSummary) -> list[str]:
    """Return HTML that shows the cell which `run` found, and its architecture weights by epoch.

    Return [] unless `run` is a search that trained a supernet.
    """
    options, cells = run.options, run.cells
    if not (cells and run.experiment and isinstance(options, ResolvedSearch)):
        return []
    steps = math.ceil(run.experiment.data.counts["train"] / options.global_batch_size)
    validations = validation_rows(run.progress)
    rows = [(min(row["step"] / steps, row["epoch"]), row) for row in validations]
    space = options.first_space
    legend = (
        f"<span>{swatch(i)} {escape(printable(name))}</span>"
        for i, name in enumerate(space.candidates)
    )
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
        f'<p class="key">{" ".join(legend)}</p>',
        *(
            part
            for cell_type in space.kinds
            for part in _edge_charts(cell_type, cells, space, rows, run.stage_ends)
        ),
    ]
