"""The named cells of `genotypes.py`."""

from typing import Any

from hvdarts import genotypes
from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.wiring import Cells

_named = {
    name: value
    for name, value in vars(genotypes).items()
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
    return genotypes.PAPERS.get(name)
