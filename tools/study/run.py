"""Runs a study: checks its TOML file, runs its searches and trainings, and writes result tables."""

import time
from pathlib import Path

from hvdarts.runfolder.log import Log
from hvdarts.runtime.exits import mark_files_changed
from hvdarts.runtime.stopping import StopRequests, find_deadline
from hvdarts.scripts.launch import STOPPED
from hvdarts.tools.study.estimate import dry_run_study
from hvdarts.tools.study.jobs import StudyJob
from hvdarts.tools.study.launching import parse_launcher
from hvdarts.tools.study.options import StudyOptions
from hvdarts.tools.study.plan import StudyPlan, make_plan
from hvdarts.tools.study.runner import JobRunner, StudyStopped, study_lock
from hvdarts.tools.study.tables import RESULT_FILES, require_outputs, write_tables
from hvdarts.utils.errors import UsageError


def _select_jobs(plan: StudyPlan, number: int | None) -> list[StudyJob]:
    """Return a list of just the job numbered `number` (from 1), or all jobs if `number` is None.

    A job is one search and the trainings of the cell that it finds.
    """
    if number is not None and number > len(plan.jobs):
        raise UsageError(f"--job {number} does not exist. Choose from 1 to {len(plan.jobs)}.")
    return plan.jobs if number is None else [plan.jobs[number - 1]]


def run_study(file: Path, options: StudyOptions) -> int | None:
    """Run the unfinished searches and trainings that `file` lists, and write the result tables.

    Return exit code 75 if the study was stopped and can be resumed, and otherwise None. A failed
    run does not stop the study: all failures are raised at the end, as one UsageError.
    """
    launcher, folder = parse_launcher(options.launcher), Path(options.save or f"runs/{file.stem}")
    ranks = options.dry_run or (None if launcher else 1)
    plan = make_plan(file, folder, ranks, options.dry_run is not None)
    jobs = _select_jobs(plan, options.job)
    require_outputs(folder)
    if options.dry_run is not None:
        dry_run_study(plan, jobs, launcher, options.dry_run)
        return None

    mark_files_changed()
    log, remaining = Log(), sum(bool(plan.remaining_runs(job)) for job in plan.jobs)
    with study_lock(plan):
        log.attach(folder / "study.log", [])
    log.info(f"Jobs left in {file}: {remaining} of {len(plan.jobs)}. Folder: {folder}")
    if not all(plan.is_tested(job, job.trainings[0]) for job in plan.jobs):
        log.info("With no test split, the table has validation scores. val_from_train makes one.")
    with StopRequests(None, find_deadline(None, time.monotonic())) as stop:
        worker = JobRunner(plan, launcher, stop, log)
        try:
            for job in jobs:
                worker.run_job(job)
        except StudyStopped as reason:
            log.info(f"Stopped by {reason}, and saved. The same command resumes.")
            return STOPPED
        with study_lock(plan):
            table = write_tables(plan)
            if table:
                log.info(f"\n{table}\nWrote {', '.join(RESULT_FILES)} in {folder}.")
    if worker.failures:
        heading = f"{len(worker.failures)} run(s) failed; the same command tries them again."
        raise UsageError("\n  ".join([heading, *worker.failures]))
    return None
