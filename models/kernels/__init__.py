"""Faster implementations of a DARTS network's layers, with the same results as torch's layers."""
