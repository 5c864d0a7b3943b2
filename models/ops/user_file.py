"""The file behind `--operations`. A user's code is imported only here, and only when named."""

import hashlib
import importlib.abc
import importlib.util
import os
import pkgutil
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.ops.operations import OPERATIONS, Operation
from hvdarts.models.ops.user_operation import failure, own_operation

EXAMPLE = 'OPS = {"my_op": lambda C, stride, affine: MyOp(C, stride, affine)}'
_IMPORTED: dict[Path, dict[Path, str]] = {}  # By each file: its own modules, and their hashes.


def changed_files(then: dict[str, str], now: dict[str, str]) -> list[str]:
    """A file that was moved or renamed is the same."""
    return [f"{name} (was #{sha[:8]})" for name, sha in then.items() if sha not in now.values()]


@dataclass(frozen=True)
class OperationsFile:
    """Plain values, so that it can be sent to other ranks, which then import the file too."""

    name: str
    sha256: str
    names: tuple[str, ...]  # Those of its operations that are in use.
    modules: tuple[tuple[str, str], ...] = ()  # The user's files that it imports, and their hashes.
    # Only ever what the user typed. It is not stored, so no stored file can cause an import.
    path: str | None = field(default=None, compare=False)

    def to_dict(self) -> dict[str, Any]:
        own = {"names": list(self.names), "modules": dict(self.modules)}
        return {"name": self.name, "sha256": self.sha256} | own

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        modules = tuple(values.get("modules", {}).items())
        return cls(values["name"], values["sha256"], tuple(values["names"]), modules)

    @property
    def code(self) -> dict[str, str]:
        return {self.name: self.sha256} | dict(self.modules)

    def changes_since(self, then: "OperationsFile") -> list[str]:
        """Older checkpoints list no modules."""
        return changed_files(then.code, self.code)

    def used_by(self, cells: Cells | None) -> Self | None:
        names = tuple(name for name in self.names if cells and name in cells.operations)
        return replace(self, names=names) if names else None

    def lines(self) -> list[str]:
        """What the user should know of it, for a plan."""
        lines = [f"Operations: {', '.join(self.names)}, from {self.name} (#{self.sha256[:8]})"]
        if replaced := [name for name in self.names if name in OPERATIONS]:
            lines.append(
                f"  Its {', '.join(replaced)} replace(s) the built-in. Where they are the same, "
                "take them out of OPS: the built-in operations are faster."
            )
        return lines

    def missing(self, user: object) -> ModelError:
        return ModelError(
            f"{user} uses operations from {self.name} ({', '.join(self.names)}), and only a file "
            f"that you name is imported. Add --operations {self.name}, with its folder."
        )


class _Source(importlib.abc.SourceLoader):
    """Runs the very bytes that were hashed, and keeps no bytecode."""

    def __init__(self, path: Path, source: bytes) -> None:
        self.path, self.source = path, source

    def get_filename(self, name: str | None = None) -> str:
        return str(self.path)

    def get_data(self, path: str) -> bytes:
        return self.source


def _lies_in(folder: Path, module: ModuleType | None) -> bool:
    about = getattr(module, "__dict__", {})
    places = about.get("__path__") or [about.get("__file__")]
    return any(place and Path(place).resolve().parent == folder for place in places)


def _take_out(chosen: Callable[[str], bool]) -> dict[str, ModuleType]:
    """From `sys.modules`: the chosen top-level modules, with all that is below them."""
    tops = {name for name in list(sys.modules) if "." not in name and chosen(name)}
    return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in tops}


def _hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


def _users_files(modules: list[ModuleType]) -> dict[Path, str]:
    """Those that are neither installed packages nor ours."""
    ours = [Path(__file__).resolve().parents[1] / name for name in ("models", "nas", "utils")]
    others = [*ours, *map(Path, (sysconfig.get_path("stdlib"), site.getusersitepackages()))]
    others += map(Path, site.getsitepackages())
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    paths = sorted(Path(file).resolve() for file in files if isinstance(file, str))
    own = (
        p for p in paths if p.is_file() and not any(p.is_relative_to(o.resolve()) for o in others)
    )
    return {path: _hash(path) for path in own}


