"""`hvdarts study` runs the searches and trainings that a TOML file lists, and tabulates them."""
