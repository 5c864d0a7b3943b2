"""From the candidates' scores to a cell."""

import numpy as np
import torch
from torch import Tensor

from config.search import NONE, SKIP
from models.genotype.wiring import Cells, Wiring
from models.ops.operations import OPERATIONS
from nas.spaces.space import SupernetSpec
from utils.draws import uniform

Scores = dict[tuple[int, int], dict[str, float]]  # By an edge's node and source, then by candidate.


def _wiring(scores: Scores, nodes: int) -> Wiring:
    """Each node keeps its two best edges, each with its best candidate. Ties go to the first."""
    chosen = []
    for node in range(nodes):
        rows = [scores[node, source] for source in range(node + 2)]
        best = [(max(row, key=row.__getitem__), source) for source, row in enumerate(rows)]
        best.sort(key=lambda edge: -scores[node, edge[1]][edge[0]])
        chosen.append(tuple(best[:2]))
    return Wiring(tuple(chosen), tuple(range(2, nodes + 2)))


def _with_few_skips(scores: Scores, nodes: int, most: int) -> Wiring:
    """P-DARTS's rule: strike out the weakest chosen skip and derive again, until few are left."""
    while True:
        wiring = _wiring(scores, nodes)
        skips = [
            scores[node, source]
            for node, edges in enumerate(wiring.nodes)
            for name, source in edges
            if name == SKIP
        ]
        if len(skips) <= most:
            return wiring
        weakest = min(skips, key=lambda row: row[SKIP])
        del weakest[SKIP]


def derive_cells(spec: SupernetSpec, scores: Tensor, max_skips: int | None = None) -> Cells:
    """`scores` are an architecture's. `max_skips` limits the normal cell alone."""
    normal, reduce = (
        {
            edge: {name: x for name, x in zip(spec.candidates, row, strict=True) if name != NONE}
            for edge, row in zip(spec.edges, rows, strict=True)
        }
        for rows in scores.tolist()
    )
    most = 2 * spec.nodes if max_skips is None else max_skips
    return Cells(_with_few_skips(normal, spec.nodes, most), _wiring(reduce, spec.nodes))


def random_cells(spec: SupernetSpec, seed: int, max_skips: int | None = None) -> Cells:
    """The control: DARTS's rule on an α drawn from N(0, 1). It depends on `seed` alone."""
    draws = uniform((seed,), np.arange(2 * len(spec.edges)), len(spec.candidates))
    alpha = torch.special.ndtri(torch.from_numpy(draws)).unflatten(0, (2, -1))
    return derive_cells(spec, alpha.softmax(2), max_skips)


def has_collapsed(cells: Cells) -> bool:
    """Whether skip connections and pools hold more than half of the normal cell's edges.

    DARTS_V1 has exactly half. Good reduction cells often have nothing else, so they do not count.
    """
    weightless = {SKIP, *(name for name, operation in OPERATIONS.items() if operation.pool)}
    edges = cells.normal.edges
    return 2 * sum(name in weightless for name, _ in edges) > len(edges)
