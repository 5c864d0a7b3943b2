"""Reads and validates a genotype, given its name, its text, a file or a run folder."""
