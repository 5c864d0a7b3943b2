"""Tests of how `hvdarts report` groups runs, selects columns, names splits and shows searches."""

import csv
import json
import math
import re
import shutil
import statistics
import subprocess
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

from hvdarts import search
from hvdarts.models.latency import UnrepeatableTiming
from hvdarts.tools import report
from hvdarts.tools.comparison.edges import edge_charts
from hvdarts.tools.comparison.results import ImageSet
from hvdarts.tools.comparison.runs import read_run
from hvdarts.training.final_score import current_test_identity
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


@contextmanager
def edited(folder):
    """Yield the content of a run's latest checkpoint, and save it afterwards."""
    content = checkpoint(folder)
    yield content
    torch.save(content, f"{folder}/checkpoint.pth.tar")


def record_failure(folder, reason):
    path = Path(folder, "status.json")
    status = json.loads(path.read_text()) | {"state": "failed", "reason": reason}
    path.write_text(json.dumps(status))


def edit_test(folder, **values):
    path = Path(folder, "test.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def faint_curves(page):
    """Return the faint lines in a page's charts. A chart clips its lines, unlike its legend."""
    return re.findall(r"<path [^>]*clip-path[^>]*stroke-opacity: 0\.3;[^>]*>", page)


def report_text(suffix, *flags):
    """Run `hvdarts report`, and return the text of the file that it writes with this suffix."""
    assert report.main([*flags, "--output", f"r.{suffix}"]) == 0
    return Path(f"r.{suffix}").read_text()


def table(*flags):
    """Run `hvdarts report`, and return the rows of its CSV as dicts."""
    return list(csv.DictReader(report_text("csv", *flags).splitlines()))


def assert_in_every_form(capsys, folders, *phrases):
    """Check that all five forms of the table show `phrases`, though --columns omits the notes."""
    flags = [*folders, "--columns", "name,test_top1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "read_run", cache(report.read_run))
        texts = [report_text(suffix, *flags) for suffix in ("md", "csv", "tex", "html")]
        patch.setattr("sys.stdout.isatty", lambda: True)
        assert report.main(flags) == 0
    for text in (*texts, capsys.readouterr().out):
        assert all(phrase in text.replace("\\", "") for phrase in phrases), text


def test_failed_diverged_and_unfinished_runs_are_named_and_left_out_of_the_mean(
    capsys, monkeypatch
):
    monkeypatch.setattr(report, "read_run", cache(report.read_run))  # Reading takes most time.
    folders = [variant("a", 60.0), variant("b", 70.0, seed=1)]
    folders += [variant(name, 99.0, seed=seed) for seed, name in enumerate("cdefg", 2)]
    with edited("c") as content:
        content["progress"]["history"][-1]["val_loss"] = math.nan
    edit_test("d", loss=None)
    with edited("e") as content:
        content["progress"]["epoch"] = 0
    record_failure("f", "Out of memory.")
    with edited("g") as content:
        content["progress"]["history"][-1]["train_loss"] = 1e9
    (row,) = table(*folders)
    counts = [row[key] for key in ("run", "seeds", "failed", "diverged", "unfinished")]
    assert counts == ["a, b", "2", "1", "3", "1"] and row["test_top1"] == "65.0"
    notes = ("1 of 7 seeds failed: Out of memory (f)", "3 of 7 seeds diverged", "seeds unfinished")
    assert_in_every_form(capsys, folders, *notes)
    page = report_text("html", "a", "c")
    assert "no score: c (diverged)" in page and len(faint_curves(page)) == 2  # Loss and lr.
    for alone in table(*"cdefg", "--no-group", "--columns", "seeds,best_top1,test_interval"):
        assert (alone["seeds"], alone["best_top1"], alone["test_interval"]) == ("0", "", "")


def test_run_that_failed_before_its_first_checkpoint_counts_in_its_row():
    Path("early").mkdir()
    for name in ("config.toml", "status.json"):
        shutil.copy(f"control1/{name}", "early")
    record_failure("early", "No GPU.")
    (row,), (alone,) = table("early", "control0"), table("early")
    assert (row["seeds"], row["notes"]) == ("1", "1 of 2 seeds failed: No GPU (early)")
    assert (alone["name"], alone["seeds"], alone["notes"]) == ("random", "0", "failed: No GPU")
    assert "failed: No GPU" in report_text("html", "early")


def test_scores_on_other_test_images_are_not_averaged_ranked_or_subtracted(capsys):
    scores = {"a": 60.0, "b": 90.0, "c": 80.0, "d": 70.0}
    for seed, (folder, top1) in enumerate(scores.items()):
        with edited(variant(folder, top1, seed=seed)) as content:
            content["provenance"]["cell_origin"] = {}
    edit_test("b", image_set="relabelled")
    for folder in "cd":  # As an earlier release wrote them.
        values = json.loads(Path(folder, "test.json").read_text())
        del values["image_set"]
        Path(folder, "test.json").write_text(json.dumps(values))
    edit_test("control0", top1=65.0)
    rows = table(*scores, "control0", "--sort", "test_top1")
    assert [(row["run"], row["test_top1"], row["vs_random"]) for row in rows] == [
        ("control0", "65.0", ""),
        ("a", "60.0", "-5.0"),
        ("b", "90.0", ""),
        ("c, d", "75.0", ""),
    ]
    assert "not compared with random" in rows[2]["notes"] and rows[2]["test_set"] == "relabelled"
    assert "did not record its test images" in rows[3]["notes"]
    assert_in_every_form(capsys, ["a", "b"], "the rows differ in their test images or labels")


def test_runs_that_were_validated_differently_do_not_share_a_row():
    folders = [variant(name, seed=seed) for seed, name in enumerate("abc")]
    with edited("b") as content:  # As after --eval-steps in a launch before the last.
        progress = content["progress"]
        progress["evaluations"] = [progress["history"][0] | {"step": 1, "val_top1": 0.0}]
    with edited("c") as content:
        content["provenance"]["data"]["content"] = ""
    _, often, unknown, flagged = table(*folders, variant("d", seed=3, eval_steps=1))
    assert "validated more often" in often["notes"] and "differ in eval-steps" in flagged["notes"]
    assert "may differ in their validation images" in unknown["notes"]
    assert report_text("html", "a", "c").count("<h3>Validated on") == 2


def test_runs_share_a_row_only_if_their_preprocessing_gives_the_same_pixels():
    with edited(variant("old")) as content:
        content["format_version"] = 2
        del content["preprocessing"]["crop_mode"], content["preprocessing"]["crop_pct"]
    modes = ("center", "squash", "border")
    for seed, mode in enumerate(modes, 1):
        with edited(variant(mode, seed=seed)) as content:
            settings = content["preprocessing"]
            settings |= {"crop_mode": mode, "crop_pct": settings["image_size"] / settings["resize"]}
    rows = table("old", *modes)
    assert [row["run"] for row in rows] == ["old, center", "squash", "border"]
    assert "they resize or crop images differently" in rows[1]["notes"]


@pytest.mark.slow
def test_train_fraction_ablation_is_ranked_by_its_test_scores_only(photos):
    flags = ["--arch", "drawn0", "--train-fraction", 0.5, "--save", "half"]
    train_in_process(*training_flags(photos), *flags)
    whole, half = (read_run(folder).scores for folder in ("control0", "half"))
    assert not whole.validation_set.matches(half.validation_set)
    edit_test("control0", top1=40.0)
    edit_test("half", top1=60.0)
    rows = table("control0", "half", "--sort", "test_top1")
    assert [row["run"] for row in rows] == ["half", "control0"]


def test_hash_of_whole_images_counts_only_if_both_sets_have_one():
    old, new = ImageSet("a", 9), ImageSet("a", 9, "x")
    assert old.matches(new) and new.matches(old) and new.matches(new)
    others = ImageSet("a", 9, "y"), ImageSet("a", 8, "x"), ImageSet("b", 9, "x")
    assert not any(map(new.matches, others))


def test_cell_given_as_text_is_a_retraining_and_not_another_search():
    folders = [variant("a", 60.0), variant("b", 70.0, seed=1), variant("c", seed=2)]
    with edited("b") as content:
        content["provenance"]["cell_origin"] = {}
    (row,) = table("b", "a")
    assert (row["searches"], row["seeds"], row.get("search_sd")) == ("1", "2", None)
    with edited("c") as content:  # Another method found the same cell.
        content["provenance"]["cell_origin"]["recipe"] = "darts"
    assert [row["method"] for row in table(*folders)] == ["random", "", "darts"]


def test_warnings_of_any_retraining_and_a_broken_budget_reach_every_form(capsys):
    with edited(variant("again", name="random", seed=1)) as content:
        content["provenance"]["doubts"] = ["it was searched with other code"]
        content["provenance"]["cell_origin"]["budget"] = {"max_params": 100}
    edit_test("again", chose_epoch=True)
    notes = ("with search seed 0: it was searched with other code", "budget of 100 parameters")
    assert_in_every_form(capsys, ["control0", "control1", "again"], *notes, "is optimistic")
    for folder in ("drawn0", "searched"):
        path = Path(folder, "genotype.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"doubts": ["it is odd"]}))
        assert "it is odd" in table(folder, "--columns", "cell")[0]["notes"]


def test_latency_is_of_the_runs_own_weights_and_is_refused_if_it_does_not_repeat(
    monkeypatch, capsys
):
    timed = []
    monkeypatch.setattr("hvdarts.tools.comparison.runs.require_onnx", lambda purpose: None)
    target = "hvdarts.tools.comparison.runs.measure_latency"
    monkeypatch.setattr(target, lambda network: timed.append(network) or 1.5)
    (row,) = table(variant("a"), variant("b", seed=1), "--latency")
    (network,), saved = timed, torch.load("a/model_best.pth.tar")["state_dict"]
    assert row["latency_ms"] == "1.5"
    assert all(torch.equal(value, saved[key]) for key, value in network.state_dict().items())
    monkeypatch.setattr(target, mock.Mock(side_effect=UnrepeatableTiming("Busy.")))
    assert "Busy." in error_message_of(capsys, report.main, "a", "--latency")


def test_cells_of_one_name_share_a_row_only_if_sampled_with_the_same_settings(capsys):
    both, other = table("control0", "control1", "control2")
    assert (both["run"], both["cell"], both["seeds"]) == ("control0, control1", "2 cells", "2")
    assert "2 different cells, found by random with seeds 0, 1" in both["notes"]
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


def test_same_command_scores_again_if_the_test_images_changed_or_were_not_recorded(photos, capsys):
    data = shutil.copytree(photos, Path("data"))
    flags = [*training_flags(data), "--arch", "drawn0", "--save", "control0"]
    experiment, path = read_run("control0").experiment, Path("control0/test.json")
    first = json.loads(path.read_text())
    assert current_test_identity(experiment) == first["image_set"]
    edit_test("control0", image_set="", top1=1.0)
    train_in_process(*flags)
    assert json.loads(path.read_text()) == first
    one, other, *_ = sorted((data / "val").iterdir())  # Swap the labels of two test classes.
    for source, target in ((one, "spare"), (other, one), ("spare", other)):
        Path(source).rename(target)
    train_in_process(*flags)
    second = json.loads(path.read_text())
    assert second["image_set"] != first["image_set"] and second["loss"] != first["loss"]
    assert "have changed" in capsys.readouterr().out


def test_splits_are_named_and_a_stale_test_score_is_not_shown():
    (row,), test = table("control0"), json.loads(Path("control0/test.json").read_text())
    expected = (test["balanced_top1"], read_jsonl("control0")[0]["val_balanced_top1"])
    found = (float(row["test_balanced_top1"]), float(row["best_balanced_top1"]))
    assert found == pytest.approx(expected)
    splits = (row["val_split"], row["test_split"], row["test_chose_epoch"])
    assert splits == ("held out of train", "val", "no")
    with edited(shutil.copytree(FIXTURES / "format-1/run", "old")) as content:
        content["options"]["epochs"] = content["progress"]["epoch"]  # It then has a score.
    text = report_text("md", "control0", "old")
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
    titles = re.findall(">([^<]*→[^<]*)</text>", page)
    cell, inputs = json.loads(Path("searched/genotype.json").read_text()), ("c[k-2]", "c[k-1]")
    assert len(titles) == 28 and {title for title in titles[14:] if ":" in title} == {
        f"{(*inputs, 2, 3, 4)[source]} → {i // 2 + 2}: {name}"
        for i, (name, source) in enumerate(cell["reduce"])
    }
    last_edge = edge_charts(read_run("searched"), "reduce")[-1]
    ends = {series.label: series.points[-1].y for series in last_edge.series}
    assert ends == dict(zip(CANDIDATES, history[-1]["weights"]["reduce"][-1], strict=True))


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex and pdftotext",
)
@pytest.mark.parametrize("packages", ["ifthen", "booktabs", "booktabs,graphicx"])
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
    assert re.search(r"ours.50% & more\w? +65.00 ± 7.07", text) and "--x \\hline" in text
