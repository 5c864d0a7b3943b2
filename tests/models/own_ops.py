"""An example --operations file, written with the habits that users' files often have."""

import torch
from torch import nn

from hvdarts.benchmarks.plain import build_plain_operation


class Identity(nn.Module):
    def forward(self, x):
        return x


class Careless(nn.Module):
    """An awkward operation: it works in place, calls `view`, and has unused and frozen parameters.

    Its BatchNorm comes before its convolution, and it ends in a ReLU.
    """

    def __init__(self, C, stride, affine):
        super().__init__()
        self.conv1 = nn.Conv2d(C, C, 3, stride, 1)
        self.bn1 = nn.BatchNorm2d(C, affine=affine)
        self.unused = nn.Parameter(torch.ones(1, 1, 1, 1, 2))
        self.frozen = nn.Parameter(torch.full((C, 1, 1), 0.5), requires_grad=False)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        y = self.conv1(self.bn1(x.mul_(2)))
        if self.training:
            self.level.lerp_(y.detach().mean().to(self.level), 0.1)
        rows = y.view(y.size(0), -1)
        return ((rows - rows.mean(1, keepdim=True)).view_as(y) * self.frozen).relu()


def noisy(C, stride, affine):
    return nn.Sequential(nn.Dropout(0.3), nn.Conv2d(C, C, 3, stride, 1), nn.BatchNorm2d(C))


OPS = {
    "careless": Careless,
    "noisy": noisy,
    "blur": lambda C, stride, affine: nn.AvgPool2d(3, stride, 1),
    "skip_connect": lambda C, stride, affine: (
        Identity() if stride == 1 else build_plain_operation("skip_connect", C, 2)
    ),
}
