"""Tests of the JSON report that a launched search or training hands back to its study."""

import os
import sys
from pathlib import Path

import pytest

from hvdarts.runfolder.log import Log
from hvdarts.runtime import job_report
from hvdarts.runtime.job_report import REPORT_VARIABLE, JobReport, RunEstimate, read_job_report
from hvdarts.runtime.stopping import StopRequests
from hvdarts.tools.study.launching import launch_and_wait
from tests.support import LAUNCHERS, ROOT, TINY, launch_command


@pytest.fixture
def report_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(REPORT_VARIABLE, str(tmp_path))
    return tmp_path


def launch(command):
    """Start `command` as a study starts a run, and return how it ended."""
    Path("report").mkdir()
    with open("output.txt", "wb") as output:
        return launch_and_wait(
            command, {}, output, Path("report"), StopRequests(None, None), lambda: None
        )


def test_report_holds_the_last_state_the_warnings_and_the_estimate(report_folder):
    job_report.record_state("running", "")
    Log().warn("two\nlines")
    Log().info("warning: a note that only looks like a warning")
    Log(False).warn("from a rank other than 0")
    job_report.record_estimate(90.5, 1024)
    job_report.record_state("stopped", "the time limit")
    assert read_job_report(report_folder) == JobReport(
        state="stopped",
        reason="the time limit",
        warnings=["two\nlines"],
        estimate=RunEstimate(90.5, 1024),
    )


def test_missing_and_truncated_values_are_none(report_folder):
    (report_folder / "node-1.jsonl").write_text('{"event": "estimate", "time": 1, "seconds": 3')
    report = read_job_report(report_folder)
    assert (report.state, report.error, report.estimate) == (None, None, None)


def test_failing_rank_is_preferred_to_the_collectives_that_it_broke(report_folder):
    job_report.record_error("A collective failed.", rank=0, is_rank_lost=True)
    assert read_job_report(report_folder).error == "A collective failed."
    job_report.record_error("Out of memory.", rank=3)
    job_report.record_error("A collective failed.", rank=1, is_rank_lost=True)
    assert read_job_report(report_folder).error == "On rank 3: Out of memory."


def test_unwritable_report_does_not_end_the_job(monkeypatch, capsys):
    monkeypatch.setenv(REPORT_VARIABLE, "missing")
    Log().warn("still shown")
    assert capsys.readouterr().err == "warning: still shown\n" and not os.listdir()


def test_error_of_another_rank_reaches_the_study():
    script = (
        f"import os, sys; sys.path.insert(0, {str(ROOT)!r}); "
        "os.environ.update(HOROVOD_SIZE='2', HOROVOD_RANK='1'); "
        "from hvdarts.runtime.exits import run_command; run_command(lambda: 1 // 0)"
    )
    outcome = launch([sys.executable, "-c", script])
    assert outcome.exit_code == 1 and outcome.failure.startswith("On rank 1: ZeroDivisionError: ")
    assert os.listdir() == ["output.txt"]


def test_killed_job_is_said_to_have_reported_no_error():
    script = "import os; print('error: only printed', flush=True); os.kill(os.getpid(), 9)"
    outcome = launch([sys.executable, "-c", script])
    assert outcome.report == JobReport()
    assert outcome.failure.startswith("it ended with exit code 1 and reported no error.")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_launcher_passes_the_report_folder_to_every_rank(photos, launcher):
    faulty = [ROOT / "tests/ranks/faulty.py", "raise", 2, 2]
    flags = [*TINY, "--data", photos, "--save", "run"]
    outcome = launch(launch_command(2, *faulty, *flags, launcher=launcher))
    assert outcome.exit_code == 1 and outcome.report.state is not None
    assert outcome.failure == "On rank 1: ZeroDivisionError: a planted bug"
