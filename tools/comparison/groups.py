"""Decides which runs are repeats of one experiment, and so share a row of the report."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.benchmark.table import Benchmark
from hvdarts.tools.comparison.results import ImageSet, NoScore, Scores, all_match
from hvdarts.tools.comparison.runs import RunSummary
from hvdarts.utils.assignments import Scalar
from hvdarts.utils.options import flag_name


@dataclass(frozen=True)
class SweepPoint:
    """Says which sweep of a study a row belongs to, and which values it has there."""

    sweep: str  # The name of the study's row that has the sweep.
    values: dict[str, Scalar]  # By key, as the study's file writes it.


@dataclass(frozen=True, eq=False)
class ReportRow:
    """The runs of one row of a table. All its scores are on the same images and labels."""

    name: str  # The runs' --name, or "".
    runs: list[RunSummary]
    # The results of a study's failed and unfinished runs, by folder. They may have left no files.
    pending: dict[str, NoScore] = field(default_factory=dict)
    benchmark: Benchmark | None = None  # The table in which the row's cells are looked up.
    is_baseline: bool = False  # The other rows are compared with it, instead of with random cells.
    # The rest is known only in a study.
    given_cell: Cells | None = None  # A cell that is only looked up, so the row has no runs.
    searches: list[RunSummary] = field(default_factory=list)  # Those behind the row's trainings.
    point: SweepPoint | None = None

    @property
    def found_cells(self) -> list[Cells]:
        """The cell of each finished search behind the row, or the row's one given cell."""
        runs = [run for run in self.runs if run.scores]
        if runs and runs[0].kind == "training":
            runs = [same_cell[0] for same_cell in by_search(runs)]
        return [cells for cells in (self.given_cell, *(run.cells for run in runs)) if cells]

    @property
    def is_searched(self) -> bool:
        """Whether searches found the row's cells, so that another seed could give another cell."""
        return any(run.search or run.kind != "training" for run in self.runs)

    @cached_property
    def benchmark_scores(self) -> list[float]:
        """The benchmark's accuracy for each of `found_cells`, or [] without a benchmark."""
        return list(map(self.benchmark.accuracy, self.found_cells)) if self.benchmark else []

    @cached_property
    def scores(self) -> list[Scores]:
        return [run.scores for run in self.runs if run.scores]

    @cached_property
    def without_score(self) -> dict[str, NoScore]:
        """The results of the runs that failed, diverged or are unfinished, by folder."""
        results = {run.folder: run.result for run in self.runs if isinstance(run.result, NoScore)}
        return results | self.pending

    @cached_property
    def shown(self) -> list[RunSummary]:
        """The runs that the columns describe: those with scores, or the others if none has any."""
        scored = [run for run in self.runs if run.scores]
        return scored or [run for run in self.runs if run.experiment] or self.runs

    @property
    def folders(self) -> str:
        return ", ".join([run.folder for run in self.shown] or self.pending)

    @cached_property
    def is_scored_training(self) -> bool:
        """Whether the row has accuracies of trained networks."""
        return any(run.trained and run.scores and run.scores.best for run in self.runs)

    @cached_property
    def validation_set(self) -> ImageSet | None:
        sets = filter(None, (scores.validation_set for scores in self.scores))
        return max(sets, key=lambda images: images.whole_content, default=None)

    @cached_property
    def test_set(self) -> ImageSet | None:
        """The images of the row's test scores, or None unless every scored run has a test score."""
        sets = [scores.test_set for scores in self.scores]
        return sets[0] if sets and all(sets) else None


def with_benchmark(rows: list[ReportRow], benchmark: Benchmark | None) -> list[ReportRow]:
    """Return `rows` with their cells looked up, or raise a UsageError if the table lacks any."""
    if benchmark:
        benchmark.require_cells(
            (row.name or row.folders, cells) for row in rows for cells in row.found_cells
        )
    return [replace(row, benchmark=benchmark) for row in rows]


def same_name_rows(row: ReportRow, rows: list[ReportRow]) -> list[ReportRow]:
    """Return the other rows in `rows` whose runs were given the same --name as those of `row`."""
    return [other for other in rows if row.name and other is not row and other.name == row.name]


def row_label(row: ReportRow, among: list[ReportRow] | None = None) -> str:
    """Return a label for a table row: its runs' --name, or else their folders.

    If another row in `among` has the same name, the label is "name (folders)".
    """
    if same_name_rows(row, among or []):
        return f"{row.name} ({row.folders})"
    return row.name or row.folders


def by_search(runs: list[RunSummary]) -> list[list[RunSummary]]:
    """Split training runs into lists, according to which search found their architecture.

    Runs whose architecture did not come from a search form a single list.
    """
    searches = dict.fromkeys(run.search for run in runs)
    return [[run for run in runs if run.search == search] for search in searches]


