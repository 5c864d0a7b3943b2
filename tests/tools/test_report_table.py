"""Tests of how `hvdarts report` groups runs, selects columns, names splits and shows searches."""

import csv
import json
import re
import shutil
import statistics
import subprocess
from contextlib import chdir
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from hvdarts import search
from hvdarts.tools import report
from tests.support import (
    FIXTURES,
    TINY,
    as_args,
    checkpoint,
    error_message_of,
    read_jsonl,
    train_in_process,
)

OURS = "ours_50% & more"
CANDIDATES = ["none", "skip_connect", "dil_conv_3x3"]


def training_flags(photos):
    """Return the flags of a one-epoch training that has a test split."""
    flags = ["--layers", 1, "--epochs", 1, "--num-workers", 0, "--val-batch-size", 32]
    return [*TINY, *flags, "--data", photos, "--val-from-train", 0.3]


@pytest.fixture(scope="module")
def made(photos, tmp_path_factory):
    """A folder with three random cells, a training of each, and one search."""
    folder = tmp_path_factory.mktemp("runs")
    with chdir(folder):
        for seed, more in ((0, []), (1, []), (2, ["--max-skips", 0])):
            flags = ["--recipe", "random", "--seed", seed, *more, "--save", f"drawn{seed}"]
            assert search.main(as_args(*flags)) == 0
            flags = ["--arch", f"drawn{seed}", "--name", "random", "--save", f"control{seed}"]
            train_in_process(*training_flags(photos), *flags)
        flags = ["--init-channels", 4, "--layers", 3, "--image-size", 28, "--epochs", 2]
        flags += ["--global-batch-size", 32, "--peak-lr", 0.05, "--num-workers", 0, "--no-cuda"]
        flags += ["--data", photos, "--candidates", *CANDIDATES, "--save", "searched"]
        assert search.main(as_args(*flags)) == 0
    return folder


@pytest.fixture(autouse=True)
def runs(made, temporary_cwd):
    """Copy the example runs into the test's working directory."""
    shutil.copytree(made, ".", dirs_exist_ok=True)


def variant(folder, top1=50.0, **options):
    """Copy the run control0 to `folder`, with other options and another test score."""
    shutil.copytree("control0", folder)
    content = checkpoint(folder)
    content["options"] |= {"name": OURS} | options
    torch.save(content, f"{folder}/checkpoint.pth.tar")
    edit_test(folder, top1=top1)
    return folder


