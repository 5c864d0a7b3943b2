"""Working out whether a command starts a new run, fine-tunes, or resumes an earlier run."""
