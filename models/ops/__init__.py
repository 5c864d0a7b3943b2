"""The operations on a cell's edges, both built-in and user-defined."""
