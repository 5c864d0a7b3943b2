"""Lets a search or training run report its outcome to the `hvdarts study` command.

That command starts the run with a folder's path in $HVDARTS_JOB_REPORT. Each rank writes JSON lines
to its own file in the folder. If the variable is unset, nothing is written.
"""

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

REPORT_VARIABLE = "HVDARTS_JOB_REPORT"


@dataclass(frozen=True)
class RunEstimate:
    """The time and the checkpoint disk space that a run will need, as predicted by --dry-run."""

    seconds: float
    disk_bytes: int


@dataclass
class JobReport:
    """The outcome of one search or training command, as its ranks reported it.

    A field is None if no rank reported it.
    """

    state: str | None = None  # As in status.json, but never left over from an earlier launch.
    reason: str | None = None
    error: str | None = None
    scoring_error: str | None = None  # Why a finished training's test split was not scored.
    warnings: list[str] = field(default_factory=list)
    estimate: RunEstimate | None = None
    caveats: list[str] = field(default_factory=list)  # What the estimate leaves out.


def _append(event: str, **values: object) -> None:
    folder = os.environ.get(REPORT_VARIABLE)
    if not folder:
        return
    # Each rank has its own file, since NFS can lose appends that several machines make to one file.
    # Each line is written at once, so it survives if the rank is killed.
    path = Path(folder, f"{socket.gethostname()}-{os.getpid()}.jsonl")
    # A report that cannot be written must not end the job. The study says that it is missing.
    with suppress(OSError), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"event": event, "time": time.time(), **values}) + "\n")


def record_state(state: str, reason: str) -> None:
    _append("state", state=state, reason=reason)


def record_warning(text: str) -> None:
    _append("warning", text=text)


def record_error(text: str, rank: int = 0, is_rank_lost: bool = False) -> None:
    """Report a fatal error's message to the `hvdarts study` command that started this run, if any.

    Pass `is_rank_lost=True` if this rank failed only because another rank died.
    """
    _append("error", text=text, rank=rank, is_rank_lost=is_rank_lost)


def record_scoring_error(text: str) -> None:
    _append("scoring_error", text=text)


def record_estimate(seconds: float, disk_bytes: int) -> None:
    _append("estimate", **asdict(RunEstimate(seconds, disk_bytes)))


def record_caveat(text: str) -> None:
    """Report a cost that --dry-run's time estimate omits to the parent `hvdarts study`, if any."""
    _append("caveat", text=text)


def _read_events(folder: Path) -> Iterator[dict[str, Any]]:
    for path in sorted(folder.glob("*.jsonl")):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # A kill or a full disk may have cut the line short.
                yield json.loads(line)


def read_job_report(folder: Path) -> JobReport:
    """Merge the JSON-lines files that a run's ranks wrote in `folder` into one report."""
    report, errors = JobReport(), []
    for entry in sorted(_read_events(folder), key=lambda entry: entry["time"]):
        match entry["event"]:
            case "state":
                report.state, report.reason = entry["state"], entry["reason"]
            case "warning":
                report.warnings.append(entry["text"])
            case "error":
                errors.append(entry)
            case "scoring_error":
                report.scoring_error = entry["text"]
            case "estimate":
                report.estimate = RunEstimate(entry["seconds"], entry["disk_bytes"])
            case "caveat" if entry["text"] not in report.caveats:  # Every rank may report it.
                report.caveats.append(entry["text"])
    if errors:
        # An original error says more than one that merely follows from another rank's failure.
        causes = [error for error in errors if not error["is_rank_lost"]]
        last = (causes or errors)[-1]
        report.error = f"On rank {last['rank']}: {last['text']}" if last["rank"] else last["text"]
    return report
