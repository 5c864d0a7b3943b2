"""Checkpoint files: torch's own format, with a SHA-256 seal in the zip comment.

torch.load checks no checksum, so a flipped bit would otherwise load as a wrong weight.
"""

import hashlib
import io
import pickle
import struct
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from .errors import ModelError

FORMAT_VERSION = 1
_SEAL = b"hvdarts sha256 "
_SEAL_BYTES = len(_SEAL) + 64


class DamagedCheckpoint(ModelError):
    """The file is not what was written."""


def serialize(content: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    # A zip file ends with the length of its comment, which torch leaves at zero.
    body = buffer.getvalue()[:-2] + struct.pack("<H", _SEAL_BYTES)
    return body + _SEAL + hashlib.sha256(body).hexdigest().encode()


def _is_intact(raw: bytes) -> bool:
    if raw[-_SEAL_BYTES:].startswith(_SEAL):
        return hashlib.sha256(raw[:-_SEAL_BYTES]).hexdigest().encode() == raw[-64:]
    if not raw.startswith(b"PK"):
        return raw.startswith(b"\x80")  # Before torch 1.6: a pickle, with nothing to check.
    try:
        return zipfile.ZipFile(io.BytesIO(raw)).testzip() is None
    except Exception:  # zipfile raises a dozen kinds of error on damaged input.
        return False


def read_file(path: Path) -> dict[str, Any]:
    """Load tensors and plain values onto the CPU. No code in the file is ever run."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    damaged = DamagedCheckpoint(
        f"{path} is cut short, damaged or not a checkpoint. Use another copy of it."
    )
    if not _is_intact(raw):
        raise damaged
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise ModelError(
                f"{path} holds Python objects, and loading those could run code. If you trust "
                "it, open it in the program that wrote it and save only its state_dict()."
            ) from None
        raise damaged from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds no state dict. Give a checkpoint file.")
    version = content.get("format_version", 0)
    if "network" in content and isinstance(version, int) and version > FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {version}, and this hvdarts reads up to "
            f"{FORMAT_VERSION}. Upgrade hvdarts."
        )
    return content


def is_ours(content: dict[str, Any]) -> bool:
    return "format_version" in content and "network" in content
