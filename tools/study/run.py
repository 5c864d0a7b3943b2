"""Runs a study: checks its TOML file, runs its searches and trainings, and writes result tables."""

import time
from pathlib import Path

from hvdarts.runfolder.log import Log
from hvdarts.runtime.exits import mark_files_changed
from hvdarts.runtime.stopping import StopRequests, find_deadline
from hvdarts.scripts.launch import STOPPED
from hvdarts.tools.study.estimate import dry_run_study
from hvdarts.tools.study.files import (
    OUTPUT_FILE,
    STUDY_LOCK_FILE,
    STUDY_LOG_FILE,
    require_study_log,
)
from hvdarts.tools.study.jobs import StudyJob
from hvdarts.tools.study.launching import parse_launcher
from hvdarts.tools.study.migration import set_aside_old_tables
from hvdarts.tools.study.numbering import NUMBERS_FILE, check_numbers_file, record_numbers
from hvdarts.tools.study.options import StudyOptions
from hvdarts.tools.study.plan import StudyPlan, make_plan
from hvdarts.tools.study.record import read_record
from hvdarts.tools.study.runner import JobRunner, StudyStopped, study_lock
from hvdarts.tools.study.tables import RESULT_FILES, require_outputs, write_results
from hvdarts.utils.errors import UsageError


def _select_jobs(plan: StudyPlan, number: int | None) -> list[StudyJob]:
    """Return the job with this number, or all jobs if `number` is None.

    The list is empty if the job has been removed from the study file.
    """
    if number is not None and number > len(plan.numbered):
        fix = f"Choose from 1 to {len(plan.numbered)}" if plan.numbered else "Leave it out"
        raise UsageError(f"--job {number} does not exist. {fix}.")
    return [job for job in plan.jobs if number in (None, job.number)]


def _has_old_tables(plan: StudyPlan) -> bool:
    """Return whether the last release to run this study recorded no digests of its tables."""
    records = (read_record(plan.folder / checked.row.folder) for checked in plan.rows.values())
    is_numbered = (plan.folder / NUMBERS_FILE).exists()
    return not is_numbered and any(record and record.old_defaults for record in records)


def _check_files(plan: StudyPlan, overwrite: bool) -> None:
    """Raise a UsageError if the study would replace, or add to, a file of the user's."""
    folder = plan.folder
    check_numbers_file(folder, overwrite)
    if not _has_old_tables(plan):
        require_outputs(plan, overwrite)
    if overwrite:
        return
    require_study_log(folder / STUDY_LOG_FILE, folder / STUDY_LOCK_FILE, folder / NUMBERS_FILE)
    for job in plan.jobs:
        for run in job.runs:
            require_study_log(run.folder / OUTPUT_FILE, job.lock, run.folder / "status.json")


def _open_folder(plan: StudyPlan, overwrite: bool, log: Log) -> None:
    """Start the study's log and record the numbers of its jobs."""
    with study_lock(plan):
        log.attach(plan.folder / STUDY_LOG_FILE, [])
        if _has_old_tables(plan):
            log.notes(set_aside_old_tables([plan.folder / name for name in RESULT_FILES]))
        record_numbers(plan.folder, plan.numbered, overwrite)


def run_study(file: Path, options: StudyOptions) -> int | None:
    """Run the unfinished searches and trainings that `file` lists, and write the result tables.

    Return exit code 75 if the study was stopped and can be resumed, and otherwise None. A failed
    run does not stop the study: all failures are raised at the end, as one UsageError.
    """
    launcher, folder = parse_launcher(options.launcher), Path(options.save or f"runs/{file.stem}")
    ranks = options.dry_run or (None if launcher else 1)
    plan = make_plan(file, folder, ranks, options)
    jobs = _select_jobs(plan, options.job)
    if options.job and not jobs:
        Log(has_file=False).info(f"Job {options.job} is no longer in {file}, so nothing is run.")
        return None
    _check_files(plan, options.overwrite)
    if options.dry_run is not None:
        dry_run_study(plan, jobs, launcher, options.dry_run)
        return None

    mark_files_changed()
    log, remaining = Log(), sum(bool(plan.remaining_runs(job)) for job in plan.jobs)
    _open_folder(plan, options.overwrite, log)
    log.info(f"Jobs left in {file}: {remaining} of {len(plan.jobs)}. Folder: {folder}")
    if plan.benchmark:
        log.info(f"Cells are looked up in {plan.benchmark.name}, so none is trained.")
    elif not all(plan.is_tested(job, job.trainings[0]) for job in plan.jobs):
        log.info(
            "The table's scores are on the images that choose the best epoch. For an unbiased "
            "test score, set val_from_train."
        )
    with StopRequests(None, find_deadline(None, time.monotonic())) as stop:
        worker = JobRunner(plan, launcher, stop, log, options.overwrite)
        try:
            worker.run_jobs(jobs)
        except StudyStopped as reason:
            log.info(f"Stopped by {reason}, and saved. The same command resumes.")
            return STOPPED
        with study_lock(plan):
            summary = write_results(plan, options.overwrite)
            if summary:
                log.info(f"\n{summary}")
    if worker.failures:
        heading = f"{len(worker.failures)} run(s) failed; the same command tries them again."
        raise UsageError("\n  ".join([heading, *worker.failures]))
    return None
