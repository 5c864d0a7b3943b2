"""Declares a run's options, and merges their values from a recipe, a config file and flags.

A recipe is a named preset of options. This package does not import torch.
"""
