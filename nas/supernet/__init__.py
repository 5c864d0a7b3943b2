"""The supernet, which holds every candidate operation and shares work between a cell's edges."""
