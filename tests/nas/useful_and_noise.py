"""An --operations file with two candidates: `useful` passes its input on, `noise` replaces it.

The resume tests use it as a user-defined operation that consumes random numbers.
"""

import torch
from torch import nn


class Noise(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.stride = stride

    def forward(self, x):
        return 4 * torch.randn_like(x[:, :, :: self.stride, :: self.stride])


def useful(channels, stride, affine):
    return nn.Sequential(nn.AvgPool2d(1, stride), nn.BatchNorm2d(channels, affine=affine))


OPS = {"useful": useful, "noise": lambda channels, stride, affine: Noise(stride)}
