"""`hvdarts study` runs the searches and trainings listed in a TOML file, and tabulates scores."""
