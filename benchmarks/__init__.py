"""Benchmarks that compare hvdarts with plain PyTorch baselines. The main script is run.py."""
