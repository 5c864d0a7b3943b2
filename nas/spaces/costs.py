"""What each candidate adds to the network that will be trained: counted, or timed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from hvdarts.models.build import build_network
from hvdarts.models.cost import measure_cost
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.latency import measure_latency, measure_parts
from hvdarts.models.ops.operations import Identity, Noise, Nothing
from hvdarts.models.ops.user_file import all_operations
from hvdarts.models.skeleton import Shape, Skeleton, Slot, halved
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.spaces.space import Space

PARAMETERS, MULT_ADDS, LATENCY = "max_params", "max_mult_adds", "max_latency"
# For each candidate, on one edge of all normal cells; of the reduction cells at a stride of 1;
# and of those at a stride of 2.
Table = dict[str, list[float]]


def edge_class(space: Space, kind: int, edge: int) -> int:
    """Its place in a row of a `Table`."""
    return kind and 1 + (space.edges[edge][1] < 2)


def _places(space: Space, network: NetworkSpec) -> Counter[tuple[int, int, int]]:
    """How often each class of edge occurs at each width, and side of its input."""
    found: Counter[tuple[int, int, int]] = Counter()

    def note(slot: Slot) -> nn.Module:
        width, side = slot.channels, slot.side
        found.update(
            [(1, width, halved(side)), (2, width, side)] if slot.reduction else [(0, width, side)]
        )
        cell = nn.Module()
        cell.outputs = width  # type: ignore[assignment]
        return cell

    sizes = network.init_channels, network.layers, network.classes, network.image_size
    Skeleton(Shape(network.network, *sizes, skeleton=space.skeleton), note)
    return found


def _parts(space: Space, network: NetworkSpec) -> Iterator[tuple[str, int, int, nn.Module, Tensor]]:
    """A candidate, its class of edge, how often that occurs, its layers and their input."""
    operations = all_operations(network.operations)
    for (place, width, side), count in _places(space, network).items():
        for name in space.candidates:
            used = operations[name].as_used(stride := 1 + (place == 2), pool_bn=False)
            if not isinstance(used.form, Identity | Nothing | Noise):
                layers = used.build(width, stride, True).eval()
                yield name, place, count, layers, torch.zeros(1, width, side, side)


@torch.no_grad()
def _mult_adds(layers: nn.Module, x: Tensor) -> int:
    with FlopCounterMode(display=False) as counter:
        layers(x)
    return counter.get_total_flops() // 2


def table_of(measure: str, space: Space, network: NetworkSpec) -> Table:
    parts = list(_parts(space, network))
    pairs = [(layers, x) for *_, layers, x in parts]
    if measure == LATENCY:
        costs = measure_parts(pairs)
    elif measure == MULT_ADDS:
        costs = [_mult_adds(*pair) for pair in pairs]
    else:
        costs = [sum(own.numel() for own in layers.parameters()) for layers, _ in pairs]
    table = {name: [0.0] * 3 for name in space.candidates}
    for (name, place, count, *_), cost in zip(parts, costs, strict=True):
        table[name][place] += count * cost
    return table


def cost_of(measure: str, cells: Cells, network: NetworkSpec) -> float:
    """Of the whole network, as `hvdarts describe` gives it."""
    built = build_network(replace(network, cells=cells))
    if measure == LATENCY:
        return measure_latency(built)
    cost = measure_cost(built)
    return cost.mult_adds if measure == MULT_ADDS else cost.parameters
