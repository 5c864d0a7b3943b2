"""Options, recipes, and what a resume may change. Imports no torch."""
