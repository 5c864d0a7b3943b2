"""The error and warning types of `models`, which imports nothing from the rest of hvdarts."""


class ModelError(ValueError):
    """Raised for a cell, network or checkpoint that cannot be used.

    The message gives the cause and the fix.
    """


class WarningText(str):
    """A string that starts with "warning: ". Its type marks it as a warning in a list of notes."""

    text: str  # Without the prefix.

    def __new__(cls, text: str) -> "WarningText":
        warning = super().__new__(cls, f"warning: {text}")
        warning.text = text
        return warning

    def __getnewargs__(self) -> tuple[str]:
        return (self.text,)
