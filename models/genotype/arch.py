"""Turns the value of `--arch` (a name, pasted text, file or run folder) into an architecture."""

import difflib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from hvdarts.models.baselines import torchvision_model_names
from hvdarts.models.errors import ModelError, WarningText
from hvdarts.models.genotype.catalog import (
    canonical_name,
    cell_name,
    cell_names,
    find_cell_name,
    named_cells,
)
from hvdarts.models.genotype.parsing.benchmarks import NUMBERS_PATTERN
from hvdarts.models.genotype.parsing.forms import AUTODL_OPERATIONS
from hvdarts.models.genotype.parsing.texts import find_cells
from hvdarts.models.genotype.run_cell import (
    cell_origin_notes,
    provenance_of_file,
    read_genotype_text,
    read_run_cell,
)
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.ops.operations import OPERATIONS
from hvdarts.models.ops.user_file import OperationsFile, read_operations
from hvdarts.models.provenance import Provenance
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.timm_models import TIMM_PREFIX, is_timm_model, timm_config


@dataclass(frozen=True)
class ResolvedArch:
    """The result of resolving `--arch`: a genotype, or the name of a torchvision or timm model."""

    name: str
    cells: Cells | None  # None for a classifier of torchvision or timm.
    notes: tuple[str, ...] = ()  # Choices made while reading, for the user to see.
    operations: OperationsFile | None = None  # Set if the cells use user-defined operations.
    provenance: Provenance = Provenance()  # Filled in if the cell comes from a search or a run.

    @property
    def kind(self) -> str:
        if self.cells:
            return "darts"
        return "timm" if self.name.startswith(TIMM_PREFIX) else "torchvision"

    def matches(self, spec: NetworkSpec) -> bool:
        """Return whether the network `spec` has this architecture.

        Genotypes are compared by their cells, and torchvision or timm models by name.
        """
        return (self.cells or self.name) == (spec.cells or spec.name)

    def text(self) -> str:
        """Return a string that selects this architecture when it is passed as `--arch`.

        That is the name of a known genotype or model, and otherwise the whole genotype as text.
        """
        return self.name if self.cells is None or self.name in cell_names() else self.cells.text()


def resolve_arch(text: str, operations: str | Path | None = None) -> ResolvedArch:
    """Return the genotype, or the torchvision or timm model, that an `--arch` value refers to.

    `operations` is the path of a Python file with user-defined operations, which the genotype may
    then use. Raise a ModelError if `text` cannot be resolved.
    """
    file = read_operations(operations)
    user_operations = file.names if file else ()
    arch = _read_arch(text, user_operations)
    if arch.cells:
        try:
            arch.cells.require_operations(dict.fromkeys([*OPERATIONS, *user_operations]))
        except ModelError as error:
            pasted = re.search(r"[({\[|]", text)
            raise ModelError(f"--arch{'' if pasted else f' {text}'}: {error}") from None
    provenance, used = arch.provenance, file.used_by(arch.cells) if file else None
    if used and provenance.code and not set(provenance.code.values()) <= set(used.code.values()):
        provenance = replace(
            provenance, doubts=(*provenance.doubts, "it was searched with other code")
        )
    name = provenance.cell_origin.get("operations")
    if name and not file:
        warning = f"it came with the operations of {name}. Add --operations {name}"
        provenance = replace(provenance, doubts=(*provenance.doubts, warning))
    arch = replace(arch, notes=(*arch.notes, *cell_origin_notes(provenance)), provenance=provenance)
    if file is None or used:
        return replace(arch, operations=used)
    unused = WarningText(f"{arch.name} has none of the operations in --operations {operations}.")
    return replace(arch, notes=(*arch.notes, unused))


