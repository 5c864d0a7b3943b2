"""What `--arch` means."""

import difflib
from dataclasses import dataclass

from .baselines import baseline_names
from .catalog import cell_names, first_name, named_cells
from .errors import ModelError
from .wiring import Cells


@dataclass(frozen=True)
class Arch:
    name: str
    cells: Cells | None  # None for one of torchvision's classifiers.
    notes: tuple[str, ...] = ()  # Choices made while reading, for the user to see.

    def text(self) -> str:
        """An `--arch` value that means the same on any machine."""
        return self.name


def resolve_arch(text: str) -> Arch:
    names = {name.lower(): name for name in cell_names()}
    if found := text if text in names.values() else names.get(text.lower()):
        return Arch(first_name(found), named_cells(found))
    names |= {name: name for name in baseline_names()}
    if text.lower() in names:
        return Arch(text.lower(), None)
    close = [names[name] for name in difflib.get_close_matches(text.lower(), names)]
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise ModelError(
        f"--arch {text} is not a known cell.{hint} Give a name from genotypes.py or one of "
        "torchvision's classifiers."
    )
