"""Detectors and readers for the ways in which data sets are stored, with one family per module."""
