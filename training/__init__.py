"""Options, schedules, loops, checkpoints and logs of a run."""
