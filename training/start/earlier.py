"""The run folder of a request, and what earlier jobs have left for it."""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path

from config.request import Request
from models.arch import resolve_arch
from models.loading import read_checkpoint
from runfolder.folder import RunFolder
from runfolder.ownership import require_free
from runfolder.rotation import LATEST, Recovered, recover
from utils.errors import UsageError


def _own_run_folder(source: Path) -> Path | None:
    folder = source.parent if source.name == LATEST else source
    return folder if (folder / "config.toml").exists() and (folder / ".lock").exists() else None


def choose_folder(request: Request) -> Path:
    stated = request.stated
    if stated.save:
        return Path(stated.save)
    if source := request.resume_from:
        path = Path(source).resolve()
        # Any other file is continued in a folder of its own, which the same command finds again.
        mark = hashlib.sha256(os.fsencode(path)).hexdigest()[:6]
        name = path.name if path.is_dir() else path.parent.name
        return _own_run_folder(Path(source)) or Path("runs", f"{name}-continued-{mark}")
    if stated.init_from and "arch" not in request.given:
        cell = read_checkpoint(stated.init_from, None, request.operations).spec.name
    else:
        cell = resolve_arch(stated.arch, request.operations).name
    return Path(
        "runs", f"{re.sub(r'[^0-9A-Za-z_-]', '_', cell)}-{request.recipe}-seed{stated.seed}"
    )


def earlier_work(request: Request, folder: RunFolder) -> Recovered:
    """The run folder's own checkpoint comes first, so that one command serves every restart."""
    folder.lock_if_used()
    stated, source = request.stated, request.resume_from
    found = recover(folder.path, stated.checkpoint_format, stated.save)
    if found.path and not found.checkpoint:
        raise UsageError(
            f"{found.path} was written by another program and would be overwritten. To continue "
            f"it, pass --resume-dir {folder.path} and another --save."
        )
    if found.path is None:
        require_free(folder.path)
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
    return found
