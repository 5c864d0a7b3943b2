"""Fixtures for the tests of `hvdarts study`."""

import os
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest

from hvdarts import cli
from hvdarts.runtime.exits import mark_files_changed
from hvdarts.tools.study import launching


@pytest.fixture
def launched(monkeypatch):
    """Run the study's jobs in this process, and return a list of the started runs' folders."""
    folders = []

    def run_in_this_process(words, variables, *_):
        folders.append(words[-1].removeprefix("--save=study/"))
        with (
            mock.patch.dict(os.environ, variables),
            redirect_stdout(StringIO()),
            redirect_stderr(StringIO()),
        ):
            code = cli.main([Path(words[1]).stem, *words[2:]])
        mark_files_changed()  # The run has reset this flag, which it shares with the study here.
        return code

    monkeypatch.setattr(launching, "_run_process", run_in_this_process)
    monkeypatch.setattr("hvdarts.training.dry_run.TIMING_SECONDS", 0.1)
    return folders
