"""Detects and reads the formats in which data sets are stored, such as class folders or parquet."""
