"""Ratios with their baselines. Start at run.py."""
