"""A study, checked whole before any job starts."""

from dataclasses import dataclass
from pathlib import Path

from hvdarts.runfolder.final_score import read_final_score
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.tools.study.jobs import Job, Run, plan_jobs
from hvdarts.tools.study.preflight import CheckedRow, CheckedRun, Preflight
from hvdarts.tools.study.record import record_of, require_unchanged
from hvdarts.tools.study.rows import read_rows


@dataclass(frozen=True)
class Plan:
    folder: Path
    jobs: list[Job]
    rows: dict[str, CheckedRow]  # By name, in the file's order.

    def checked_run(self, job: Job, run: Run) -> CheckedRun:
        return self.rows[job.row.name].runs[run.command]

    def is_tested(self, job: Job, run: Run) -> bool:
        return run.command == "train" and bool(
            self.checked_run(job, run).provenance.splits.test_origin
        )

    def is_done(self, job: Job, run: Run) -> bool:
        """A test split that could not be scored is tried again."""
        status = run.status()
        drawn = run.command == "search" and not status.get("step")
        whole = drawn or status.get("epoch", 0) >= self.checked_run(job, run).epochs
        unscored = self.is_tested(job, run) and read_final_score(run.folder) is None
        return status.get("state") == "finished" and whole and not unscored

    def left(self, job: Job) -> list[Run]:
        """A search's folder may be cleared away once its cell is trained."""
        runs = [run for run in job.runs if not self.is_done(job, run)]
        return [] if runs == [job.search] else runs


def make_plan(file: Path, folder: Path, ranks: int | None, dry: bool) -> Plan:
    errors = StudyErrors(str(file))
    preflight, rows = Preflight(folder, ranks, dry, errors), {}
    for row in read_rows(file, errors):
        own = rows[row.name] = preflight.of(row)
        if own.runs.keys() == row.settings.keys():
            with errors.noted(f"rows.{row.name}"):
                require_unchanged(folder / row.folder, record_of(own))
    errors.refuse_any()
    return Plan(folder, plan_jobs([own.row for own in rows.values()], folder), rows)
