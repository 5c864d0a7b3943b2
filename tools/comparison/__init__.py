"""Builds tables and an HTML page that compare runs, for `hvdarts report` and `hvdarts study`."""
