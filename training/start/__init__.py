"""Working out whether a launch starts a new run, fine-tunes, or resumes an earlier run."""
