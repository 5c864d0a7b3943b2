"""Search spaces, the rules that derive a cell from scores, and budgets on the final network."""
