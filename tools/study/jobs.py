"""Expands the TOML file of `hvdarts study` into jobs, and gives each run its flags and folder.

A job is one architecture search with one seed, followed by the trainings of the cell that it finds.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdarts.config.request import Overrides
from hvdarts.models.genotype.run_cell import GENOTYPE_FILE
from hvdarts.runfolder.ownership import LOCK_FILE
from hvdarts.runfolder.status import read_status
from hvdarts.tools.comparison.results import NoScore, recorded_failure
from hvdarts.tools.study.keys import MAX_SEEDS
from hvdarts.tools.study.numbering import JobKey, rows_and_seeds
from hvdarts.tools.study.rows import StudyRow
from hvdarts.utils.files import is_locked, reporting_write_errors, write_atomically
from hvdarts.utils.options import flag_name

FAILURE_FILE = ".failure"  # In a run folder: why the study's last launch of the run failed.


def _as_arguments(name: str, value: Any) -> list[str]:
    """Return a setting as command-line arguments, such as `--epochs=6`.

    The `=` form keeps a value that starts with a dash from being read as another flag.
    """
    if isinstance(value, bool):
        return [flag_name(name if value else f"no_{name}")]
    if name == "set":  # A method's setting may contain a comma.
        return [f"--set={assignment}" for assignment in value]
    text = ",".join(map(str, value)) if isinstance(value, tuple) else value
    return [f"{flag_name(name)}={text}"]


def has_begun(run_folder: Path) -> bool:
    """Return whether a run is running, or has saved a checkpoint or a genotype."""
    has_result = (run_folder / GENOTYPE_FILE).exists() or any(run_folder.glob("*.pth.tar"))
    lock = run_folder / LOCK_FILE
    return has_result or (lock.exists() and is_locked(lock))


@dataclass(frozen=True)
class StudyRun:
    """A run of search.py or train.py that `hvdarts study` starts, with its settings and folder."""

    command: str  # "search" or "train".
    settings: Overrides
    folder: Path

    def __str__(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def arguments(self) -> list[str]:
        """The command-line arguments that give the run its settings and its folder."""
        settings = self.settings | {"save": self.folder}
        return [argument for item in settings.items() for argument in _as_arguments(*item)]

    def with_settings(self, **settings: object) -> "StudyRun":
        return replace(self, settings=self.settings | settings)

    def with_stored_cell(self) -> "StudyRun":
        """Return a copy of a begun training that takes its cell from its own checkpoint."""
        settings = {name: value for name, value in self.settings.items() if name != "arch"}
        return replace(self, settings=settings | {"resume": self.folder})

    def status(self) -> dict[str, Any]:
        return read_status(self.folder)

    def failure(self) -> NoScore | None:
        """Return the failure of the run's last launch, or None if it did not fail."""
        # A run that is refused or killed at its start writes no status.json.
        with suppress(OSError):
            return NoScore("failed", (self.folder / FAILURE_FILE).read_text("utf-8", "replace"))
        return recorded_failure(self.status())

    def record_failure(self, reason: str) -> None:
        with suppress(OSError):  # A full disk may be the very reason.
            write_atomically(self.folder / FAILURE_FILE, reason)

    def forget_failure(self) -> None:
        with reporting_write_errors(self.folder / FAILURE_FILE):
            (self.folder / FAILURE_FILE).unlink(missing_ok=True)


@dataclass(frozen=True)
class StudyJob:
    """An independent unit of `hvdarts study`: one search, and the trainings of the cell it finds.

    If the user names a fixed architecture instead of a search, there are only trainings. If the
    study looks its cells up in a benchmark, there is only the search.
    """

    number: int  # From 1.
    row: StudyRow
    search: StudyRun | None
    trainings: list[StudyRun]
    lock: Path  # Locked by the process that is running the job.

    @property
    def runs(self) -> list[StudyRun]:
        return [self.search, *self.trainings] if self.search else self.trainings


def settings_for_seed(search: Overrides, seed: int) -> Overrides:
    """Return a copy of the search.py settings in `search`, with the seed set to `seed`.

    If the `init_from` setting (a path) contains the text "{seed}", the number replaces that text.
    """
    source = {
        name: value.replace("{seed}", str(seed))
        for name, value in search.items()
        if name == "init_from"
    }
    return search | source | {"seed": seed}


def _make_job(number: int, row: StudyRow, seed: int, row_folder: Path) -> StudyJob:
    search, train = None, row.settings.get("train", {}) | {"name": row.name}
    if "search" in row.settings:
        settings = settings_for_seed(row.settings["search"], seed) | {"name": row.name}
        search = StudyRun("search", settings, row_folder / f"search-{seed}")
        train |= {"arch": str(search.folder)}
    # No two trainings of a row share a seed, or a lucky seed would favour the whole row.
    trainings = [
        StudyRun(
            "train",
            train | {"seed": seed + repeat * MAX_SEEDS},
            row_folder / f"train-{seed}-{repeat}",
        )
        for repeat in range(row.options.retrain_seeds if "train" in row.settings else 0)
    ]
    return StudyJob(number, row, search, trainings, row_folder / f".job-{seed}.lock")


def plan_jobs(rows: list[StudyRow], study_folder: Path, numbered: list[JobKey]) -> list[StudyJob]:
    """Return one job (a search and its trainings) for each seed of each row, in the order to run.

    `numbered` lists the jobs in the order of their numbers.
    """
    numbers = {key: number for number, key in enumerate(numbered, 1)}
    return [
        _make_job(numbers[row.folder, seed], row, seed, study_folder / row.folder)
        for row, seed in rows_and_seeds(rows)
    ]
