"""DARTS networks. `load_network` and `ModelError` are the public Python API."""

from .errors import ModelError
from .loading import load_network

__all__ = ["ModelError", "load_network"]
