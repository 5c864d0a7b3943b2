"""The Triton kernels. They do not import torch, so subprocesses that compile them start quickly."""
