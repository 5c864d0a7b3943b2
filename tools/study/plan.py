"""Checks a study's whole TOML file before anything runs, and lists its searches and trainings."""

from dataclasses import dataclass, field
from pathlib import Path

from hvdarts.config.request import Overrides
from hvdarts.nas.benchmark.loading import load_benchmark
from hvdarts.nas.benchmark.table import Benchmark
from hvdarts.tools.comparison.results import NoScore
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.tools.study.jobs import StudyJob, StudyRun, has_begun, plan_jobs
from hvdarts.tools.study.method_settings import refuse_unused_settings
from hvdarts.tools.study.migration import settings_of_begun_runs, with_old_defaults
from hvdarts.tools.study.numbering import JobKey, number_jobs
from hvdarts.tools.study.options import StudyOptions
from hvdarts.tools.study.preflight import CheckedRow, CheckedRun, Preflight
from hvdarts.tools.study.record import (
    RowRecord,
    begun_commands,
    check_record,
    compared_settings,
    read_record,
)
from hvdarts.tools.study.rows import StudyRow, read_study
from hvdarts.tools.study.scores import ScoreChecker
from hvdarts.tools.study.shared_searches import SharedSearches


@dataclass(frozen=True)
class StudyPlan:
    """All the searches and trainings that `hvdarts study` must run. It can tell which are done."""

    folder: Path
    jobs: list[StudyJob]
    rows: dict[str, CheckedRow]  # By name, in the file's order.
    records: dict[str, RowRecord]  # By the row's name: what its settings.json must say.
    numbered: list[JobKey]  # In the order of their numbers, with jobs that the file no longer has.
    shared_searches: SharedSearches
    benchmark: Benchmark | None = None  # If there is one, cells are looked up and not trained.
    baseline: str | None = None  # The name of the row that the others are compared with.
    scores: ScoreChecker = field(default_factory=ScoreChecker)

    def title(self, job: StudyJob) -> str:
        return f"Job {job.number} of {len(self.numbered)}"

    def checked_run(self, job: StudyJob, run: StudyRun) -> CheckedRun:
        """Return the planned epoch count of `run`, and the hashes of its data and code."""
        return self.rows[job.row.name].runs[run.command]

    def is_tested(self, job: StudyJob, run: StudyRun) -> bool:
        """Return whether `run` is a training whose data has a test split to score."""
        return run.command == "train" and bool(
            self.checked_run(job, run).provenance.splits.test_origin
        )

    def has_all_epochs(self, job: StudyJob, run: StudyRun) -> bool:
        """Return whether `run` has finished all its epochs."""
        status = run.status()
        is_sampled = run.command == "search" and not status.get("step")  # It trains nothing.
        is_complete = is_sampled or status.get("epoch", 0) >= self.checked_run(job, run).epochs
        return status.get("state") == "finished" and is_complete

    def is_done(self, job: StudyJob, run: StudyRun) -> bool:
        """Return whether `run` has finished all its epochs.

        A training whose data has a test split is done only once it has been scored on that split,
        with today's images and labels.
        """
        if not self.has_all_epochs(job, run):
            return False
        if not self.is_tested(job, run):
            return True
        training = self.rows[job.row.name].training
        assert training
        return self.scores.has_current_score(run.folder, training)

    def why_not_done(self, job: StudyJob, run: StudyRun) -> NoScore | None:
        """Return how `run` has failed or is unfinished, as its folder records, or None if done.

        A training whose search has failed counts as failed too.
        """
        if self.is_done(job, run):
            return None
        failure = run.failure()
        if failure:
            return failure
        if job.search and run is not job.search and job.search in self.remaining_runs(job):
            search_failure = job.search.failure()
            if search_failure:
                return NoScore("failed", f"Its search failed: {search_failure.reason}")
        return NoScore("unfinished", self._unfinished_reason(job, run))

    def _unfinished_reason(self, job: StudyJob, run: StudyRun) -> str:
        status, epochs = run.status(), self.checked_run(job, run).epochs
        if not status:
            return "not started"
        done = status.get("epoch", 0)
        if done >= epochs and self.is_tested(job, run):
            return "not yet scored on the current test split"
        return f"{done} of {epochs} epochs"

    def remaining_runs(self, job: StudyJob) -> list[StudyRun]:
        """Return the unfinished runs of `job`, which consists of a search and its trainings.

        If all the trainings have finished their epochs, the search is not repeated even if its
        folder was deleted.
        """
        trainings = [run for run in job.trainings if not self.is_done(job, run)]
        if job.search is None or self.is_done(job, job.search):
            return trainings
        if not job.trainings:
            return [job.search]
        epochs = self.checked_run(job, job.trainings[0]).epochs
        if all(run.status().get("epoch", 0) >= epochs for run in trainings):
            return [run.with_stored_cell() for run in trainings]
        return [job.search, *trainings]

    def search_to_share(self, job: StudyJob) -> StudyRun | None:
        """Return another row's run of the job's search, a finished one if possible, or None."""
        unfinished = None
        for run in self.shared_searches.begun_elsewhere(job):
            if self.is_done(job, run):
                return run
            unfinished = unfinished or run
        return unfinished


