"""The networks of the DARTS papers and of NAS-Bench-201."""

from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from hvdarts.models.cell import Cell, Nb201Cell
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.ops.operations import after_relu, pointwise_bn
from hvdarts.models.ops.user_file import all_operations
from hvdarts.models.ops.user_operation import own_modules
from hvdarts.models.photos import Preprocessing
from hvdarts.models.skeleton import Shape, Skeleton, Slot
from hvdarts.models.spec import NetworkSpec


def place(network: nn.Module, device: torch.device) -> None:
    """Move it to `device`, as channels_last but for a user's operations."""
    for layer in set(network.to(device).modules()) - own_modules(network):
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            if tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)


class Network(nn.Module):
    """`network(images)` gives (logits, auxiliary logits); the second is None unless training."""

    spec: NetworkSpec
    edges = 0  # Rows of the drop-path tensor that `forward` takes.
    draws_at_random = False  # From torch's global generator, as dropout does.
    recompute = False  # Keep only each cell's inputs, and run it again during backward.
    classes: list[str]  # `load_network` sets these two: a label for each output,
    preprocess: Preprocessing  # and the function from a photo to an input.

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


class DartsNetwork(Skeleton, Network):
    def __init__(self, spec: NetworkSpec) -> None:
        cells, operations = cast(Cells, spec.cells), all_operations(spec.operations)
        cells.require_operations(operations)

        def make_cell(slot: Slot) -> Cell:
            wiring = cells.kinds["reduce" if slot.reduction else "normal"]
            kind = Cell if cells.reduce else Nb201Cell
            return kind(wiring, slot, operations, pool_bn=spec.variant == "pool_bn")

        sizes = (spec.init_channels, spec.layers, spec.classes, spec.image_size)
        shape = Shape(spec.network, *sizes, skeleton=cells.skeleton)
        head = partial(AuxiliaryHead, spec=spec) if spec.auxiliary else None
        super().__init__(shape, make_cell, head)
        self.spec = spec
        self.draws_at_random = any(operations[name].may_draw for name in cells.operations)
        self.edge_counts = [len(cell._ops) for cell in self.cells]
        self.edges = sum(self.edge_counts)

    def head_names(self) -> list[str]:
        return ["auxiliary_head.classifier"] * self.spec.auxiliary + ["classifier"]

    def run_cell(self, cell: nn.Module, *inputs: Any) -> Tensor:
        if not (self.recompute and torch.is_grad_enabled()):
            return cell(*inputs)
        same_draws = self.draws_at_random
        return checkpoint(cell, *inputs, use_reentrant=False, preserve_rng_state=same_draws)

    def forward(self, images: Tensor, keep: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """`keep` (edges × samples) holds drop-path's factors: 0, or 1 / (1 - p)."""
        keeps = [None] * len(self.cells) if keep is None else keep.split(self.edge_counts)
        return self.through(images, keeps)
