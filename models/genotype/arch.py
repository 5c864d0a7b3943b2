"""What `--arch` means: a name, pasted text, a file, or a run's folder."""

import difflib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from hvdarts.models.baselines import baseline_names
from hvdarts.models.errors import Caution, ModelError
from hvdarts.models.genotype.catalog import cell_names, first_name, name_of, named_cells
from hvdarts.models.genotype.parsing.forms import AUTODL_OPERATIONS
from hvdarts.models.genotype.parsing.texts import find_cells, read_text
from hvdarts.models.genotype.run_cell import notes_about, origin_of_file, read_folder
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.ops.user_file import OperationsFile, read_operations
from hvdarts.models.provenance import Provenance
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.timm_models import PREFIX, about


@dataclass(frozen=True)
class Arch:
    name: str
    cells: Cells | None  # None for a classifier of torchvision or timm.
    notes: tuple[str, ...] = ()  # Choices made while reading, for the user to see.
    operations: OperationsFile | None = None  # The user's own, where the cells have any.
    provenance: Provenance = Provenance()  # Of a cell from a search or a run.

    @property
    def kind(self) -> str:
        return "darts" if self.cells else "timm" if self.name.startswith(PREFIX) else "torchvision"

    def builds(self, spec: NetworkSpec) -> bool:
        return (self.cells or self.name) == (spec.cells or spec.name)

    def text(self) -> str:
        """An `--arch` value that needs no other file."""
        return self.name if self.cells is None or self.name in cell_names() else self.cells.text()


def resolve_arch(text: str, operations: str | Path | None = None) -> Arch:
    """`operations` is the file that the user has named with --operations."""
    file = read_operations(operations)
    own = file.names if file else ()
    arch = _find(text, own)
    if arch.cells:
        try:
            arch.cells.require_operations(dict.fromkeys([*OPERATIONS, *own]))
        except ModelError as error:
            pasted = re.search(r"[({\[|]", text)
            raise ModelError(f"--arch{'' if pasted else f' {text}'}: {error}") from None
    known, used = arch.provenance, file.used_by(arch.cells) if file else None
    if used and known.code and not set(known.code.values()) <= set(used.code.values()):
        known = replace(known, doubts=(*known.doubts, "it was searched with other code"))
    if (name := known.cell_origin.get("operations")) and not file:
        lacking = f"it came with the operations of {name}. Add --operations {name}"
        known = replace(known, doubts=(*known.doubts, lacking))
    arch = replace(arch, notes=(*arch.notes, *notes_about(known)), provenance=known)
    if file is None or used:
        return replace(arch, operations=used)
    unused = Caution(f"{arch.name} has none of the operations in --operations {operations}.")
    return replace(arch, notes=(*arch.notes, unused))


def _find(text: str, own: tuple[str, ...]) -> Arch:
    names = {name.lower(): name for name in cell_names()}
    if found := text if text in cell_names() else names.get(text.strip().lower()):
        return Arch(first_name(found), named_cells(found))
    file, _, pick = text.rpartition(":")
    if os.path.isfile(text):
        return _parsed(text, Path(text), None, own)
    if os.path.isfile(file):
        return _parsed(text, Path(file), pick, own)
    if text.lower().startswith(PREFIX) and not os.path.isdir(text):
        about(text.lower())
        return Arch(text.lower(), None)
    if re.search(r"[({\[|]", text) and not os.path.isdir(text):
        return _parsed(text, None, None, own)
    names |= {name: name for name in baseline_names()}
    if text.lower() in names:
        return Arch(text.lower(), None)
    if os.path.isdir(text):
        return _from_folder(text, own)
    close = [names[name] for name in difflib.get_close_matches(text[:80].lower(), names)]
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise ModelError(
        f"--arch {text[:200]} is neither a known cell nor a file.{hint} Give a name from "
        "genotypes.py, a torchvision classifier, timm/NAME, Genotype(...) text, a NAS-Bench-201 "
        "string in quotes, a file that holds one, or a search's folder."
    )


def _from_folder(text: str, own: tuple[str, ...]) -> Arch:
    try:
        cells, known = read_folder(Path(text))
    except ModelError as error:
        raise ModelError(f"--arch {text}: {error}") from None
    file = known.cell_origin.get("operations")
    if file and not own and not cells.operations <= set(OPERATIONS):
        raise ModelError(
            f"--arch {text}: that run took its operations from {file}. Add --operations {file}, "
            "with its folder."
        )
    return Arch(name_of(cells) or f"cell-{cells.digest()}", cells, provenance=known)


def _parsed(text: str, path: Path | None, pick: str | None, own: tuple[str, ...]) -> Arch:
    notes: list[str] = []
    try:
        content = text if path is None else read_text(path)
        cells, name = find_cells(content, pick, path is not None and path.suffix == ".py", notes)
    except ModelError as error:
        raise ModelError(f"--arch{f' {text}' if path else ''}: {error}") from None
    cells = cells.renamed(
        {theirs: op for theirs, op in AUTODL_OPERATIONS.items() if theirs not in own}
    )
    if name is None or name in cell_names():  # A published name stands for its wiring only.
        name = f"cell-{cells.digest()}"
    known = origin_of_file(path, cells) if path else Provenance()
    return Arch(name_of(cells) or name, cells, tuple(dict.fromkeys(notes)), provenance=known)
