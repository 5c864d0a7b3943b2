"""The supernet: a network whose cells hold every candidate operation on every edge."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from hvdarts.models.kernels.channels_last import concatenate
from hvdarts.models.networks import move_to_device
from hvdarts.models.ops.operations import (
    OPERATIONS,
    FactorizedReduce,
    Operation,
    after_relu,
    pointwise_bn,
)
from hvdarts.models.skeleton import CellSlot, Skeleton, SkeletonShape, halve_side
from hvdarts.nas.supernet.edges import (
    ActiveMask,
    Candidate,
    MixedEdges,
    PartialEdges,
    add_optional,
    channel_shuffle,
)
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.utils.errors import UsageError

AdaptFn = Callable[[MixedEdges], None]  # Called on each state's edges once they are built.


class SearchCell(nn.Module):
    """A supernet cell: each node sums mixed edges from the cell's inputs and all earlier nodes."""

    def __init__(
        self, spec: SupernetSpec, operations: dict[int, Operation], slot: CellSlot, adapt: AdaptFn
    ) -> None:
        super().__init__()
        space, inputs, channels = spec.space, slot.inputs, slot.channels
        self.groups, self.inputs = spec.partial_channels, len(inputs)
        # The nodes' height and width.
        self.side = halve_side(slot.side) if slot.reduction else slot.side
        self.outputs = channels * (space.nodes if self.inputs == 2 else 1)
        if self.inputs == 2:
            self.preprocess0 = (
                FactorizedReduce(inputs[0], channels, affine=False)
                if slot.after_reduction
                else after_relu(*pointwise_bn(inputs[0], channels, affine=False))
            )
            self.preprocess1 = after_relu(*pointwise_bn(inputs[1], channels, affine=False))
        # For each source state: the indices of the edges that leave it, and their module.
        self.edge_indices = [
            [number for number, (_, source) in enumerate(space.edges) if source == state]
            for state in range(space.nodes + self.inputs - 1)
        ]
        self.leaving: Any = nn.ModuleList()
        edges_class, pool_bn = PartialEdges if self.groups > 1 else MixedEdges, self.inputs == 2
        for state, numbers in enumerate(self.edge_indices):
            offers = [spec.edge_columns(slot.reduction, number) for number in numbers]
            candidates = {
                column: Candidate(spec.columns[column], edges)
                for column in operations
                if (edges := [i for i, offered in enumerate(offers) if column in offered])
            }
            stride = 2 if slot.reduction and state < 2 else 1
            side = slot.side if state < 2 else self.side
            sizes = len(numbers), channels // self.groups, stride, side
            mixed_edges = edges_class(candidates, operations, *sizes, pool_bn and spec.pool_bn)
            adapt(mixed_edges)
            self.leaving.append(mixed_edges)

    def forward(self, *args: Any) -> Tensor:
        """Return the cell's output.

        `args` is the cell's one or two input tensors, then a tuple (weights, active). `weights`
        holds the mixing weights, as edges × operations. `active` marks the operations to run, or is
        None to run all.
        """
        *states, (weights, running) = args
        if self.inputs == 2:
            states = [self.preprocess0(states[0]), self.preprocess1(states[1])]
        rows = weights.unbind()
        # The partial sum of each node that is not complete yet.
        sums: list[Tensor | None] = [None] * len(self.edge_indices[0])
        for state, (edges, numbers) in enumerate(zip(self.leaving, self.edge_indices, strict=True)):
            active_here: ActiveMask = running and [running[number] for number in numbers]
            terms = edges(
                states[state], torch.stack([rows[number] for number in numbers]), active_here
            )
            sums = list(map(add_optional, sums, terms))
            if state >= self.inputs - 1:
                node = sums.pop(0)
                node = edges.zeros(states[state], self.groups) if node is None else node
                # Every edge ends in the same shuffle, so their sum is shuffled once.
                states.append(channel_shuffle(node, self.groups) if self.groups > 1 else node)
        return concatenate(states[2:]) if self.inputs == 2 else states[-1]


class Supernet(Skeleton):
    """A network that mixes all candidate operations on every edge.

    `supernet(images, mixing)` returns logits. The module holds only the operations' weights, not
    the architecture parameters (α).
    """

    def __init__(
        self,
        spec: SupernetSpec,
        operations: Mapping[str, Operation] = OPERATIONS,
        adapt: AdaptFn = lambda edges: None,
    ) -> None:
        width, groups = spec.init_channels, spec.partial_channels
        if width % groups:
            raise UsageError(
                f"--init-channels {width} cannot be cut into {groups} equal parts, as partial "
                f"channels need. Use a multiple of {groups}, or other --partial-channels."
            )
        used = spec.resolve_operations(operations)
        sizes = width, spec.layers, spec.classes, spec.image_size
        shape = SkeletonShape(spec.network, *sizes, 3 * width, spec.space.skeleton, spec.last_norm)
        super().__init__(shape, lambda slot: SearchCell(spec, used, slot, adapt))
        self.spec = spec

    def to_device(self, device: torch.device) -> Self:
        """Move the supernet to `device`, in the memory layout that it needs, and return it."""
        move_to_device(self, device)
        return self

    def forward(
        self,
        images: Tensor,
        mixing: Tensor | None = None,
        active: list[list[list[bool]]] | None = None,
    ) -> Tensor:
        """Return the logits for `images`.

        `mixing` weights the candidate operations, as cells × edges × operations, and is uniform by
        default. `active` has the same shape and marks the operations to run; by default all run.
        """
        spec = self.spec
        if mixing is None:
            shape = (spec.layers, len(spec.space.edges), len(spec.columns))
            mixing = self.classifier.weight.new_full(shape, 1 / len(spec.columns))
        cell_args = [(weights, active and active[i]) for i, weights in enumerate(mixing)]
        return self.run_layers(images, cell_args)[0]
