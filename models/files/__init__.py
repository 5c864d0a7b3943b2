"""Reads checkpoints and exports, whether hvdarts or another program wrote them."""
