"""One cell of a network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hvdarts.models.genotype.wiring import Wiring
from hvdarts.models.kernels.dense_maps import concatenate
from hvdarts.models.ops.operations import (
    Chain,
    FactorizedReduce,
    Operation,
    after_relu,
    pointwise_bn,
)
from hvdarts.models.skeleton import Slot


@dataclass(frozen=True)
class _Edge:
    index: int
    name: str
    source: int
    stride: int
    operation: Operation
    droppable: bool


class Cell(nn.Module):
    """Takes what a `Skeleton` gives it, and drop-path's factor for each edge and sample."""

    def __init__(
        self, wiring: Wiring, slot: Slot, operations: Mapping[str, Operation], pool_bn: bool
    ) -> None:
        super().__init__()
        inputs, channels = slot.inputs, slot.channels
        if len(inputs) == 2:
            self.preprocess0 = (
                FactorizedReduce(inputs[0], channels)
                if slot.after_reduction
                else Chain(after_relu(*pointwise_bn(inputs[0], channels)))
            )
            self.preprocess1 = Chain(after_relu(*pointwise_bn(inputs[1], channels)))
        self._ops = nn.ModuleList()
        self.nodes: list[list[_Edge]] = []
        for node in wiring.nodes:
            edges = []
            for name, source in node:
                stride = 2 if slot.reduction and source < 2 else 1
                operation = operations[name].as_used(stride, pool_bn)
                op = operation.build(channels, stride, True)
                droppable = not operation.is_identity(op)
                operation = operation.without_builder()
                edges.append(_Edge(len(self._ops), name, source, stride, operation, droppable))
                self._ops.append(op)
            # A result that may be overwritten comes first, so that the sum is made in its memory.
            self.nodes.append(sorted(edges, key=lambda edge: not edge.operation.ends_in_norm))
        self.concat = wiring.concat
        self.outputs = len(wiring.concat) * channels

    def forward(self, older: Tensor, newer: Tensor, keep: Tensor | None = None) -> Tensor:
        states = self.states([self.preprocess0(older), self.preprocess1(newer)], keep)
        return concatenate([states[i] for i in self.concat])

    def states(self, states: list[Tensor], keep: Tensor | None) -> list[Tensor]:
        known: dict[tuple[str, int], Tensor] = {}
        for edges in self.nodes:
            total: Any = None
            ours = False
            for edge in edges:
                term = self._follow(edge, states[edge.source], known)
                if keep is not None and edge.droppable:
                    term = term * keep[edge.index].to(term.dtype).view(-1, 1, 1, 1)
                if total is None:
                    total, ours = term, edge.operation.ends_in_norm
                else:
                    total, ours = total.add_(term) if ours else total + term, True
            states.append(total)
        return states

    def _follow(self, edge: _Edge, x: Tensor, known: dict[tuple[str, int], Tensor]) -> Tensor:
        op, rectified = self._ops[edge.index], edge.operation.after_relu
        if not (rectified or edge.operation.stateless):
            return op(x)
        key = ("relu" if rectified else edge.name, edge.source)
        if key not in known:
            known[key] = x.relu() if rectified else op(x)
        return op(known[key]) if rectified else known[key]


class Nb201Cell(Cell):
    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self.states([x], keep)[-1]
