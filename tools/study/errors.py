"""Gathering the errors of a study, so that one message has them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from hvdarts.runtime.exits import USER_ERRORS
from hvdarts.utils.errors import UsageError, some

MOST_SHOWN = 50


class StudyErrors:
    def __init__(self, file: str) -> None:
        self._file = file
        self._places: dict[str, list[str]] = {}

    def add(self, text: str, place: str = "") -> None:
        """One that several places share is told once."""
        self._places.setdefault(text, []).extend([place] * bool(place))

    @contextmanager
    def noted(self, place: str = "") -> Iterator[None]:
        """A user's error ends the block, and is kept for later."""
        try:
            yield
        except USER_ERRORS as error:
            self.add(str(error), place)

    def refuse_any(self) -> None:
        lines = [f"{some(at)}: " * bool(at) + text for text, at in self._places.items()]
        if lines:
            count = f"{len(lines):,} mistake{'s' * (len(lines) > 1)}"
            shown = [*lines[:MOST_SHOWN], *["…"] * (len(lines) > MOST_SHOWN)]
            raise UsageError("\n  ".join([f"{self._file} has {count}:", *shown]))
