"""The run folder of a request, and what earlier jobs have left for it."""

import hashlib
import os
import shlex
from dataclasses import replace
from pathlib import Path

from hvdarts.config.request import Request
from hvdarts.models.genotype.run_cell import GENOTYPE_FILE
from hvdarts.runfolder.folder import RunFolder
from hvdarts.runfolder.ownership import require_free
from hvdarts.runfolder.rotation import LATEST, Recovered, recover
from hvdarts.training.start.opening import Opening
from hvdarts.utils.errors import UsageError


def _own_run_folder(source: Path) -> Path | None:
    folder = source.parent if source.name == LATEST else source
    return folder if (folder / "config.toml").exists() and (folder / ".lock").exists() else None


def choose_folder(request: Request, opening: Opening) -> Path:
    stated = request.stated
    if stated.save:
        return Path(stated.save)
    if source := request.resume_from:
        path = Path(source).resolve()
        # Any other file is continued in a folder of its own, which the same command finds again.
        mark = hashlib.sha256(os.fsencode(path)).hexdigest()[:6]
        name = path.name if path.is_dir() else path.parent.name
        return _own_run_folder(Path(source)) or Path("runs", f"{name}-continued-{mark}")
    return Path("runs", f"{opening.name(request)}-{request.recipe}-seed{stated.seed}")


def earlier_work(request: Request, folder: RunFolder, may_hold_cell: bool = False) -> Recovered:
    """The run folder's own checkpoint comes first, so that one command serves every restart."""
    stated, source = request.stated, request.resume_from
    if stated.dry_run is None:
        folder.lock_if_used()
    else:
        folder.require_idle()
    found = recover(folder.path, stated.checkpoint_format, stated.save)
    if found.path and not found.checkpoint:
        raise UsageError(
            f"{found.path} was written by another program and would be overwritten. To continue "
            f"it, pass --resume-dir {folder.path} and another --save."
        )
    if found.path is None:
        require_free(folder.path)
        if (folder.path / GENOTYPE_FILE).exists() and not may_hold_cell:
            raise UsageError(
                f"{folder.path} holds a cell. To train it, give that folder to --arch of "
                "train.py; in any case, choose another --save."
            )
    if found.path is None and source:
        path = Path(source)
        if path.is_dir():
            # Horovod's example names its files like this.
            found = recover(path, "{exp}/checkpoint-{epoch}.pth.tar")
            found = replace(found, damaged=[], in_place=False)
        else:
            found = Recovered.of(path)
        if found.path and found.path.parent.resolve() == folder.path.resolve():
            raise UsageError(f"--save {folder.path} is the old run's own folder. Choose a new one.")
    if found.path is None and source is not None:
        raise UsageError(
            f"There is no checkpoint to resume in {source or folder.path}. Name the run with "
            "--resume-dir, or leave out --resume to start one."
        )
    if found.path and found.checkpoint:
        command, place = found.checkpoint.experiment.options.command, str(found.path.parent)
        if command != stated.command:
            cell = f" To train its cell, pass --arch {shlex.quote(place)}."
            raise UsageError(
                f"{place} holds a run of another command than {stated.command}.py. Choose another "
                f"--save.{cell * Path(place, GENOTYPE_FILE).exists()}"
            )
    return found
