"""What this package tells a user. It imports nothing from the rest of the program."""


class ModelError(ValueError):
    """A cell, network or checkpoint that cannot be used. The text gives the cause and the fix."""


class Caution(str):
    """A note that is a warning, as it is shown and stored."""

    words: str

    def __new__(cls, words: str) -> "Caution":
        caution = super().__new__(cls, f"warning: {words}")
        caution.words = words
        return caution

    def __getnewargs__(self) -> tuple[str]:
        return (self.words,)
