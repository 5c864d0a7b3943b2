"""Tests of search warnings, which flag a cell that is untrained, diverged or collapsed."""

import json
import math
from pathlib import Path

import pytest

from hvdarts import search
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.nas.results import search_warnings
from hvdarts.runfolder.progress import RunProgress
from tests.nas.test_search import FEW_CANDIDATES, SMALL, options_for, search_here
from tests.support import as_args, status

SOUND = resolve_arch("DARTS_V2").cells.to_dict()
POOLS = SOUND | {"normal": [("max_pool_3x3", 0), ("skip_connect", 1)] * 4}
SKIPPED = {"train_loss": 0.0, "train_top1": 0.0}


def row(epoch, **changes):
    metrics = {"train_loss": 1.0, "train_top1": 50.0, "val_loss": 1.0}
    return {"epoch": epoch, "step": 10 * epoch, "cells": SOUND, **metrics, **changes}


@pytest.mark.parametrize(
    ("recipe", "history", "mid_epoch", "expected"),
    [
        ("darts", [row(1)], [], []),
        ("darts", [], [row(1)], []),
        ("darts", [], [row(1, **SKIPPED)], ["random"]),
        ("pc-darts", [row(15)], [], ["random"]),
        ("pc-darts", [row(15)], [row(16)], []),
        ("msr-darts", [], [row(1)], ["random"]),
        ("msr-darts", [row(1)], [], []),
        ("darts", [row(1), row(2, val_loss=math.nan)], [], ["diverged"]),
        ("darts", [row(1), row(2, **SKIPPED)], [], ["diverged"]),
        ("darts", [row(1, train_loss=1e6)], [], ["diverged"]),
        ("darts", [row(1, val_loss=math.inf, cells=POOLS), row(2)], [], []),
        ("darts", [row(1, val_loss=None, cells=POOLS)], [], ["diverged", "collapsed"]),
        ("random", [], [], []),
    ],
)
def test_search_warnings_follow_from_the_recorded_metrics(recipe, history, mid_epoch, expected):
    progress = RunProgress(history=history, evaluations=mid_epoch)
    warnings = search_warnings(options_for(recipe=recipe), progress, learns=recipe != "msr-darts")
    assert all(word in warning for word, warning in zip(expected, warnings, strict=True))


def stored_doubts(folder):
    return json.loads(Path(folder, "genotype.json").read_text()).get("doubts")


def test_a_cell_is_marked_as_random_until_the_architecture_learns(photos, capsys):
    flags = [*SMALL, "--data", photos, "--candidates", "dil_conv_3x3", "--arch-start-epoch", 1]
    search_here(*flags, "--save", "run", "--max-steps", 3)
    (warning,) = stored_doubts("run")
    assert (
        "random" in warning and f"this cell may be unreliable: {warning}" in capsys.readouterr().err
    )
    search_here(*flags, "--save", "run", "--max-steps", 4)
    assert stored_doubts("run") is None and "unreliable" not in capsys.readouterr().err


def test_diverged_search_fails_and_fails_again_when_rerun(photos, capsys):
    flags = [
        *SMALL,
        *FEW_CANDIDATES,
        "--data",
        photos,
        "--epochs",
        1,
        "--peak-lr",
        1e12,
        "--grad-clip",
        0,
    ]
    for _ in range(2):
        assert search.main(as_args(*flags, "--save", "run")) == 1
        output = capsys.readouterr()
        assert "diverged" in output.err and "To train" not in output.out
        assert status("run")["state"] == "failed" and "diverged" in stored_doubts("run")[0]


def test_random_search_gets_no_collapse_warning():
    search_here("--recipe", "random", "--candidates", "max_pool_3x3", "--save", "run")
    search_here("--recipe", "darts", "--method", "random", "--data", "elsewhere", "--save", "other")
    assert json.loads(Path("other/genotype.json").read_text())["recipe"] == "random"
    assert stored_doubts("run") is None
