"""Reads labels and class names from users' tables and lists, and matches one set to another."""
