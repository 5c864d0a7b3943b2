"""What a layout is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from loaders.index import Index
from loaders.source import Source


@dataclass(frozen=True)
class Place:
    path: Path
    index: Index

    def child(self, *names: str) -> Path | None:
        """The first of these names that exists here."""
        return next((self.path / name for name in names if (self.path / name).exists()), None)


@dataclass(frozen=True)
class Found:
    """The splits are read on demand: scoring a checkpoint never lists the training images."""

    layout: str
    train: Callable[[], Source] | None
    val: Callable[[], Source] | None
    mirror: bool = True
