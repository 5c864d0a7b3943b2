"""Keeps `hvdarts study` from replacing or adding to a file that no study wrote."""

import os
from contextlib import suppress
from itertools import count
from pathlib import Path

from hvdarts.runfolder.output_file import OutputFile
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import reporting_write_errors, write_atomically

STUDY_LOCK_FILE, STUDY_LOG_FILE, OUTPUT_FILE = ".study.lock", "study.log", "output.txt"


def backup_path(path: Path) -> Path:
    """Return an unused name for an earlier version of `path`, such as table.old-1.csv."""
    names = (path.with_stem(f"{path.stem}.old-{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def study_file(path: Path, overwrite: bool) -> OutputFile:
    """Return the OutputFile for one of the JSON files in which a study records its plan."""
    return OutputFile(path, "study record", "--save", overwrite)


def update_study_file(path: Path, text: str, is_readable: bool, overwrite: bool) -> None:
    """Write one of the JSON files in which a study records its plan. Hold the study's lock.

    `is_readable` says that the existing file is a valid record. If such a file has no matching
    digest, because it was edited or an older release wrote it, a copy of it is kept.
    """
    if is_readable and not study_file(path, overwrite).is_unchanged():
        with reporting_write_errors(path):
            write_atomically(backup_path(path), path.read_bytes())
    study_file(path, overwrite or is_readable).write(text)


def require_study_log(path: Path, *traces: Path) -> None:
    """Raise a UsageError if the log at `path` holds text, but none of `traces` exists.

    A log is only appended to, and can be cut off at any moment, so it has no digest. `traces` are
    files that show that a study has worked in the log's folder.
    """
    with suppress(OSError):
        if path.stat().st_size and not any(map(os.path.exists, traces)):
            raise UsageError(
                f"{path} exists, and no study has written it. Choose another --save, or pass "
                "--overwrite to use it as a log."
            )
