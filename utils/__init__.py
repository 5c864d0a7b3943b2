"""General helpers for errors, files, flags and random numbers. Nothing here depends on training."""
