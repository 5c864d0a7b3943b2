"""Parses genotypes from pasted text, logs, JSON and Python files. Nothing is ever executed."""
