"""Runs the searches and trainings of `hvdarts study`, one after another.

Several processes can work on the same study. File locks keep them from starting the same run.
"""

import fcntl
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from hvdarts.runfolder.final_score import read_final_score
from hvdarts.runfolder.log import Log
from hvdarts.runfolder.ownership import LOCK_FILE
from hvdarts.runtime.stopping import STOP_FILE_REASON, StopRequests
from hvdarts.scripts.launch import STOPPED
from hvdarts.tools.study.files import OUTPUT_FILE, STUDY_LOCK_FILE
from hvdarts.tools.study.jobs import StudyJob, StudyRun
from hvdarts.tools.study.launching import (
    POLL_SECONDS,
    LaunchOutcome,
    build_command,
    launch_and_wait,
)
from hvdarts.tools.study.plan import StudyPlan
from hvdarts.tools.study.record import RowRecord, check_record, write_record
from hvdarts.tools.study.shared_searches import copy_search
from hvdarts.utils.durations import format_duration
from hvdarts.utils.errors import UsageError
from hvdarts.utils.files import is_locked, reporting_write_errors, try_lock


class StudyStopped(Exception):
    """Raised to stop `hvdarts study` early. The message names the cause, such as SIGTERM."""


@contextmanager
def study_lock(plan: StudyPlan) -> Iterator[None]:
    """Hold a lock on the study's output folder, so that only one process at a time writes there."""
    path = plan.folder / STUDY_LOCK_FILE
    with reporting_write_errors(path):
        lock = path.open("ab")
    with lock:
        with suppress(OSError):  # Each run warns of a file system with no locks.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        yield


def _describe_score(run: StudyRun) -> str:
    """Return a finished run's accuracy for a log line, such as ", test top-1 91.20%".

    Without a test score, use a training's best validation score. Return "" if there is neither.
    """
    test = read_final_score(run.folder)
    if test:
        return f", test top-1 {test.top1:.2f}%"
    best = run.status().get("best_top1")
    return f", best top-1 {best:.2f}%" if best is not None and run.command == "train" else ""


def _describe_failure(outcome: LaunchOutcome) -> str:
    """Return a sentence on why a subprocess ended without finishing its search or training."""
    report = outcome.report
    if outcome.exit_code not in (0, STOPPED):
        return outcome.failure
    if report.state == "stopped":
        return f"it was stopped by {report.reason}."
    if outcome.exit_code == STOPPED:
        return "it was stopped, and did not report why."
    if report.scoring_error:
        return f"its test split was not scored. {report.scoring_error}"
    return (
        "it has no score on today's test split."
        if report.state == "finished"
        else "it ended with no result."
    )


