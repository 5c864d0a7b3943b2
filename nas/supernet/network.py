"""The network that holds every candidate on every edge."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from hvdarts.models.kernels.dense_maps import concatenate
from hvdarts.models.networks import place
from hvdarts.models.ops.operations import (
    OPERATIONS,
    FactorizedReduce,
    Operation,
    after_relu,
    pointwise_bn,
)
from hvdarts.models.skeleton import Shape, Skeleton, Slot, halved
from hvdarts.nas.supernet.edges import Candidate, MixedEdges, PartialEdges, Running, added, shuffle
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.utils.errors import UsageError

Adapt = Callable[[MixedEdges], None]  # May change each state's edges, as they are built.


class SearchCell(nn.Module):
    """Takes what a `Skeleton` gives it, then its mixing weights with what must run."""

    def __init__(
        self, spec: SupernetSpec, operations: dict[int, Operation], slot: Slot, adapt: Adapt
    ) -> None:
        super().__init__()
        space, inputs, channels = spec.space, slot.inputs, slot.channels
        self.groups, self.inputs = spec.partial_channels, len(inputs)
        self.side = halved(slot.side) if slot.reduction else slot.side  # Of its nodes.
        self.outputs = channels * (space.nodes if self.inputs == 2 else 1)
        if self.inputs == 2:
            self.preprocess0 = (
                FactorizedReduce(inputs[0], channels, affine=False)
                if slot.after_reduction
                else after_relu(*pointwise_bn(inputs[0], channels, affine=False))
            )
            self.preprocess1 = after_relu(*pointwise_bn(inputs[1], channels, affine=False))
        # For each state that is read: the numbers of the edges that leave it, and their module.
        self.numbers = [
            [number for number, (_, source) in enumerate(space.edges) if source == state]
            for state in range(space.nodes + self.inputs - 1)
        ]
        self.leaving: Any = nn.ModuleList()
        kind, pool_bn = PartialEdges if self.groups > 1 else MixedEdges, self.inputs == 2
        for state, numbers in enumerate(self.numbers):
            offers = [spec.columns_on(slot.reduction, number) for number in numbers]
            candidates = {
                column: Candidate(spec.columns[column], edges)
                for column in operations
                if (edges := [i for i, offered in enumerate(offers) if column in offered])
            }
            stride, side = (1 + slot.reduction, slot.side) if state < 2 else (1, self.side)
            sizes = len(numbers), channels // self.groups, stride, side
            adapt(own := kind(candidates, operations, *sizes, pool_bn and spec.pool_bn))
            self.leaving.append(own)

    def forward(self, *given: Any) -> Tensor:
        *states, (weights, running) = given
        if self.inputs == 2:
            states = [self.preprocess0(states[0]), self.preprocess1(states[1])]
        rows = weights.unbind()
        sums: list[Tensor | None] = [None] * len(self.numbers[0])  # Of the nodes still to come.
        for state, (edges, numbers) in enumerate(zip(self.leaving, self.numbers, strict=True)):
            own: Running = running and [running[number] for number in numbers]
            terms = edges(states[state], torch.stack([rows[number] for number in numbers]), own)
            sums = list(map(added, sums, terms))
            if state >= self.inputs - 1:
                node = sums.pop(0)
                node = edges.zeros(states[state], self.groups) if node is None else node
                # Every edge ends in the same shuffle, so their sum is shuffled once.
                states.append(shuffle(node, self.groups) if self.groups > 1 else node)
        return concatenate(states[2:]) if self.inputs == 2 else states[-1]


class Supernet(Skeleton):
    """`supernet(images, mixing)` gives logits. The architecture's parameters are not in here."""

    def __init__(
        self,
        spec: SupernetSpec,
        operations: Mapping[str, Operation] = OPERATIONS,
        adapt: Adapt = lambda edges: None,
    ) -> None:
        width, groups = spec.init_channels, spec.partial_channels
        if width % groups:
            raise UsageError(
                f"--init-channels {width} cannot be cut into {groups} equal parts, as partial "
                f"channels need. Use a multiple of {groups}, or other --partial-channels."
            )
        used = spec.look_up(operations)
        sizes = width, spec.layers, spec.classes, spec.image_size
        shape = Shape(spec.network, *sizes, 3 * width, spec.space.skeleton, spec.last_norm)
        super().__init__(shape, lambda slot: SearchCell(spec, used, slot, adapt))
        self.spec = spec

    def placed(self, device: torch.device) -> Self:
        place(self, device)
        return self

    def forward(
        self,
        images: Tensor,
        mixing: Tensor | None = None,
        running: list[list[list[bool]]] | None = None,
    ) -> Tensor:
        """`mixing` is cells × edges × columns; by default all count the same.

        `running` has that shape too, and says which candidates must run. By default all do.
        """
        spec = self.spec
        if mixing is None:
            shape = (spec.layers, len(spec.space.edges), len(spec.columns))
            mixing = self.classifier.weight.new_full(shape, 1 / len(spec.columns))
        given = [(weights, running and running[i]) for i, weights in enumerate(mixing)]
        return self.through(images, given)[0]
