"""Reads labels and class names from users' files, and matches class names between data sets."""
