"""A plain PyTorch supernet, written like the published DARTS code, as a baseline for benchmarks.

It runs each candidate operation separately, eagerly, in fp32 and NCHW. Its state dict has the same
keys as the published code's. It shares no layer with hvdarts's own supernet in `nas/`, so tests
also use it as a reference.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hvdarts.nas.supernet.spec import SupernetSpec

# Factories for user-defined operations, by name. Each takes the channels, the stride and `affine`.
UserOperations = Mapping[str, Callable[[int, int, bool], nn.Module]]


def wrap_in_op(*layers: nn.Module) -> nn.Module:
    """Wrap layers in a child module named `op`, so that their state-dict keys match DARTS's."""
    return nn.Sequential(OrderedDict(op=nn.Sequential(*layers)))


def pointwise_bn(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs, affine=False)]


def stem_layers(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class PlainSearchReduce(nn.Module):
    """The baseline supernet's factorised reduction, which halves the height and width."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv_1, self.conv_2 = (nn.Conv2d(inputs, outputs // 2, 1, 2, bias=False) for _ in "ab")
        self.bn = nn.BatchNorm2d(outputs, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(x)
        shifted = F.pad(x[:, :, 1:, 1:], (0, 1, 0, 1)) if x.shape[2] % 2 else x[:, :, 1:, 1:]
        return self.bn(torch.cat([self.conv_1(x), self.conv_2(shifted)], 1))


class PlainZero(nn.Module):
    """The "none" operation of the baseline supernet, which outputs zeros."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.stride, :: self.stride] * 0.0


def candidate(name: str, width: int, stride: int, pool_bn: bool = True) -> nn.Module:
    """Build the baseline supernet's module for a candidate operation, such as "sep_conv_3x3"."""

    def separable(stride: int, dilation: int) -> list[nn.Module]:
        kernel = int(name[-1])
        pad = dilation * (kernel // 2)
        depthwise = nn.Conv2d(width, width, kernel, stride, pad, dilation, width, bias=False)
        return [nn.ReLU(), depthwise, *pointwise_bn(width, width)]

    norm = nn.BatchNorm2d(width, affine=False) if pool_bn else nn.Identity()
    match name[:3]:
        case "non":
            return PlainZero(stride)
        case "max":
            return nn.Sequential(nn.MaxPool2d(3, stride, 1), norm)
        case "avg":
            return nn.Sequential(nn.AvgPool2d(3, stride, 1, count_include_pad=False), norm)
        case "ski":
            return nn.Identity() if stride == 1 else PlainSearchReduce(width, width)
        case "sep":
            return wrap_in_op(*separable(stride, 1), *separable(1, 1))
        case "nor":
            size = int(name[-1])
            convolution = nn.Conv2d(width, width, size, stride, size // 2, bias=False)
            return wrap_in_op(nn.ReLU(), convolution, nn.BatchNorm2d(width, affine=False))
        case "dil":
            return wrap_in_op(*separable(stride, 2))
    raise ValueError(f"the baseline has no {name}")


class PlainEdge(nn.Module):
    """An edge of the baseline supernet: a weighted sum of its candidate operations.

    With partial channels, as in PC-DARTS, the operations see only the first group of channels.
    """

    def __init__(
        self,
        spec: SupernetSpec,
        names: Sequence[str],
        user_operations: UserOperations,
        width: int,
        stride: int,
    ) -> None:
        super().__init__()
        self.groups, self.stride, self.names = spec.partial_channels, stride, [*names, *spec.extras]
        width, pool_bn = width // self.groups, spec.pool_bn and spec.space.skeleton == "darts"
        self._ops = nn.ModuleList(
            user_operations[name](width, stride, False)
            if name in user_operations
            else candidate(name, width, stride, pool_bn)
            for name in self.names
        )

    def mixed(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return the sum of the candidate operations' outputs, each times its entry in `weights`.

        `weights` may be longer than the list of operations; the extra entries are ignored.
        """
        terms = [weight * op(x) for weight, op in zip(weights, self._ops, strict=False)]
        return sum(terms[1:], terms[0])

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        if self.groups == 1:
            return self.mixed(x, weights)
        width = x.shape[1] // self.groups
        others = F.max_pool2d(x[:, width:], self.stride, ceil_mode=True)
        x = torch.cat([self.mixed(x[:, :width], weights), others], 1)
        return x.unflatten(1, (self.groups, width)).transpose(1, 2).flatten(1, 2)


class PlainSearchCell(nn.Module):
    """A DARTS search cell in plain torch layers, for the benchmarks' baseline supernet.

    Each node sums one edge from each of the cell's two inputs and from each earlier node.
    """

    def __init__(
        self,
        spec: SupernetSpec,
        user_operations: UserOperations,
        inputs: tuple[int, int],
        width: int,
        reduces: bool,
        halve: bool,
    ) -> None:
        super().__init__()
        self.nodes, self.reduces = spec.space.nodes, reduces
        older, newer = (wrap_in_op(nn.ReLU(), *pointwise_bn(count, width)) for count in inputs)
        self.preprocess0 = PlainSearchReduce(inputs[0], width) if halve else older
        self.preprocess1 = newer
        self._ops = nn.ModuleList(
            PlainEdge(spec, names, user_operations, width, 2 if reduces and source < 2 else 1)
            for names, (_, source) in zip(
                spec.space.offered[reduces], spec.space.edges, strict=True
            )
        )

    def forward(self, older: Tensor, newer: Tensor, weights: Tensor, beta: Tensor | None) -> Tensor:
        states, first = [self.preprocess0(older), self.preprocess1(newer)], 0
        for _ in range(self.nodes):
            terms = [self._ops[i](x, weights[i]) for i, x in enumerate(states, first)]
            if beta is not None:
                shares = beta[first : first + len(states)].softmax(0)
                terms = [share * term for share, term in zip(shares, terms, strict=True)]
            first += len(states)
            states.append(sum(terms[1:], terms[0]))
        return torch.cat(states[2:], 1)


class PlainSupernet(nn.Module):
    """The DARTS supernet in plain torch layers. It does not own α, which is passed to `forward`."""

    def __init__(self, spec: SupernetSpec, user_operations: UserOperations | None = None) -> None:
        super().__init__()
        self.cifar, width = spec.network == "cifar", spec.init_channels
        stem = 3 * width
        if self.cifar:
            self.stem = nn.Sequential(*stem_layers(3, stem, 1))
        else:
            first, second = stem_layers(3, stem // 2, 2), stem_layers(stem // 2, stem, 2)
            self.stem0 = nn.Sequential(*first, nn.ReLU(), *second)
            self.stem1 = nn.Sequential(nn.ReLU(), *stem_layers(stem, stem, 2))
        self.cells, inputs, halve = nn.ModuleList(), (stem, stem), not self.cifar
        for i in range(spec.layers):
            reduces = i in (spec.layers // 3, 2 * spec.layers // 3)
            if reduces:
                width *= 2
            self.cells.append(
                PlainSearchCell(spec, user_operations or {}, inputs, width, reduces, halve)
            )
            inputs, halve = (inputs[1], spec.space.nodes * width), reduces
        self.last_norm = nn.BatchNorm2d(inputs[1]) if spec.last_norm else None
        self.classifier = nn.Linear(inputs[1], spec.classes)

    def forward(self, images: Tensor, alpha: Tensor, beta: Tensor | None = None) -> Tensor:
        """Return the logits, with each edge's candidate operations mixed by softmax(`alpha`).

        `beta` holds PC-DARTS's optional weight for each edge. In both tensors, index 0 is for
        normal cells and index 1 for reduction cells.
        """
        return self.forward_with_weights(images, alpha.softmax(2), beta)

    def forward_with_weights(
        self, images: Tensor, weights: Tensor, beta: Tensor | None = None
    ) -> Tensor:
        """Return the logits, weighting each edge's operations by `weights` with no softmax."""
        older = self.stem(images) if self.cifar else self.stem0(images)
        newer = older if self.cifar else self.stem1(older)
        for cell in self.cells:
            cell_type = 1 if cell.reduces else 0
            output = cell(
                older, newer, weights[cell_type], None if beta is None else beta[cell_type]
            )
            older, newer = newer, output
        newer = self.last_norm(newer).relu() if self.last_norm else newer
        return self.classifier(newer.mean((2, 3)))
