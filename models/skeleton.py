"""The structure common to networks and supernets: input convolutions, cells and classifier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.errors import ModelError
from hvdarts.models.kernels.convolutions import Pointwise
from hvdarts.models.ops.operations import after_relu, full_convolution


@dataclass(frozen=True)
class SkeletonShape:
    """A network's settings other than its genotype, such as width, depth and number of classes."""

    network: str  # The stem: "cifar" keeps the image's size, and "imagenet" divides it by 8.
    init_channels: int
    layers: int
    classes: int
    image_size: int
    stem_width: int | None = None  # Default: `init_channels`, tripled for DARTS's "cifar" stem.
    skeleton: str = "darts"  # Or "nb201".
    last_norm: bool = False  # BatchNorm and ReLU before the pool, as "nb201" always has.

    @property
    def reductions(self) -> tuple[int, int]:
        """The indices of the two cells at which the feature map is halved and the width doubled."""
        return self.layers // 3, 2 * self.layers // 3


@dataclass(frozen=True)
class CellSlot:
    """Describes where a cell sits in the network: its index, channel counts and input size."""

    index: int
    inputs: tuple[int, ...]  # The channels of each state that it reads, the older first.
    channels: int
    side: int  # The height and width of its newer input.
    reduction: bool
    after_reduction: bool


def halve_side(side: int) -> int:
    """Return a feature map's side length after a stride of 2, which rounds up."""
    return (side + 1) // 2


def _conv_bn(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class ResidualBlock(nn.Module):
    """NAS-Bench-201's reduction block, which halves the feature map and doubles the channels."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.first = full_convolution(3, inputs, 2 * inputs, 2, True)
        self.second = full_convolution(3, 2 * inputs, 2 * inputs, 1, True)
        pool = nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)
        self.shortcut = nn.Sequential(pool, Pointwise(inputs, 2 * inputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x.relu()).relu_()) + self.shortcut(x)


class Skeleton(nn.Module):
    """The base class of networks and supernets: input convolutions, a stack of cells, a classifier.

    The constructor takes a function, `make_cell`, that builds each cell. Every cell must have an
    attribute `outputs`, its number of output channels.

    A DARTS cell is called with the outputs of the two previous cells, after ReLU. A NAS-Bench-201
    cell is called with the previous output only, without ReLU. NAS-Bench-201 downsamples with
    residual blocks instead of reduction cells.
    """

    def __init__(
        self,
        shape: SkeletonShape,
        make_cell: Callable[[CellSlot], Any],
        make_auxiliary: Callable[[int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.shape, width, side = shape, shape.init_channels, shape.image_size
        cifar, darts = shape.network == "cifar", shape.skeleton == "darts"
        stem_width = width
        if darts:
            stem_width = shape.stem_width or (3 * width if cifar else width)
        if cifar:
            self.stem = nn.Sequential(*_conv_bn(3, stem_width, 1))
        else:
            first = _conv_bn(3, stem_width // 2, 2)
            second = _conv_bn(stem_width // 2, stem_width, 2)
            self.stem0 = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
            self.stem1 = after_relu(*_conv_bn(stem_width, stem_width, 2))
            side = halve_side(halve_side(halve_side(side)))
            if halve_side(side) == 1:
                raise ModelError(
                    f"The ImageNet stem shrinks {shape.image_size} px images to {side}×{side}, "
                    "which the network cannot halve twice. Raise --image-size, or build the "
                    "network with --network cifar."
                )

        self.cells = cast(Any, nn.ModuleList())
        if darts:
            self._add_darts_cells(make_cell, stem_width, side)
        else:
            self._add_nb201_cells(make_cell, side)
        has_last_norm = shape.last_norm or not darts
        self.last_norm = nn.BatchNorm2d(self.cells[-1].outputs) if has_last_norm else None
        self.auxiliary_cell = shape.reductions[1]
        auxiliary_channels = self.cells[self.auxiliary_cell].outputs
        self.auxiliary_head = make_auxiliary(auxiliary_channels) if make_auxiliary else None
        self.classifier = nn.Linear(self.cells[-1].outputs, shape.classes)

    def _add_darts_cells(
        self, make_cell: Callable[[CellSlot], Any], stem_width: int, side: int
    ) -> None:
        width, after_reduction = self.shape.init_channels, self.shape.network != "cifar"
        inputs = (stem_width, stem_width)
        for i in range(self.shape.layers):
            reduction = i in self.shape.reductions
            width *= 2 if reduction else 1
            self.cells.append(
                make_cell(CellSlot(i, inputs, width, side, reduction, after_reduction))
            )
            inputs, after_reduction = (inputs[1], self.cells[i].outputs), reduction
            side = halve_side(side) if reduction else side

    def _add_nb201_cells(self, make_cell: Callable[[CellSlot], Any], side: int) -> None:
        width, self.blocks = self.shape.init_channels, nn.ModuleDict()
        for i in range(self.shape.layers):
            if i in self.shape.reductions:
                self.blocks[str(i)] = ResidualBlock(width)
                width, side = 2 * width, halve_side(side)
            self.cells.append(make_cell(CellSlot(i, (width,), width, side, False, False)))

    def run_cell(self, cell: nn.Module, *inputs: Any) -> Tensor:
        """Return `cell(*inputs)`. Subclasses override this to add gradient checkpointing."""
        return cell(*inputs)

    def run_layers(
        self, images: Tensor, cell_arguments: Sequence[Any]
    ) -> tuple[Tensor, Tensor | None]:
        """Run `images` through the whole network, and return (logits, auxiliary logits or None).

        Cell `i` is called with `cell_arguments[i]`, such as its drop-path mask, as its last
        argument.
        """
        if self.shape.network == "cifar":
            older = newer = self.stem(images)
        else:
            older = self.stem0(images).relu_()
            newer = self.stem1(older)
        auxiliary, darts = None, self.shape.skeleton == "darts"
        for i, (cell, argument) in enumerate(zip(self.cells, cell_arguments, strict=True)):
            if darts:  # Every consumer but the classifier starts with a ReLU, so apply it once.
                newer.relu_()
                older, newer = newer, self.run_cell(cell, older, newer, argument)
            else:
                newer = self.blocks[str(i)](newer) if str(i) in self.blocks else newer
                newer = self.run_cell(cell, newer, argument)
            if i == self.auxiliary_cell and self.auxiliary_head is not None and self.training:
                auxiliary = self.auxiliary_head(newer.relu())
        features = self.last_norm(newer).relu_() if self.last_norm else newer
        return self.classifier(F.adaptive_avg_pool2d(features, 1).flatten(1)), auxiliary
