"""Looks up the named cells that `genotypes.py` defines."""

from typing import Any

from hvdarts import genotypes
from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.wiring import Cells

_GENOTYPES = {
    name: value
    for name, value in vars(genotypes).items()
    if isinstance(value, tuple) and hasattr(value, "normal")
}


def cell_names() -> list[str]:
    """Return the name of every cell in genotypes.py, including aliases."""
    return list(_GENOTYPES)


def canonical_name(name: str) -> str:
    """Resolve an alias in genotypes.py to the genotype's original name.

    For example, after `B = A`, both "A" and "B" give "A".
    """
    return next(other for other, value in _GENOTYPES.items() if value is _GENOTYPES[name])


def named_cells(name: str) -> Cells:
    """Look up the genotype called `name` in genotypes.py, validate it, and return it."""
    genotype: Any = _GENOTYPES[name]
    try:
        return Cells.from_dict(genotype._asdict())
    except ModelError as error:
        raise ModelError(f"{name} in genotypes.py: {error}") from None


def find_cell_name(cells: Cells) -> str | None:
    """Return the name of the genotype in genotypes.py that equals `cells`, or None."""
    for name in _GENOTYPES:
        try:
            if named_cells(name) == cells:
                return name
        except ModelError:
            continue  # A user's broken entry must not block other cells.
    return None


def paper_of(name: str) -> Any:
    """Return the `Paper` (citation and reported results) for the genotype `name`, or None."""
    return genotypes.PAPERS.get(name)


def cell_name(cells: Cells) -> str:
    """Return a published cell's name, or else a name that is made from the cell's hash."""
    return find_cell_name(cells) or f"cell-{cells.short_hash()}"
