"""Small commands around a run, a file each."""
