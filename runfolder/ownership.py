"""Tells which files are a run's or a pack's, so that neither they nor a user's are overwritten."""

import os
from pathlib import Path

from hvdarts.runfolder.final_score import FINAL_SCORE_FILE
from hvdarts.runfolder.log import has_epoch_lines
from hvdarts.runfolder.records import TEXT_FILES
from hvdarts.runfolder.rotation import LATEST
from hvdarts.runfolder.status import read_status
from hvdarts.runfolder.step_metrics import STEPS_FILE
from hvdarts.utils.errors import UsageError, join_first

LOCK_FILE = ".lock"  # A job locks it while it writes a run folder or a pack.
# The files that a run overwrites, apart from log.txt and its checkpoints.
RUN_FILES = (
    *("config.toml", "status.json", "metrics.jsonl", "evaluations.jsonl", "exchange.jsonl"),
    *("damaged.tsv", "failure.txt", "trace.json", "genotype.json", FINAL_SCORE_FILE, STEPS_FILE),
    *TEXT_FILES,
)
_STATUS_KEYS = {"version", "state", "reason", "epoch", "step", "folder", "host", "pid", "time"}
_PACK_FILES = ("pack.json", "*.index.safetensors", "*.tar")


def _has_run_status(folder: Path) -> bool:
    """Return whether `folder` holds a run's status.json, which a run writes before other files."""
    return read_status(folder).keys() >= _STATUS_KEYS


def require_no_user_files(folder: Path, has_checkpoint: bool) -> None:
    """Raise a UsageError if a run in `folder` would overwrite files that no run wrote.

    An example is a config.toml in a folder that no run has used. `has_checkpoint` means that the
    run resumes from a checkpoint of this folder, which the user may have copied there.
    """
    if _has_run_status(folder) or (has_checkpoint and (folder / LOCK_FILE).exists()):
        return
    taken = [name for name in RUN_FILES if os.path.lexists(folder / name)]
    # A run appends to log.txt, and removes only the lines of epochs that it will train again.
    if not has_checkpoint and has_epoch_lines(folder / "log.txt"):
        taken.append("log.txt")
    if taken:
        raise UsageError(
            f"{folder} is not a run folder, and a run there would overwrite your "
            f"{join_first(taken)}. Move those files away, or choose another --save."
        )


def belongs_to_run_or_pack(path: Path) -> bool:
    """Return whether `path` is reserved for a file of the run or the pack in its folder."""
    folder = path.parent
    if any(map(path.match, (*RUN_FILES, "log.txt", "*.pth.tar"))):
        return _has_run_status(folder) or (folder / LATEST).exists()
    has_pack = (folder / "pack.json").exists() and any(folder.glob("train-*.tar"))
    return has_pack and any(map(path.match, _PACK_FILES))
