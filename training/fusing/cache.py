"""Keeps the results of successful trials, so that a later start needs no trial.

Each result is one zip file, named by a hash of the GPU, the software and the work. Only rank 0
reads or writes it, and it is written atomically.
"""

import hashlib
import json
import os
import platform
import sysconfig
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from hvdarts import models
from hvdarts.models.kernels.tiles import INTERPRETED, Tiles
from hvdarts.training.fusing.local_triton import Files
from hvdarts.training.fusing.trial import Work
from hvdarts.utils.files import replacing

_RECORD = "record.json"
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class Success:
    """What a successful trial leaves."""

    tiles: dict[str, Tiles]
    files: Files
    seconds: tuple[float, float] | None = None  # Of a fused pass and of torch's, if timed.


def trial_key(work: Work, gpu: str) -> str:
    """Hash everything that a trial's outcome depends on."""
    import triton

    folders = (Path(models.__file__).parent, Path(__file__).parent)
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]
    driver = _DRIVER_VERSION.read_bytes() if _DRIVER_VERSION.exists() else None
    software = (torch.__version__, triton.__version__, INTERPRETED, driver, sources)
    system = (sysconfig.get_config_var("EXT_SUFFIX"), platform.libc_ver())
    settings = work.to_dict() | {"operations": None}  # The spec has that file's hash.
    return hashlib.sha256(repr((gpu, software, system, settings)).encode()).hexdigest()[:24]


def _is_private(folder: Path) -> bool:
    """The cache holds code that will be run, so nobody else may be able to write to it."""
    found = folder.lstat()
    return found.st_uid == os.getuid() and not found.st_mode & 0o022


class KernelCache:
    """It lies in $TRITON_CACHE_DIR, or else beside the run folder, or else inside it.

    A run folder is writable and outlasts a container, and a home folder may be neither. A cache
    that cannot be read or written only costs another trial.
    """

    def __init__(self, run_folder: Path | None) -> None:
        self._named = os.environ.get("TRITON_CACHE_DIR")
        self._folders = [Path(self._named)] if self._named else []
        if run_folder and not self._named:
            run_folder = run_folder.resolve()
            places = [run_folder] if run_folder.is_mount() else [run_folder.parent, run_folder]
            self._folders = [place / f".hvdarts-kernels-{os.getuid()}" for place in places]

    def load(self, key: str) -> Success | None:
        damaged = (OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError)
        for folder in self._folders:
            with suppress(zipfile.BadZipFile, zlib.error, *damaged):
                if self._named or _is_private(folder):
                    return _read(folder / f"trial-{key}.zip")
        return None

    def save(self, key: str, success: Success) -> str | None:
        """Write a result to the first folder that takes it. Return a warning if none does."""
        warning = None
        for folder in self._folders:
            cause: object = "other users can write there"
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if self._named or _is_private(folder):
                    _write(folder / f"trial-{key}.zip", success)
                    return None
            except OSError as error:
                cause = error.strerror
            warning = (
                f"The compiled kernels cannot be saved in {folder} ({cause}), so the next start "
                "repeats their trial. Set TRITON_CACHE_DIR to a folder that you can write to."
            )
        return warning


def _read(path: Path) -> Success:
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    record = json.loads(files.pop(_RECORD))
    tiles = {kind: Tiles(*values) for kind, values in record["tiles"].items()}
    return Success(tiles, files, record["seconds"] and tuple(record["seconds"]))


def _write(path: Path, success: Success) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_RECORD, json.dumps({"tiles": success.tiles, "seconds": success.seconds}))
        for name, content in success.files.items():
            archive.writestr(name, content)
