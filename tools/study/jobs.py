"""A study's jobs, their runs, and where each lies."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdarts.config.request import Layer
from hvdarts.tools.study.rows import MOST_SEEDS, Row
from hvdarts.utils.options import flag_name


def _word(name: str, value: object) -> str:
    """One word, so that no value can be taken for a flag."""
    if isinstance(value, bool):
        return flag_name(name if value else f"no_{name}")
    text = ",".join(map(str, value)) if isinstance(value, tuple) else value
    return f"{flag_name(name)}={text}"


@dataclass(frozen=True)
class Run:
    """An ordinary search.py or train.py."""

    command: str
    settings: Layer
    folder: Path

    def __str__(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def words(self) -> list[str]:
        return [_word(*item) for item in (self.settings | {"save": self.folder}).items()]

    def with_settings(self, **settings: object) -> "Run":
        return replace(self, settings=self.settings | settings)

    def status(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / "status.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}


@dataclass(frozen=True)
class Job:
    """One search and the trainings of its cell. Jobs need nothing of each other."""

    number: int  # From 1.
    row: Row
    search: Run | None
    trainings: list[Run]
    lock: Path

    @property
    def runs(self) -> list[Run]:
        return [self.search, *self.trainings] if self.search else self.trainings


def for_seed(search: Layer, seed: int) -> Layer:
    source = {k: v.replace("{seed}", str(seed)) for k, v in search.items() if k == "init_from"}
    return search | source | {"seed": seed}


def _job(number: int, row: Row, seed: int, home: Path) -> Job:
    search, train = None, row.settings["train"] | {"name": row.name}
    if "search" in row.settings:
        settings = for_seed(row.settings["search"], seed) | {"name": row.name}
        search = Run("search", settings, home / f"search-{seed}")
        train |= {"arch": str(search.folder)}
    # No two trainings of a row share a seed, or its luck would pass for the method's merit.
    trainings = [
        Run("train", train | {"seed": seed + again * MOST_SEEDS}, home / f"train-{seed}-{again}")
        for again in range(row.repeats.retrain_seeds)
    ]
    return Job(number, row, search, trainings, home / f".job-{seed}.lock")


def plan_jobs(rows: list[Row], study: Path) -> list[Job]:
    """Seed by seed, so that an early table has every row, and more seeds renumber no job."""
    seeds = range(max((row.repeats.seeds for row in rows), default=0))
    pairs = [(row, seed) for seed in seeds for row in rows if seed < row.repeats.seeds]
    return [_job(n, row, seed, study / row.folder) for n, (row, seed) in enumerate(pairs, 1)]
