"""The ways in which users hold data sets. Each module recognises one family."""
