"""Checks that keep a run or a command from overwriting files that hvdarts did not write."""

import os
from collections.abc import Iterable
from pathlib import Path

from hvdarts.runfolder.final_score import FINAL_SCORE_FILE
from hvdarts.runfolder.outputs import OutputKind, is_earlier_output
from hvdarts.runfolder.records import TEXT_FILES
from hvdarts.runfolder.step_metrics import STEPS_FILE
from hvdarts.utils.errors import UsageError, join_first
from hvdarts.utils.files import require_writable

LOCK_FILE = ".lock"  # Run folders and packs have one.
# The files that a run overwrites. log.txt is only appended to, and checkpoints are recognised by
# their content.
RUN_FILES = (
    *("config.toml", "status.json", "metrics.jsonl", "evaluations.jsonl", "exchange.jsonl"),
    *("damaged.tsv", "failure.txt", "trace.json", "genotype.json", FINAL_SCORE_FILE, STEPS_FILE),
    *TEXT_FILES,
)
_PACK_FILES = ("pack.json", *(f"{split}.index.safetensors" for split in ("train", "val", "test")))


def require_no_user_files(folder: Path) -> None:
    """Raise a UsageError if a new run in `folder` would overwrite the user's own files.

    An example is a config.toml in a folder that no run has used. Call this only for a folder
    without checkpoints.
    """
    taken = [name for name in RUN_FILES if os.path.lexists(folder / name)]
    if taken and not (folder / LOCK_FILE).exists():  # Every run leaves a lock file.
        raise UsageError(
            f"{folder} is not a run folder, and a run there would overwrite your "
            f"{join_first(taken)}. Choose another --save, such as a folder inside it."
        )


def belongs_to_run_or_pack(path: Path) -> bool:
    """Return whether `path` is reserved for a file of the run or the pack in its folder."""
    return path.name in (*RUN_FILES, *_PACK_FILES) and (path.parent / LOCK_FILE).exists()


def check_output_path(
    path: Path, flag: str, inputs: Iterable[str | None] = (), *, kind: OutputKind | None = None
) -> None:
    """Raise a UsageError if the output file `path` is unwritable or must not be overwritten.

    A command may overwrite only an empty file or an earlier hvdarts output. `kind` limits this to
    one type of output, such as predictions. The command's own input files, `inputs`, are never
    overwritten.
    """
    require_writable(path, flag)
    if not path.exists():
        return
    if any(name and os.path.exists(name) and path.samefile(name) for name in inputs):
        raise UsageError(f"{flag} {path} is an input of this command. Choose another name.")
    if path.name in (*RUN_FILES, *_PACK_FILES) and (path.parent / LOCK_FILE).exists():
        raise UsageError(f"{flag} {path} belongs to a run or a pack. Choose another name.")
    if not path.is_file() or (path.stat().st_size and not is_earlier_output(path, kind)):
        what = f"{kind} file" if kind else "output"
        raise UsageError(
            f"{flag} {path} exists, and is not an earlier {what} as hvdarts wrote it. Choose "
            "another name, or remove that file."
        )