def _read_arch(text: str, user_operations: tuple[str, ...]) -> ResolvedArch:
    """Read the architecture that an `--arch` value refers to.

    `text` may be a cell's name, a model's name, a genotype, a file or a run folder.
    """
    names = {name.lower(): name for name in cell_names()}
    known = text if text in cell_names() else names.get(text.strip().lower())
    if known:
        return ResolvedArch(canonical_name(known), named_cells(known))
    file, _, pick = text.rpartition(":")
    if os.path.isfile(text):
        return _parse_arch(text, Path(text), None, user_operations)
    if os.path.isfile(file):
        return _parse_arch(text, Path(file), pick, user_operations)
    timm_name = None if os.path.isdir(text) else _timm_name(text)
    if timm_name:
        timm_config(timm_name)
        return ResolvedArch(timm_name, None)
    is_pasted = re.search(r"[({\[|]", text) or NUMBERS_PATTERN.fullmatch(text)
    if is_pasted and not os.path.isdir(text):
        return _parse_arch(text, None, None, user_operations)
    names |= {name: name for name in torchvision_model_names()}
    if text.lower() in names:
        return ResolvedArch(text.lower(), None)
    if os.path.isdir(text):
        return _from_folder(text, user_operations)
    if is_timm_model(text.lower()):
        raise ModelError(f"--arch {text} is a model of timm. Write {TIMM_PREFIX}{text.lower()}.")
    close = [names[name] for name in difflib.get_close_matches(text[:80].lower(), names)]
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise ModelError(
        f"--arch {text[:200]} is neither a known cell nor a file.{hint} Give a name from "
        "genotypes.py, a torchvision classifier, timm/NAME, Genotype(...) text, a NAS-Bench-201 "
        "string in quotes, a file that holds one, or a search's folder."
    )


def _timm_name(text: str) -> str | None:
    """Return "timm/NAME" if `text` names a timm model, or None if it names something else.

    Besides timm/NAME, timm's own forms hf-hub:timm/NAME and NAME.TAG are taken. For its other
    sources, raise a ModelError that gives the flags to use.
    """
    name = re.sub(f"^hf[-_]hub:(?={TIMM_PREFIX})", "", text.lower())
    if name.startswith(TIMM_PREFIX):
        return name
    if re.match("(hf[-_]hub|local-dir):", name):
        source, _, place = text.partition(":")
        first = "" if name.startswith("local-dir") else "Download that repository into a FOLDER. "
        raise ModelError(
            f"--arch takes only the models in timm's registry, and not {source}: sources. {first}"
            f"Pass --arch {TIMM_PREFIX}NAME --init-from {'FOLDER' if first else place[:200]}"
            "/model.safetensors, without --pretrained. NAME is the architecture in the folder's "
            "config.json, followed by a dot and its tag."
        )
    return TIMM_PREFIX + name if "." in name and is_timm_model(name) else None


def _from_folder(text: str, user_operations: tuple[str, ...]) -> ResolvedArch:
    """Read the genotype from a search or training run. `text` is the path of the run folder."""
    try:
        cells, provenance = read_run_cell(Path(text))
    except ModelError as error:
        raise ModelError(f"--arch {text}: {error}") from None
    file = provenance.cell_origin.get("operations")
    if file and not user_operations and not cells.operations <= set(OPERATIONS):
        raise ModelError(
            f"--arch {text}: that run took its operations from {file}. Add --operations {file}, "
            "with its folder."
        )
    return ResolvedArch(cell_name(cells), cells, provenance=provenance)


def _parse_arch(
    text: str, path: Path | None, pick: str | None, user_operations: tuple[str, ...]
) -> ResolvedArch:
    """Parse a genotype from the file at `path`, or from `text` if `path` is None.

    If there are several genotypes, `pick` selects by variable name (in Python source) or by
    position (in a log).
    """
    notes: list[str] = []
    try:
        content = text if path is None else read_genotype_text(path)
        cells, name = find_cells(content, pick, path is not None and path.suffix == ".py", notes)
    except ModelError as error:
        raise ModelError(f"--arch{f' {text}' if path else ''}: {error}") from None
    cells = cells.renamed(
        {alias: op for alias, op in AUTODL_OPERATIONS.items() if alias not in user_operations}
    )
    if name is None or name in cell_names():  # Only the published wiring may use a published name.
        name = f"cell-{cells.short_hash()}"
    provenance = provenance_of_file(path, cells) if path else Provenance()
    return ResolvedArch(
        find_cell_name(cells) or name, cells, tuple(dict.fromkeys(notes)), provenance=provenance
    )
