"""Searching for a cell. The names in `__all__` are the public Python API, as `hvdarts.nas`."""

import functools
import importlib
from pathlib import Path
from typing import Any

__all__ = ["Draws", "Method", "Progress", "Stage", "load_supernet"]


def _import_all() -> dict[str, Any]:
    method, analysis = map(importlib.import_module, ("nas.method", "nas.analysis"))
    return vars(analysis) | vars(method)


@functools.cache
def _api() -> dict[str, Any]:
    if __name__ == "nas":
        return _import_all()
    # Another program has imported `hvdarts.nas`, and may have a `utils` or `models` of its own. So
    # ours are in `sys.modules` only while our code runs.
    user_file = importlib.import_module(f"{__name__.rpartition('.')[0]}.models.ops.user_file")
    ours = functools.partial(user_file.among_siblings, Path(__file__).resolve().parents[1], {}, {})
    with ours():
        found, errors = _import_all(), importlib.import_module("runtime.exits").user_errors()

    @functools.wraps(found["load_supernet"])
    def load_supernet(*given: Any, **named: Any) -> Any:
        try:
            with ours():
                return found["load_supernet"](*given, **named)
        except errors as error:
            raise user_file.ModelError(str(error)) from None

    return found | {"load_supernet": load_supernet}


def __getattr__(name: str) -> Any:
    """torch takes seconds to import, and --help needs none of this."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _api()[name]
