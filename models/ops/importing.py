"""Imports the Python files that a user names with --operations or --method, and hashes them.

This is the only place where hvdarts runs a user's code.
"""

import hashlib
import importlib.abc
import importlib.util
import os
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from hvdarts.models.errors import ModelError
from hvdarts.models.ops.seeding import seeded
from hvdarts.models.ops.user_operation import describe_error

PACKAGE_FOLDER = Path(__file__).resolve().parents[2]
# For each imported file: the hashes of the user's other files that it imported.
_HELPER_HASHES: dict[Path, dict[Path, str]] = {}
_USER_MODULES: set[str] = set()  # The names of the imported files and of their helpers.


def changed_files(stored: dict[str, str], current: dict[str, str]) -> list[str]:
    """Return a line such as "ops.py (was #1a2b3c4d)" for each file that has been edited.

    `stored` maps file names to their earlier hashes, and `current` to their present hashes.
    Renaming a file does not count as an edit.
    """
    return [
        f"{name} (was #{sha256[:8]})"
        for name, sha256 in stored.items()
        if sha256 not in current.values()
    ]


class _BytesLoader(importlib.abc.SourceLoader):
    """A module loader that runs the source bytes it is given, and caches no bytecode.

    The file is not read again, so the code that runs is exactly the code that the caller hashed.
    """

    def __init__(self, path: Path, source: bytes) -> None:
        self.path, self.source = path, source

    def get_filename(self, name: str | None = None) -> str:
        return str(self.path)

    def get_data(self, path: str) -> bytes:
        return self.source


def _is_in_folder(module_name: str, folder: Path) -> bool:
    """Return whether an imported module or package lies directly in `folder`."""
    attributes = getattr(sys.modules[module_name], "__dict__", {})
    locations = attributes.get("__path__") or [attributes.get("__file__")]
    return any(location and Path(location).resolve().parent == folder for location in locations)


def _unload(is_chosen: Callable[[str], bool]) -> dict[str, ModuleType]:
    """Remove from `sys.modules` each top-level module whose name satisfies `is_chosen`.

    Their submodules are removed too. Return all removed modules by name.
    """
    roots = {name for name in list(sys.modules) if "." not in name and is_chosen(name)}
    names = [name for name in sys.modules if name.partition(".")[0] in roots]
    return {name: sys.modules.pop(name) for name in names}


def _hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


def _user_files(module_names: set[str]) -> dict[str, Path]:
    """Return {module name: source file} for those of the imported modules that are the user's.

    Modules from the standard library, installed packages and hvdarts are skipped.
    """
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    library_folders = [Path(folder).resolve() for folder in libraries]
    names = (name for name in module_names if name.partition(".")[0] != "hvdarts")
    files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in names}
    paths = {name: Path(file).resolve() for name, file in files.items() if isinstance(file, str)}
    return {
        name: path
        for name, path in paths.items()
        if path.is_file() and not any(map(path.is_relative_to, library_folders))
    }


def is_user_module(name: str | None) -> bool:
    """Return whether the module `name` is a file that the user named, or one of its helpers."""
    return name in _USER_MODULES


@contextmanager
def _importing_from(folder: Path, hashes: dict[Path, str]) -> Iterator[None]:
    """Put `folder` first on `sys.path` for the duration of a `with` block.

    The SHA-256 of each user file that the block imports is added to `hashes`. Afterwards the
    folder's modules are removed from `sys.modules`, so that two folders can each have their own
    `utils.py`.
    """
    importlib.invalidate_caches()
    siblings = {module.name for module in pkgutil.iter_modules([str(folder)])}
    siblings -= {*sys.stdlib_module_names, "__main__", "hvdarts"}
    subfolders = set(os.listdir(folder)) - {"hvdarts"}  # Packages that have no __init__.py.
    # Also set aside the folder's modules that the caller has imported already, such as a notebook
    # that uses the same helpers. They would not be imported again, and so would not be hashed.
    shadowed = _unload(
        lambda name: name in siblings or (name in subfolders and _is_in_folder(name, folder))
    )
    loaded, search_path, bytecode_setting = set(sys.modules), sys.path[:], sys.dont_write_bytecode
    # `python train.py` puts the package's folder on the path. There, our `models/` would take
    # precedence over a user's `models/` that has no __init__.py.
    others = [entry for entry in search_path if Path(entry).resolve() != PACKAGE_FOLDER]
    sys.path[:] = [str(folder), *others]
    sys.dont_write_bytecode = True  # Cached bytecode would hide an edit within the same second.
    try:
        yield
        files = _user_files(set(sys.modules) - loaded)
        hashes |= {path: _hash(path) for path in sorted(files.values())}
        # On a cluster, PYTHONPATH often leads to the packages of another environment.
        helpers = {name for name, path in files.items() if "site-packages" not in path.parts}
        namespaces = {name.rpartition(".")[0] for name in helpers if "." in name}
        _USER_MODULES.update(helpers, namespaces)
    finally:
        sys.dont_write_bytecode = bytecode_setting
        _unload(lambda name: name not in loaded and _is_in_folder(name, folder))
        added_by_user = [entry for entry in sys.path if entry not in (str(folder), *others)]
        sys.path[:] = search_path + added_by_user
        sys.modules.update(shadowed)


def _read(path: str, flag: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ModelError(
            f"Cannot read {flag} {path}: {error.strerror}. Every rank needs the file there."
        ) from None


def import_file(
    path: str,
    flag: str,
    sha256: str = "",
    seed: int = 0,
    is_reusable: Callable[[ModuleType], bool] = lambda module: True,
) -> tuple[ModuleType, dict[str, str]]:
    """Import a user's Python file, and return (module, {file name: SHA-256}).

    The hashes cover the file and any other user files that it imports. If `sha256` is given, the
    file must have that hash. `flag` is the command-line option to mention in error messages.
    Random numbers that the file draws follow `seed`. An earlier import of the file is reused if
    no file has been edited and `is_reusable` accepts its module.
    """
    file = Path(path).resolve()
    sha256 = sha256 or hashlib.sha256(_read(path, flag)).hexdigest()
    name = f"hvdarts_file_{hashlib.sha256(bytes(file) + sha256.encode()).hexdigest()[:16]}"
    helpers = _HELPER_HASHES.setdefault(file, {})
    if name not in sys.modules or any(_hash(helper) != sha for helper, sha in helpers.items()):
        helpers.clear()
        sys.modules.pop(name, None)
    if name not in sys.modules or not is_reusable(sys.modules[name]):
        source = _read(path, flag)
        if hashlib.sha256(source).hexdigest() != sha256:
            raise ModelError(
                f"{flag} {path} differs from the file that rank 0 read. Put the same file on "
                "every machine, and do not edit it while a job starts."
            )
        loader = _BytesLoader(file, source)
        spec: Any = importlib.util.spec_from_loader(name, loader)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        _USER_MODULES.add(name)
        try:
            with _importing_from(file.parent, helpers), seeded(seed):
                loader.exec_module(module)
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise ModelError(
                f"{flag} {path} cannot be imported: {describe_error(error, file)}. Correct the "
                "file, or install what it needs."
            ) from None
    helper_hashes = {os.path.relpath(helper, file.parent): sha for helper, sha in helpers.items()}
    return sys.modules[name], {Path(path).name: sha256} | helper_hashes
