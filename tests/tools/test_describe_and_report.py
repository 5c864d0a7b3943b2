"""Tests of `hvdarts describe`, and of the basic output of `hvdarts report`."""

import csv
import re
import statistics
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from hvdarts import genotypes
from hvdarts.tools import describe, report
from tests.support import TINY, as_args, checkpoint, error_message_of, read_jsonl, train_in_process

HOSTILE = "=<script>_x&50%|"


def test_describe_prints_counts_and_edges_and_draws_the_cells(capsys):
    assert describe.main(["nasnet", "--output", "cells.svg"]) == 0
    output = capsys.readouterr().out
    assert "5,564,320" in output and "604,031,616" in output and "nodes 4, 5, 6" in output
    texts = [text.text for text in ElementTree.parse("cells.svg").findall(".//{*}text")]
    assert [text for text in texts if "_" in text] == [
        name for name, _ in genotypes.NASNet.normal + genotypes.NASNet.reduce
    ]
    assert "--output" in error_message_of(capsys, describe.main, "resnet18", "--output", "x.svg")


def test_max_mult_adds_gives_describe_and_training_the_same_width(photos, capsys):
    shape = ["--layers", 3, "--image-size", 32, "--max-mult-adds", "1M"]
    assert describe.main(as_args("MSRDARTS", "--classes", 3, *shape)) == 0
    for steps in (1, 2):
        train_in_process(
            "--data", photos, "--batch-size", 8, *shape, "--max-steps", steps, "--save", "run"
        )
    saved = checkpoint("run")
    assert f"--init-channels {saved['network']['init_channels']}." in capsys.readouterr().out
    assert 0.7e6 < saved["cost"]["mult_adds"] <= 1e6


def test_report_groups_seeds_notes_differences_and_escapes_names(photos, capsys, monkeypatch):
    flags = [*TINY, "--data", photos, "--epochs", 2]
    for seed in (0, 1):
        train_in_process(*flags, "--seed", seed, "--save", f"s{seed}")
    train_in_process(*flags, "--wd", 0.01, "--max-steps", 7, "--save", HOSTILE)
    for suffix in ("md", "csv", "tex", "html"):
        assert report.main(["s0", HOSTILE, "s1", "--output", f"r.{suffix}"]) == 0
    seeds, single = csv.DictReader(Path("r.csv").read_text().splitlines())
    best = [max(row["val_top1"] for row in read_jsonl(name)) for name in ("s0", "s1")]
    assert (float(seeds["best_top1"]), float(seeds["best_top1_std"])) == pytest.approx(
        (statistics.mean(best), statistics.stdev(best))
    )
    assert (seeds["seeds"], seeds["notes"], seeds["paper_top1"]) == ("2", "weight-decay=0.0003", "")
    assert (single["run"], single["notes"]) == (
        f"'{HOSTILE}",
        "unfinished: 1 of 2 epochs; weight-decay=0.01",
    )
    assert r"=\<script\>\_x\&50%\|" in Path("r.md").read_text()
    assert r"=\textless{}script\textgreater{}\_x\&50\%\textbar{}" in Path("r.tex").read_text()
    page = Path("r.html").read_text()
    assert (
        "<script" not in page
        and "src=" not in page
        and len(re.findall("<path [^>]*clip-path[^>]*stroke-width: 1.1", page)) == 12  # 3 runs.
        and "normal cell" in page
    )
    assert page.count('class="notes"') == 2 and "weight-decay=0.01" in page
    assert "not a run folder" in error_message_of(capsys, report.main, photos)
    assert "does not exist" in error_message_of(capsys, report.main, "rnus/*")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert report.main(["s0", HOSTILE]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(set(map(len, lines[:3]))) == 1 and lines[2].startswith(HOSTILE)


def test_report_shows_the_paper_score_only_for_the_papers_cell_data_and_recipe(photos, capsys):
    train_in_process(*TINY, "--data", photos, "--recipe", "darts", "--epochs", 1, "--save", "run")
    content = checkpoint("run")
    content["provenance"]["data"]["counts"] = {"classes": 1000, "train": 1_281_167, "val": 50_000}
    for recipe, shown in (("darts", True), ("pdarts", False)):
        content["options"]["recipe"] = recipe
        torch.save(content, "run/checkpoint.pth.tar")
        capsys.readouterr()
        assert report.main(["run"]) == 0
        row = capsys.readouterr().out
        assert (" 73.3 |" in row) == ("global batch 12 (paper" in row) == shown
        assert "(paper: DARTS_V2)" not in row  # The same cell under another spelling.
