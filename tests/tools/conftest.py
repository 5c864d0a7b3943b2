"""Fixtures for the tests of `hvdarts study`."""

import os
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest

from hvdarts import cli
from hvdarts.runtime.exits import mark_files_changed
from hvdarts.tools.figures import style
from hvdarts.tools.study import figures, launching


@pytest.fixture
def drawing(monkeypatch):
    """Leave figures empty, which saves seconds, except inside `with drawing():`."""
    real_render, is_on = style.render, []

    def render(draw, *formats):
        return real_render(draw, *formats) if is_on else [b"<svg/>" for _ in formats]

    @contextmanager
    def switched_on():
        is_on.append(True)
        yield
        is_on.clear()

    monkeypatch.setattr(style, "render", render)
    monkeypatch.setattr(figures, "render", render)
    return switched_on


@pytest.fixture
def launched(monkeypatch, drawing):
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
