"""Finds the class of the search method that --method names: a built-in one, or a user's."""

import importlib
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from hvdarts.models.ops.fingerprints import Fingerprints, fingerprints
from hvdarts.models.ops.importing import changed_files, import_file
from hvdarts.nas.method import Method
from hvdarts.nas.method_settings import declared_settings
from hvdarts.nas.methods import METHODS, USER_METHOD
from hvdarts.utils.errors import UsageError, suggestion
from hvdarts.utils.rng import Purpose, derive_seed

EXAMPLE = "from hvdarts.nas import Method, then class Mine(Method): ..."
# For each imported method file: the seed of its import, and its variables just after the import.
_AS_IMPORTED: WeakKeyDictionary[ModuleType, tuple[int, Fingerprints]] = WeakKeyDictionary()


def forget_imported_methods() -> None:
    """Make the next `import_method_file` run the user's file again."""
    _AS_IMPORTED.clear()


def _import_unchanged(path: str, seed: int, sha256: str) -> tuple[ModuleType, dict[str, str]]:
    """Return the user's file as a module whose variables are as its import left them.

    A new search builds its method more often than a resumed one does. The file is therefore run
    again if an earlier build has changed any of its global variables or class attributes.
    """

    def is_reusable(module: ModuleType) -> bool:
        return _AS_IMPORTED.get(module) == (seed, fingerprints({"": module}))

    import_seed = derive_seed(seed, Purpose.METHOD)
    module, hashes = import_file(path, "--method", sha256, import_seed, is_reusable)
    if module not in _AS_IMPORTED:
        _AS_IMPORTED[module] = seed, fingerprints({"": module})
    return module, hashes


def import_method_file(
    path: str, seed: int = 0, expected: dict[str, str] | None = None
) -> tuple[type[Method], dict[str, str]]:
    """Import a user's Python file, and return the `Method` subclass that it defines.

    Also return {file name: hash} for the file and for any other user files that it imports. Raise a
    UsageError if the file does not define exactly one search method. `seed` is the search's --seed.
    `expected` holds the hashes that the search has recorded, if it has begun.
    """
    expected = expected or {}
    module, hashes = _import_unchanged(path, seed, next(iter(expected.values()), ""))
    changed = changed_files(expected, hashes)
    if changed:
        raise UsageError(
            f"--method {path}: {', '.join(changed)} differs from the file that the search began "
            "with. Put the same files on every machine, and do not edit them during a search."
        )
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
    _check_names(user_class, path)
    return user_class, hashes


def _check_names(user_class: type[Method], path: str) -> None:
    """Raise a UsageError if a method misspells a name of `Method`, or uses one for a setting."""
    settings = declared_settings(user_class)
    taken = sorted(settings.keys() & {*vars(Method), "options", "space"})
    if taken:
        raise UsageError(
            f"--method {path}: Method already uses the name {taken[0]}. Rename the setting."
        )
    hooks = [name for name in vars(Method) if not name.startswith("_") and name != "log"]
    for name in vars(user_class).keys() - hooks - settings.keys():
        hint = "" if name.startswith("_") else suggestion(name, hooks)
        if hint and hint.split()[-1].rstrip("?") not in vars(user_class):
            raise UsageError(
                f"--method {path}: {name}{line_suffix(user_class, name)} is not a hook, so it "
                f"would never be called.{hint} If it is a helper, start its name with _."
            )


def find_method_class(
    name: str, file: str | None, seed: int = 0, hashes: dict[str, str] | None = None
) -> type[Method]:
    """Return the built-in method class called `name`, or the user-defined one in `file`."""
    if name == USER_METHOD:
        return import_method_file(str(file), seed, hashes)[0]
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
