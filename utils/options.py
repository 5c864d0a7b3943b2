"""Derives command-line flags, `--help` and TOML files from a dataclass of options."""

import argparse
import dataclasses
import functools
import inspect
import json
import math
import types
import typing
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from hvdarts.utils.assignments import Scalar, merge_assignments, to_assignments
from hvdarts.utils.errors import UsageError, suggestion
from hvdarts.utils.option_rules import Compare, Resume, Trait
from hvdarts.utils.toml_files import load_toml

T = TypeVar("T")
Rule = Resume | Compare | Trait
MAX_NUMBER = 3e38  # About the largest float32.
MAX_LIST_LENGTH = 1000
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclasses.dataclass(frozen=True)
class OptionSpec:
    """Describes one command-line option: its help text, allowed values and rules for resuming."""

    help: str
    rules: frozenset[Rule] = frozenset()  # One `Resume`, one `Compare`, and any traits.
    section: str | None = None  # Starts a section of --help; later fields stay in it.
    choices: tuple[Any, ...] = ()
    aliases: tuple[str, ...] = ()
    min: float | None = None
    above: float | None = None
    max: float | None = None
    below: float | None = None
    bare: str | None = None  # The value when the flag is given without one.
    metavar: str | None = None
    by_epoch: bool = False  # The value is a schedule: a number, then EPOCH:NUMBER for each change.
    by_name: bool = False  # The value holds NAME=VALUE texts, which a TOML file gives as a table.


def option(default: T, help: str, *rules: Rule, **details: Any) -> T:
    """Return a dataclass field that also defines a command-line flag.

    `rules` are enum members such as `Resume.MAY_CHANGE`, which lets the option change when a run is
    resumed. `details` are further settings of the flag, such as `choices` or `min`.
    """
    # By default, the option may not change on resuming, and two runs that differ in it count as
    # different experiments.
    one_of_each = {type(rule): rule for rule in (Resume.FIXED, Compare.BY_VALUE, *rules)}
    traits = [rule for rule in rules if isinstance(rule, Trait)]
    flag = OptionSpec(help, frozenset([*one_of_each.values(), *traits]), **details)
    return dataclasses.field(default=default, metadata={"flag": flag})


@functools.cache
def _declarations(cls: type) -> dict[str, OptionSpec]:
    """Map the name of each option in the dataclass `cls` to its help text, limits and rules.

    If a subclass overrides only an option's default value, the base class's entry is used.
    """
    return {
        name: field.metadata["flag"]
        for base in reversed(cls.__mro__)
        if dataclasses.is_dataclass(base)
        for name, field in _fields(base).items()
        if name in inspect.get_annotations(base) and "flag" in field.metadata
    }


def options_with(cls: type, *rules: Rule) -> frozenset[str]:
    """Return the names of the options in the dataclass `cls` that are marked with any of `rules`.

    For example, `options_with(cls, Resume.MAY_CHANGE)` finds options that may change on resuming.
    """
    declarations = _declarations(cls).items()
    return frozenset(name for name, flag in declarations if flag.rules.intersection(rules))


def merge_options(cls: type, base: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Return the option values `base` overridden by `later`. NAME=VALUE options merge by name."""
    merged = {**base, **later}
    for name in base.keys() & later.keys():
        if _declarations(cls)[name].by_name:
            merged[name] = merge_assignments(base[name], later[name])
    return merged


def extract_options(cls: type[T], options: object) -> T:
    """Return an instance of the dataclass `cls`, with each field copied from `options` by name.

    A field for which `options` has no attribute keeps its default.
    """
    return cls(**{name: getattr(options, name) for name in _fields(cls) if hasattr(options, name)})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_value(value: object) -> str:
    """Format an option's value as a user would type it."""
    if isinstance(value, tuple):
        return " ".join(map(format_value, value))
    if value is None or isinstance(value, bool):
        return {None: "unset", True: "on", False: "off"}[value]
    return f"{value:.8g}" if isinstance(value, float) else str(value)


def _fields(cls: type) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls)}


