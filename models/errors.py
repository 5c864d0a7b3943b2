"""The error and warning types of the `models` package.

They are defined here because `models` imports nothing from the rest of hvdarts.
"""


class ModelError(ValueError):
    """Raised for a cell, network or checkpoint that cannot be used.

    The message gives the cause and the fix.
    """


class WarningText(str):
    """A message for the user that is a warning, and starts with "warning: ".

    It subclasses `str`, so that a list of messages can hold it and `isinstance` can pick it out.
    """

    text: str  # Without the prefix.

    def __new__(cls, text: str) -> "WarningText":
        warning = super().__new__(cls, f"warning: {text}")
        warning.text = text
        return warning

    def __getnewargs__(self) -> tuple[str]:
        return (self.text,)
