"""Faster implementations of the network's layers, which compute the same results as torch's."""
