"""Caches the tuned and compiled fused kernels on disk, so that later runs need not tune again.

Each entry is one zip file, named by a hash of the GPU, the software, the network and the training
settings. Only rank 0 reads or writes it, and it is written atomically.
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
    """The cacheable result of tuning and compiling the fused Triton kernels."""

    tiles: dict[str, TileConfig]
    files: CacheFiles
    seconds: tuple[float, float] | None = None  # Of one pass, if timed: (fused, torch's layers).


def trial_key(workload: KernelWorkload, gpu: str) -> str:
    """Return the key under which tuned fused kernels are stored in the disk cache.

    It is a hash of the GPU model, the software versions, the network and the training settings.
    """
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

    Cached kernels are executable code, so they should not be loaded from where others can write.
    """
    status = folder.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


class KernelCache:
    """A disk cache of the fused kernels' tuning results and compiled files.

    It is in $TRITON_CACHE_DIR if that is set, and otherwise beside or inside the run folder. If the
    cache cannot be read or written, the kernels are just tuned again.
    """

    def __init__(self, run_folder: Path | None) -> None:
        self._configured_folder = os.environ.get("TRITON_CACHE_DIR")
        self._folders = [Path(self._configured_folder)] if self._configured_folder else []
        if run_folder and not self._configured_folder:
            # A run folder is writable and outlives a container. A home folder may do neither.
            run_folder = run_folder.resolve()
            parents = [run_folder] if run_folder.is_mount() else [run_folder.parent, run_folder]
            self._folders = [parent / f".hvdarts-kernels-{os.getuid()}" for parent in parents]

    def load(self, key: str) -> TrialRecord | None:
        """Return the tuned kernels cached under `key`, or None if they are missing or corrupt."""
        damaged = (OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError)
        for folder in self._folders:
            with suppress(zipfile.BadZipFile, zlib.error, *damaged):
                if self._configured_folder or _is_private(folder):
                    return _read(folder / f"trial-{key}.zip")
        return None

    def save(self, key: str, record: TrialRecord) -> str | None:
        """Store tuned kernels under `key`. Return a warning if no cache folder is usable."""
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
