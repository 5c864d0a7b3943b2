"""Finds a data set's images, and divides them into training, validation and test splits."""
