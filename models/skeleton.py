"""Stems, cells and a head. A network and a supernet differ only in the cells that they put in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from .ops.operations import after_relu


@dataclass(frozen=True)
class Shape:
    network: str  # The stem: "cifar" keeps the image's size, and "imagenet" divides it by 8.
    init_channels: int
    layers: int
    classes: int
    image_size: int
    stem_width: int | None = None  # Default: the first cell's, or three times that for "cifar".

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


class Skeleton(nn.Module):
    """A cell takes the two previous outputs, rectified, and has `outputs` channels itself."""

    def __init__(
        self,
        shape: Shape,
        make_cell: Callable[[Slot], Any],
        make_auxiliary: Callable[[int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.shape, width, side = shape, shape.init_channels, shape.image_size
        stem = shape.stem_width or (3 * width if shape.network == "cifar" else width)
        if shape.network == "cifar":
            self.stem = nn.Sequential(*_conv_bn(3, stem, 1))
        else:
            first, second = _conv_bn(3, stem // 2, 2), _conv_bn(stem // 2, stem, 2)
            self.stem0 = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
            self.stem1 = after_relu(*_conv_bn(stem, stem, 2))
            side = halved(halved(halved(side)))

        self.cells: Any = nn.ModuleList()
        inputs, after_reduction = (stem, stem), shape.network != "cifar"
        for i in range(shape.layers):
            reduction = i in shape.reductions
            width *= 2 if reduction else 1
            self.cells.append(make_cell(Slot(i, inputs, width, side, reduction, after_reduction)))
            inputs, after_reduction = (inputs[1], self.cells[i].outputs), reduction
            side = halved(side) if reduction else side
        self.auxiliary_cell = shape.reductions[1]
        read = self.cells[self.auxiliary_cell].outputs
        self.auxiliary_head = make_auxiliary(read) if make_auxiliary else None
        self.classifier = nn.Linear(inputs[1], shape.classes)

    def run_cell(self, cell: nn.Module, *inputs: Any) -> Tensor:
        return cell(*inputs)

    def through(self, images: Tensor, given: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        """The logits, and in training the auxiliary head's. Cell `i` also gets `given[i]`."""
        if self.shape.network == "cifar":
            older = newer = self.stem(images).relu_()
        else:
            older = self.stem0(images).relu_()
            newer = self.stem1(older).relu_()
        auxiliary = None
        for i, (cell, own) in enumerate(zip(self.cells, given, strict=True)):
            output = self.run_cell(cell, older, newer, own)
            # All readers of a cell's output rectify it, except the classifier.
            last = i == len(self.cells) - 1
            older, newer = newer, output if last else output.relu_()
            if i == self.auxiliary_cell and self.auxiliary_head is not None and self.training:
                auxiliary = self.auxiliary_head(newer.relu() if last else newer)
        return self.classifier(F.adaptive_avg_pool2d(newer, 1).flatten(1)), auxiliary
