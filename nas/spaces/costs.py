"""Measures the parameters, mult-adds and latency that each operation adds to a network."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from hvdarts.models.build import build_network
from hvdarts.models.cost import measure_cost
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.latency import measure_latency, measure_module_latencies
from hvdarts.models.ops.operations import IdentityForm, NoiseForm, ZeroForm
from hvdarts.models.ops.user_file import all_operations
from hvdarts.models.skeleton import CellSlot, Skeleton, SkeletonShape, halve_side
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.spaces.space import SearchSpace

PARAMETERS, MULT_ADDS, LATENCY = "max_params", "max_mult_adds", "max_latency"
# Each candidate's cost on one edge, summed over the network's cells, for three classes of edge:
# in normal cells, in reduction cells at stride 1, and in reduction cells at stride 2.
CostTable = dict[str, list[float]]


def edge_class(space: SearchSpace, kind: int, edge: int) -> int:
    """Classify an edge for looking up its cost, and return 0, 1 or 2.

    Edges of a normal cell (`kind` 0) are class 0. In a reduction cell, stride-1 edges are class 1
    and stride-2 edges are class 2.
    """
    if kind == 0:
        return 0
    reads_cell_input = space.edges[edge][1] < 2
    return 2 if reads_cell_input else 1


def _count_edge_sizes(space: SearchSpace, network: NetworkSpec) -> Counter[tuple[int, int, int]]:
    """Count how many of the network's cells have edges of each (class, channels, input size).

    The class is 0 in a normal cell. In a reduction cell, it is the edge's stride, 1 or 2.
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
    """Build each candidate operation at every size at which the network could use it.

    Yields (name, edge class, number of cells with that size, module, example input). The edge class
    is 0 in a normal cell, and the stride in a reduction cell. Free operations are skipped.
    """
    operations = all_operations(network.operations)
    for (class_index, width, side), count in _count_edge_sizes(space, network).items():
        stride = 2 if class_index == 2 else 1
        for name in space.candidates:
            operation = operations[name].for_edge(stride, pool_bn=False)
            if not isinstance(operation.form, IdentityForm | ZeroForm | NoiseForm):
                layers = operation.build(width, stride, True).eval()
                yield name, class_index, count, layers, torch.zeros(1, width, side, side)


@torch.no_grad()
def _mult_adds(layers: nn.Module, x: Tensor) -> int:
    with FlopCounterMode(display=False) as counter:
        layers(x)
    return counter.get_total_flops() // 2


def measure_candidates(measure: str, space: SearchSpace, network: NetworkSpec) -> CostTable:
    """Return each operation's parameters, mult-adds or latency on one edge, summed over the cells.

    Each operation has three values: on an edge of the normal cells, and on a stride-1 and a
    stride-2 edge of the reduction cells.
    """
    parts = list(_build_candidates(space, network))
    pairs = [(layers, x) for *_, layers, x in parts]
    if measure == LATENCY:
        costs = measure_module_latencies(pairs)
    elif measure == MULT_ADDS:
        costs = [_mult_adds(*pair) for pair in pairs]
    else:
        costs = [sum(parameter.numel() for parameter in layers.parameters()) for layers, _ in pairs]
    table = {name: [0.0] * 3 for name in space.candidates}
    for (name, class_index, count, *_), cost in zip(parts, costs, strict=True):
        table[name][class_index] += count * cost
    return table


def measure_network(measure: str, cells: Cells, network: NetworkSpec) -> float:
    """Measure the whole network's parameters, mult-adds or latency, as `hvdarts describe` does."""
    built = build_network(replace(network, cells=cells))
    if measure == LATENCY:
        return measure_latency(built)
    cost = measure_cost(built)
    return cost.mult_adds if measure == MULT_ADDS else cost.parameters
