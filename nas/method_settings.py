"""Defines `Setting`, a value of a search method that --set changes, and checks such values."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, overload

from hvdarts.utils.assignments import Scalar, from_assignments, to_assignments
from hvdarts.utils.errors import UsageError, suggestion
from hvdarts.utils.options import parse_scalar

T = TypeVar("T", bool, int, float, str)


@dataclass(frozen=True)
class Setting(Generic[T]):
    """A value of a search method that `--set NAME=VALUE` changes. It has the type of its default.

    Declare it in the class body, as in `weight = Setting(0.1, "Strength of the penalty")`, and read
    it in a hook as `self.weight`.
    """

    default: T
    help: str = ""

    def __post_init__(self) -> None:
        if type(self.default) not in (bool, int, float, str):
            raise TypeError(
                "a Setting's default gives its type, so it must be a bool, int, float or str, "
                f"not {type(self.default).__name__}"
            )

    @overload
    def __get__(self, method: None, owner: type) -> Self: ...
    @overload
    def __get__(self, method: object, owner: type) -> T: ...
    def __get__(self, method: object, owner: type) -> Self | T:
        """Return the default, unless a search has put the chosen value into the method's object.

        Read from the class, a setting is not a number, so that no code can ignore --set unnoticed.
        """
        return self if method is None else self.default

    def __bool__(self) -> bool:
        raise TypeError("read a Setting from the method's object, as self.NAME, not from its class")


def declared_settings(method_class: type) -> dict[str, Setting[Any]]:
    """Return the settings of a method's class, including inherited ones, by name."""
    names = (name for base in reversed(method_class.__mro__) for name in vars(base))
    members = {name: inspect.getattr_static(method_class, name) for name in names}
    return {name: member for name, member in members.items() if isinstance(member, Setting)}


def _parse(name: str, text: str, setting: Setting[Any]) -> Scalar:
    if isinstance(setting.default, float) and text.lower() in ("inf", "+inf", "-inf"):
        return float(text)
    try:
        return parse_scalar(text, type(setting.default), f"The setting {name}")
    except UsageError as error:
        raise UsageError(f"{error} It has the type of its default, {setting.default!r}.") from None


def setting_values(method_class: type, assignments: tuple[str, ...]) -> dict[str, Scalar]:
    """Return the value of each of a method's settings: that in `assignments`, or its default."""
    given = from_assignments(assignments)
    return {
        name: _parse(name, given[name], setting) if name in given else setting.default
        for name, setting in declared_settings(method_class).items()
    }


def require_known_settings(
    declared: Mapping[str, Setting[Any]], assignments: tuple[str, ...], method: str
) -> None:
    """Raise a UsageError if `assignments` name a setting that is not among the `declared` ones."""
    for name in from_assignments(assignments):
        if name in declared:
            continue
        known = ", ".join(f"{key} (default {item.default!r})" for key, item in declared.items())
        advice = (
            f"Its settings are: {known}.{suggestion(name, declared)}"
            if declared
            else "It has no settings. A method's class declares one as NAME = Setting(DEFAULT)."
        )
        raise UsageError(f"The method {method} has no setting {name[:80]!r}. {advice}")


def complete_settings(
    method_class: type, assignments: tuple[str, ...], method: str
) -> tuple[str, ...]:
    """Check the user's `assignments`, and return one for each setting, as a run stores them.

    Two commands that mean the same values get the same result. `method` is a name for messages.
    """
    require_known_settings(declared_settings(method_class), assignments, method)
    return to_assignments(setting_values(method_class, assignments))
