"""The plain PyTorch baseline, which trains as the published DARTS scripts do, unoptimised.

It uses ImageFolder and Pillow with all augmentation on the host, an eager fp32 NCHW network,
`.item()` at every step and, under Horovod, DistributedOptimizer with its default settings.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import datasets, transforms

from hvdarts.models.genotype.wiring import Cells, Wiring
from hvdarts.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD

JITTER = (0.4, 0.4, 0.4, 0.2)


def image_folder(folder: Path, jitter: bool) -> datasets.ImageFolder:
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    if jitter:
        steps.append(transforms.ColorJitter(*JITTER))
    steps += [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    return datasets.ImageFolder(folder, transforms.Compose(steps))


def conv_bn(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class PlainFactorizedReduce(nn.Module):
    """The baseline's factorised reduction: ReLU, two strided 1×1 convolutions and BatchNorm."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.halves = nn.ModuleList(nn.Conv2d(inputs, outputs // 2, 1, 2, bias=False) for _ in "ab")
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(x)
        return self.norm(torch.cat([self.halves[0](x), self.halves[1](x[:, :, 1:, 1:])], 1))


def build_plain_operation(name: str, width: int, stride: int) -> nn.Module:
    """Build the baseline's module for a DARTS operation, such as "sep_conv_3x3"."""

    def separable(stride: int, dilation: int) -> list[nn.Module]:
        kernel = int(name[-1])
        pad = dilation * (kernel // 2)
        depthwise = nn.Conv2d(width, width, kernel, stride, pad, dilation, width, bias=False)
        return [nn.ReLU(), depthwise, *conv_bn(width, width, 1)]

    match name[:3]:
        case "sep":
            return nn.Sequential(*separable(stride, 1), *separable(1, 1))
        case "dil":
            return nn.Sequential(*separable(stride, 2))
        case "max":
            return nn.MaxPool2d(3, stride, 1)
        case "avg":
            return nn.AvgPool2d(3, stride, 1, count_include_pad=False)
        case "ski":
            return nn.Identity() if stride == 1 else PlainFactorizedReduce(width, width)
    raise ValueError(f"the baseline has no {name}")


class PlainCell(nn.Module):
    """A DARTS cell in plain torch layers, for the benchmarks' baseline.

    With `halve`, the input from two cells back is first downsampled to half its height and width.
    """

    def __init__(
        self, wiring: Wiring, inputs: tuple[int, int], width: int, reduces: bool, halve: bool
    ) -> None:
        super().__init__()
        self.wiring = wiring
        self.older = (
            PlainFactorizedReduce(inputs[0], width)
            if halve
            else nn.Sequential(nn.ReLU(), *conv_bn(inputs[0], width, 1))
        )
        self.newer = nn.Sequential(nn.ReLU(), *conv_bn(inputs[1], width, 1))
        self.ops = nn.ModuleList(
            build_plain_operation(name, width, 2 if reduces and i < 2 else 1)
            for name, i in wiring.edges
        )

    def forward(self, older: Tensor, newer: Tensor) -> Tensor:
        states, ops = [self.older(older), self.newer(newer)], iter(self.ops)
        for (_, a), (_, b) in self.wiring.nodes:
            states.append(next(ops)(states[a]) + next(ops)(states[b]))
        return torch.cat([states[i] for i in self.wiring.concat], 1)


class PlainNetwork(nn.Module):
    """The DARTS ImageNet network in plain torch layers.

    It has width 48, 14 cells, 1,000 classes and the auxiliary head.
    """

    def __init__(self, cells: Cells) -> None:
        super().__init__()
        self.stem0 = nn.Sequential(*conv_bn(3, 24, 3, 2), nn.ReLU(True), *conv_bn(24, 48, 3, 2))
        self.stem1 = nn.Sequential(nn.ReLU(True), *conv_bn(48, 48, 3, 2))
        self.cells, inputs, width = nn.ModuleList(), (48, 48), 48
        reduce = cells.kinds["reduce"]
        for i in range(14):
            wiring, width = (reduce, 2 * width) if i in (4, 9) else (cells.normal, width)
            self.cells.append(PlainCell(wiring, inputs, width, i in (4, 9), i in (0, 5, 10)))
            inputs = (inputs[1], width * len(wiring.concat))
        self.auxiliary = nn.Sequential(
            *(nn.ReLU(True), nn.AvgPool2d(5, 2), *conv_bn(192 * len(reduce.concat), 128, 1)),
            *(nn.ReLU(True), nn.Conv2d(128, 768, 2, bias=False), nn.ReLU(True)),
            *(nn.Flatten(), nn.Linear(768, 1000)),
        )
        self.classifier = nn.Linear(inputs[1], 1000)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        older = self.stem0(images)
        newer, auxiliary = self.stem1(older), None
        for i, cell in enumerate(self.cells):
            older, newer = newer, cell(older, newer)
            if i == 9 and self.training:
                auxiliary = self.auxiliary(newer)
        return self.classifier(F.avg_pool2d(newer, 7).flatten(1)), auxiliary


def make_optimizer(network: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=3e-5)


def loss_of(network: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Run `network` on `images`, and return the training loss and the logits.

    The loss is label-smoothed cross-entropy, plus 0.4 times that of the auxiliary head.
    """
    logits, auxiliary = network(images)
    main, extra = (F.cross_entropy(x, labels, label_smoothing=0.1) for x in (logits, auxiliary))
    return main + 0.4 * extra, logits


def step(network: nn.Module, optimizer: Any, images: Tensor, labels: Tensor) -> None:
    """Train `network` on one batch as the published DARTS scripts do, with gradient clipping."""
    optimizer.zero_grad()
    loss, logits = loss_of(network, images, labels)
    loss.backward()
    distributed = hasattr(optimizer, "synchronize")
    if distributed:
        optimizer.synchronize()
    nn.utils.clip_grad_norm_(network.parameters(), 5)
    if distributed:
        with optimizer.skip_synchronize():
            optimizer.step()
    else:
        optimizer.step()
    hits = logits.topk(5).indices == labels[:, None]
    # The published scripts read these values at every step, which makes the host wait for the GPU.
    loss.item(), hits[:, 0].sum().item(), hits.sum().item()
