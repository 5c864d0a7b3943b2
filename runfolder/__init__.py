"""All that a run writes: checkpoints, records, the log, the status and the lock."""
