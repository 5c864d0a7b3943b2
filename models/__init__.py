"""DARTS networks. `load_network` and `ModelError` are the public Python API."""

from typing import TYPE_CHECKING, Any

from .errors import ModelError

if TYPE_CHECKING:
    from .files.loading import load_network

__all__ = ["ModelError", "load_network"]


def __getattr__(name: str) -> Any:
    """torch takes seconds to import, and the loaders use `photos` without it."""
    if name != "load_network":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .files.loading import load_network

    return load_network
