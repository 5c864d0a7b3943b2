"""Labels and classes, from the tables and lists in which users keep them."""
