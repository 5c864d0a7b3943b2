"""Defines `Network`, the base class of all classifiers, and the network built from a genotype."""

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
from hvdarts.models.ops.user_operation import user_defined_modules
from hvdarts.models.preprocessing import Preprocessing
from hvdarts.models.skeleton import CellSlot, Skeleton, SkeletonShape
from hvdarts.models.spec import NetworkSpec


def move_to_device(network: nn.Module, device: torch.device) -> None:
    """Move a network to `device` and make its weights channels_last, in place.

    User-defined operations keep contiguous weights.
    """
    for layer in set(network.to(device).modules()) - user_defined_modules(network):
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            if tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)


class Network(nn.Module):
    """The base class of all classifiers that hvdarts trains or scores.

    `network(images)` returns (logits, auxiliary logits). The second is None unless the network is
    in training mode and has an auxiliary head.
    """

    spec: NetworkSpec
    edges = 0  # The number of rows in the drop-path mask that `forward` takes.
    is_stochastic = False  # Whether it uses torch's global random generator, as dropout does.
    grad_checkpointing = (
        False  # Gradient checkpointing: rerun each cell during backward to save memory.
    )
    classes: list[str]  # A label for each output. Set by `load_network`.
    preprocess: Preprocessing  # Turns an image into an input tensor. Set by `load_network`.

    def to_device(self, device: torch.device) -> Self:
        """Move the network to `device`, make its weights channels_last, and return it."""
        move_to_device(self, device)
        return self

    def head_names(self) -> list[str]:
        """Return the names of the layers whose size depends on the number of classes.

        The main classifier comes last.
        """
        raise NotImplementedError

    def head_prefixes(self) -> tuple[str, ...]:
        """Return the prefixes of the state-dict keys that belong to the layers of `head_names`."""
        return tuple(f"{name}." for name in self.head_names())


class AuxiliaryPool(nn.Module):
    """Pools a feature map to 2×2 for the auxiliary head.

    It uses DARTS's 5×5 average pool when the input has the size that DARTS assumes, and adaptive
    average pooling otherwise.
    """

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2] == x.shape[3] == 5 + self.stride:
            return F.avg_pool2d(x, 5, self.stride)
        return F.adaptive_avg_pool2d(x, 2)


class AuxiliaryHead(nn.Module):
    """The auxiliary classifier of DARTS, attached after the second reduction during training."""

    def __init__(self, inputs: int, spec: NetworkSpec) -> None:
        super().__init__()
        cifar = spec.network == "cifar"
        has_last_norm = cifar or spec.variant == "aux_bn"
        self.features = after_relu(
            AuxiliaryPool(3 if cifar else 2),
            *pointwise_bn(inputs, 128),
            nn.ReLU(inplace=True),
            nn.Conv2d(128, 768, 2, bias=False),
            *([nn.BatchNorm2d(768)] if has_last_norm else []),
            nn.ReLU(inplace=True),
        )
        self.classifier = nn.Linear(768, spec.classes)

    def forward(self, relu_output: Tensor) -> Tensor:
        return self.classifier(self.features(relu_output).flatten(1))


class DartsNetwork(Skeleton, Network):
    """An image classifier that stacks the cells of one genotype, as in DARTS or NAS-Bench-201."""

    def __init__(self, spec: NetworkSpec) -> None:
        cells, operations = cast(Cells, spec.cells), all_operations(spec.operations)
        cells.require_operations(operations)

        def make_cell(slot: CellSlot) -> Cell:
            wiring = cells.kinds["reduce" if slot.reduction else "normal"]
            cell_class = Cell if cells.reduce else Nb201Cell
            return cell_class(wiring, slot, operations, pool_bn=spec.variant == "pool_bn")

        sizes = (spec.init_channels, spec.layers, spec.classes, spec.image_size)
        shape = SkeletonShape(spec.network, *sizes, skeleton=cells.skeleton)
        head = partial(AuxiliaryHead, spec=spec) if spec.auxiliary else None
        super().__init__(shape, make_cell, head)
        self.spec = spec
        self.is_stochastic = any(operations[name].may_be_stochastic for name in cells.operations)
        self.edge_counts = [len(cell._ops) for cell in self.cells]
        self.edges = sum(self.edge_counts)

    def head_names(self) -> list[str]:
        return (
            ["auxiliary_head.classifier", "classifier"] if self.spec.auxiliary else ["classifier"]
        )

    def run_cell(self, cell: nn.Module, *inputs: Any) -> Tensor:
        if not (self.grad_checkpointing and torch.is_grad_enabled()):
            return cell(*inputs)
        return checkpoint(cell, *inputs, use_reentrant=False, preserve_rng_state=self.is_stochastic)

    def forward(
        self, images: Tensor, keep_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Classify a batch of images, and return (logits, auxiliary logits or None).

        `keep_mask` (edges × samples) holds the drop-path factors. With a drop probability p, a
        factor is 0 for a dropped edge and 1/(1-p) for a kept edge.
        """
        cell_masks = (
            [None] * len(self.cells) if keep_mask is None else keep_mask.split(self.edge_counts)
        )
        return self.run_layers(images, cell_masks)
