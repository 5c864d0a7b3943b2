"""Expands a study's rows into jobs, and gives each search and training its flags and folder."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdarts.config.request import Overrides
from hvdarts.tools.study.rows import MOST_SEEDS, Row
from hvdarts.utils.options import flag_name


def _word(name: str, value: object) -> str:
    """Return a setting as one command-line argument, such as `--epochs=6`.

    With the value joined to its flag, a value that starts with a dash cannot be taken for a flag.
    """
    if isinstance(value, bool):
        return flag_name(name if value else f"no_{name}")
    text = ",".join(map(str, value)) if isinstance(value, tuple) else value
    return f"{flag_name(name)}={text}"


@dataclass(frozen=True)
class Run:
    """One search or training of a study: an ordinary run of search.py or train.py."""

    command: str  # "search" or "train".
    settings: Overrides
    folder: Path

    def __str__(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def words(self) -> list[str]:
        """The command-line arguments that give the run its settings and its folder."""
        return [_word(*item) for item in (self.settings | {"save": self.folder}).items()]

    def with_settings(self, **settings: object) -> "Run":
        return replace(self, settings=self.settings | settings)

    def status(self) -> dict[str, Any]:
        """Return the content of the run's status.json, or an empty dict if it cannot be read."""
        try:
            return dict(json.loads((self.folder / "status.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}


@dataclass(frozen=True)
class Job:
    """One search and the trainings of the cell that it finds. Jobs are independent of each other.

    The job of a row that names its network has trainings only.
    """

    number: int  # From 1.
    row: Row
    search: Run | None
    trainings: list[Run]
    lock: Path  # Locked by the process that is running the job.

    @property
    def runs(self) -> list[Run]:
        return [self.search, *self.trainings] if self.search else self.trainings


def for_seed(search: Overrides, seed: int) -> Overrides:
    """Return a search's settings with `seed` set, and substituted for "{seed}" in init_from."""
    source = {
        name: value.replace("{seed}", str(seed))
        for name, value in search.items()
        if name == "init_from"
    }
    return search | source | {"seed": seed}


def _job(number: int, row: Row, seed: int, row_folder: Path) -> Job:
    search, train = None, row.settings["train"] | {"name": row.name}
    if "search" in row.settings:
        settings = for_seed(row.settings["search"], seed) | {"name": row.name}
        search = Run("search", settings, row_folder / f"search-{seed}")
        train |= {"arch": str(search.folder)}
    # No two trainings of a row share a seed, or a lucky seed would favour the whole row.
    trainings = [
        Run(
            "train",
            train | {"seed": seed + repeat * MOST_SEEDS},
            row_folder / f"train-{seed}-{repeat}",
        )
        for repeat in range(row.repeats.retrain_seeds)
    ]
    return Job(number, row, search, trainings, row_folder / f".job-{seed}.lock")


def plan_jobs(rows: list[Row], study_folder: Path) -> list[Job]:
    """Return the study's jobs, ordered by seed and then by row.

    With that order an early table already has every row, and adding seeds renumbers no job.
    """
    seeds = range(max((row.repeats.seeds for row in rows), default=0))
    pairs = [(row, seed) for seed in seeds for row in rows if seed < row.repeats.seeds]
    return [
        _job(number, row, seed, study_folder / row.folder)
        for number, (row, seed) in enumerate(pairs, 1)
    ]
