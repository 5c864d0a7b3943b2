"""Converts between named values and the NAME=VALUE texts in which an option like --set has them."""

from collections.abc import Iterable, Mapping

Scalar = bool | int | float | str


def scalar_text(value: Scalar) -> str:
    """Return `value` as a user types it, with all its digits: "true", "0.1", or "1" for 1.0."""
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def to_assignments(values: Mapping[str, Scalar]) -> tuple[str, ...]:
    """Return texts such as "weight=0.1", sorted by name."""
    return tuple(f"{name}={scalar_text(values[name])}" for name in sorted(values))


def from_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Return each value's text by name. A later assignment replaces an earlier one."""
    parts = (text.partition("=") for text in assignments)
    return {name: value for name, _, value in parts}


def merge_assignments(earlier: Iterable[str], later: Iterable[str]) -> tuple[str, ...]:
    """Return the assignments of both, with `later` deciding the names that they share."""
    return to_assignments(from_assignments([*earlier, *later]))
