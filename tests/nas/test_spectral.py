"""Tests of MSR-DARTS, against the SVD of each convolution written out as a matrix."""

import pytest
import torch
from torch.nn import functional as F

from hvdarts.nas.methods.spectral import power_iteration
from hvdarts.nas.supernet.joined import JoinedDepthwise, JoinedPointwise
from tests.nas.rig import Rig


def search(seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    sizes = {"nodes": 2, "init_channels": 2, "layers": 3, "image_size": 5}
    return Rig("msr-darts", plain=False, dtype=dtype, **sizes)


def build(seed=0, dtype=torch.float64):
    return search(seed, dtype).supernet


def input_sides(supernet):
    """Return the input height of every convolution inside a candidate, keyed by the convolution."""
    sides = {}
    for conv in supernet.modules():
        if isinstance(conv, JoinedDepthwise | JoinedPointwise):
            conv.register_forward_pre_hook(lambda conv, x: sides.update({conv: x[0].shape[2]}))
    supernet(torch.randn(2, 3, 5, 5).to(supernet.classifier.weight.dtype))
    return sides


def singular_values(conv, weight, side):
    """Return the exact singular values of one edge's convolution, from its impulse responses."""
    channels, weight = len(weight), weight.double()
    basis = torch.eye(channels * side**2, dtype=torch.float64).view(-1, channels, side, side)
    settings = (conv.stride, conv.padding, conv.dilation, channels // weight.shape[1])
    return torch.linalg.svdvals(F.conv2d(basis, weight, None, *settings).flatten(1))


def largest_singular_values(conv, side):
    """Return the exact largest singular value of each edge in a joined convolution."""
    parts = conv.weight.chunk(len(conv.norm.sigma(conv.weight)))
    return torch.stack([singular_values(conv, part, side)[0] for part in parts])


@torch.no_grad()
def test_power_iteration_rises_to_each_edges_largest_singular_value():
    supernet = build(dtype=torch.float32)
    sides = input_sides(supernet)
    assert len(sides) == 3 * 3 * (4 + 4 + 2 + 2)
    exact = torch.cat([largest_singular_values(conv, side) for conv, side in sides.items()])

    def shares(**settings):
        power_iteration(supernet, 0, **settings)
        return torch.cat([conv.norm.sigma(conv.weight) for conv in sides]) / exact

    rough = shares()
    assert rough.max() < 1 + 1e-5 and rough.mean() > 0.95
    torch.testing.assert_close(shares(iterations=300), torch.ones_like(exact), atol=2e-3, rtol=0)


@pytest.mark.parametrize("layer", [0, 1])
def test_the_gradient_passes_through_sigma(layer):
    supernet = build()
    op = supernet.cells[1].leaving[0].joined["3"]
    conv = op.blocks[0][layer]
    side = input_sides(supernet)[conv]
    power_iteration(op, 0, iterations=1000)
    x = torch.randn(2, len(conv.weight), side, side, dtype=torch.float64)
    divisors = (largest_singular_values(conv, side) + 1e-5).repeat_interleave(len(conv.weight) // 2)
    expected = conv._conv_forward(x, conv.weight / divisors.view(-1, 1, 1, 1), None)
    actual = conv(x)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    gradients = (torch.autograd.grad(y.square().sum(), conv.weight) for y in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


def test_power_iteration_depends_only_on_its_seed_and_the_state_dict():
    first, resumed, other = (build(seed, torch.float32) for seed in range(3))
    power_iteration(first, 1)
    images, results = torch.randn(2, 3, 5, 5), []
    for supernet in (resumed, other):
        supernet.load_state_dict(first.state_dict())
    rng_state = torch.get_rng_state()
    for supernet, seed in ((first, 2), (resumed, 2), (other, 3)):
        power_iteration(supernet, seed)
        results.append(supernet(images))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert torch.equal(rng_state, torch.get_rng_state())


@torch.no_grad()
def test_stable_ranks_match_the_svd_of_each_candidates_last_convolution():
    rig = search()
    rig.run_callback("after_epoch")
    supernet, architecture = rig.supernet, rig.architecture
    sides, expected = input_sides(supernet), torch.zeros(3, 5, 4, dtype=torch.float64)
    # Each edge's source state, and its index among the edges that leave that state.
    places = [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0)]
    for i, cell in enumerate(supernet.cells):
        for number, (state, place) in enumerate(places):
            for column, op in enumerate(cell.leaving[state].joined.values()):
                conv = op.blocks[-1][1]
                values = singular_values(conv, conv.weight.chunk(conv.groups)[place], sides[conv])
                expected[i, number, column] = values.square().sum() / values[0] ** 2
    torch.testing.assert_close(architecture.ranks, expected)
    torch.testing.assert_close(rig.mixing(), torch.softmax(-expected, 2))


def test_derived_cell_keeps_the_candidates_of_lowest_mean_stable_rank():
    rig = search()
    ranks = rig.architecture.ranks.fill_(100)
    ranks[0, 1, 2], ranks[0, 0, 1], ranks[0, 4, 3], ranks[0, 2, 0] = 10, 20, 30, 40
    # On the reduction cells' first edge, the means are 55 and 50.
    ranks[1, 0, 0], ranks[1:, 0, 3] = 10, 50
    cells = rig.cells()
    assert cells.normal.edges == [
        ("dil_conv_3x3", 1),
        ("sep_conv_5x5", 0),
        ("dil_conv_5x5", 2),
        ("sep_conv_3x3", 0),
    ]
    assert cells.reduce.edges[0] == ("dil_conv_5x5", 0)
