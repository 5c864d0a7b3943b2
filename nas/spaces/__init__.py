"""Search spaces, rules that derive a cell from scores, and limits on a cell's size and latency."""
