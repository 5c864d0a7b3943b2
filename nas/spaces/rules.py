"""From the candidates' scores to a cell.

Scores, and the choices made from them, have α's shape. A score of -∞ rules its candidate out.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hvdarts.models.genotype.wiring import Cells, Edge, nb201_cells, pruned_wiring
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.nas.spaces.space import NONE, SKIP, Space
from hvdarts.utils.draws import uniform

Rule = Callable[[Tensor], Tensor]  # From scores to what is kept.


def places(space: Space, *names: str) -> Tensor:
    """Where in α these candidates stand. The name "" stands for padding."""
    return torch.tensor(space.places_of(*names))


def keepable(space: Space, scores: Tensor) -> Tensor:
    """Only NAS-Bench-201 may keep `none`."""
    never = ("", NONE) if space.skeleton == "darts" else ("",)
    return scores.masked_fill(places(space, *never), -math.inf)


def highest(scores: Tensor, count: int, last: bool = False) -> Tensor:
    """A mask of the highest along the last dimension. Ties go to the first, or to the `last`."""
    if last:
        return highest(scores.flip(-1), count).flip(-1)
    order = scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, order, True) & (
        scores != -math.inf
    )


def by_node(space: Space, values: Tensor) -> tuple[Tensor, ...]:
    """Split the edges, which are the second dimension."""
    return values.split([len(space.into(node)) for node in range(space.nodes)], dim=1)


def strongest(space: Space, scores: Tensor, last: bool = False, with_none: bool = False) -> Tensor:
    """Each edge's best candidate. In DARTS's skeleton, only on each node's two best edges."""
    padless = scores.masked_fill(places(space, ""), -math.inf)
    scores = padless if with_none else keepable(space, scores)
    best = highest(scores, 1, last)
    if space.skeleton != "darts":
        return best
    edges = [highest(node, 2, last) for node in by_node(space, scores.amax(2))]
    return best & torch.cat(edges, dim=1).unsqueeze(2)


def with_few_skips(space: Space, rule: Rule, most: int | None) -> Rule:
    """Strike out the normal cell's weakest chosen skip and derive again, until few are left."""
    skips = places(space, SKIP)[0]

    def limited(scores: Tensor) -> Tensor:
        scores = scores.clone()
        while most is not None and (chosen := rule(scores)[0] & skips).sum() > most:
            scores[0].view(-1)[scores[0].masked_fill(~chosen, math.inf).argmin()] = -math.inf
        return rule(scores)

    return limited


def least_skips(space: Space) -> int:
    """That a normal cell must have, where edges offer nothing else."""
    others = {SKIP, NONE} if space.skeleton == "darts" else {SKIP}
    free = [bool(set(names) - others) for names in space.offered[0]]
    if space.skeleton != "darts":
        return free.count(False)
    return sum(max(2 - sum(free[i] for i in space.into(node)), 0) for node in range(space.nodes))


def cells_of(space: Space, kept: Tensor, scores: Tensor, by_source: bool = False) -> Cells:
    """A node lists its edges best first, or by source. One that keeps none is left out."""
    chosen = list(zip(kept.nonzero().tolist(), scores[kept].tolist(), strict=True))
    if space.skeleton != "darts":
        names = {edge: space.names[0][edge][place] for (_, edge, place), _ in chosen}
        return nb201_cells(names.get(edge, NONE) for edge in range(len(space.edges)))
    nodes: list[list[list[Edge]]] = [[[] for _ in range(space.nodes)] for _ in space.kinds]
    for (kind, edge, place), _ in sorted(chosen, key=lambda item: 0 if by_source else -item[1]):
        node, source = space.edges[edge]
        nodes[kind][node].append((space.names[kind][edge][place], source))
    return Cells(*map(pruned_wiring, nodes))


def random_scores(space: Space, seed: int, draw: int = 0) -> Tensor:
    """The softmax of an α from N(0, 1). It depends on these numbers alone."""
    kinds, edges, most = space.shape
    draws = uniform((seed, draw) if draw else (seed,), np.arange(kinds * edges), most)
    alpha = torch.special.ndtri(torch.from_numpy(draws)).view(space.shape)
    return alpha.masked_fill(places(space, ""), -math.inf).softmax(2)


def count_skips(cells: Cells) -> int:
    return sum(name == SKIP for name, _ in cells.normal.edges)


def has_collapsed(cells: Cells) -> bool:
    """Whether more than half of the normal cell's edges have no weights.

    DARTS_V1 has exactly half. Good reduction cells often have nothing else, so they do not count.
    """
    weightless = {name for name, op in OPERATIONS.items() if op.stateless or op.may_draw}
    edges = cells.normal.edges
    return 2 * sum(name in weightless for name, _ in edges) > len(edges)
