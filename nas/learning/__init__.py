"""Trains a supernet's weights and its architecture parameters (α)."""
