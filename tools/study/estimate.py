"""Implements `hvdarts study --dry-run`: lists unfinished runs and estimates their time and disk."""

import shlex
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hvdarts.runfolder.log import Log
from hvdarts.runtime.stopping import StopRequests
from hvdarts.tools.study.jobs import StudyJob, StudyRun
from hvdarts.tools.study.launching import build_command, launch_and_wait
from hvdarts.tools.study.plan import StudyPlan
from hvdarts.utils.durations import format_duration
from hvdarts.utils.errors import UsageError


@dataclass(frozen=True)
class RoundedEstimate:
    """A run's estimated time and disk space, rounded for display.

    Totals are computed from the rounded values, so that the printed numbers add up.
    """

    seconds: int
    mebibytes: float

    def __str__(self) -> str:
        return f"{format_duration(self.seconds)}, {self.mebibytes:,.1f} MiB on disk"


class _Estimator:
    """Estimates the time and disk space of searches and trainings, using their --dry-run flag."""

    def __init__(self, plan: StudyPlan, launcher: list[str], workers: int, log: Log) -> None:
        self.plan, self.workers, self.log = plan, workers, log
        self.launcher = [] if workers else launcher
        self._cache: dict[str, RoundedEstimate | None] = {}

    def estimate(self, job: StudyJob, run: StudyRun) -> RoundedEstimate | None:
        """Return the time and disk space that --dry-run predicts for `run`, or None if unknown."""
        if not run.status():
            needs_placeholder = job.search and run is not job.search
            cell = (
                {"arch": self.plan.rows[job.row.name].placeholder_cell} if needs_placeholder else {}
            )
            run = run.with_settings(seed=0, name="", **cell)
        # Runs that differ only in seed, name or searched cell share a key, and are measured once.
        key = repr((run.command, sorted(run.settings.items())))
        if key not in self._cache:
            self._cache[key] = self._measure(run.with_settings(dry_run=self.workers))
        return self._cache[key]

    def _new_report_folder(self) -> Path:
        """Create and return a temporary folder where a --dry-run subprocess saves its estimate."""
        if self.launcher:
            # The ranks may be on other machines, which share only the study's file system. A dry
            # run does not create the study's folder, so use the nearest one that exists.
            folder = self.plan.folder.absolute()
            parent = next(path for path in (folder, *folder.parents) if path.exists())
            with suppress(OSError):
                return Path(tempfile.mkdtemp(prefix=".report-", dir=parent))
        return Path(tempfile.mkdtemp(prefix="hvdarts-report-"))

    def _measure(self, run: StudyRun) -> RoundedEstimate | None:
        """Start `run` as a subprocess, and return the time and disk space that it predicts.

        `run` must have --dry-run set. Return None if the subprocess reports no prediction. Raise a
        UsageError if it fails.
        """

        def show_progress() -> None:
            self.log.bar(f"Measuring {run}", 0, 1)

        command, stop = build_command(run, self.launcher), StopRequests(None, None)
        with tempfile.NamedTemporaryFile(prefix="hvdarts-dry-run-", delete=False) as output:
            outcome = launch_and_wait(
                command, {}, output, self._new_report_folder(), stop, show_progress
            )
        self.log.close_bar()
        report = outcome.report
        if outcome.exit_code:
            raise UsageError(f"The dry run of {run} failed: {outcome.failure} See {output.name}.")
        for caveat in report.caveats:
            self.log.info(f"  {run}: {caveat}")
        if report.estimate is None:
            self.log.warn(f"The dry run of {run} reported no estimate. See {output.name}.")
            return None
        Path(output.name).unlink()  # It is kept only if a message points to it.
        return RoundedEstimate(
            round(report.estimate.seconds), round(report.estimate.disk_bytes / 2**20, 1)
        )


def _describe_total(estimates: list[RoundedEstimate | None]) -> str:
    """Return a sentence that totals the time and disk space in `estimates`, one entry per run.

    Entries that are None are counted in the sentence as runs with no estimate.
    """
    known = [estimate for estimate in estimates if estimate is not None]
    if estimates and not known:
        return "Their time and disk space are unknown."
    duration = format_duration(sum(estimate.seconds for estimate in known))
    size = sum(estimate.mebibytes for estimate in known)
    text = f"One after another they take {duration}, and their checkpoints need {size:,.1f} MiB"
    unknown = len(estimates) - len(known)
    return f"{text}, not counting {unknown:,} run(s) with no estimate." if unknown else f"{text}."


def _has_finished_source(plan: StudyPlan, job: StudyJob) -> bool:
    """Return whether another row has already finished the job's search."""
    source = plan.search_to_share(job)
    return source is not None and plan.is_done(job, source)


def dry_run_study(plan: StudyPlan, jobs: list[StudyJob], launcher: list[str], workers: int) -> None:
    """Print each unfinished run's command, estimated time and disk space, and then the totals.

    If `workers` is 0, each run is measured under `launcher`, such as horovodrun. Otherwise a single
    process predicts each run's cost on `workers` ranks.
    """
    log, estimates = Log(has_file=False), []
    listed_searches = set[str]()
    estimator = _Estimator(plan, launcher, workers, log)
    for job in sorted(jobs, key=lambda job: job.number):
        remaining = plan.remaining_runs(job)
        title = f"{plan.title(job)}, {job.row.name}"
        log.info(title if remaining else f"{title}: done")
        for run in remaining:
            estimate, action = (
                estimator.estimate(job, run),
                shlex.join(build_command(run, launcher)),
            )
            if run is job.search:
                key = plan.shared_searches.key(job)
                if key in listed_searches or _has_finished_source(plan, job):
                    estimate = replace(estimate, seconds=0) if estimate else None
                    action = f"{run} is copied from a row that has the same search"
                listed_searches.add(key)
            estimates.append(estimate)
            log.info(f"  {estimate or 'unknown'}: {action}")
    log.info(
        f"Dry run; nothing was written. {len(estimates):,} run(s) are left. "
        f"{_describe_total(estimates)}"
    )
    if any(job.search and job.trainings for job in jobs):
        log.info(
            "Trainings that have not begun were measured on a random cell, not a searched one."
        )
