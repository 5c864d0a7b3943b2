"""Draws charts and cells with matplotlib, for papers and for the HTML report."""
