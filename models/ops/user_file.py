"""Reads the user-defined operations in the file that --operations names."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.ops.importing import changed_files, import_file
from hvdarts.models.ops.operations import OPERATIONS, Operation
from hvdarts.models.ops.user_operation import wrap_user_operation

EXAMPLE = 'OPS = {"my_op": lambda C, stride, affine: MyOp(C, stride, affine)}'


@dataclass(frozen=True)
class OperationsFile:
    """Describes the user's --operations file: its name, its hash and the operations it defines.

    It holds no code, so it can be stored in a checkpoint or sent to other ranks.
    """

    name: str
    sha256: str
    names: tuple[str, ...]  # The file's operations that are in use.
    modules: tuple[tuple[str, str], ...] = ()  # The user's files that it imports, and their hashes.
    # The path that the user typed. It is never stored, so no stored file can cause an import.
    path: str | None = field(default=None, compare=False)

    def to_dict(self) -> dict[str, Any]:
        contents = {"names": list(self.names), "modules": dict(self.modules)}
        return {"name": self.name, "sha256": self.sha256} | contents

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        modules = tuple(values["modules"].items())
        return cls(values["name"], values["sha256"], tuple(values["names"]), modules)

    @property
    def code(self) -> dict[str, str]:
        """A dict {file name: SHA-256} for the --operations file and the user files it imports."""
        return {self.name: self.sha256} | dict(self.modules)

    def changes_since(self, stored: "OperationsFile") -> list[str]:
        """List the user's Python files whose hashes differ from those in `stored`.

        `stored` is an earlier description of the --operations file, such as a checkpoint holds.
        """
        return changed_files(stored.code, self.code)

    def used_by(self, cells: Cells | None) -> Self | None:
        """Return a copy that lists only the user-defined operations used by the genotype `cells`.

        Return None if the genotype uses none of them.
        """
        names = tuple(name for name in self.names if cells and name in cells.operations)
        return replace(self, names=names) if names else None

    def plan_lines(self) -> list[str]:
        """Return lines to print at the start of a run, listing the user-defined operations."""
        lines = [f"Operations: {', '.join(self.names)}, from {self.name} (#{self.sha256[:8]})"]
        replaced = [name for name in self.names if name in OPERATIONS]
        if replaced:
            lines.append(
                f"  Its {', '.join(replaced)} replace(s) the built-in. Where they are the same, "
                "take them out of OPS: the built-in operations are faster."
            )
        return lines

    def missing_error(self, user: object) -> ModelError:
        """Return a ModelError that asks for the missing --operations option.

        The message starts with `user`, for example the path of a checkpoint that needs the
        operations.
        """
        return ModelError(
            f"{user} uses operations from {self.name} ({', '.join(self.names)}), and only a file "
            f"that you name is imported. Add --operations {self.name}, with its folder."
        )


def _ops(path: str, module: ModuleType) -> dict[str, Any]:
    """Return the `OPS` dict of a user's imported --operations file.

    `OPS` maps each operation's name to a function that builds it. Raise a ModelError if it is
    missing or malformed.
    """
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
    """Import the user's --operations file, and return its name, hashes and operation names.

    Return None if no path is given.
    """
    if not path:
        return None
    if not str(path).endswith(".py"):
        raise ModelError(f"--operations {path} must be a .py file that has {EXAMPLE}")
    module, code = import_file(str(path), "--operations")
    (name, sha256), *modules = code.items()
    return OperationsFile(name, sha256, tuple(_ops(str(path), module)), tuple(modules), str(path))


def all_operations(file: OperationsFile | None) -> dict[str, Operation]:
    """Return a dict from name to operation, with the built-in ones and those defined in `file`.

    A user-defined operation replaces a built-in operation of the same name.
    """
    if file is None:
        return dict(OPERATIONS)
    if file.path is None:
        raise file.missing_error("The network")
    module, _ = import_file(file.path, "--operations", file.sha256)
    ops, path = _ops(file.path, module), Path(file.path)
    return OPERATIONS | {name: wrap_user_operation(name, ops[name], path) for name in file.names}
