"""Options and recipes, and how they are resolved for a new or resumed run. Imports no torch."""
