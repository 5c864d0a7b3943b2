"""Rules that derive (discretize) a cell from the scores of its candidate operations.

Scores, and the masks of kept candidates, have α's shape. A score of -∞ rules a candidate out.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hvdarts.models.genotype.wiring import Cells, Edge, nb201_cells, pruned_wiring
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.nas.spaces.space import NONE, SKIP, SearchSpace
from hvdarts.utils.rng import uniform

DeriveRule = Callable[[Tensor], Tensor]  # Maps scores to a mask of the candidates that are kept.


def candidate_mask(space: SearchSpace, *names: str) -> Tensor:
    """Return a mask in α's shape that is True for the operations called `names`.

    α is padded on edges with fewer operations than others. Pass "" to select that padding.
    """
    return torch.tensor(space.mask_of(*names))


def mask_unkeepable(space: SearchSpace, scores: Tensor) -> Tensor:
    """Return the α-shaped `scores` with -∞ at the entries that a derived cell may never keep.

    These are DARTS's `none` operation, and the padding on edges with fewer operations than others.
    """
    never = ("", NONE) if space.skeleton == "darts" else ("",)
    return scores.masked_fill(candidate_mask(space, *never), -math.inf)


def top_k_mask(scores: Tensor, count: int, last: bool = False) -> Tensor:
    """Return a mask of the `count` highest scores along the last dimension, leaving out any -∞.

    A tie goes to the earlier entry, or to the later entry if `last` is true.
    """
    if last:
        return top_k_mask(scores.flip(-1), count).flip(-1)
    order = scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, order, True) & (
        scores != -math.inf
    )


def split_by_node(space: SearchSpace, values: Tensor) -> tuple[Tensor, ...]:
    """Split per-edge `values` along dimension 1, into one tensor for the edges into each node."""
    return values.split([len(space.edges_into(node)) for node in range(space.nodes)], dim=1)


def darts_rule(
    space: SearchSpace, scores: Tensor, last: bool = False, with_none: bool = False
) -> Tensor:
    """Return a mask that keeps the best operation on each of a node's two best edges, as in DARTS.

    In the NAS-Bench-201 space, every edge keeps its best operation. If `last` is true, a tie goes
    to the later entry. If `with_none` is true, a DARTS cell may keep the `none` operation.
    """
    unpadded = scores.masked_fill(candidate_mask(space, ""), -math.inf)
    scores = unpadded if with_none else mask_unkeepable(space, scores)
    best = top_k_mask(scores, 1, last)
    if space.skeleton != "darts":
        return best
    edges = [top_k_mask(node, 2, last) for node in split_by_node(space, scores.amax(2))]
    return best & torch.cat(edges, dim=1).unsqueeze(2)


def with_skip_limit(space: SearchSpace, rule: DeriveRule, max_skips: int | None) -> DeriveRule:
    """Wrap `rule` so that the normal cell keeps at most `max_skips` skip connections.

    `rule` maps operation scores to a mask of the operations to keep. While that mask has too many
    skips, the wrapper bans the lowest-scoring of them and calls `rule` again.
    """
    skips = candidate_mask(space, SKIP)[0]

    def limited(scores: Tensor) -> Tensor:
        scores = scores.clone()
        while max_skips is not None:
            chosen = rule(scores)[0] & skips
            if chosen.sum() <= max_skips:
                break
            scores[0].view(-1)[scores[0].masked_fill(~chosen, math.inf).argmin()] = -math.inf
        return rule(scores)

    return limited


def min_skips(space: SearchSpace) -> int:
    """Return the fewest skip connections that a normal cell of this space can have."""
    not_alternatives = {SKIP, NONE} if space.skeleton == "darts" else {SKIP}
    has_alternative = [bool(set(names) - not_alternatives) for names in space.offered[0]]
    if space.skeleton != "darts":
        return has_alternative.count(False)
    return sum(
        max(2 - sum(has_alternative[i] for i in space.edges_into(node)), 0)
        for node in range(space.nodes)
    )


def cells_from_mask(
    space: SearchSpace, kept: Tensor, scores: Tensor, by_source: bool = False
) -> Cells:
    """Return the genotype that has the operations marked in the α-shaped mask `kept`.

    Each node lists its incoming edges by descending score, or by input index if `by_source` is set.
    A node with no incoming edge is left out.
    """
    chosen = list(zip(kept.nonzero().tolist(), scores[kept].tolist(), strict=True))
    if space.skeleton != "darts":
        names = {edge: space.names[0][edge][slot] for (_, edge, slot), _ in chosen}
        return nb201_cells(names.get(edge, NONE) for edge in range(len(space.edges)))
    nodes: list[list[list[Edge]]] = [[[] for _ in range(space.nodes)] for _ in space.kinds]
    for (kind, edge, slot), _ in sorted(chosen, key=lambda item: 0 if by_source else -item[1]):
        node, source = space.edges[edge]
        nodes[kind][node].append((space.names[kind][edge][slot], source))
    return Cells(*map(pruned_wiring, nodes))


def random_scores(space: SearchSpace, seed: int, sample_index: int = 0) -> Tensor:
    """Return random operation scores: softmax(α), with α drawn from N(0, 1).

    The same `seed` and `sample_index` always give the same scores.
    """
    kinds, edges, slots = space.shape
    samples = uniform(
        (seed, sample_index) if sample_index else (seed,), np.arange(kinds * edges), slots
    )
    alpha = torch.special.ndtri(torch.from_numpy(samples)).view(space.shape)
    return alpha.masked_fill(candidate_mask(space, ""), -math.inf).softmax(2)


def count_skips(cells: Cells) -> int:
    """Count the skip connections in the normal cell."""
    return sum(name == SKIP for name, _ in cells.normal.edges)


def count_weightless_edges(cells: Cells) -> int:
    """Count the normal cell's edges that have no weights, such as skip connections and pooling."""
    weightless = {name for name, op in OPERATIONS.items() if op.stateless or op.may_be_stochastic}
    return sum(name in weightless for name, _ in cells.normal.edges)


def has_collapsed(cells: Cells) -> bool:
    """Return whether over half of the normal cell's edges are weightless, like skips and pooling.

    The reduction cell is ignored, since good reduction cells often have no weights at all.
    """
    # Exactly half is allowed, because the published DARTS_V1 has that many.
    return 2 * count_weightless_edges(cells) > len(cells.normal.edges)
