"""Whose a file is. A run replaces only its own, and a command only an earlier output."""

import os
from collections.abc import Iterable
from pathlib import Path

from hvdarts.runfolder.final_score import FINAL_SCORE
from hvdarts.runfolder.outputs import Kind, is_earlier_output
from hvdarts.runfolder.points import POINTS
from hvdarts.runfolder.records import TEXT_FILES
from hvdarts.utils.errors import UsageError, some
from hvdarts.utils.files import require_writable

LOCK = ".lock"  # Run folders and packs have one.
# What a run rewrites. It only adds to log.txt, and checkpoints are known by their content.
RUN_FILES = (
    *("config.toml", "status.json", "metrics.jsonl", "evaluations.jsonl", "exchange.jsonl"),
    *("damaged.tsv", "failure.txt", "trace.json", "genotype.json", FINAL_SCORE, POINTS),
    *TEXT_FILES,
)
_PACK_FILES = ("pack.json", *(f"{split}.index.safetensors" for split in ("train", "val", "test")))


def require_free(folder: Path) -> None:
    """For a folder that holds no checkpoint."""
    taken = [name for name in RUN_FILES if os.path.lexists(folder / name)]
    if taken and not (folder / LOCK).exists():
        raise UsageError(
            f"{folder} is not a run folder, and a run there would overwrite your {some(taken)}. "
            "Choose another --save, such as a folder inside it."
        )


def require_output(
    path: Path, flag: str, inputs: Iterable[str | None] = (), *, kind: Kind | None = None
) -> None:
    """For a file that the user has named as a command's output."""
    require_writable(path, flag)
    if not path.exists():
        return
    if any(name and os.path.exists(name) and path.samefile(name) for name in inputs):
        raise UsageError(f"{flag} {path} is an input of this command. Choose another name.")
    if path.name in (*RUN_FILES, *_PACK_FILES) and (path.parent / LOCK).exists():
        raise UsageError(f"{flag} {path} belongs to a run or a pack. Choose another name.")
    if not path.is_file() or (path.stat().st_size and not is_earlier_output(path, kind)):
        what = f"{kind} file" if kind else "output"
        raise UsageError(
            f"{flag} {path} exists, and is not an earlier {what} as hvdarts wrote it. Choose "
            "another name, or remove that file."
        )
