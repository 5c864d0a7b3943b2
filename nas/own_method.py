"""Finding the method that the options name: one of ours, or the one in the user's file."""

import importlib
from pathlib import Path

from hvdarts.models.ops.user_file import import_file
from hvdarts.nas.method import Method
from hvdarts.nas.methods import METHODS, OWN
from hvdarts.utils.errors import UsageError, suggestion

EXAMPLE = "from hvdarts.nas import Method, then class Mine(Method): ..."


def read_method(path: str) -> tuple[type[Method], dict[str, str]]:
    """Import the file. Also returns its hash, and those of the user's files that it imports."""
    module, code = import_file(path, "--method")
    kinds = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, Method)]
    own = [kind for kind in dict.fromkeys(kinds) if kind.__module__ == module.__name__]
    last = [kind for kind in own if not any(kind in other.__mro__[1:] for other in own)]
    if len(last) != 1:
        found = " and ".join(kind.__name__ for kind in last) or "none"
        raise UsageError(
            f"--method {path} must hold one subclass of Method, and has {found}. Write {EXAMPLE}"
        )
    hooks = [name for name in vars(Method) if not name.startswith("_")]
    for name in vars(last[0]).keys() - hooks:
        close = suggestion(name, hooks) if not name.startswith("_") else ""
        if close and close.split()[-1].rstrip("?") not in vars(last[0]):
            raise UsageError(
                f"--method {path}: {name}{place_of(last[0], name)} is no hook, and would never be "
                f"called.{close} A helper's name may start with _."
            )
    return last[0], code


def method_class(name: str, file: str | None) -> type[Method]:
    if name == OWN:
        return read_method(str(file))[0]
    module_name, class_name = METHODS[name].split(".")
    return getattr(importlib.import_module(f"hvdarts.nas.methods.{module_name}"), class_name)


def place_of(method: Method | type[Method], hook: str) -> str:
    """Its line, for a message."""
    code = getattr(getattr(method, hook), "__code__", None)
    ours = code is None or Path(code.co_filename).is_relative_to(Path(__file__).parent)
    return "" if code is None or ours else f" (line {code.co_firstlineno})"
