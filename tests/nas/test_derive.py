"""Tests of the rules that derive (discretize) a cell from its candidates' scores."""

from collections import Counter
from functools import partial

import pytest
import torch

from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.spaces.catalog import DARTS_CANDIDATES
from hvdarts.nas.spaces.rules import (
    cells_from_mask,
    darts_rule,
    has_collapsed,
    random_scores,
    with_skip_limit,
)
from hvdarts.nas.spaces.space import SearchSpace

SKIP, CONV = "skip_connect", "sep_conv_3x3"
SPACE = SearchSpace.uniform(("none", SKIP, CONV), nodes=2)


def derived(alpha, max_skips=None):
    scores = torch.as_tensor(alpha).float().expand(2, 5, 3).softmax(2)
    return cells_from_mask(
        SPACE, with_skip_limit(SPACE, partial(darts_rule, SPACE), max_skips)(scores), scores
    )


def random_cells(space, seed):
    scores = random_scores(space, seed)
    return cells_from_mask(space, darts_rule(space, scores), scores)


def test_edges_are_ranked_by_a_softmax_that_includes_none():
    # Into the second node, edge 0 has the highest α, but `none` takes nearly all its weight.
    cells = derived([[0, 1, 0], [0, 0, 2], [20, 0, 10], [0, 1, 0], [-9, -9, -7]])
    assert cells.normal.nodes == (((CONV, 1), (SKIP, 0)), ((CONV, 2), (SKIP, 1)))
    assert cells.normal.concat == (2, 3)


def test_ties_go_to_the_lower_index():
    assert derived([0, 0, 0]).normal.edges == [(SKIP, 0), (SKIP, 1)] * 2


@pytest.mark.parametrize(
    ("max_skips", "expected"),
    [
        (4, [(SKIP, 0), (SKIP, 1), (SKIP, 0), (SKIP, 1)]),
        (3, [(SKIP, 0), (SKIP, 1), (SKIP, 0), (CONV, 2)]),  # Another edge takes its place.
        (2, [(SKIP, 0), (CONV, 1), (SKIP, 0), (CONV, 2)]),
        (0, [(CONV, 1), (CONV, 0), (CONV, 2), (CONV, 1)]),
    ],
)
def test_max_skips_replaces_the_weakest_skips_of_the_normal_cell_only(max_skips, expected):
    percents = [[5, 90, 5], [10, 70, 20], [10, 80, 10], [10, 60, 30], [30, 20, 50]]
    cells = derived(torch.tensor(percents).log(), max_skips)
    assert cells.normal.edges == expected
    assert cells.reduce.edges == [(SKIP, 0), (SKIP, 1)] * 2


def test_random_cells_follow_from_the_seed_and_favour_no_operation():
    spec = SearchSpace.uniform(DARTS_CANDIDATES)
    cells = [random_cells(spec, seed) for seed in range(100)]
    assert random_cells(spec, 7) == cells[7] == Cells.from_dict(cells[7].to_dict())
    assert len(set(cells)) == 100
    counts = Counter(name for c in cells for name, _ in c.normal.edges + c.reduce.edges)
    assert set(counts) == set(spec.candidates) - {"none"}
    assert all(abs(count - 1600 / 7) < 4 * 14 for count in counts.values())  # 14 is one σ.


def test_a_cell_has_collapsed_when_most_of_its_edges_have_no_weights():
    assert not any(has_collapsed(resolve_arch(name).cells) for name in ("DARTS_V1", "DARTS_V2"))
    edges = [(name, 0) for name in [SKIP] * 3 + ["max_pool_3x3", "avg_pool_3x3"] + [CONV] * 3]
    assert has_collapsed(Cells.from_dict({"normal": edges, "reduce": [(CONV, 0)] * 8}))
