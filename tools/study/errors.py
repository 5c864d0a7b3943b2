"""Collects the errors in the TOML file given to `hvdarts study`, to show them in one message."""

from collections.abc import Iterator
from contextlib import contextmanager

from hvdarts.runtime.exits import USER_ERRORS
from hvdarts.utils.errors import UsageError, join_first

MAX_ERRORS_SHOWN = 50
MAX_ERRORS = 500  # Checking ends here, since finding a hint for each unknown key is slow.


class StudyErrors:
    """Collects the errors found in the TOML file of `hvdarts study`, with their locations."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._locations: dict[str, list[str]] = {}

    def add(self, text: str, location: str = "") -> None:
        """Record the error message `text`, and optionally the TOML table that caused it.

        `location` names that table, such as "rows.A.train". A message that is added several times
        is reported once, with all its locations.
        """
        locations = self._locations.setdefault(text, [])
        if location:
            locations.append(location)
        if len(self._locations) > MAX_ERRORS:
            self.raise_if_any()

    @contextmanager
    def collecting(self, location: str = "") -> Iterator[None]:
        """Catch an error caused by bad user input in the `with` block, and record its message.

        `location` names the TOML table that the block checks, such as "rows.A.train".
        """
        try:
            yield
        except USER_ERRORS as error:
            if len(self._locations) > MAX_ERRORS:  # `add` raised this error.
                raise
            self.add(str(error), location)

    def raise_if_any(self) -> None:
        """Raise one UsageError that lists the recorded errors, if there are any."""
        lines = [
            f"{join_first(locations)}: {text}" if locations else text
            for text, locations in self._locations.items()
        ]
        if not lines:
            return
        count = "1 mistake" if len(lines) == 1 else f"{len(lines):,} mistakes"
        if len(lines) > MAX_ERRORS:
            count = f"over {MAX_ERRORS} mistakes"
        if len(lines) > MAX_ERRORS_SHOWN:
            lines = [*lines[:MAX_ERRORS_SHOWN], "…"]
        raise UsageError("\n  ".join([f"{self._file} has {count}:", *lines]))
