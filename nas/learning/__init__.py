"""Trains a supernet and its architecture parameters (α), within a stage and across stages."""
