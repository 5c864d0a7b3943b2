"""Defines the DARTS networks, parses genotypes, and reads checkpoint and export files.

`load_network` and `ModelError` are the public Python API.
"""

from typing import TYPE_CHECKING, Any

from hvdarts.models.errors import ModelError

if TYPE_CHECKING:
    from hvdarts.models.files.loading import load_network

__all__ = ["ModelError", "load_network"]


def __getattr__(name: str) -> Any:
    """Import `load_network` on first use, so that importing this package does not import torch.

    torch takes seconds to import. Code that needs only `models/preprocessing.py` avoids that wait.
    """
    if name != "load_network":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hvdarts.models.files.loading import load_network

    return load_network
