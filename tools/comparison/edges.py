"""A search's part of the page: its cell, and how the weights on each edge moved."""

import math
from html import escape

from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.results import against_collapse
from hvdarts.nas.spaces.rules import has_collapsed
from hvdarts.nas.spaces.space import Space
from hvdarts.runfolder.progress import Row
from hvdarts.tools.cell_picture import INPUT_NAMES, TITLES, cell_picture
from hvdarts.tools.comparison.charts import Curve, chart, swatch
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.utils.errors import printable

EDGE_SIZE = (236, 170)


def _kept(kind: str, cells: Cells, space: Space, edge: tuple[int, int]) -> str:
    """A cell that has lost nodes numbers the others anew, so only its picture can show it."""
    nodes, (node, source) = cells.kinds[kind].nodes, edge
    names = (
        [name for name, read in nodes[node] if read == source] if len(nodes) == space.nodes else []
    )
    return f": {', '.join(names)}" * bool(names)


def _edges(
    kind: str, cells: Cells, space: Space, rows: list[tuple[float, Row]], marks: list[int]
) -> list[str]:
    def points(edge: int, column: int) -> list[tuple[float, float]]:
        pairs = ((epoch, row["weights"][kind][edge][column]) for epoch, row in rows)
        return [(epoch, x) for epoch, x in pairs if x is not None and math.isfinite(x)]

    curves = [
        [
            Curve(i, printable(name), own)
            for i, name in enumerate(space.candidates)
            if (own := points(edge, i))
        ]
        for edge in range(len(space.edges))
    ]
    every = [x for own in curves for curve in own for _, x in curve.points]
    covering = (min(every, default=0), max(every, default=1))
    parts, inputs = [f"<h3>{TITLES[kind].capitalize()}</h3>"], INPUT_NAMES[-space.inputs :]
    for (node, source), lines in zip(space.edges, curves, strict=True):
        title = f"{inputs[source] if source < space.inputs else source} → {node + space.inputs}"
        title += _kept(kind, cells, space, (node, source))
        parts += ["<br>"] * (node > 0 == source) + [chart(title, lines, EDGE_SIZE, covering, marks)]
    return parts


def search_section(run: RunSummary) -> list[str]:
    options, cells = run.options, run.cells
    if not (cells and run.experiment and isinstance(options, ResolvedSearch)):
        return []
    steps = math.ceil(run.experiment.data.counts["train"] / options.global_batch_size)
    rows = [(min(row["step"] / steps, row["epoch"]), row) for row in run.scores]
    space = options.first_space
    key = (
        f"<span>{swatch(i)} {escape(printable(name))}</span>"
        for i, name in enumerate(space.candidates)
    )
    about = "The weights of each edge's candidates. A title names what the cell keeps."
    if run.stage_ends:
        about += " A dashed line begins a stage, and a candidate's curve ends where it is pruned."
    if options.edge_normalisation:
        about += " An edge's strength includes its own weight, which is not drawn."
    if options.max_skips is not None:
        about += f" The normal cell keeps at most {options.max_skips} skip connections."
    if options.has_budget:
        about += " The budget may have ruled a stronger candidate out."
    warning = f"The cell has collapsed. {against_collapse(cells, options)}"
    return [
        f"<h2>Search {escape(printable(run.folder))}</h2>",
        *[f"<p><b>{escape(warning)}</b></p>"] * has_collapsed(cells),
        cell_picture(run.cell_name, cells),
        f"<p>{about}</p>",
        f'<p class="key">{" ".join(key)}</p>',
        *(
            part
            for kind in space.kinds
            for part in _edges(kind, cells, space, rows, run.stage_ends)
        ),
    ]
