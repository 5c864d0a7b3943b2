"""The Triton kernels. These modules do not import torch, so compiler processes start quickly."""
