"""Stems, cells and a head. A network and a supernet differ only in the cells that they put in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.models.kernels.convolutions import Pointwise
from hvdarts.models.ops.operations import after_relu, full_convolution


@dataclass(frozen=True)
class Shape:
    network: str  # The stem: "cifar" keeps the image's size, and "imagenet" divides it by 8.
    init_channels: int
    layers: int
    classes: int
    image_size: int
    stem_width: int | None = None  # Default: the first cell's; thrice that in DARTS's "cifar".
    skeleton: str = "darts"  # Or "nb201".
    last_norm: bool = False  # BatchNorm and ReLU before the pool, as "nb201" always has.

    @property
    def reductions(self) -> tuple[int, int]:
        """The cells at which the map is halved and the width doubled."""
        return self.layers // 3, 2 * self.layers // 3


@dataclass(frozen=True)
class Slot:
    """Where a cell stands."""

    index: int
    inputs: tuple[int, ...]  # The channels of each state that it reads, the older first.
    channels: int
    side: int  # Of its newer input.
    reduction: bool
    after_reduction: bool


def halved(side: int) -> int:
    return (side + 1) // 2


def _conv_bn(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class ResidualBlock(nn.Module):
    """NAS-Bench-201's way to halve the map and double the width."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.first = full_convolution(3, inputs, 2 * inputs, 2, True)
        self.second = full_convolution(3, 2 * inputs, 2 * inputs, 1, True)
        pool = nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False)
        self.shortcut = nn.Sequential(pool, Pointwise(inputs, 2 * inputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x.relu()).relu_()) + self.shortcut(x)


class Skeleton(nn.Module):
    """A cell says in `outputs` how many channels it gives.

    In DARTS's skeleton it takes the two previous outputs, rectified, and may be a reduction. In
    NAS-Bench-201's it takes one output as it is, and residual blocks between the cells reduce.
    """

    def __init__(
        self,
        shape: Shape,
        make_cell: Callable[[Slot], Any],
        make_auxiliary: Callable[[int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.shape, width, side = shape, shape.init_channels, shape.image_size
        cifar, darts = shape.network == "cifar", shape.skeleton == "darts"
        stem = (shape.stem_width or (3 * width if cifar else width)) if darts else width
        if cifar:
            self.stem = nn.Sequential(*_conv_bn(3, stem, 1))
        else:
            first, second = _conv_bn(3, stem // 2, 2), _conv_bn(stem // 2, stem, 2)
            self.stem0 = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
            self.stem1 = after_relu(*_conv_bn(stem, stem, 2))
            side = halved(halved(halved(side)))

        self.cells = cast(Any, nn.ModuleList())
        if darts:
            self._add_darts_cells(make_cell, stem, side)
        else:
            self._add_nb201_cells(make_cell, side)
        normed = shape.last_norm or not darts
        self.last_norm = nn.BatchNorm2d(self.cells[-1].outputs) if normed else None
        self.auxiliary_cell = shape.reductions[1]
        read = self.cells[self.auxiliary_cell].outputs
        self.auxiliary_head = make_auxiliary(read) if make_auxiliary else None
        self.classifier = nn.Linear(self.cells[-1].outputs, shape.classes)

    def _add_darts_cells(self, make_cell: Callable[[Slot], Any], stem: int, side: int) -> None:
        width, after_reduction = self.shape.init_channels, self.shape.network != "cifar"
        inputs = (stem, stem)
        for i in range(self.shape.layers):
            reduction = i in self.shape.reductions
            width *= 2 if reduction else 1
            self.cells.append(make_cell(Slot(i, inputs, width, side, reduction, after_reduction)))
            inputs, after_reduction = (inputs[1], self.cells[i].outputs), reduction
            side = halved(side) if reduction else side

    def _add_nb201_cells(self, make_cell: Callable[[Slot], Any], side: int) -> None:
        width, self.blocks = self.shape.init_channels, nn.ModuleDict()
        for i in range(self.shape.layers):
            if i in self.shape.reductions:
                self.blocks[str(i)] = ResidualBlock(width)
                width, side = 2 * width, halved(side)
            self.cells.append(make_cell(Slot(i, (width,), width, side, False, False)))

    def run_cell(self, cell: nn.Module, *inputs: Any) -> Tensor:
        return cell(*inputs)

    def through(self, images: Tensor, given: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        """The logits, and in training the auxiliary head's. Cell `i` also gets `given[i]`."""
        if self.shape.network == "cifar":
            older = newer = self.stem(images)
        else:
            older = self.stem0(images).relu_()
            newer = self.stem1(older)
        auxiliary, darts = None, self.shape.skeleton == "darts"
        for i, (cell, own) in enumerate(zip(self.cells, given, strict=True)):
            if darts:  # All readers of an output rectify it, except the classifier.
                newer.relu_()
                older, newer = newer, self.run_cell(cell, older, newer, own)
            else:
                newer = self.blocks[str(i)](newer) if str(i) in self.blocks else newer
                newer = self.run_cell(cell, newer, own)
            if i == self.auxiliary_cell and self.auxiliary_head is not None and self.training:
                auxiliary = self.auxiliary_head(newer.relu())
        features = self.last_norm(newer).relu_() if self.last_norm else newer
        return self.classifier(F.adaptive_avg_pool2d(features, 1).flatten(1)), auxiliary
