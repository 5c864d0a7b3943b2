"""--dry-run: the jobs, and the sum of their runs' own dry runs. It writes nothing."""

import re
import shlex
import tempfile
from dataclasses import dataclass

from hvdarts.nas.plan import LEFT_OUT
from hvdarts.runfolder.log import Log
from hvdarts.runtime.stopping import StopRequests
from hvdarts.tools.study.jobs import Job, Run
from hvdarts.tools.study.launching import command_of, follow
from hvdarts.tools.study.plan import Plan
from hvdarts.utils.durations import format_duration, parse_duration
from hvdarts.utils.errors import UsageError


@dataclass(frozen=True)
class Estimate:
    seconds: float = 0
    mebibytes: float = 0

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.seconds + other.seconds, self.mebibytes + other.mebibytes)

    def __str__(self) -> str:
        return f"{format_duration(self.seconds)}, {self.mebibytes:,.1f} MiB"


def read_estimate(output: str) -> Estimate:
    """From what training/dry_run.py prints. A random draw has neither line."""
    time = re.search(r"  Time: (?:(\d+)d )?([\d:]+) ", output)
    disk = re.search(r"  Disk: ([\d,.]+) MiB", output)
    seconds = parse_duration(f"{time[1] or 0}-{time[2]}") if time else 0
    return Estimate(seconds, float(disk[1].replace(",", "")) if disk else 0)


class _Estimator:
    """Runs that differ only in their seed, name or searched cell are measured once."""

    def __init__(self, plan: Plan, launcher: list[str], workers: int, log: Log) -> None:
        self.plan, self.workers, self.log = plan, workers, log
        self.launcher = [] if workers else launcher
        self._known: dict[str, Estimate] = {}

    def of(self, job: Job, run: Run) -> Estimate:
        if not run.status():
            stands_in = job.search and run is not job.search
            cell = {"arch": self.plan.rows[job.row.name].stand_in} if stands_in else {}
            run = run.with_settings(seed=0, name="", **cell)
        key = repr((run.command, sorted(run.settings.items())))
        if key not in self._known:
            self._known[key] = self._measure(run.with_settings(dry_run=self.workers))
        return self._known[key]

    def _measure(self, run: Run) -> Estimate:
        def look() -> None:
            self.log.bar(f"Measuring {run}", 0, 1)

        with tempfile.TemporaryFile() as output:
            ending = follow(command_of(run, self.launcher), output, StopRequests(None, None), look)
        self.log.close_bar()
        if ending.code:
            cause = ending.said("error") or ending.output.splitlines() or ["It was killed."]
            raise UsageError(f"The dry run of {run} failed: {cause[-1]}")
        if LEFT_OUT in ending.output:
            self.log.say(f"  {run}: {LEFT_OUT}")
        return read_estimate(ending.output)


def dry_run(plan: Plan, jobs: list[Job], launcher: list[str], workers: int) -> None:
    log, total, count = Log(kept=False), Estimate(), 0
    estimator = _Estimator(plan, launcher, workers, log)
    for job in jobs:
        left = plan.left(job)
        log.say(f"Job {job.number} of {len(plan.jobs)}, {job.row.name}" + ": done" * (not left))
        for run in left:
            total, count = total + (own := estimator.of(job, run)), count + 1
            log.say(f"  {own}: {shlex.join(command_of(run, launcher))}")
    log.say(
        f"Dry run; nothing was written. {count:,} run(s) are left. One after another they take "
        f"{format_duration(total.seconds)}, and their checkpoints {total.mebibytes:,.1f} MiB."
    )
    if any(job.search for job in jobs):
        log.say("A random cell stood in for each searched one.")
