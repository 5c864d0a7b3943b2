"""Checkpoint files: torch's own format, with a SHA-256 seal in the zip comment.

torch.load checks no checksum, so a flipped bit would otherwise load as a wrong weight.
"""

import hashlib
import io
import json
import os
import struct
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from hvdarts.models.errors import ModelError
from hvdarts.models.files.unpickling import Unreadable, load_as_data

FORMAT_VERSION = 2
METADATA_KEY = "hvdarts"  # Exports describe themselves in JSON under this key.
_SEAL = b"hvdarts sha256 "
_SEAL_BYTES = len(_SEAL) + 64


class DamagedCheckpoint(ModelError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is cut short, damaged or not a checkpoint. Use another copy.")
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)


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


def _load_torch(path: Path, raw: bytes) -> Any:
    if not _is_intact(raw):
        raise DamagedCheckpoint(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            with suppress(Exception):  # Most files hold only what torch reads by itself.
                return torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)
            return load_as_data(raw)
    except Unreadable as error:
        raise ModelError(
            f"{path} is not plain data: {error}. If you trust it, open it in the program that "
            "wrote it and save only its state_dict()."
        ) from None
    except Exception:  # A damaged pickle can raise nearly anything.
        raise DamagedCheckpoint(path) from None


def _load_safetensors(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, framework="pt") as file:
            description = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
            names = file.keys()
            return description | {"state_dict": {name: file.get_tensor(name) for name in names}}
    except (SafetensorError, ValueError, TypeError):
        raise DamagedCheckpoint(path) from None


def onnx_session(model: bytes, threads: int | None = None) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise ModelError(
            "Running ONNX needs the package onnxruntime, which is not installed. Add the extra "
            "onnx with: pip install onnx onnxruntime onnxscript"
        ) from None
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads or torch.get_num_threads()
    return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def _load_onnx(path: Path, raw: bytes) -> dict[str, Any]:
    try:
        about = onnx_session(raw).get_modelmeta().custom_metadata_map
    except ModelError:
        raise
    except Exception:  # onnxruntime has its own kinds of error.
        raise DamagedCheckpoint(path) from None
    if METADATA_KEY not in about:
        raise ModelError(f"{path} is not from hvdarts export. Give the network's checkpoint.")
    return json.loads(about[METADATA_KEY]) | {"onnx": raw}


def _load_pt2(path: Path, raw: bytes) -> dict[str, Any]:
    """Only its description: torch's loader of programs may unpickle anything."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(raw))
        (name,) = (name for name in archive.namelist() if name.endswith(f"/{METADATA_KEY}"))
        return json.loads(archive.read(name))
    except (zipfile.BadZipFile, ValueError):
        raise ModelError(f"{path} is no whole export of hvdarts. Give the checkpoint.") from None


def read_file(path: Path) -> dict[str, Any]:
    """Load tensors and plain values onto the CPU. No code in the file is ever run."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        best = path / "model_best.pth.tar"
        wanted = best if os.path.isfile(best) else "a checkpoint file"
        raise ModelError(f"Cannot read {path}: {error.strerror}. Give {wanted}.") from None
    load = {".onnx": _load_onnx, ".pt2": _load_pt2}.get(path.suffix, _load_torch)
    content = _load_safetensors(path) if raw[8:9] == b"{" else load(path, raw)
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds no state dict. Give a checkpoint file.")
    if is_ours(content) and content["format_version"] > FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {content['format_version']}, and this hvdarts reads up to "
            f"{FORMAT_VERSION}. Upgrade hvdarts."
        )
    return content


def is_ours(content: dict[str, Any]) -> bool:
    return type(content.get("format_version")) is int and "network" in content
