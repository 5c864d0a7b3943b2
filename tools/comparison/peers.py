"""Summarises how a table's rows differ, once, so that no row is compared with every other."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from hvdarts.tools.comparison.groups import ReportRow
from hvdarts.tools.comparison.results import all_match
from hvdarts.tools.comparison.runs import RunSummary


@dataclass(frozen=True)
class Peers:
    """Describes the rows of a table that hold one kind of run, such as searches."""

    varying_options: set[str]
    varying_method_settings: set[str]
    by_inputs: list[RunSummary]  # One run for each combination of data, code and initial weights.
    share_validation_images: bool


def _varying_keys(mappings: Iterable[Mapping[str, Any]]) -> set[str]:
    """Return the keys that do not have the same value in all those mappings that have them."""
    first: dict[str, Any] = {}
    items = (item for mapping in mappings for item in mapping.items())
    return {key for key, value in items if first.setdefault(key, value) != value}


def _inputs(run: RunSummary) -> tuple[object, ...]:
    facts = run.provenance.facts() | {"arch": "", "history": ""}
    return run.experiment is None, run.provenance.data.whole_content, *sorted(facts.items())


@lru_cache(maxsize=3)  # One entry for each kind of run.
def _summarise(kind: str, rows: tuple[ReportRow, ...]) -> Peers:
    peers = [row for row in rows if row.runs and row.shown[0].kind == kind]
    runs = [row.shown[0] for row in peers]
    return Peers(
        _varying_keys(run.settings for run in runs),
        _varying_keys(run.method_settings for run in runs),
        list({_inputs(run): run for run in runs}.values()),
        all_match(*(row.validation_set for row in peers)),
    )


def peers_of(row: ReportRow, rows: list[ReportRow]) -> Peers:
    """Describe those of `rows` that hold the same kind of run as `row`."""
    return _summarise(row.shown[0].kind, tuple(rows))