def edit_test(folder, **values):
    path = Path(folder, "test.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def report_text(suffix, *flags):
    """Run `hvdarts report`, and return the text of the file that it writes with this suffix."""
    assert report.main([*flags, "--output", f"r.{suffix}"]) == 0
    return Path(f"r.{suffix}").read_text()


def table(*flags):
    """Run `hvdarts report`, and return the rows of its CSV as dicts."""
    return list(csv.DictReader(report_text("csv", *flags).splitlines()))


def test_cells_of_one_name_share_a_row_only_if_sampled_with_the_same_settings(capsys):
    both, other = table("control0", "control1", "control2")
    assert (both["run"], both["cell"], both["seeds"]) == ("control0, control1", "2 cells", "2")
    assert "2 different cells, from the recipe random with seeds 0, 1" in both["notes"]
    assert "not averaged with other runs of this name (they differ in arch)" in other["notes"]
    sizes = [checkpoint(f"control{seed}")["cost"]["parameters"] / 1e6 for seed in (0, 1)]
    assert float(both["parameters_m"]) == pytest.approx(statistics.mean(sizes), abs=1e-6)
    assert float(both["parameters_m_std"]) == pytest.approx(statistics.stdev(sizes), abs=1e-6)
    (narrow,) = table("control0", "control1", "--columns", "name,best_top1")
    assert "the mean of 2 runs of 2 different cells" in narrow["notes"]
    content = checkpoint("control1")
    content["options"]["name"] = None
    torch.save(content, "control1/checkpoint.pth.tar")
    assert len(table(variant("nameless", name=None), "control1")) == 2


def test_search_warning_names_its_seed_in_a_row_of_several_searches():
    content = checkpoint("control1")
    content["provenance"]["doubts"] = ["it has collapsed"]
    torch.save(content, "control1/checkpoint.pth.tar")
    (both,), (one,) = table("control0", "control1"), table("control1")
    assert "with search seed 1: it has collapsed" in both["notes"]
    assert "this cell may be unreliable" in one["notes"]


def test_report_selects_columns_sorts_rows_and_shows_error_rates(capsys):
    folders = [variant("a", 60.0), variant("b", 70.0, seed=1), variant("c", 90.0, weight_decay=1.0)]
    flags = ["--columns", "name,test_top1,notes", "--sort", "test_top1", "--error"]
    first, second, last = table("drawn0", *folders, *flags)
    assert list(first) == ["name", "test_top1_error", "test_top1_error_std", "notes"]
    assert [row["test_top1_error"] for row in (first, second, last)] == ["10.0", "35.0", ""]
    assert float(second["test_top1_error_std"]) == pytest.approx(50**0.5)
    assert first["name"] == second["name"] == OURS and "differ in weight-decay" in first["notes"]
    assert "Did you mean test_top1?" in error_message_of(
        capsys, report.main, "a", "--sort", "testtop1"
    )
    assert "--error" in error_message_of(capsys, report.main, "a", "--columns", "test_top1_error")


def test_finished_run_can_be_renamed_and_keeps_the_new_name(photos):
    for flags in (["--name", OURS], []):
        train_in_process(*training_flags(photos), "--arch", "drawn0", "--save", "control0", *flags)
        (row,) = table("control0")
        assert row["name"] == OURS and row["test_top1"]


def test_splits_are_named_and_a_stale_test_score_is_not_shown():
    (row,), test = table("control0"), json.loads(Path("control0/test.json").read_text())
    expected = (test["balanced_top1"], read_jsonl("control0")[0]["val_balanced_top1"])
    found = (float(row["test_balanced_top1"]), float(row["best_balanced_top1"]))
    assert found == pytest.approx(expected)
    splits = (row["val_split"], row["test_split"], row["test_chose_epoch"])
    assert splits == ("held out of train", "val", "no")
    text = report_text("md", "control0", str(FIXTURES / "format-1/run"))
    assert "held out of the training split, which also chose the best epoch (random)" in text
    assert "validation split, which had no part in choosing" in text and "not recorded" in text
    assert "Test balanced" not in text  # The classes are the same size.
    edit_test("control0", balanced_top1=12.34)
    assert " 12.34 " in report_text("md", "control0")
    edit_test("control0", step=test["step"] - 1)
    assert "test_top1" not in table("control0")[0]
    (row,) = table("control0", "control1", "--columns", "test_top1,notes")
    assert row["test_top1"] == "" and "only 1 of 2 runs have a test score" in row["notes"]


def test_search_report_charts_its_edges_and_shows_no_trained_scores():
    searched, drawn, trained = table("searched", "drawn0", "drawn1", "control0")
    history = read_jsonl("searched")
    assert float(searched["supernet_top1"]) == pytest.approx(history[-1]["val_top1"])
    assert trained["supernet_top1"] == "" and drawn["cell"] == "2 cells"
    for name in ("best_top1", "last_top1", "test_top1", "parameters_m", "mult_adds_m"):
        assert searched[name] == drawn[name] == "" != trained[name]
    assert "normal cell" in report_text("html", "drawn0")
    page = report_text("html", "searched")
    assert "<script" not in page and "Validation top-1" not in page
    charts = [ElementTree.fromstring(svg) for svg in re.findall("<svg width.*?</svg>", page)]
    edges = [chart for chart in charts if "→" in chart[0].text]
    cell, inputs = json.loads(Path("searched/genotype.json").read_text()), ("c[k-2]", "c[k-1]")
    assert len(edges) == 28 and {c[0].text for c in edges[14:] if ":" in c[0].text} == {
        f"{(*inputs, 2, 3, 4)[source]} → {i // 2 + 2}: {name}"
        for i, (name, source) in enumerate(cell["reduce"])
    }
    # Read the last edge's final weights back, by the labels of its axis.
    ticks = [t for t in edges[-1].iter("text") if t.get("text-anchor") == "end"]
    (y0, low), (y1, high) = ((float(t.get("y")) - 4, float(t.text)) for t in (ticks[0], ticks[-1]))
    ends = {p[0].text: float(p.get("points").split(",")[-1]) for p in edges[-1].iter("polyline")}
    drawn = [low + (high - low) * (ends[name] - y0) / (y1 - y0) for name in CANDIDATES]
    assert drawn == pytest.approx(history[-1]["weights"]["reduce"][-1], abs=(high - low) / 200)


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex and pdftotext",
)
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_pdflatex_compiles_the_table(packages):
    folders = [variant("a", 60.0), variant("b", 70.0, seed=1), "searched", "drawn0"]
    folders.append(variant("c", name="[β] ±→× é --x \\hline ^~#${`}"))
    assert r"\toprule" in report_text("tex", *folders, "--columns", "name,test_top1,notes")
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
        r"\begin{table}\centering\input{r.tex}\caption{Ours}\end{table}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, input=b"", timeout=120)
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], text=True)
    assert re.search(r"ours.50% & more +65.00 ± 7.07", text) and "--x \\hline" in text
