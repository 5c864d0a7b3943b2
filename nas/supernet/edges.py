"""Runs the mixed edges of a supernet's cell, sharing work between edges with the same input."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.kernels.channels_last import concatenate, to_channels_last
from hvdarts.models.kernels.convolutions import pointwise
from hvdarts.models.ops.operations import Operation, SeparableForm
from hvdarts.models.skeleton import halve_side
from hvdarts.nas.supernet.joined import JoinedSeparable

ActiveMask = Sequence[Sequence[bool]] | None  # Edges × columns: True to run. None runs all.


@dataclass(frozen=True)
class Candidate:
    """Records which of the edges leaving one node have a given candidate operation."""

    name: str
    edges: list[int]  # The edges that offer it, as indices among the edges that leave the state.


def add_optional(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    """Add two tensors, treating None as zero."""
    if total is None:
        return term
    return total if term is None else total + term


class MixedEdges(nn.Module):
    """All the edges that leave one node or input of a cell, each a weighted sum of operations.

    The edges have the same input, so they can share work. Each operation is in one of three
    ModuleDicts, keyed by its index in the mixing weights:

    - `joined`: a separable convolution runs once for all its edges, stacked along the channels.
    - `shared`: an operation without weights gives every edge the same result, so it runs once.
    - `separate`: any other operation has one module for each of its edges.
    """

    eye: Tensor
    # Add the mixing weights of an edge's inactive operations to its output, as scalars. They are 0,
    # so only the gradient changes: each receives the sum of the output's gradient.
    adds_idle_weights = False

    def __init__(
        self,
        candidates: dict[int, Candidate],
        operations: Mapping[int, Operation],
        count: int,
        channels: int,
        stride: int,
        side: int,
        pool_bn: bool,
    ) -> None:
        """Build the candidate operations of `count` edges, for an input of `side` × `side` pixels.

        `candidates` says which edges have each operation, and `operations` says how to build it.
        Both are keyed by the operation's index in the mixing weights.
        """
        super().__init__()
        # `operations` is not kept: its builder functions could stop the module from being pickled.
        self.count, self.channels, self.stride, self.side = count, channels, stride, side
        self.candidates = {str(column): candidate for column, candidate in candidates.items()}
        self.joined: Any = nn.ModuleDict()
        self.shared: Any = nn.ModuleDict()
        self.separate: Any = nn.ModuleDict()
        self.after_relu: set[str] = set()
        for key, candidate in self.candidates.items():
            operation = operations[int(key)]
            used = operation.for_edge(stride, pool_bn)
            if used.after_relu:
                self.after_relu.add(key)
            if isinstance(operation.form, SeparableForm):
                self.joined[key] = JoinedSeparable(
                    operation.form, len(candidate.edges), channels, stride
                )
            elif operation.for_edge(stride, pool_bn=False).stateless:
                self.shared[key] = used.build(channels, stride, False)
            else:
                modules = (used.build(channels, stride, False) for _ in candidate.edges)
                self.separate[key] = nn.ModuleList(modules)
        self.register_buffer("eye", torch.eye(channels), persistent=False)

    def follow(self, name: str, module: nn.Module) -> None:
        """Insert `module` after the candidate called `name`, on each edge that offers it."""
        for key, candidate in self.candidates.items():
            if candidate.name != name:
                continue
            if key in self.joined:
                raise ValueError(f"{name} runs on several edges at once, so nothing can follow it")
            ops = [self.shared.pop(key)] * len(candidate.edges) if key in self.shared else None
            ops = ops or list(self.separate[key])
            self.separate[key] = nn.ModuleList(nn.Sequential(op, module) for op in ops)

    def forward(self, x: Tensor, weights: Tensor, active: ActiveMask = None) -> list[Tensor | None]:
        """Return each edge's output: the weighted sum of its candidate operations applied to `x`.

        `weights` has the shape edges × operations. `active`, of the same shape, marks the
        operations to run. An edge with no active operation gives None.
        """
        active_edges = {
            key: edges
            for key, candidate in self.candidates.items()
            if (edges := [i for i in candidate.edges if active is None or active[i][int(key)]])
        }
        rectified = x.relu() if self.after_relu & active_edges.keys() else x
        columns = {str(i): column for i, column in enumerate(weights.unbind(1))}
        inputs = {key: rectified if key in self.after_relu else x for key in active_edges}
        repeated = cache(lambda n: concatenate([rectified] * n) if n > 1 else rectified)

        # Candidates that run on every edge are summed while the edges are still one wide tensor.
        on_all_edges = [key for key, edges in active_edges.items() if len(edges) == self.count]
        shared = [key for key in on_all_edges if key in self.shared]
        total = self._mix_shared(shared, inputs, columns) if shared else None
        for key in (key for key in on_all_edges if key in self.joined):
            scale = columns[key].repeat_interleave(self.channels)
            term = self.joined[key](repeated(self.count), scale)
            total = term if total is None else term.add_(total)
        results: list[Tensor | None] = [None] * self.count
        if total is not None:
            results = list(total.split(self.channels, dim=1))

        for key, edges in active_edges.items():
            if key in on_all_edges and key not in self.separate:
                continue
            edge_weights, position = columns[key].unbind(), self.candidates[key].edges.index
            if key in self.joined:
                terms = self._run_joined_subset(
                    key, repeated, [(position(i), edge_weights[i]) for i in edges]
                )
            elif key in self.shared:
                result = self.shared[key](inputs[key])
                terms = [result * edge_weights[i] for i in edges]
            else:
                terms = [
                    self.separate[key][position(i)](inputs[key]) * edge_weights[i] for i in edges
                ]
            for i, term in zip(edges, terms, strict=True):
                results[i] = add_optional(results[i], term)
        if self.adds_idle_weights and active is not None and weights.requires_grad:
            idle = weights.masked_fill(torch.tensor(active, device=weights.device), 0).sum(1)
            return [
                (self.zeros(x) if result is None else result) + scalar
                for result, scalar in zip(results, idle, strict=True)
            ]
        return results

    def zeros(self, x: Tensor, groups: int = 1) -> Tensor:
        """Return zeros in the shape that one edge would output for the input `x`.

        The number of channels is multiplied by `groups`.
        """
        sides = map(halve_side, x.shape[2:]) if self.stride == 2 else x.shape[2:]
        return x.new_zeros(len(x), *sides, groups * self.channels).permute(0, 3, 1, 2)

    def _run_joined_subset(
        self, key: str, repeated: Callable[[int], Tensor], weights: list[tuple[int, Tensor]]
    ) -> list[Tensor]:
        """Run a separable convolution on only some edges, and return their weighted outputs."""
        # `self.joined[key]` stacks the convolutions of several edges along the channels. `weights`
        # holds (position in the stack, mixing weight) for each edge to run. `repeated(n)` is the
        # input repeated n times along the channels.
        terms: list[Tensor] = []
        # Adjacent edges run in one call.
        for _, neighbours in groupby(enumerate(weights), lambda item: item[1][0] - item[0]):
            positions, edge_weights = zip(*(pair for _, pair in neighbours), strict=True)
            part = slice(positions[0] * self.channels, (positions[-1] + 1) * self.channels)
            scale = torch.stack(edge_weights).repeat_interleave(self.channels)
            result = self.joined[key](repeated(len(positions)), scale, part)
            terms += result.split(self.channels, dim=1) if len(positions) > 1 else [result]
        return terms

    def _mix_shared(
        self, keys: list[str], inputs: dict[str, Tensor], columns: dict[str, Tensor]
    ) -> Tensor:
        """Return each edge's weighted sum of the parameter-free operations, such as pooling.

        The edges' sums are concatenated along the channels.
        """
        # Each operation runs only once, since its output is the same for every edge.
        # `columns[key]` holds the operation's mixing weight on each edge.
        results = concatenate([self.shared[key](inputs[key]) for key in keys])
        weights = torch.stack([columns[key] for key in keys], dim=1)
        # One 1×1 convolution with diagonal blocks computes all the sums.
        return pointwise(results, torch.kron(weights, self.eye)[:, :, None, None])


class PartialEdges(MixedEdges):
    """Mixed edges with PC-DARTS's partial channels: the operations see only the first channels.

    The remaining channels bypass the operations, and are multiplied by the sum of the edge's mixing
    weights.
    """

    def forward(self, x: Tensor, weights: Tensor, active: ActiveMask = None) -> list[Tensor | None]:
        parts = x.split([self.channels, x.shape[1] - self.channels], dim=1)
        selected, bypass = map(to_channels_last, parts)
        if self.stride == 2:
            bypass = F.max_pool2d(bypass, 2, ceil_mode=True)
        pairs = zip(super().forward(selected, weights, active), weights.sum(1), strict=True)
        return [
            concatenate(
                [self.zeros(x) if mixed is None else to_channels_last(mixed), bypass * share]
            )
            for mixed, share in pairs
        ]


def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    """Shuffle channels as ShuffleNet does: channel j of group g moves to index j · groups + g."""
    pixels = x.permute(0, 2, 3, 1).unflatten(3, (groups, -1))
    return pixels.transpose(3, 4).flatten(3).permute(0, 3, 1, 2)
