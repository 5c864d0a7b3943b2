"""Finds the class of the search method that --method names: a built-in one, or a user's."""

import importlib
from pathlib import Path

from hvdarts.models.ops.importing import import_file
from hvdarts.nas.method import Method
from hvdarts.nas.methods import METHODS, USER_METHOD
from hvdarts.utils.errors import UsageError, suggestion

EXAMPLE = "from hvdarts.nas import Method, then class Mine(Method): ..."


def import_method_file(path: str) -> tuple[type[Method], dict[str, str]]:
    """Import a user's Python file, and return the `Method` subclass that it defines.

    Also return {file name: hash} for the file and for any other user files that it imports. Raise a
    UsageError if the file does not define exactly one search method.
    """
    module, hashes = import_file(path, "--method")
    subclasses = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Method)
    ]
    defined = [cls for cls in dict.fromkeys(subclasses) if cls.__module__ == module.__name__]
    leaves = [cls for cls in defined if not any(cls in other.__mro__[1:] for other in defined)]
    if len(leaves) != 1:
        names = " and ".join(cls.__name__ for cls in leaves) or "none"
        raise UsageError(
            f"--method {path} must hold one subclass of Method, and has {names}. Write {EXAMPLE}"
        )
    (user_class,) = leaves
    # Refuse a likely misspelling of a name in `Method`.
    hooks = [name for name in vars(Method) if not name.startswith("_")]
    for name in vars(user_class).keys() - hooks:
        hint = "" if name.startswith("_") else suggestion(name, hooks)
        if hint and hint.split()[-1].rstrip("?") not in vars(user_class):
            raise UsageError(
                f"--method {path}: {name}{line_suffix(user_class, name)} is not a hook, so it "
                f"would never be called.{hint} If it is a helper, start its name with _."
            )
    return user_class, hashes


def find_method_class(name: str, file: str | None) -> type[Method]:
    """Return the built-in method class called `name`, or the user-defined one in `file`."""
    if name == USER_METHOD:
        return import_method_file(str(file))[0]
    module_name, class_name = METHODS[name].split(".")
    return getattr(importlib.import_module(f"hvdarts.nas.methods.{module_name}"), class_name)


def line_suffix(method: Method | type[Method], hook: str) -> str:
    """Return " (line N)", to tell the user where their search method defines the function `hook`.

    Return "" if the function is built into hvdarts.
    """
    code = getattr(getattr(method, hook), "__code__", None)
    if code is None or Path(code.co_filename).is_relative_to(Path(__file__).parent):
        return ""
    return f" (line {code.co_firstlineno})"
