"""All the mixed edges that leave one state, computed together."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.kernels.convolutions import pointwise
from models.kernels.dense_maps import concatenate, dense
from models.ops.operations import Operation, Separable
from nas.supernet.joined import JoinedSeparable


class MixedEdges(nn.Module):
    """Each edge gives the sum of its candidates, weighted. A candidate runs in one of three ways.

    `joined`: a separable convolution runs once, on all the edges side by side.
    `shared`: one without weights gives every edge the same result, which is computed once.
    `separate`: any other has a module for each edge.
    """

    eye: Tensor

    def __init__(
        self, candidates: dict[int, Operation], count: int, channels: int, stride: int
    ) -> None:
        """`candidates` are keyed by their column in the mixing weights."""
        super().__init__()
        self.count, self.channels, self.stride = count, channels, stride
        self.joined, self.shared, self.separate = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        self.after_relu: set[str] = set()
        for column, operation in candidates.items():
            key, used = str(column), operation.as_used(stride, pool_bn=True)
            if used.after_relu:
                self.after_relu.add(key)
            if isinstance(operation.form, Separable):
                self.joined[key] = JoinedSeparable(operation.form, count, channels, stride)
            elif operation.as_used(stride, pool_bn=False).stateless:
                self.shared[key] = used.build(channels, stride, False)
            else:
                modules = (used.build(channels, stride, False) for _ in range(count))
                self.separate[key] = nn.ModuleList(modules)
        self.register_buffer("eye", torch.eye(channels), persistent=False)

    def forward(self, x: Tensor, weights: Tensor) -> list[Tensor]:
        """`weights` is edges × candidates. Returns each edge's result."""
        rectified = x.relu() if self.after_relu else x
        columns = {str(i): column for i, column in enumerate(weights.unbind(1))}
        inputs = {key: rectified if key in self.after_relu else x for key in columns}

        total = self._shared(inputs, columns) if self.shared else None
        if self.joined:
            repeated = concatenate([rectified] * self.count) if self.count > 1 else rectified
            for key, op in self.joined.items():
                term = op(repeated, columns[key].repeat_interleave(self.channels))
                total = term if total is None else term.add_(total)
        results = [] if total is None else list(total.split(self.channels, dim=1))

        for key, ops in self.separate.items():
            pairs = zip(ops.children(), columns[key], strict=True)
            terms = [op(inputs[key]) * weight for op, weight in pairs]
            results = [a + b for a, b in zip(results, terms, strict=True)] if results else terms
        return results

    def _shared(self, inputs: dict[str, Tensor], columns: dict[str, Tensor]) -> Tensor:
        """All edges' sums of the shared results, as one 1×1 convolution with diagonal blocks."""
        results = concatenate([op(inputs[key]) for key, op in self.shared.items()])
        weights = torch.stack([columns[key] for key in self.shared], dim=1)
        return pointwise(results, torch.kron(weights, self.eye)[:, :, None, None])


class PartialEdges(MixedEdges):
    """PC-DARTS: only the first channels meet the candidates, and the others bypass them."""

    def forward(self, x: Tensor, weights: Tensor) -> list[Tensor]:
        parts = x.split([self.channels, x.shape[1] - self.channels], dim=1)
        chosen, others = map(dense, parts)
        if self.stride == 2:
            others = F.max_pool2d(others, 2, ceil_mode=True)
        # An edge's α softmax sums to 1, so its weights sum to its β softmax.
        pairs = zip(super().forward(chosen, weights), weights.sum(1), strict=True)
        return [concatenate([dense(mixed), others * share]) for mixed, share in pairs]


def shuffle(x: Tensor, groups: int) -> Tensor:
    """Channel j of group g moves to place j · groups + g."""
    pixels = x.permute(0, 2, 3, 1).unflatten(3, (groups, -1))
    return pixels.transpose(3, 4).flatten(3).permute(0, 3, 1, 2)
