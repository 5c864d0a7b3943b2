"""Runs a study from start to end: checks its file, runs its jobs, and writes its tables."""

import time
from pathlib import Path

from hvdarts.runfolder.log import Log
from hvdarts.runtime.exits import note_change
from hvdarts.runtime.stopping import StopRequests, find_deadline
from hvdarts.scripts.launch import STOPPED
from hvdarts.tools.study.estimate import dry_run
from hvdarts.tools.study.jobs import Job
from hvdarts.tools.study.launching import launcher_words
from hvdarts.tools.study.options import StudyOptions
from hvdarts.tools.study.plan import Plan, make_plan
from hvdarts.tools.study.tables import FILES, require_outputs, write_tables
from hvdarts.tools.study.working import Stopped, Worker, sole_writer
from hvdarts.utils.errors import UsageError


def _chosen(plan: Plan, number: int | None) -> list[Job]:
    """Return the job that --job selects, or all jobs if `number` is None."""
    if number is not None and number > len(plan.jobs):
        raise UsageError(f"--job {number} does not exist. Choose from 1 to {len(plan.jobs)}.")
    return plan.jobs if number is None else [plan.jobs[number - 1]]


def study(file: Path, options: StudyOptions) -> int | None:
    """Run the unfinished jobs of the study in `file`, and write its tables.

    Return exit code 75 if the study was stopped and can be resumed, and otherwise None. Failed runs
    are raised as one UsageError after all the other jobs have run.
    """
    launcher, folder = launcher_words(options.launcher), Path(options.save or f"runs/{file.stem}")
    ranks = options.dry_run or (None if launcher else 1)
    plan = make_plan(file, folder, ranks, options.dry_run is not None)
    jobs = _chosen(plan, options.job)
    require_outputs(folder)
    if options.dry_run is not None:
        dry_run(plan, jobs, launcher, options.dry_run)
        return None

    note_change()
    log, remaining = Log(), sum(bool(plan.left(job)) for job in plan.jobs)
    with sole_writer(plan):
        log.attach(folder / "study.log", [])
    log.say(f"{remaining} of the {len(plan.jobs)} job(s) of {file} are left. Folder: {folder}")
    if not all(plan.is_tested(job, job.trainings[0]) for job in plan.jobs):
        log.say("With no test split, the table has validation scores. val_from_train makes one.")
    with StopRequests(None, find_deadline(None, time.monotonic())) as stop:
        worker = Worker(plan, launcher, stop, log)
        try:
            for job in jobs:
                worker.work(job)
        except Stopped as reason:
            log.say(f"Stopped by {reason}, and saved. The same command resumes.")
            return STOPPED
        with sole_writer(plan):
            table = write_tables(plan)
            if table:
                log.say(f"\n{table}\nWrote {', '.join(FILES)} in {folder}.")
    if worker.failures:
        heading = f"{len(worker.failures)} run(s) failed; the same command tries them again."
        raise UsageError("\n  ".join([heading, *worker.failures]))
    return None
