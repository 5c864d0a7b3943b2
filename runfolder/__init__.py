"""Writes a run folder: checkpoints, metrics files, the log, status.json and the lock."""
