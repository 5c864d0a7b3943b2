"""`hvdarts study`: from a file of rows, through their searches and trainings, to a table."""
