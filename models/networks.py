"""The ImageNet and CIFAR networks of the DARTS papers."""

from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .cell import Cell
from .genotype.wiring import Cells
from .ops.operations import after_relu, pointwise_bn
from .ops.user_file import all_operations
from .ops.user_operation import own_modules
from .photos import Preprocessing
from .spec import NetworkSpec


def place(network: nn.Module, device: torch.device) -> None:
    """Move it to `device`, as channels_last but for a user's operations."""
    for layer in set(network.to(device).modules()) - own_modules(network):
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            if tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)


class Network(nn.Module):
    """`network(images)` gives (logits, auxiliary logits); the second is None unless training."""

    edges = 0  # Rows of the drop-path tensor that `forward` takes.
    draws_at_random = False  # From torch's global generator, as dropout does.
    recompute = False  # Keep only each cell's inputs, and run it again during backward.
    classes: list[str]  # `load_network` sets these two: a label for each output,
    preprocess: Preprocessing  # and the function from a photo to an input.

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec

    def placed(self, device: torch.device) -> Self:
        place(self, device)
        return self

    def head_names(self) -> list[str]:
        """The layers whose size follows the class count; the main classifier is last."""
        raise NotImplementedError


class AuxiliaryPool(nn.Module):
    """Pool to 2×2: with the published window at the published map size, evenly at any other."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2] == x.shape[3] == 5 + self.stride:
            return F.avg_pool2d(x, 5, self.stride)
        return F.adaptive_avg_pool2d(x, 2)


class AuxiliaryHead(nn.Module):
    def __init__(self, inputs: int, spec: NetworkSpec) -> None:
        super().__init__()
        cifar = spec.network == "cifar"
        self.features = after_relu(
            AuxiliaryPool(3 if cifar else 2),
            *pointwise_bn(inputs, 128),
            nn.ReLU(inplace=True),
            nn.Conv2d(128, 768, 2, bias=False),
            *([nn.BatchNorm2d(768)] if cifar or spec.variant == "aux_bn" else []),
            nn.ReLU(inplace=True),
        )
        self.classifier = nn.Linear(768, spec.classes)

    def forward(self, rectified: Tensor) -> Tensor:
        return self.classifier(self.features(rectified).flatten(1))


def _conv_bn(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class DartsNetwork(Network):
    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        width, cells = spec.init_channels, cast(Cells, spec.cells)
        operations = all_operations(spec.operations)
        cells.require_operations(operations)
        self.draws_at_random = spec.operations is not None  # Any of a user's operations may.
        if spec.network == "cifar":
            self.stem = nn.Sequential(*_conv_bn(3, 3 * width, 1))
            inputs = (3 * width, 3 * width)
        else:
            first, second = _conv_bn(3, width // 2, 2), _conv_bn(width // 2, width, 2)
            self.stem0 = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
            self.stem1 = after_relu(*_conv_bn(width, width, 2))
            inputs = (width, width)

        self.cells = nn.ModuleList()
        self.edge_counts, outputs = [], []
        self.auxiliary_cell = 2 * spec.layers // 3
        after_reduction = spec.network != "cifar"
        for i in range(spec.layers):
            reduction = i in (spec.layers // 3, self.auxiliary_cell)
            width *= 2 if reduction else 1
            wiring = cells.reduce if reduction else cells.normal
            cell = Cell(
                wiring,
                inputs,
                width,
                reduction=reduction,
                after_reduction=after_reduction,
                pool_bn=spec.variant == "pool_bn",
                operations=operations,
            )
            self.cells.append(cell)
            self.edge_counts.append(len(wiring.edges))
            outputs.append(cell.outputs)
            inputs, after_reduction = (inputs[1], cell.outputs), reduction
        self.edges = sum(self.edge_counts)
        self.auxiliary_head = (
            AuxiliaryHead(outputs[self.auxiliary_cell], spec) if spec.auxiliary else None
        )
        self.classifier = nn.Linear(outputs[-1], spec.classes)

    def head_names(self) -> list[str]:
        return ["auxiliary_head.classifier"] * self.spec.auxiliary + ["classifier"]

    def forward(self, images: Tensor, keep: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """`keep` (edges × samples) holds drop-path's factors: 0, or 1 / (1 - p)."""
        if self.spec.network == "cifar":
            older = newer = self.stem(images).relu_()
        else:
            older = self.stem0(images).relu_()
            newer = self.stem1(older).relu_()
        keeps = [None] * len(self.cells) if keep is None else keep.split(self.edge_counts)
        auxiliary = None
        for i, cell in enumerate(self.cells):
            if self.recompute and torch.is_grad_enabled():
                same_draws = self.draws_at_random
                output = checkpoint(
                    cell, older, newer, keeps[i], use_reentrant=False, preserve_rng_state=same_draws
                )
            else:
                output = cell(older, newer, keeps[i])
            # All readers of a cell's output rectify it, except the classifier.
            last = i == len(self.cells) - 1
            older, newer = newer, output if last else output.relu_()
            if i == self.auxiliary_cell and self.auxiliary_head is not None and self.training:
                auxiliary = self.auxiliary_head(newer.relu() if last else newer)
        return self.classifier(F.adaptive_avg_pool2d(newer, 1).flatten(1)), auxiliary
