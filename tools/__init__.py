"""The hvdarts commands that support a run: check, describe, export, pack, report and study."""
