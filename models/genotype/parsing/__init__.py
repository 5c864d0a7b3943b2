"""Genotypes as users hold them. Text is parsed and never executed."""