def _searches_differ_in_seed(one: RunSummary, other: RunSummary) -> bool:
    """Return whether two runs got their cells from the same search set-up with different seeds."""
    # "settings" and "scope" cover the budget, which earlier releases did not store by itself.
    ignored = dict.fromkeys(("file", "seed", "device_seconds", "budget"))
    first, second = (run.cell_origin | ignored for run in (one, other))
    return bool(one.search and other.search) and first == second and one.search != other.search


def _may_differ_in_cell(one: RunSummary, other: RunSummary) -> bool:
    """Return whether two runs may share a row although they train different cells."""
    if not one.options.name:  # A shared --name is how the user asks to average different cells.
        return False
    if one.experiment and other.experiment:
        return _searches_differ_in_seed(one, other)
    # Only a checkpoint records where a cell came from.
    return all(run.search or not run.experiment for run in (one, other))


def _input_differences(one: RunSummary, other: RunSummary) -> list[str]:
    """Return the names of the inputs, such as "data" or "arch", in which two runs differ."""
    if not (one.experiment and other.experiment):
        # A run that has saved no checkpoint has no hashes of its inputs, only their names.
        names = () if one.kind == "sample" else ("data", "train_dir", "arch")
        first, second = vars(one.options), vars(other.options)
        return [name for name in names if first.get(name) != second.get(name)]
    differing = one.provenance.differences(other.provenance)
    same_method = one.search == other.search or _searches_differ_in_seed(one, other)
    return differing if same_method or "arch" in differing else [*differing, "search"]


def _scoring_difference(one: Scores, other: Scores) -> str | None:
    """Return a phrase that says how two runs were scored differently, or None if they were not."""
    if not all_match(one.validation_set, other.validation_set):
        return "they are not known to have the same validation images and labels"
    if one.mid_epoch_validations != other.mid_epoch_validations:
        return "one was validated more often"
    if not (one.test_set and other.test_set) or one.test_set == other.test_set:
        return None
    if bool(one.test_set.identity) != bool(other.test_set.identity):
        return "one has no record of its test images"
    return "they differ in their test images or labels"


def differing_settings(one: RunSummary, other: RunSummary) -> list[str]:
    """Return the names of the settings that both runs have, but with different values."""
    return [key for key, value in one.settings.items() if other.settings.get(key, value) != value]


def reason_not_to_average(one: RunSummary, other: RunSummary) -> str | None:
    """Return a phrase that says why two runs must not share a row, or None if they may.

    Examples are "they differ in epochs" and "a seed is repeated".
    """
    if one.kind != other.kind:
        return "they are not the same kind of run"
    differing = differing_settings(one, other) + _input_differences(one, other)
    may_differ_in_cell = _may_differ_in_cell(one, other)
    if may_differ_in_cell:
        differing = [key for key in differing if key != "arch"]
    if differing:
        return f"they differ in {', '.join(flag_name(key)[2:] for key in differing)}"
    if one.preprocessing and other.preprocessing and one.preprocessing != other.preprocessing:
        return "they resize or crop images differently"
    if one.options.seed == other.options.seed and not may_differ_in_cell:
        return "a seed is repeated"
    return _scoring_difference(one.scores, other.scores) if one.scores and other.scores else None


def _with_search(run: RunSummary, runs: list[RunSummary]) -> RunSummary:
    """Return `run`, counted as a retraining if one search in `runs` found the very same cell.

    This applies to a run that was given its cell as text, and so has no record of a search.
    """
    if run.search or not (run.trained and run.cells):
        return run
    origins: dict[object, dict[str, Any]] = {
        other.search: other.cell_origin
        for other in runs
        if other.search and (other.options.name, other.cells) == (run.options.name, run.cells)
    }
    return replace(run, cell_origin=origins.popitem()[1]) if len(origins) == 1 else run


def group_seeds(runs: list[RunSummary]) -> list[ReportRow]:
    """Split `runs` into the rows of a table. Runs that differ only in their seed share a row.

    A run without a score joins the row that it would have been part of.
    """
    position = {run.folder: index for index, run in enumerate(runs)}
    rows: list[ReportRow] = []
    # The runs about which least is known go last, so that they cannot keep two others apart.
    for given in sorted(runs, key=lambda run: (not run.scores, not run.experiment)):
        run = _with_search(given, runs)
        name = run.options.name or ""
        for row in rows:
            if row.name == name and not any(reason_not_to_average(run, r) for r in row.runs):
                row.runs.append(run)
                break
        else:
            rows.append(ReportRow(name, [run]))
    return sorted(rows, key=lambda row: min(position[run.folder] for run in row.runs))
