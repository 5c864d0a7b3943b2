"""Writes the files in a run folder: checkpoints, metrics, the log, status.json and a lock file."""
