"""Faster forms of a network's layers. Their results are those of torch's own."""
