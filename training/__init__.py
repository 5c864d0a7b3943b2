"""The loop, and the task of training a classifier."""
