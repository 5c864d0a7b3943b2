"""Gives each job of a study a number that it keeps when rows and seeds are added or removed.

A task of a Slurm array knows its job only by number, and may start days after it was submitted.
"""

import json
from contextlib import suppress
from pathlib import Path

from hvdarts.tools.study.files import study_file, update_study_file
from hvdarts.tools.study.rows import StudyRow
from hvdarts.utils.errors import UsageError

NUMBERS_FILE, NUMBERS_VERSION = "job_numbers.json", 1
JobKey = tuple[str, int]  # The folder of the job's row, and the job's seed.


def rows_and_seeds(rows: list[StudyRow]) -> list[tuple[StudyRow, int]]:
    """Return each job's row and seed, with seed 0 first so that early results cover all rows."""
    rows = [row for row in rows if row.settings]  # A cell that is only looked up needs no job.
    seeds = range(max((row.options.seeds for row in rows), default=0))
    return [(row, seed) for seed in seeds for row in rows if seed < row.options.seeds]


def _read_numbers(folder: Path) -> list[JobKey] | None:
    """Return the jobs that the study in `folder` has numbered, or None if it has no such record."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads((folder / NUMBERS_FILE).read_bytes())
        jobs = [stored["jobs"][str(number)] for number in range(1, len(stored["jobs"]) + 1)]
        keys = [(job["row"], job["seed"]) for job in jobs]
        if stored["version"] == NUMBERS_VERSION and keys and len(set(keys)) == len(keys):
            return keys
    return None


def number_jobs(rows: list[StudyRow], folder: Path) -> list[JobKey]:
    """Return the jobs in the order of their numbers: all that are recorded, then the new ones."""
    planned = [(row.folder, seed) for row, seed in rows_and_seeds(rows)]
    return list(dict.fromkeys([*(_read_numbers(folder) or ()), *planned]))


def check_numbers_file(folder: Path, overwrite: bool) -> None:
    """Raise a UsageError if recording the job numbers would replace a file of the user's."""
    if _read_numbers(folder) is None:
        study_file(folder / NUMBERS_FILE, overwrite).check()


def record_numbers(folder: Path, keys: list[JobKey], overwrite: bool) -> None:
    """Record `keys`, the result of `number_jobs`. Hold the study's lock."""
    stored = _read_numbers(folder) or []
    shared = min(len(stored), len(keys))
    if stored[:shared] != keys[:shared]:
        raise UsageError(
            "Another command has just numbered the jobs of a different version of the study file. "
            "Run this command again."
        )
    if len(keys) > len(stored):
        jobs = {number: {"row": row, "seed": seed} for number, (row, seed) in enumerate(keys, 1)}
        text = json.dumps({"version": NUMBERS_VERSION, "jobs": jobs}, indent=2) + "\n"
        update_study_file(folder / NUMBERS_FILE, text, bool(stored), overwrite)
