"""Searching for a cell: the supernet, the methods' gradients, and deriving the cell."""
