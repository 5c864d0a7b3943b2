"""Lets rows that have the same search run it once. The other rows get a copy of its run folder.

A copy keeps each row's folder complete, so that any other row can be changed or deleted.
"""

import json
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hvdarts.config.options import DataOptions
from hvdarts.models.provenance import hash_strings
from hvdarts.nas.options import SearchOptions
from hvdarts.runfolder.ownership import LOCK_FILE
from hvdarts.tools.study.files import backup_path
from hvdarts.tools.study.jobs import StudyJob, StudyRun, has_begun
from hvdarts.tools.study.record import RECORD_FILE, RowRecord, read_record
from hvdarts.tools.study.rows import StudyRow
from hvdarts.utils.files import reporting_write_errors, sync_folder, write_atomically
from hvdarts.utils.option_rules import Compare
from hvdarts.utils.options import options_with

_LOCKS_FOLDER = ".search-locks"
_UNCOMPARED = options_with(SearchOptions, Compare.NEVER)


def _identity(record: RowRecord | None, row: StudyRow | None) -> str | None:
    """Return a hash that is equal for equal searches, or None if the search cannot be shared.

    `row` is None if the study's file no longer has the row of `record`.
    """
    # The record of an older release's study lacks the defaults that its runs keep.
    if record is None or record.old_defaults or "search" not in record.settings:
        return None
    inputs, settings = record.inputs["search"], row.settings["search"] if row else {}
    # A row may set an option that changes no result, such as num_workers, to compare search times.
    local = row.local_settings["search"].keys() if row else ()
    inputs = inputs | {name: settings[name] for name in _UNCOMPARED.intersection(local)}
    if "data" not in inputs:  # A search that reads no images still depends on their size.
        names = options_with(DataOptions, Compare.BY_CONTENT)
        inputs = inputs | {name: settings.get(name, "") for name in names}
    return hash_strings([json.dumps([record.settings["search"], inputs], sort_keys=True)])[:16]


class SharedSearches:
    """Knows which rows have the same search, including rows that the file no longer lists."""

    def __init__(self, folder: Path, rows: list[StudyRow], records: dict[str, RowRecord]) -> None:
        """`records` holds, by the row's name, what each row's settings.json must say."""
        self._folder = folder
        planned = {folder / row.folder: _identity(records.get(row.name), row) for row in rows}
        removed = sorted({file.parent for file in folder.glob(f"*/{RECORD_FILE}")} - planned.keys())
        self._identities = planned | {path: _identity(read_record(path), None) for path in removed}
        self._row_folders: dict[str | None, list[Path]] = {}
        for path, identity in self._identities.items():
            self._row_folders.setdefault(identity, []).append(path)

    def key(self, job: StudyJob) -> str:
        """Return a text that two jobs have in common only if they have the same search and seed."""
        assert job.search
        identity = self._identities[job.search.folder.parent] or job.row.folder
        return f"{identity}-{job.search.folder.name}"

    def lock_path(self, job: StudyJob) -> Path:
        """Return the file to lock while the job's search is run or copied."""
        return self._folder / _LOCKS_FOLDER / self.key(job)

    def begun_elsewhere(self, job: StudyJob) -> Iterator[StudyRun]:
        """Yield the begun searches of other rows that could take the place of the job's search."""
        search = job.search
        assert search
        identity = self._identities[search.folder.parent]
        if identity is None or has_begun(search.folder):
            return
        settings = {name: value for name, value in search.settings.items() if name != "name"}
        for row_folder in self._row_folders[identity]:
            folder = row_folder / search.folder.name
            # Another process may have run that row from a newer version of the study's file.
            if has_begun(folder) and _identity(read_record(row_folder), job.row) == identity:
                yield replace(search, settings=settings, folder=folder)


def copy_search(source: Path, target: Path) -> None:
    """Copy a finished search's run folder to `target`, all at once.

    A folder that a failed start has left at `target` is kept under a hidden name.
    """
    partial = target.with_name(f".{target.name}.partial")
    with reporting_write_errors(target):
        shutil.rmtree(partial, ignore_errors=True)  # A killed study may have left it.
        shutil.copytree(
            source,
            partial,
            symlinks=True,
            ignore=shutil.ignore_patterns(LOCK_FILE),
            copy_function=lambda old, new: write_atomically(Path(new), Path(old).read_bytes()),
        )
        if any(target.glob("*")):
            target.rename(backup_path(target.with_name(f".{target.name}")))
        partial.rename(target)
    sync_folder(target.parent)
