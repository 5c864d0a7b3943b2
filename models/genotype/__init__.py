"""Resolves a cell's name, genotype text, file or run folder to a validated genotype."""
