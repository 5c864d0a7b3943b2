"""Measures the parameters, mult-adds and latency that each operation adds to a network."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from hvdarts.models.budget import LATENCY, MULT_ADDS
from hvdarts.models.build import build_network
from hvdarts.models.cost import count_mult_adds, measure_cost
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.latency import measure_latency, measure_module_latencies
from hvdarts.models.ops.operations import IdentityForm, NoiseForm, ZeroForm
from hvdarts.models.ops.user_file import all_operations
from hvdarts.models.skeleton import CellSlot, Skeleton, SkeletonShape, halve_side
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.spaces.space import SearchSpace

# Each candidate's cost on one edge, summed over the network's cells, for three classes of edge:
# in normal cells, in reduction cells at stride 1, and in reduction cells at stride 2.
CostTable = dict[str, list[float]]


def edge_class(space: SearchSpace, kind: int, edge: int) -> int:
    """Return 0 for an edge of a normal cell, or the stride (1 or 2) for one of a reduction cell.

    `kind` is 0 for a normal cell and 1 for a reduction cell.
    """
    if kind == 0:
        return 0
    reads_cell_input = space.edges[edge][1] < 2
    return 2 if reads_cell_input else 1


def _count_edge_sizes(space: SearchSpace, network: NetworkSpec) -> Counter[tuple[int, int, int]]:
    """Count how many of the network's cells have edges of each size.

    The counter's keys are (edge class, channels, input width in pixels). The edge class is 0 in a
    normal cell, and the edge's stride (1 or 2) in a reduction cell.
    """
    counts: Counter[tuple[int, int, int]] = Counter()

    def count_cell(slot: CellSlot) -> nn.Module:
        width, side = slot.channels, slot.side
        counts.update(
            [(1, width, halve_side(side)), (2, width, side)]
            if slot.reduction
            else [(0, width, side)]
        )
        cell = nn.Module()
        cell.outputs = width  # type: ignore[assignment]
        return cell

    sizes = network.init_channels, network.layers, network.classes, network.image_size
    Skeleton(SkeletonShape(network.network, *sizes, skeleton=space.skeleton), count_cell)
    return counts


def _build_candidates(
    space: SearchSpace, network: NetworkSpec
) -> Iterator[tuple[str, int, int, nn.Module, Tensor]]:
    """Build each candidate operation at every width and resolution that the network could need.

    Yields (name, edge class, number of cells that need this size, module, example input). The edge
    class is 0 in a normal cell, and the stride in a reduction cell. Operations that cost nothing,
    such as the identity, are skipped.
    """
    operations = all_operations(network.operations)
    for (class_index, width, side), count in _count_edge_sizes(space, network).items():
        stride = 2 if class_index == 2 else 1
        for name in space.candidates:
            operation = operations[name].for_edge(stride, pool_bn=False)
            if not isinstance(operation.form, IdentityForm | ZeroForm | NoiseForm):
                layers = operation.build(width, stride, True).eval()
                yield name, class_index, count, layers, torch.zeros(1, width, side, side)


def measure_candidates(measure: str, space: SearchSpace, network: NetworkSpec) -> CostTable:
    """Return {operation name: costs}, the size or latency that each operation adds to the network.

    `measure` selects parameters, mult-adds or latency. The costs are for using the operation on one
    edge, summed over the network's cells. They are listed as [normal cells, reduction cells at
    stride 1, reduction cells at stride 2].
    """
    parts = list(_build_candidates(space, network))
    pairs = [(layers, x) for *_, layers, x in parts]
    if measure == LATENCY:
        costs = measure_module_latencies(pairs)
    elif measure == MULT_ADDS:
        costs = [count_mult_adds(*pair) for pair in pairs]
    else:
        costs = [sum(parameter.numel() for parameter in layers.parameters()) for layers, _ in pairs]
    table = {name: [0.0] * 3 for name in space.candidates}
    for (name, class_index, count, *_), cost in zip(parts, costs, strict=True):
        table[name][class_index] += count * cost
    return table


def measure_network(measure: str, cells: Cells, network: NetworkSpec) -> float:
    """Build `network` with the given `cells`, and return its parameters, mult-adds or latency.

    `measure` selects which of the three. `hvdarts describe` measures them in the same way.
    """
    built = build_network(replace(network, cells=cells))
    if measure == LATENCY:
        return measure_latency(built)
    cost = measure_cost(built)
    return cost.mult_adds if measure == MULT_ADDS else cost.parameters
