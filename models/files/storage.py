"""Serialises checkpoints, and reads checkpoint and export files without running code from them.

An hvdarts checkpoint is a torch.save file (a zip archive) with a SHA-256 checksum in the archive's
comment. torch.load itself verifies no checksum, and would load a flipped bit as a wrong weight.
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
from hvdarts.models.files.unpickling import UnsafePickle, load_as_data

FORMAT_VERSION = 3
METADATA_KEY = "hvdarts"  # Exports describe themselves in JSON under this key.
_CHECKSUM_PREFIX = b"hvdarts sha256 "
_CHECKSUM_BYTES = len(_CHECKSUM_PREFIX) + 64


class DamagedCheckpoint(ModelError):
    """Raised for a file that is truncated, corrupted or not a checkpoint at all."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is cut short, damaged or not a checkpoint. Use another copy.")
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)


def serialize(content: dict[str, Any]) -> bytes:
    """Return the bytes of a checkpoint file: torch.save's output, with a checksum appended."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    # A zip file ends with the length of its comment, which torch leaves at zero.
    body = buffer.getvalue()[:-2] + struct.pack("<H", _CHECKSUM_BYTES)
    return body + _CHECKSUM_PREFIX + hashlib.sha256(body).hexdigest().encode()


def _is_intact(raw: bytes) -> bool:
    """Return whether the bytes of a torch.save file are undamaged.

    A checkpoint that hvdarts wrote is verified by the SHA-256 at its end. Other files are verified
    by the CRCs in their zip archive.
    """
    if raw[-_CHECKSUM_BYTES:].startswith(_CHECKSUM_PREFIX):
        return hashlib.sha256(raw[:-_CHECKSUM_BYTES]).hexdigest().encode() == raw[-64:]
    if not raw.startswith(b"PK"):
        return raw.startswith(b"\x80")  # Before torch 1.6: a pickle, with nothing to check.
    try:
        return zipfile.ZipFile(io.BytesIO(raw)).testzip() is None
    except Exception:  # zipfile raises a dozen kinds of error on damaged input.
        return False


def _load_torch(path: Path, raw: bytes) -> Any:
    """Load a torch.save file's bytes as plain data.

    Raise a ModelError if the file is damaged, or if loading it would run pickled code.
    """
    if not _is_intact(raw):
        raise DamagedCheckpoint(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            with suppress(Exception):  # Most files load with `weights_only` as they are.
                return torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)
            return load_as_data(raw)
    except UnsafePickle as error:
        raise ModelError(
            f"{path} is not plain data: {error}. If you trust it, open it in the program that "
            "wrote it and save only its state_dict()."
        ) from None
    except Exception:  # A damaged pickle can raise nearly anything.
        raise DamagedCheckpoint(path) from None


def _load_safetensors(path: Path) -> dict[str, Any]:
    """Read a .safetensors file into a dict, with its tensors under the key "state_dict".

    If hvdarts exported the file, the dict also holds the metadata that hvdarts stored in it.
    """
    try:
        with safe_open(path, framework="pt") as file:
            description = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
            names = file.keys()
            return description | {"state_dict": {name: file.get_tensor(name) for name in names}}
    except (SafetensorError, ValueError, TypeError):
        raise DamagedCheckpoint(path) from None


def onnx_session(model: bytes, threads: int | None = None) -> Any:
    """Return an onnxruntime session that runs a serialised ONNX model on the CPU.

    `threads` defaults to `torch.get_num_threads()`.
    """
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
    """Return the metadata that hvdarts stored in an ONNX file, as a dict.

    The file's bytes, `raw`, are added under the key "onnx".
    """
    try:
        metadata = onnx_session(raw).get_modelmeta().custom_metadata_map
    except ModelError:
        raise
    except Exception:  # onnxruntime has its own kinds of error.
        raise DamagedCheckpoint(path) from None
    if METADATA_KEY not in metadata:
        raise ModelError(f"{path} is not from hvdarts export. Give the network's checkpoint.")
    return json.loads(metadata[METADATA_KEY]) | {"onnx": raw}


def _load_pt2(path: Path, raw: bytes) -> dict[str, Any]:
    """Return the metadata that hvdarts stored in a .pt2 (torch.export) file.

    The network itself is not loaded, because `torch.export.load` may unpickle arbitrary objects.
    """
    try:
        archive = zipfile.ZipFile(io.BytesIO(raw))
        (name,) = (name for name in archive.namelist() if name.endswith(f"/{METADATA_KEY}"))
        return json.loads(archive.read(name))
    except (zipfile.BadZipFile, ValueError):
        raise ModelError(
            f"{path} is damaged, or is not from hvdarts export. Give the checkpoint."
        ) from None


def read_raw_content(path: Path) -> dict[str, Any]:
    """Load a checkpoint or export onto the CPU, exactly as stored. No code in the file is ever run.

    Most callers want `migration.read_content`, which also upgrades older files.
    """
    try:
        raw = path.read_bytes()
    except OSError as error:
        best = path / "model_best.pth.tar"
        suggestion = best if os.path.isfile(best) else "a checkpoint file"
        raise ModelError(f"Cannot read {path}: {error.strerror}. Give {suggestion}.") from None
    load = {".onnx": _load_onnx, ".pt2": _load_pt2}.get(path.suffix, _load_torch)
    content = _load_safetensors(path) if raw[8:9] == b"{" else load(path, raw)
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds no state dict. Give a checkpoint file.")
    if is_hvdarts_file(content) and content["format_version"] > FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {content['format_version']}, and this hvdarts reads up to "
            f"{FORMAT_VERSION}. Upgrade hvdarts."
        )
    return content


def is_hvdarts_file(content: dict[str, Any]) -> bool:
    """Return whether a loaded file is a checkpoint or export that hvdarts wrote."""
    return type(content.get("format_version")) is int and "network" in content
