"""Decides whether a run uses the fused Triton kernels, by tuning, checking and timing them.

These three steps together are called the kernel trial.
"""
