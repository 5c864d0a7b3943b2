"""Gives Triton a private cache folder on this node, and copies compiled files in and out of it.

The folder is private because Triton's cache can fail when several nodes write to it over NFS.
"""

import atexit
import os
import shutil
import subprocess
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from hvdarts.utils.errors import UsageError

CacheFiles = dict[str, bytes]  # File contents, by their path "entry/name" in Triton's cache.
_NEEDED_TO_LAUNCH = (".cubin", ".json", ".so")


class LocalTriton:
    """A temporary Triton cache folder on this node, which is removed when the process exits.

    Creating an instance makes Triton use the folder, in this process and in its children.
    """

    def __init__(self) -> None:
        from triton import knobs

        self.folder = Path(tempfile.mkdtemp(prefix="hvdarts-kernels-"))
        atexit.register(self.remove)
        knobs.propagate_env = False  # Leaves $TRITON_CACHE_DIR, the persistent cache, unchanged.
        knobs.cache.dir = str(self.folder)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def files(self) -> CacheFiles:
        """Return the compiled files in this Triton cache, as a map from relative path to bytes.

        No process may be compiling into the cache meanwhile.
        """
        paths = (path for path in self.folder.glob("*/*") if path.suffix in _NEEDED_TO_LAUNCH)
        return {
            f"{path.parent.name}/{path.name}": path.read_bytes()
            for path in paths
            if not path.name.startswith("__grp__")  # An index, which holds this folder's path.
        }

    def add(self, files: CacheFiles) -> None:
        """Write already compiled kernel files into this Triton cache, to avoid compiling them.

        `files` maps relative paths to contents, and comes from another rank or an earlier run.
        """
        from triton.runtime.cache import FileCacheManager

        entries: dict[str, CacheFiles] = {}
        for path, content in files.items():
            entry, name = Path(path).parts[-2:]
            entries.setdefault(entry, {})[name] = content
        for entry, members in entries.items():
            cache = FileCacheManager(entry)
            group = {name: cache.put(content, name) for name, content in members.items()}
            for name in group:
                if name.endswith(".json"):
                    cache.put_group(name, group)

    def link_to_driver(self) -> None:
        """Build and load Triton's C extension for the CUDA driver.

        If that fails, raise a UsageError that says how to fix it.
        """
        from triton.backends.nvidia import driver

        # Triton 3.5 links with -lcuda, but a container often has only libcuda.so.1.
        libraries = (Path(folder, "libcuda.so.1") for folder in driver.libcuda_dirs())
        library = next(filter(Path.exists, libraries), None)
        if library:
            (self.folder / "libcuda.so").symlink_to(library.resolve())
        searched = [os.environ.get("LIBRARY_PATH"), str(self.folder)]
        os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, searched))
        with tempfile.TemporaryFile("w+", errors="replace") as messages:
            try:
                with _stderr_to(messages):
                    driver.CudaUtils()
            except (subprocess.CalledProcessError, RuntimeError, FileNotFoundError) as error:
                messages.seek(0)
                cause = textwrap.shorten(messages.read() or str(error), 300)
                raise UsageError(
                    f"Triton cannot build its launcher ({cause}). It needs a C compiler and "
                    "Python's headers: install gcc and python3-dev"
                ) from None
            except ImportError as error:
                raise UsageError(
                    f"Triton cannot load its launcher ({error}). If that folder is mounted with "
                    "noexec, set TMPDIR to another local folder"
                ) from None


@contextmanager
def _stderr_to(file: IO[str]) -> Iterator[None]:
    """Temporarily redirect the standard error of this process and its subprocesses to a file."""
    saved = os.dup(2)
    try:
        os.dup2(file.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
