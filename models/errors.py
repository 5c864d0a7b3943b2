"""The error and warning types of the `models` package.

They are defined here because `models` imports nothing from the rest of hvdarts.
"""


class ModelError(ValueError):
    """Raised for a cell, network or checkpoint that cannot be used.

    The message gives the cause and the fix.
    """


class WarningText(str):
    """A string that holds a warning for the user. The constructor adds the prefix "warning: ".

    Warnings can share a list with ordinary messages, and `isinstance` tells them apart.
    """

    text: str  # Without the prefix.

    def __new__(cls, text: str) -> "WarningText":
        warning = super().__new__(cls, f"warning: {text}")
        warning.text = text
        return warning

    def __getnewargs__(self) -> tuple[str]:
        return (self.text,)
