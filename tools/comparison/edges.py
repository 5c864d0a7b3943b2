"""A search's part of the page: its cell, and how the weights on each edge moved."""

import math
from html import escape

from config.search import ResolvedSearch
from models.genotype.wiring import Cells
from nas.results import collapse_warning
from nas.spaces.space import SupernetSpec
from runfolder.progress import Row
from tools.cell_picture import INPUT_NAMES, cell_picture
from tools.comparison.charts import Curve, chart, swatch
from tools.comparison.runs import RunSummary
from utils.errors import printable

EDGE_SIZE = (236, 170)
KINDS = {"normal": "Normal cell", "reduce": "Reduction cell"}


def _edges(
    kind: str, cells: Cells, candidates: tuple[str, ...], rows: list[tuple[float, Row]]
) -> list[str]:
    nodes = getattr(cells, kind).nodes
    weights = [(epoch, row["weights"][kind]) for epoch, row in rows]
    every = [x for _, edges in weights for edge in edges for x in edge if math.isfinite(x)]
    covering = (min(every, default=0), max(every, default=1))
    parts = [f"<h3>{KINDS[kind]}</h3>"]
    for edge, (node, source) in enumerate(SupernetSpec(nodes=len(nodes)).edges):
        curves = [
            Curve(i, name, [(x, w[edge][i]) for x, w in weights if math.isfinite(w[edge][i])])
            for i, name in enumerate(candidates)
        ]
        kept = "".join(f": {name}" for name, read in nodes[node] if read == source)
        title = f"{INPUT_NAMES[source] if source < 2 else source} → {node + 2}{kept}"
        parts += ["<br>"] * (node > 0 == source) + [chart(title, curves, EDGE_SIZE, covering)]
    return parts


def search_section(run: RunSummary) -> list[str]:
    options, cells = run.options, run.cells
    if not (cells and run.experiment and isinstance(options, ResolvedSearch)):
        return []
    steps = math.ceil(run.experiment.data.counts["train"] / options.global_batch_size)
    rows = [(min(row["step"] / steps, row["epoch"]), row) for row in run.scores]
    key = (
        f"<span>{swatch(i)} {escape(printable(name))}</span>"
        for i, name in enumerate(options.candidates)
    )
    rule = "Each node keeps its two strongest edges, and never the candidate none."
    if options.edge_normalisation:
        rule += " An edge's strength includes its own weight, which is not drawn."
    if options.max_skips is not None:
        rule += f" The normal cell keeps at most {options.max_skips} skip connections."
    return [
        f"<h2>Search {escape(printable(run.folder))}</h2>",
        *(f"<p><b>{escape(warning)}</b></p>" for warning in collapse_warning(cells, options)),
        cell_picture(run.cell_name, cells),
        f"<p>The weights of each edge's candidates. A title names the one in the cell. {rule}</p>",
        f'<p class="key">{" ".join(key)}</p>',
        *(part for kind in KINDS for part in _edges(kind, cells, options.candidates, rows)),
    ]
