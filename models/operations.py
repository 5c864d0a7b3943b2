"""The operations on a cell's edges, numbered as in published state dicts.

Every operation with weights starts with a ReLU. It is left out here (index 0 stays empty) and
applied by the caller, so that all readers of one state share a single rectified copy.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from .convolutions import Depthwise, Pointwise
from .layout import average_pool, concatenate, interleaved


def after_relu(*layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict((str(i), layer) for i, layer in enumerate(layers, 1)))


class Chain(nn.Module):
    """Layers under the key prefix `op`."""

    def __init__(self, op: nn.Sequential) -> None:
        super().__init__()
        self.op = op

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x)


class FactorizedReduce(nn.Module):
    """Halve the map with two 1×1 convolutions that read interleaved pixels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv_1 = Pointwise(inputs, outputs // 2)
        self.conv_2 = Pointwise(inputs, outputs - outputs // 2)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        # Not a stride of 2: with few channels, oneDNN's channels_last backward for that corrupts
        # memory on AVX-512.
        even, odd = interleaved(x)
        if even.shape[2:] != odd.shape[2:]:
            odd = F.pad(odd, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
        return self.bn(concatenate([self.conv_1(even), self.conv_2(odd)]))


class Zero(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.stride, :: self.stride] * 0


class AveragePool(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return average_pool(x, self.stride)

    def extra_repr(self) -> str:
        return f"avg_pool2d, stride={self.stride}"


def pointwise_bn(inputs: int, outputs: int) -> list[nn.Module]:
    return [Pointwise(inputs, outputs), nn.BatchNorm2d(outputs)]


def _separable(channels: int, kernel: int, stride: int, dilation: int) -> list[nn.Module]:
    return [Depthwise(channels, kernel, stride, dilation), *pointwise_bn(channels, channels)]


def _sep_conv(kernel: int, channels: int, stride: int) -> nn.Module:
    first, second = _separable(channels, kernel, stride, 1), _separable(channels, kernel, 1, 1)
    return Chain(after_relu(*first, nn.ReLU(inplace=True), *second))


def _dil_conv(kernel: int, channels: int, stride: int) -> nn.Module:
    return Chain(after_relu(*_separable(channels, kernel, stride, 2)))


def _row_then_column(kernel: int, channels: int, stride: int) -> nn.Module:
    return after_relu(
        nn.Conv2d(channels, channels, (1, kernel), (1, stride), (0, kernel // 2), bias=False),
        nn.Conv2d(channels, channels, (kernel, 1), (stride, 1), (kernel // 2, 0), bias=False),
        nn.BatchNorm2d(channels),
    )


OPERATIONS: dict[str, Callable[[int, int], nn.Module]] = {
    "none": lambda _, stride: Zero(stride),
    "skip_connect": lambda c, stride: nn.Identity() if stride == 1 else FactorizedReduce(c, c),
    "max_pool_3x3": lambda _, stride: nn.MaxPool2d(3, stride, 1),
    "avg_pool_3x3": lambda _, stride: AveragePool(stride),
    "sep_conv_3x3": partial(_sep_conv, 3),
    "sep_conv_5x5": partial(_sep_conv, 5),
    "sep_conv_7x7": partial(_sep_conv, 7),
    "dil_conv_3x3": partial(_dil_conv, 3),
    "dil_conv_5x5": partial(_dil_conv, 5),
    "conv_7x1_1x7": partial(_row_then_column, 7),
    "conv_3x1_1x3": partial(_row_then_column, 3),
}


def build_operation(name: str, channels: int, stride: int, pool_bn: bool) -> nn.Module:
    operation = OPERATIONS[name](channels, stride)
    if pool_bn and "pool" in name:
        return Chain(nn.Sequential(operation, nn.BatchNorm2d(channels, affine=False)))
    return operation
