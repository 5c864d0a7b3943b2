"""Builds the tables and the HTML page that compare runs, for `hvdarts report` and studies."""
