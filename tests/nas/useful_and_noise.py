"""Two candidates for --operations: one that passes its input on, and one that gives noise.

The noise is louder than the signal. Where it is not, and PC-DARTS's bypass already carries all
that is needed, an even mixture disturbs the network least and neither candidate is the better.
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
