"""Stores the results of successful kernel trials on disk, so that a later launch needs no trial.

Each result is one zip file, named by a hash of the GPU, the software and the workload. Only rank 0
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
from hvdarts.models.kernels.tiles import INTERPRETED, TileConfig
from hvdarts.training.fusing.local_triton import CacheFiles
from hvdarts.training.fusing.trial import KernelWorkload
from hvdarts.utils.files import open_atomically

_RECORD_NAME = "record.json"
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class TrialRecord:
    """The result of a successful kernel trial: tuned tiles, compiled kernels and timings."""

    tiles: dict[str, TileConfig]
    files: CacheFiles
    seconds: tuple[float, float] | None = None  # Of one pass, if timed: (fused, torch's layers).


def trial_key(workload: KernelWorkload, gpu: str) -> str:
    """Return a hash of what a kernel trial depends on: the GPU, the software and the workload."""
    import triton

    folders = (Path(models.__file__).parent, Path(__file__).parent)
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]
    driver = _DRIVER_VERSION.read_bytes() if _DRIVER_VERSION.exists() else None
    software = (torch.__version__, triton.__version__, INTERPRETED, driver, sources)
    system = (sysconfig.get_config_var("EXT_SUFFIX"), platform.libc_ver())
    # The path of the user's operations file does not matter, since the spec has the file's hash.
    settings = workload.to_dict() | {"operations": None}
    return hashlib.sha256(repr((gpu, software, system, settings)).encode()).hexdigest()[:24]


def _is_private(folder: Path) -> bool:
    """Return whether this user owns a folder and nobody else can write to it.

    The cache holds code that will be run, so it is not trusted in any other folder.
    """
    status = folder.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


class KernelCache:
    """Loads and saves the results of kernel trials, including the compiled kernels.

    The cache is in $TRITON_CACHE_DIR if that is set. Otherwise it is beside the run folder or,
    failing that, inside it. A run folder is writable and outlives a container, whereas a home
    folder may do neither. A cache that cannot be read or written only costs another trial.
    """

    def __init__(self, run_folder: Path | None) -> None:
        self._configured_folder = os.environ.get("TRITON_CACHE_DIR")
        self._folders = [Path(self._configured_folder)] if self._configured_folder else []
        if run_folder and not self._configured_folder:
            run_folder = run_folder.resolve()
            parents = [run_folder] if run_folder.is_mount() else [run_folder.parent, run_folder]
            self._folders = [parent / f".hvdarts-kernels-{os.getuid()}" for parent in parents]

    def load(self, key: str) -> TrialRecord | None:
        """Return the trial result stored under `key`, or None if it is missing or damaged."""
        damaged = (OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError)
        for folder in self._folders:
            with suppress(zipfile.BadZipFile, zlib.error, *damaged):
                if self._configured_folder or _is_private(folder):
                    return _read(folder / f"trial-{key}.zip")
        return None

    def save(self, key: str, record: TrialRecord) -> str | None:
        """Write a trial result to the first usable cache folder. Return a warning if none is
        usable.
        """
        warning = None
        for folder in self._folders:
            cause: object = "other users can write there"
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                if self._configured_folder or _is_private(folder):
                    _write(folder / f"trial-{key}.zip", record)
                    return None
            except OSError as error:
                cause = error.strerror
            warning = (
                f"The compiled kernels cannot be saved in {folder} ({cause}), so the next launch "
                "repeats their trial. Set TRITON_CACHE_DIR to a folder that you can write to."
            )
        return warning


def _read(path: Path) -> TrialRecord:
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    metadata = json.loads(files.pop(_RECORD_NAME))
    tiles = {key: TileConfig(*values) for key, values in metadata["tiles"].items()}
    return TrialRecord(tiles, files, metadata["seconds"] and tuple(metadata["seconds"]))


def _write(path: Path, record: TrialRecord) -> None:
    with open_atomically(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            _RECORD_NAME, json.dumps({"tiles": record.tiles, "seconds": record.seconds})
        )
        for name, content in record.files.items():
            archive.writestr(name, content)