def _rows_with_old_defaults(rows: list[StudyRow], folder: Path) -> set[str]:
    """Return the names of the rows that keep the defaults of the older release that began a study.

    A row that has not begun follows the others, so that all rows are scored on the same images.
    """
    begun = [row for row in rows if begun_commands(folder / row.folder)]
    records = {row.name: read_record(folder / row.folder) for row in begun}
    old = {name for name, record in records.items() if record and record.old_defaults}
    return old | {row.name for row in rows if old and row.name not in records}


def _check_row(
    preflight: Preflight, row: StudyRow, is_old: bool, fetches_weights: bool
) -> tuple[CheckedRow, RowRecord | None]:
    """Check a row, and return it with what its settings.json must say, or None if it is invalid."""
    row_folder = preflight.folder / row.folder
    old_record, unrecorded = None, dict[str, Overrides]()
    if is_old:
        old_record = read_record(row_folder) if begun_commands(row_folder) else None
        with preflight.errors.collecting(row.location):
            unrecorded = settings_of_begun_runs(row, row_folder)
            row = with_old_defaults(row, unrecorded)
    checked = preflight.check_row(row, fetches_weights, old_record)
    if not checked.runs or checked.runs.keys() != row.settings.keys():
        return checked, None
    record = RowRecord(
        {name: compared_settings(name, values) for name, values in checked.row.settings.items()},
        {name: run.inputs for name, run in checked.runs.items()},
        is_old,
    )
    for command, settings in unrecorded.items():
        record = record.without_settings(command, settings)
    return checked, record


def make_plan(file: Path, folder: Path, ranks: int | None, options: StudyOptions) -> StudyPlan:
    """Read and check a study's TOML file, and return the searches and trainings to run.

    All errors in the file are raised together as one UsageError. `ranks` is the number of ranks of
    each run, or None if a launcher such as horovodrun decides that.
    """
    errors = StudyErrors(str(file))
    study = read_study(file, errors)
    rows, benchmark = study.rows, None
    if study.options.benchmark is not None:
        with errors.collecting():
            benchmark = load_benchmark(study.options.benchmark)
        if benchmark is None:  # No row can be checked without it.
            errors.raise_if_any()
    numbered, old_rows = number_jobs(rows, folder), _rows_with_old_defaults(rows, folder)
    preflight = Preflight(folder, ranks, options.dry_run is not None, errors, benchmark)
    # Only a training that this command starts from the beginning needs pretrained weights.
    starting = {
        job.row.name
        for job in plan_jobs(rows, folder, numbered)
        if options.job in (None, job.number)
        and not all(has_begun(run.folder) for run in job.trainings)
    }
    checked_rows, records = dict[str, CheckedRow](), dict[str, RowRecord]()
    for row in rows:
        checked, record = _check_row(preflight, row, row.name in old_rows, row.name in starting)
        checked_rows[row.name] = checked
        if record:
            records[row.name] = record
            with errors.collecting(row.location):
                check_record(folder / row.folder, record, checked.idle_settings, options.overwrite)
    rows = [checked.row for checked in checked_rows.values()]
    refuse_unused_settings(study, rows, errors)
    errors.raise_if_any()
    jobs, shared = plan_jobs(rows, folder, numbered), SharedSearches(folder, rows, records)
    return StudyPlan(
        folder, jobs, checked_rows, records, numbered, shared, benchmark, study.options.baseline
    )
