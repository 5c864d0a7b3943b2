"""Neural architecture search. The names in `__all__` are the public Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvdarts.nas.analysis import load_supernet
    from hvdarts.nas.method import Draws, Method, Progress, Stage, SupernetEvaluator
    from hvdarts.nas.method_settings import Setting

__all__ = ["Draws", "Method", "Progress", "Setting", "Stage", "SupernetEvaluator", "load_supernet"]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that --help does not wait for torch to load."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"load_supernet": "analysis", "Setting": "method_settings"}.get(name, "method")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
