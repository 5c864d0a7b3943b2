"""Choosing a command's run folder, and finding the checkpoint from which it should resume."""

import hashlib
import os
import shlex
from dataclasses import replace
from pathlib import Path

from hvdarts.config.options import SMALL_RECIPE
from hvdarts.config.request import RunRequest
from hvdarts.models.genotype.run_cell import GENOTYPE_FILE
from hvdarts.runfolder.folder import RunFolder
from hvdarts.runfolder.ownership import require_no_user_files
from hvdarts.runfolder.rotation import LATEST, RecoveredCheckpoint, find_latest_checkpoint
from hvdarts.training.start.task_setup import TaskSetup
from hvdarts.utils.errors import UsageError


def _hvdarts_run_folder(source: Path) -> Path | None:
    """Return the run folder if `source` is an hvdarts run folder or the latest checkpoint in one.

    Otherwise return None.
    """
    folder = source.parent if source.name == LATEST else source
    return folder if (folder / "config.toml").exists() and (folder / ".lock").exists() else None


def choose_run_folder(request: RunRequest, setup: TaskSetup) -> Path:
    """Return the path of the folder that this run will write to.

    It is --save if given, or else the hvdarts run folder that is being resumed, or else a generated
    name under runs/.
    """
    stated = request.merged
    if stated.save:
        return Path(stated.save)
    source = request.resume_from
    if source:
        path = Path(source).resolve()
        # An hvdarts run resumes in place. Any other checkpoint continues in a new folder, which is
        # named by a hash of the path so that the same command finds it again.
        path_hash = hashlib.sha256(os.fsencode(path)).hexdigest()[:6]
        name = path.name if path.is_dir() else path.parent.name
        return _hvdarts_run_folder(Path(source)) or Path("runs", f"{name}-continued-{path_hash}")
    return Path("runs", f"{setup.folder_prefix(request)}-{request.recipe}-seed{stated.seed}")


def recipe_of_begun_run(request: RunRequest, setup: TaskSetup) -> str | None:
    """Return the recipe of a run that this command continues, whatever the size of its data.

    The command has no --recipe and no --save, so its folder is named after that recipe.
    """
    large = choose_run_folder(request, setup)
    small = choose_run_folder(replace(request, recipe=SMALL_RECIPE), setup)
    saved = find_latest_checkpoint(large, request.merged.checkpoint_format, None).checkpoint
    if saved and saved.experiment.options.recipe_version is None:
        chose_version = "recipe_version" in saved.experiment.first_start.inherited
        if not chose_version:
            return request.recipe  # It began when this was the default for any data.
    if request.resume_from is not None:
        return SMALL_RECIPE if small.exists() else request.recipe
    return None


def find_resume_checkpoint(
    request: RunRequest, folder: RunFolder, may_hold_cell: bool = False
) -> RecoveredCheckpoint:
    """Look for a checkpoint to resume from: first in the run folder, then at the --resume path.

    The run folder comes first so that a repeated command continues from its own latest checkpoint.
    The result's `path` is None for a new run. Raises a UsageError if the run would overwrite files
    that are not its own, or if --resume was given and there is no checkpoint.
    """
    stated, source = request.merged, request.resume_from
    if stated.dry_run is None:
        folder.lock_if_used()
    else:
        folder.require_idle()
    recovered = find_latest_checkpoint(folder.path, stated.checkpoint_format, stated.save)
    if recovered.path and not recovered.checkpoint:
        raise UsageError(
            f"{recovered.path} was written by another program and would be overwritten. To "
            f"continue it, pass --resume-dir {folder.path} and another --save."
        )
    require_no_user_files(folder.path, has_checkpoint=recovered.path is not None)
    if recovered.path is None and (folder.path / GENOTYPE_FILE).exists() and not may_hold_cell:
        raise UsageError(
            f"{folder.path} holds a cell. To train it, give that folder to --arch of "
            "train.py; in any case, choose another --save."
        )
    if recovered.path is None and source:
        path = Path(source)
        if path.is_dir():
            # Horovod's ImageNet example names its checkpoints like this.
            recovered = find_latest_checkpoint(path, "{exp}/checkpoint-{epoch}.pth.tar")
            recovered = replace(recovered, damaged=[], in_place=False)
        else:
            recovered = RecoveredCheckpoint.read(path)
        if recovered.path and recovered.path.parent.resolve() == folder.path.resolve():
            raise UsageError(f"--save {folder.path} is the old run's own folder. Choose a new one.")
    if recovered.path is None and source is not None:
        raise UsageError(
            f"There is no checkpoint to resume in {source or folder.path}. Name the run with "
            "--resume-dir, or leave out --resume to start one."
        )
    if recovered.path and recovered.checkpoint:
        command = recovered.checkpoint.experiment.options.command
        run_folder = recovered.path.parent
        if command != stated.command:
            message = (
                f"{run_folder} holds a run of another command than {stated.command}.py. Choose "
                "another --save."
            )
            if (run_folder / GENOTYPE_FILE).exists():
                message += f" To train its cell, pass --arch {shlex.quote(str(run_folder))}."
            raise UsageError(message)
    return recovered
