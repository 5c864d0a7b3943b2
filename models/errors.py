"""The error of this package, which imports nothing from the rest of the program."""


class ModelError(ValueError):
    """A cell, network or checkpoint that cannot be used. The text gives the cause and the fix."""
