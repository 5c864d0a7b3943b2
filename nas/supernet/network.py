"""The network that holds every candidate on every edge."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.kernels.dense_maps import concatenate
from models.networks import place
from models.ops.operations import (
    OPERATIONS,
    FactorizedReduce,
    Operation,
    Separable,
    after_relu,
    pointwise_bn,
)
from nas.spaces.space import SupernetSpec
from nas.supernet.edges import MixedEdges, PartialEdges, shuffle
from utils.errors import UsageError


class SearchCell(nn.Module):
    """Takes the two previous cells' outputs, already rectified, and its mixing weights."""

    def __init__(
        self,
        spec: SupernetSpec,
        candidates: dict[int, Operation],
        inputs: tuple[int, int],
        channels: int,
        *,
        side: int,
        reduction: bool,
        after_reduction: bool,
    ) -> None:
        """`side` is that of the cell's newer input."""
        super().__init__()
        self.groups = spec.partial_channels
        self.side = _halved(side) if reduction else side  # Of its nodes.
        self.preprocess0 = (
            FactorizedReduce(inputs[0], channels, affine=False)
            if after_reduction
            else after_relu(*pointwise_bn(inputs[0], channels, affine=False))
        )
        self.preprocess1 = after_relu(*pointwise_bn(inputs[1], channels, affine=False))
        # For each state that is read: the numbers of the edges that leave it, and their module.
        self.numbers = [
            [number for number, (_, source) in enumerate(spec.edges) if source == state]
            for state in range(spec.nodes + 1)
        ]
        self.leaving: Any = nn.ModuleList()
        kind = PartialEdges if self.groups > 1 else MixedEdges
        for state, numbers in enumerate(self.numbers):
            stride = 2 if reduction and state < 2 else 1
            edges: Any = kind(candidates, len(numbers), channels // self.groups, stride)
            if spec.spectral_norm:
                for op in edges.joined.values():
                    op.normalise_spectrally(side if state < 2 else self.side)
            self.leaving.append(edges)

    def forward(self, older: Tensor, newer: Tensor, weights: Tensor) -> Tensor:
        states, rows = [self.preprocess0(older), self.preprocess1(newer)], weights.unbind()
        sums: list[Tensor] = []  # So far, of each node that is still to come.
        for state, (edges, numbers) in enumerate(zip(self.leaving, self.numbers, strict=True)):
            terms = edges(states[state], torch.stack([rows[number] for number in numbers]))
            sums = [a + b for a, b in zip(sums, terms, strict=True)] if sums else terms
            if state > 0:
                node = sums.pop(0)
                # Every edge ends in the same shuffle, so their sum is shuffled once.
                states.append(shuffle(node, self.groups) if self.groups > 1 else node)
        return concatenate(states[2:])


def _halved(side: int) -> int:
    return (side + 1) // 2


def _conv_bn(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


def _check_separable(spec: SupernetSpec, operations: Mapping[str, Operation]) -> None:
    known = [name for name, op in operations.items() if isinstance(op.form, Separable)]
    if others := [name for name in spec.candidates if name not in known]:
        raise UsageError(
            f"--candidates names {others[0]}, but MSR-DARTS can rank only the built-in separable "
            f"convolutions. Use another --recipe, or choose from: {', '.join(known)}."
        )


class Supernet(nn.Module):
    """`supernet(images, mixing)` gives logits. The architecture's parameters are not in here."""

    def __init__(
        self, spec: SupernetSpec, operations: Mapping[str, Operation] = OPERATIONS
    ) -> None:
        super().__init__()
        self.spec = spec
        candidates = {spec.candidates.index(n): op for n, op in spec.look_up(operations).items()}
        if spec.spectral_norm:
            _check_separable(spec, operations)

        width, stem, side = spec.init_channels, 3 * spec.init_channels, spec.image_size
        if spec.network == "cifar":
            self.stem = nn.Sequential(*_conv_bn(3, stem, 1))
        else:
            first, second = _conv_bn(3, stem // 2, 2), _conv_bn(stem // 2, stem, 2)
            self.stem0 = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
            self.stem1 = after_relu(*_conv_bn(stem, stem, 2))
            side = _halved(_halved(_halved(side)))

        self.cells: Any = nn.ModuleList()
        inputs, after_reduction = (stem, stem), spec.network != "cifar"
        for reduction in spec.reductions:
            width *= 2 if reduction else 1
            cell = SearchCell(
                spec,
                candidates,
                inputs,
                width,
                side=side,
                reduction=reduction,
                after_reduction=after_reduction,
            )
            self.cells.append(cell)
            inputs, after_reduction, side = (inputs[1], spec.nodes * width), reduction, cell.side
        self.classifier = nn.Linear(inputs[1], spec.classes)

    def placed(self, device: torch.device) -> Self:
        place(self, device)
        return self

    def forward(self, images: Tensor, mixing: Tensor | None = None) -> Tensor:
        """`mixing` is cells × edges × candidates. Without it, all candidates count the same."""
        spec = self.spec
        if mixing is None:
            shape = (spec.layers, len(spec.edges), len(spec.candidates))
            mixing = self.classifier.weight.new_full(shape, 1 / len(spec.candidates))
        if spec.network == "cifar":
            older = newer = self.stem(images).relu_()
        else:
            older = self.stem0(images).relu_()
            newer = self.stem1(older).relu_()
        for i, (cell, weights) in enumerate(zip(self.cells, mixing, strict=True)):
            output = cell(older, newer, weights)
            # All readers of a cell's output rectify it, except the classifier.
            older, newer = newer, output if i == spec.layers - 1 else output.relu_()
        return self.classifier(F.adaptive_avg_pool2d(newer, 1).flatten(1))