@contextmanager
def among_siblings(
    folder: Path, imported: dict[Path, str], kept: dict[str, ModuleType] | None = None
) -> Iterator[None]:
    """Import from `folder` as a script in it would, even a `utils.py`. None of that stays.

    `imported` gets the hashes of the user's files. `kept` holds the modules for another time.
    """
    kept = {} if kept is None else kept
    importlib.invalidate_caches()
    siblings = {found.name for found in pkgutil.iter_modules([str(folder)])}
    siblings -= {*sys.stdlib_module_names, "__main__"}
    hidden = _take_out(lambda name: name in siblings and not _lies_in(folder, sys.modules[name]))
    before, cached = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.modules.update(kept)
    sys.dont_write_bytecode = True  # Bytecode would hide an edit within the same second.
    try:
        yield
        imported |= _users_files([sys.modules[name] for name in set(sys.modules) - before])
    finally:
        sys.dont_write_bytecode = cached
        kept |= _take_out(lambda name: name not in before and _lies_in(folder, sys.modules[name]))
        sys.path.remove(str(folder))
        sys.modules.update(hidden)


def _read(path: str, flag: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ModelError(
            f"Cannot read {flag} {path}: {error.strerror}. Every rank needs the file there."
        ) from None


def import_file(path: str, flag: str, sha256: str = "") -> tuple[ModuleType, dict[str, str]]:
    """Also returns the hashes of the file, and of the user's files that it imports, by name.

    One content at one place is imported once, under a name of its own.
    """
    place, sha256 = Path(path).resolve(), sha256 or hashlib.sha256(_read(path, flag)).hexdigest()
    name = f"hvdarts_file_{hashlib.sha256(bytes(place) + sha256.encode()).hexdigest()[:16]}"
    imported = _IMPORTED.setdefault(place, {})
    if name not in sys.modules or any(_hash(file) != sha for file, sha in imported.items()):
        imported.clear()
        if hashlib.sha256(source := _read(path, flag)).hexdigest() != sha256:
            raise ModelError(
                f"{flag} {path} differs from the file that rank 0 read. Put the same file on "
                "every machine, and leave it alone while a job starts."
            )
        loader = _Source(place, source)
        spec: Any = importlib.util.spec_from_loader(name, loader)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with among_siblings(place.parent, imported):
                loader.exec_module(module)
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise ModelError(
                f"{flag} {path} cannot be imported: {failure(error, place)}. Correct the file, or "
                "install what it needs."
            ) from None
    others = {os.path.relpath(file, place.parent): sha for file, sha in imported.items()}
    return sys.modules[name], {Path(path).name: sha256} | others


def _ops(path: str, module: ModuleType) -> dict[str, Any]:
    ops = getattr(module, "OPS", None)
    if not (isinstance(ops, dict) and ops):
        raise ModelError(f"--operations {path} lists no operations. Add a line such as {EXAMPLE}")
    for key, build in ops.items():
        if not (type(key) is str and re.fullmatch(r"[\w.+-]{1,60}", key) and callable(build)):
            raise ModelError(
                f"--operations {path}: OPS[{key!r}] needs a name of letters, digits and _.+- and "
                f"a function, as in {EXAMPLE}"
            )
    return ops


def read_operations(path: str | Path | None) -> OperationsFile | None:
    """Import the file that the user has named, if any."""
    if not path:
        return None
    if not str(path).endswith(".py"):
        raise ModelError(f"--operations {path} must be a .py file that has {EXAMPLE}")
    module, code = import_file(str(path), "--operations")
    (name, sha256), *modules = code.items()
    return OperationsFile(name, sha256, tuple(_ops(str(path), module)), tuple(modules), str(path))


def all_operations(file: OperationsFile | None) -> dict[str, Operation]:
    """The built-in operations and the file's. Where both have a name, the file's is taken."""
    if file is None:
        return dict(OPERATIONS)
    if file.path is None:
        raise file.missing("The network")
    module, _ = import_file(file.path, "--operations", file.sha256)
    ops, path = _ops(file.path, module), Path(file.path)
    return OPERATIONS | {name: own_operation(name, ops[name], path) for name in file.names}
