"""The named cells of `genotypes.py`."""

import importlib
from typing import Any

from ..errors import ModelError
from .wiring import Cells

# This package is `models` in a checkout and `hvdarts.models` in other people's programs.
_genotypes = importlib.import_module(__name__.replace("models.genotype.catalog", "genotypes"))
_named = {
    name: value
    for name, value in vars(_genotypes).items()
    if isinstance(value, tuple) and hasattr(value, "normal")
}


def cell_names() -> list[str]:
    """Every name, aliases included."""
    return list(_named)


def first_name(name: str) -> str:
    """The name under which an alias was first defined."""
    return next(other for other, value in _named.items() if value is _named[name])


def named_cells(name: str) -> Cells:
    genotype: Any = _named[name]
    try:
        return Cells.from_dict(genotype._asdict())
    except ModelError as error:
        raise ModelError(f"{name} in genotypes.py: {error}") from None


def name_of(cells: Cells) -> str | None:
    for name in _named:
        try:
            if named_cells(name) == cells:
                return name
        except ModelError:
            continue  # A user's broken entry must not block other cells.
    return None


def paper_of(name: str) -> Any:
    """The `genotypes.Paper` behind a name, or None."""
    return _genotypes.PAPERS.get(name)
