"""Decides whether a run uses the fused kernels, by a trial that tunes, checks and times them."""
