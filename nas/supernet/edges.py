"""All the mixed edges that leave one state, computed together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.kernels.convolutions import pointwise
from hvdarts.models.kernels.dense_maps import concatenate, dense
from hvdarts.models.ops.operations import Operation, Separable
from hvdarts.models.skeleton import halved
from hvdarts.nas.supernet.joined import JoinedSeparable

Running = Sequence[Sequence[bool]] | None  # Edges × columns: what must run. None: all.


@dataclass(frozen=True)
class Candidate:
    name: str
    edges: list[int]  # Those that offer it, counted among the edges that leave the state.


def added(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    return term if total is None else total if term is None else total + term


class MixedEdges(nn.Module):
    """Each edge gives the sum of its candidates, weighted. A candidate runs in one of three ways.

    `joined`: a separable convolution runs once, on all its edges side by side.
    `shared`: one without weights gives every edge the same result, which is computed once.
    `separate`: any other has a module for each of its edges.

    These are keyed by the candidate's column in the mixing weights, as text.
    """

    eye: Tensor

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
        """`side` is that of the state's map."""
        super().__init__()
        self.count, self.channels, self.stride, self.side = count, channels, stride, side
        self.candidates = {str(column): own for column, own in candidates.items()}
        self.joined: Any = nn.ModuleDict()
        self.shared: Any = nn.ModuleDict()
        self.separate: Any = nn.ModuleDict()
        self.after_relu: set[str] = set()
        for key, own in self.candidates.items():
            operation = operations[int(key)]
            used = operation.as_used(stride, pool_bn)
            if used.after_relu:
                self.after_relu.add(key)
            if isinstance(operation.form, Separable):
                self.joined[key] = JoinedSeparable(operation.form, len(own.edges), channels, stride)
            elif operation.as_used(stride, pool_bn=False).stateless:
                self.shared[key] = used.build(channels, stride, False)
            else:
                modules = (used.build(channels, stride, False) for _ in own.edges)
                self.separate[key] = nn.ModuleList(modules)
        self.register_buffer("eye", torch.eye(channels), persistent=False)

    def follow(self, name: str, module: nn.Module) -> None:
        """Put `module` after the candidate of this name, on each edge that offers it."""
        for key, own in self.candidates.items():
            if own.name != name:
                continue
            if key in self.joined:
                raise ValueError(f"{name} runs on several edges at once, so nothing can follow it")
            ops = [self.shared.pop(key)] * len(own.edges) if key in self.shared else None
            ops = ops or list(self.separate[key])
            self.separate[key] = nn.ModuleList(nn.Sequential(op, module) for op in ops)

    def forward(self, x: Tensor, weights: Tensor, running: Running = None) -> list[Tensor | None]:
        """`weights` is edges × columns. Returns each edge's result; None if nothing ran on it."""
        wanted = {
            key: edges
            for key, own in self.candidates.items()
            if (edges := [i for i in own.edges if running is None or running[i][int(key)]])
        }
        rectified = x.relu() if self.after_relu & wanted.keys() else x
        columns = {str(i): column for i, column in enumerate(weights.unbind(1))}
        inputs = {key: rectified if key in self.after_relu else x for key in wanted}
        repeated = cache(lambda n: concatenate([rectified] * n) if n > 1 else rectified)

        # What runs on all the edges is summed while they lie side by side.
        whole = [key for key, edges in wanted.items() if len(edges) == self.count]
        shared = [key for key in whole if key in self.shared]
        total = self._shared(shared, inputs, columns) if shared else None
        for key in (key for key in whole if key in self.joined):
            scale = columns[key].repeat_interleave(self.channels)
            term = self.joined[key](repeated(self.count), scale)
            total = term if total is None else term.add_(total)
        results: list[Tensor | None] = [None] * self.count
        if total is not None:
            results = list(total.split(self.channels, dim=1))

        for key, edges in wanted.items():
            if key in whole and key not in self.separate:
                continue
            entries, place = columns[key].unbind(), self.candidates[key].edges.index
            if key in self.joined:
                terms = self._part(key, repeated, [(place(i), entries[i]) for i in edges])
            elif key in self.shared:
                result = self.shared[key](inputs[key])
                terms = [result * entries[i] for i in edges]
            else:
                terms = [self.separate[key][place(i)](inputs[key]) * entries[i] for i in edges]
            for i, term in zip(edges, terms, strict=True):
                results[i] = added(results[i], term)
        return results

    def zeros(self, x: Tensor, groups: int = 1) -> Tensor:
        """In the shape of an edge's result."""
        sides = map(halved, x.shape[2:]) if self.stride == 2 else x.shape[2:]
        return x.new_zeros(len(x), *sides, groups * self.channels).permute(0, 3, 1, 2)

    def _part(
        self, key: str, repeated: Callable[[int], Tensor], weights: list[tuple[int, Tensor]]
    ) -> list[Tensor]:
        """Some edges of a joined candidate, by their places in it. Neighbours run as one call."""
        terms: list[Tensor] = []
        for _, neighbours in groupby(enumerate(weights), lambda item: item[1][0] - item[0]):
            own, entries = zip(*(pair for _, pair in neighbours), strict=True)
            part = slice(own[0] * self.channels, (own[-1] + 1) * self.channels)
            scale = torch.stack(entries).repeat_interleave(self.channels)
            result = self.joined[key](repeated(len(own)), scale, part)
            terms += result.split(self.channels, dim=1) if len(own) > 1 else [result]
        return terms

    def _shared(
        self, keys: list[str], inputs: dict[str, Tensor], columns: dict[str, Tensor]
    ) -> Tensor:
        """All edges' sums of the shared results, as one 1×1 convolution with diagonal blocks."""
        results = concatenate([self.shared[key](inputs[key]) for key in keys])
        weights = torch.stack([columns[key] for key in keys], dim=1)
        return pointwise(results, torch.kron(weights, self.eye)[:, :, None, None])


class PartialEdges(MixedEdges):
    """Only the first channels meet the candidates. The others get the sum of an edge's weights."""

    def forward(self, x: Tensor, weights: Tensor, running: Running = None) -> list[Tensor | None]:
        parts = x.split([self.channels, x.shape[1] - self.channels], dim=1)
        chosen, others = map(dense, parts)
        if self.stride == 2:
            others = F.max_pool2d(others, 2, ceil_mode=True)
        pairs = zip(super().forward(chosen, weights, running), weights.sum(1), strict=True)
        return [
            concatenate([self.zeros(x) if mixed is None else dense(mixed), others * share])
            for mixed, share in pairs
        ]


def shuffle(x: Tensor, groups: int) -> Tensor:
    """Channel j of group g moves to place j · groups + g."""
    pixels = x.permute(0, 2, 3, 1).unflatten(3, (groups, -1))
    return pixels.transpose(3, 4).flatten(3).permute(0, 3, 1, 2)