def _element_type(field: dataclasses.Field[Any]) -> tuple[type, bool]:
    """Return the scalar type in a dataclass field's annotation, and whether the field is a tuple.

    For example, `tuple[int, ...]` gives (int, True), and `float | None` gives (float, False).
    """
    annotation: Any = field.type
    if isinstance(annotation, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    is_tuple = typing.get_origin(annotation) is tuple
    return (typing.get_args(annotation)[0] if is_tuple else annotation), is_tuple


def _check_scalar(value: Any, kind: type, flag: OptionSpec, where: str) -> Any:
    """Return `value` converted to the type `kind`.

    Raises a UsageError if the conversion fails, or if the value is outside the choices or bounds in
    `flag`. The message starts with `where`, such as "--epochs".
    """
    wrong_type = UsageError(f"{where} takes {_TYPE_NAMES[kind]}, not {str(value)[:80]!r}.")
    if kind in (int, float) and type(value) in (str, int, float):
        try:
            number = float(value)
        except (ValueError, OverflowError):
            raise wrong_type from None
        if math.isfinite(number) and abs(number) > MAX_NUMBER:
            raise UsageError(f"{where} is over the limit of {MAX_NUMBER:g}. Lower it.")
        if not math.isfinite(number) or (kind is int and (number % 1 or abs(number) >= 2**53)):
            raise wrong_type
        value = kind(number)
    if kind is str and type(value) in (int, float) and value % 1 == 0:
        value = str(value)  # A file may give a count with no quotes: max_mult_adds = 600e6.
    if type(value) is not kind or (kind is str and "\0" in str(value)):
        raise wrong_type
    if flag.choices and value not in flag.choices:
        listed = ", ".join(map(str, flag.choices))
        hint = suggestion(str(value), map(str, flag.choices))
        raise UsageError(f"{where} cannot be {value!r:.80}. Choose from: {listed}.{hint}")
    for bound, wording, holds in (
        (flag.min, "at least", lambda bound: value >= bound),
        (flag.above, "above", lambda bound: value > bound),
        (flag.max, "at most", lambda bound: value <= bound),
        (flag.below, "below", lambda bound: value < bound),
    ):
        if bound is not None and not holds(bound):
            raise UsageError(f"{where} must be {wording} {bound:g}, not {value:g}.")
    return value


def parse_scalar(text: str, kind: type, where: str) -> Any:
    """Return `text` as a bool, int, float or str. An error message starts with `where`."""
    value = _BOOLEANS.get(text.lower(), text) if kind is bool else text
    return _check_scalar(value, kind, OptionSpec(""), where)


def _check_assignments(value: Any, where: str) -> tuple[str, ...]:
    """Validate a TOML table or a list of NAME=VALUE texts, and return it as such texts."""
    items = value if isinstance(value, dict | list | tuple) else [value]
    _require_short_list(items, where)
    pairs = list(items.items()) if isinstance(items, dict) else []
    for item in () if isinstance(items, dict) else items:
        name, equals, text = str(item).partition("=")
        if not equals:
            raise UsageError(f"{where} takes NAME=VALUE, as in weight=0.3, not {name[:80]!r}.")
        pairs.append((name, text))
    values: dict[str, Scalar] = {}
    for spelling, item in pairs:
        name = spelling.strip().replace("-", "_")
        if not (name.isidentifier() and isinstance(item, Scalar) and str(item).isprintable()):
            raise UsageError(
                f"{where} cannot set {spelling[:80]!r} to {item!r:.80}. Give a name, and one "
                "number, true, false or line of text."
            )
        if name in values:
            raise UsageError(f"{where} sets {name} twice. Remove one of them.")
        values[name] = item
    return to_assignments(values)


def _require_short_list(items: Sized, where: str) -> None:
    if len(items) > MAX_LIST_LENGTH:
        raise UsageError(
            f"{where} has {len(items):,} values, over the limit of {MAX_LIST_LENGTH:,}. Give fewer."
        )


def _convert(field: dataclasses.Field[Any], value: Any, where: str) -> Any:
    """Convert `value` to the type of the dataclass `field`, check its bounds, and return it.

    If the field holds a tuple, text such as "1,2" is split at its commas. A bad value raises a
    UsageError whose message starts with `where`, such as "--epochs".
    """
    kind, is_tuple = _element_type(field)
    flag = field.metadata["flag"]
    if flag.by_name:
        return _check_assignments(value, where)
    if not is_tuple:
        return _check_scalar(value, kind, flag, where)
    items = value if isinstance(value, list | tuple) else [value]
    parts = [p for item in items for p in (item.split(",") if isinstance(item, str) else [item])]
    _require_short_list(parts, where)
    if flag.by_epoch and (parts or field.default):
        return _check_schedule(parts, flag, where)
    return tuple(_check_scalar(part, kind, flag, where) for part in parts)


def _check_schedule(parts: list[Any], flag: OptionSpec, where: str) -> tuple[str, ...]:
    """Validate a schedule of values by epoch, and return it with its numbers reformatted.

    For example, ["0.250", "3:1e-2"] gives ("0.25", "3:0.01"). That schedule means 0.25 at first,
    and 0.01 after three epochs.
    """
    pairs = []
    for part in parts:
        epoch, colon, value = part.rpartition(":") if isinstance(part, str) else ("", "", part)
        start = _check_scalar(epoch, int, OptionSpec(""), f"An epoch of {where}") if colon else 0
        pairs.append((start, _check_scalar(value, float, flag, where)))
    epochs = [epoch for epoch, _ in pairs]
    if epochs[:1] != [0] or epochs != sorted(set(epochs)):
        raise UsageError(f"{where} takes a first value, then EPOCH:VALUE in rising order: 1 5:0.5")
    return tuple(f"{epoch}:{value:.12g}" if epoch else f"{value:.12g}" for epoch, value in pairs)


def value_at(schedule: tuple[str, ...], epoch: int) -> float:
    """Return the value that a schedule gives after `epoch` completed epochs.

    The schedule `("0.25", "3:0.01")` means 0.25 at first, and 0.01 after three epochs.
    """
    parts = [entry.rpartition(":") for entry in schedule]
    return [float(value) for start, _, value in parts if int(start or 0) <= epoch][-1]


class OptionParser(argparse.ArgumentParser):
    """An argument parser with a flag for each field of a dataclass of options.

    `--a-b` and `--a_b` are the same flag. Abbreviations are not accepted.
    """

    def __init__(
        self,
        cls: type,
        prog: str,
        description: str | None,
        refused: Mapping[str, str] = {},
        positional: str = "",
        help_pages: Mapping[str, type] = {},
        defaults: Mapping[str, Any] = {},
    ) -> None:
        """Create a parser with a flag for each field of the dataclass `cls`.

        - `refused` maps each unsupported flag to advice on what to pass instead.
        - `positional` is the name that --help shows for positional arguments, if there are any.
        - `help_pages` maps an extra help flag, such as --help-exchange, to a base class of `cls`.
          The options of that base class are listed by the extra flag instead of by --help.
        - `defaults` are the default values to show in --help, in place of those in `cls`.
        """
        super().__init__(
            prog=prog,
            usage=f"%(prog)s [flags] {positional}",
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.fields = _fields(cls)
        self.refused, self.takes_positional = refused, bool(positional)
        self.help_pages = help_pages
        hidden = {name for base in help_pages.values() for name in _fields(base)}
        for name, base in help_pages.items():
            summary = (base.__doc__ or "").partition("\n")[0]
            self.add_argument(name, dest="help_on", action="store_const", const=name, help=summary)
        section: Any = self
        for field in self.fields.values():
            if title := field.metadata["flag"].section:
                section = self.add_argument_group(title)
            if flag_name(field.name) not in refused:
                self._add(section, field, field.name in hidden, defaults)

    @staticmethod
    def _add(
        section: Any, field: dataclasses.Field[Any], hidden: bool, defaults: Mapping[str, Any]
    ) -> None:
        flag: OptionSpec = field.metadata["flag"]
        kind, many = _element_type(field)
        settings: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind is not bool:
            choices = "|".join(map(str, flag.choices))
            settings = {"metavar": flag.metavar or choices or {int: "N", float: "X"}.get(kind)}
            if many:
                settings |= {"nargs": "+", "action": "extend" if flag.by_name else "store"}
            elif flag.bare is not None:
                settings |= {"nargs": "?", "const": flag.bare}
        text = flag.help
        if field.default or field.name in defaults:
            text += f" Default: {format_value(defaults.get(field.name, field.default))}."
        names = [flag_name(name) for name in (field.name, *flag.aliases)]
        text = argparse.SUPPRESS if hidden else text.replace("%", "%%")
        section.add_argument(*names, dest=field.name, help=text, **settings)

    def print_help(self, file: Any = None) -> None:
        print(self.format_help(), end="", file=file)  # argparse would hide a failure to write.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See --help.")

    def parse_options(self, argv: Sequence[str]) -> dict[str, Any]:
        """Parse and validate `argv`, and return {option name: value} for the flags that it sets.

        Positional arguments are returned under the key "words".
        """
        words = []
        for argument in argv:
            name, equals, value = argument.partition("=")
            words.append(
                name.replace("_", "-") + equals + value if argument[:2] == "--" else argument
            )
        known, unknown = self.parse_known_args(words)
        if base := self.help_pages.get(vars(known).get("help_on", "")):
            OptionParser(base, self.prog, inspect.getdoc(base)).print_help()
            self.exit()
        if self.takes_positional:
            known.words = [argument for argument in unknown if not argument.startswith("-")]
            unknown = [argument for argument in unknown if argument.startswith("-")]
        if unknown:
            name = unknown[0].partition("=")[0]
            if name in self.refused:
                raise UsageError(f"{name} does not apply here. {self.refused[name]}")
            hint = suggestion(name, self._option_string_actions)
            kind = "flag" if name.startswith("-") else "argument"
            raise UsageError(f"Unknown {kind} {name}.{hint} See --help.")
        return {
            name: _convert(self.fields[name], value, flag_name(name))
            if name in self.fields
            else value
            for name, value in vars(known).items()
        }


def option_aliases(cls: type) -> dict[str, str]:
    """Map every accepted name of each option in the dataclass `cls` to that option's field name."""
    fields = _fields(cls).items()
    return {alias: n for n, f in fields for alias in (n, *f.metadata["flag"].aliases)}


def check_value(cls: type, name: str, value: Any, where: str) -> Any:
    """Return `value` converted to the type of the option `name` in the dataclass `cls`.

    An invalid value raises a UsageError. `where` tells the user where the value came from, such as
    "epochs in config.toml".
    """
    return _convert(_fields(cls)[name], value, where)


def read_toml(cls: type, path: Path) -> dict[str, Any]:
    """Read a TOML file of options, validate it against the dataclass `cls`, and return a dict."""
    return check_table(cls, load_toml(path), path)


def check_table(cls: type, table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Check the keys and values of a TOML table against the options in the dataclass `cls`.

    Returns the converted values by option name. `path` names the file in error messages.
    """
    names = option_aliases(cls)
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = names.get(key.replace("-", "_"))
        if name is None:
            hint = suggestion(key, names) or " Keys are flag names, with no [sections]."
            raise UsageError(f"{path} has the unknown key {key[:80]!r}.{hint}")
        if name in values:
            raise UsageError(f"{path} sets {name} twice. Remove one of them.")
        values[name] = check_value(cls, name, value, f"{key} in {path}")
    return values


def to_toml(values: Mapping[str, Any]) -> str:
    """Format options as TOML. TOML has no null, so an unset option becomes a comment."""
    lines = [
        f"# {key} is not set"
        if value is None
        else f"{key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
    ]
    text = "\n".join(lines).replace("\x7f", "\\u007f") + "\n"
    return text.encode(errors="replace").decode()