@dataclass
class JobRunner:
    """Runs a study's searches and trainings as subprocesses, in turn, and collects the failures."""

    plan: StudyPlan
    launcher: list[str]
    stop: StopRequests
    log: Log
    overwrite: bool
    failures: list[str] = field(default_factory=list)
    _warned: set[str] = field(default_factory=set)

    def run_jobs(self, jobs: list[StudyJob]) -> None:
        """Run each of `jobs` that is not done."""
        done = []
        for job in jobs:
            self._run_job(job)
            if not self.plan.remaining_runs(job):
                done.append(job)
        for job in done:  # The test split may have changed while the later jobs ran.
            self._run_job(job)

    def _run_job(self, job: StudyJob) -> None:
        """Start or resume the unfinished runs of `job`: a search, then trainings of its cell.

        Do nothing if another process is running the job. Each failed run adds a message to
        `self.failures`. If the search fails, the trainings are skipped.
        """
        if not self.plan.remaining_runs(job):
            return
        title = self.plan.title(job)
        with ExitStack() as locks:
            record = self._claim(job, locks)
            if record is None:
                return self.log.info(f"{title} is skipped: another process is running it.")
            for run in self.plan.remaining_runs(job):
                inputs = self._expected_inputs(job, run, record)
                if run is not job.search:
                    self._launch(job, run, inputs, f"{title}, {run}")
                elif not self._run_search(job, run, inputs):
                    break

    def _run_search(self, job: StudyJob, search: StudyRun, inputs: dict[str, str]) -> bool:
        """Run the job's search, or copy it from a row that has the same. Return whether it is done.

        If that row has only begun the search, it is finished there first.
        """
        title = self.plan.title(job)
        with self._search_lock(job, f"{title}, {search}"):
            if self.plan.is_done(job, search):  # Another row's job has finished it meanwhile.
                return True
            self._wait_for(search, f"{title}, {search}")
            search.forget_failure()
            source = self.plan.search_to_share(job)
            if source is None:
                return self._launch(job, search, inputs, f"{title}, {search}")
            self._wait_for(source, f"{title}, {source}")
            is_done = self.plan.is_done(job, source)
            if is_done or self._launch(job, source, inputs, f"{title}, {source}"):
                copy_search(source.folder, search.folder)
                self.log.info(f"{title}, {search}: copied from {source}, which is the same search.")
                return True
            failure = source.failure()
            if failure:
                search.record_failure(failure.reason)
            return False

    @contextmanager
    def _search_lock(self, job: StudyJob, title: str) -> Iterator[None]:
        """Wait until no other process runs the same search as `job`, and keep others from it."""
        path = self.plan.shared_searches.lock_path(job)
        with reporting_write_errors(path):
            path.parent.mkdir(exist_ok=True)
            lock = path.open("ab")
        with lock:
            message = f"{title}: waiting for another job, which is running the same search."
            self._wait_while(lambda: try_lock(lock) is False, message)
            yield

    def _wait_while(self, is_busy: Callable[[], bool], message: str) -> None:
        """Wait until `is_busy` returns False. Raise StudyStopped if the study is asked to stop."""
        while not self.stop.reason() and is_busy():
            self.log.warn_once(message)
            time.sleep(POLL_SECONDS)
        reason = self.stop.reason()
        if reason:
            raise StudyStopped(reason)

    def _claim(self, job: StudyJob, locks: ExitStack) -> RowRecord | None:
        """Save the settings of the job's row and lock the job, until `locks` is closed.

        Return the saved record, or None if another process has locked the job. Raise a UsageError
        if the settings differ from those of the row's earlier runs.
        """
        row_folder, name = job.lock.parent, job.row.name
        record, idle_settings = self.plan.records[name], self.plan.rows[name].idle_settings
        with study_lock(self.plan):
            # Compare again: another process may have begun the row since we read the study file.
            try:
                record = check_record(row_folder, record, idle_settings, self.overwrite)
            except UsageError as error:
                raise UsageError(f"rows.{name}: {error}") from None
            write_record(row_folder, record, self.overwrite)
            is_taken = try_lock(locks.enter_context(job.lock.open("ab"))) is False
        return None if is_taken else record

    def _expected_inputs(self, job: StudyJob, run: StudyRun, record: RowRecord) -> dict[str, str]:
        """Return the hashes that the inputs of `run` must have, for `record` to be true of it."""
        inputs = record.inputs[run.command] | self.plan.checked_run(job, run).inputs_after_search
        # Only seed 0 was checked. Another seed continues another search, which may have had other
        # interruptions and pruned other candidates.
        is_continued = run.command == "search" and "init_from" in run.settings
        unknown = ("history", "arch", "space") if is_continued and run.settings["seed"] else ()
        return {name: value for name, value in inputs.items() if name not in unknown}

    def _wait_for(self, run: StudyRun, title: str) -> None:
        """Wait until no other process uses the folder of `run`.

        Raise StudyStopped if the study is asked to stop meanwhile.
        """
        # The run of a study that was just killed may still be saving its checkpoint.
        lock = run.folder / LOCK_FILE
        message = f"{title} is in use: waiting for that process to end."
        self._wait_while(lambda: lock.exists() and is_locked(lock), message)

    def _launch(self, job: StudyJob, run: StudyRun, inputs: dict[str, str], title: str) -> bool:
        """Start or resume `run` as a subprocess, wait for it, and return whether it completed.

        `inputs` holds the hashes that its inputs must have. Its warnings and its score are logged.
        Raise StudyStopped if a signal or a time limit stopped it, since no further run should start
        then.
        """
        self._wait_for(run, title)
        epochs, started = self.plan.checked_run(job, run).epochs, time.monotonic()
        outcome_text = "scored again" if self.plan.has_all_epochs(job, run) else "done"

        def show_progress() -> None:
            done = min(run.status().get("epoch", 0), epochs)
            self.log.progress(title, done, epochs, f"{done} of {epochs} epochs done")

        run.forget_failure()
        path = run.folder / OUTPUT_FILE
        with reporting_write_errors(path), path.open("ab") as output:
            command = build_command(run, self.launcher)
            report_folder = Path(tempfile.mkdtemp(prefix=".report-", dir=job.lock.parent))
            outcome = launch_and_wait(
                command, inputs, output, report_folder, self.stop, show_progress
            )
        self.log.close_bar()
        self.plan.scores.forget()
        report = outcome.report
        for warning in report.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self.log.warn(f"{run}: {warning}")
        if self.plan.is_done(job, run):
            if report.state is None:
                self.log.warn(f"{run} left no report, so its warnings are only in {path}.")
            took = format_duration(time.monotonic() - started)
            self.log.info(f"{title}: {outcome_text} in {took}{_describe_score(run)}.")
            return True
        stop_reason = report.reason if outcome.exit_code == STOPPED else None
        # A run's STOP file stops that run alone. Any other reason, such as a time limit, would
        # stop the next run too.
        if self.stop.reason() or stop_reason not in (None, STOP_FILE_REASON):
            raise StudyStopped(self.stop.reason() or stop_reason or "a signal")
        if outcome.exit_code != STOPPED:
            run.record_failure(_describe_failure(outcome))
        self.failures.append(f"{title}: {_describe_failure(outcome)} See {path}.")
        self.log.warn(f"{title} failed: {_describe_failure(outcome)} Going on with the others.")
        return False
