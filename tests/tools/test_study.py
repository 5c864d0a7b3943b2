"""Tests of `hvdarts study`. For speed, most of them run the study's jobs in the test's process."""

import csv
import json
import os
import random
import re
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdarts import cli
from hvdarts.config.options import TrainOptions
from hvdarts.loaders.sets.detection import SAMPLE_DATA
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.runtime.job_report import record_state, record_warning
from hvdarts.tools.study import command, launching
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.tools.study.jobs import StudyRun
from hvdarts.tools.study.launching import build_command
from hvdarts.tools.study.options import StudyOptions
from hvdarts.tools.study.plan import make_plan
from hvdarts.tools.study.rows import read_study
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import OptionParser
from tests.support import (
    FIXTURES,
    HOROVODRUN,
    ROOT,
    SHARED,
    as_args,
    checkpoint,
    error_message_of,
    needs_shared,
    read_jsonl,
    run,
    running_process,
)

TOP = """data = "{}"
val_from_train = 0.3
seeds = 2
init_channels = 4
layers = 3
image_size = 28
global_batch_size = 12
peak_lr = 0.05
epochs = 1
num_workers = 0
cuda = false
[search]
nodes = 1
space = "s2"
edge_normalisation = true
[train]
auxiliary = false
"""
ROWS = """[rows."Ours & $(co)"]
search = { recipe = "pc-darts", max_params = "2.2K" }
[rows.Random]
search = { recipe = "random" }
"""
GIVEN = '[rows.Given]\ntrain = { arch = "DARTS_V2" }\nseeds = 1\n'
FLAGS = ["study.toml", "--save", "study"]


def table(folder="study"):
    return list(csv.DictReader(Path(folder, "table.csv").read_text().splitlines()))


def test_study_writes_its_tables_and_later_runs_only_new_jobs(photos, launched, drawing, capsys):
    Path("study.toml").write_text(TOP.format(photos) + ROWS)
    assert command.main([*FLAGS, "--job", "2"]) == 0
    assert launched == ["Random/search-0", "Random/train-0-0"]
    assert "3 of its trainings are not in this table" in Path("study/table.tex").read_text()
    assert not Path("study/figures").exists()
    with drawing():
        assert command.main(FLAGS) == 0 and len(launched) == 8
    assert "Test top-1 (%)" in Path("study/figures/scores.svg").read_text()
    assert "Ours &amp; $(co)" in Path("study/figures/curve-train-val_top1.svg").read_text()
    ours, control = table()
    assert (ours["name"], ours["method"], ours["searches"]) == ("Ours & $(co)", "pc-darts", "2")
    assert float(ours["search_hours"]) > 0 == float(control["search_hours"])
    difference = float(ours["test_top1"]) - float(control["test_top1"])
    assert float(ours["vs_random"]) == pytest.approx(difference, abs=1e-5)
    for seed in (0, 1):
        trained = checkpoint(f"study/Ours_co_/train-{seed}-0")
        assert trained["cost"]["parameters"] <= 2200 and trained["options"]["seed"] == seed
        assert trained["options"]["arch"] == resolve_arch(f"study/Ours_co_/search-{seed}").text()
    assert r"Ours \& \$(co)" in Path("study/table.tex").read_text()
    first, rest = Path("study/report.html").read_text().split("<details>")
    assert "Vs random" in first and "Last top-1" not in first and "Last top-1" in rest
    assert "Ours &amp; $(co), seed 1 (cell-" in rest

    launched.clear()
    Path("study.toml").write_text(TOP.format(photos) + ROWS + "retrain_seeds = 2\n" + GIVEN)
    assert command.main(FLAGS) == 0
    assert launched == ["Random/train-0-1", "Given/train-0-0", "Random/train-1-1"]
    assert [row["seeds"] for row in table()] == ["2", "4", "1"] and table()[2]["test_interval_low"]

    Path("study.toml").write_text(TOP.format(photos) + "weight_decay = 0.1\n" + ROWS)
    assert "train.weight_decay (unset then, 0.1 now)" in error_message_of(
        capsys, command.main, *FLAGS
    )


def test_study_of_an_earlier_release_resumes_in_the_second_stage_of_a_search(launched):
    shutil.copytree(FIXTURES / "format-2", ".", dirs_exist_ok=True)
    stored = [read_jsonl(f"study/Staged/{name}")[0] for name in ("search-1", "train-0-0")]
    assert command.main(FLAGS) == 0 and launched == ["Staged/search-1", "Staged/train-1-0"]
    first, *later = read_jsonl("study/Staged/search-1")
    assert first == stored[0] and [row["stage"] for row in later] == [2, 3]
    assert checkpoint("study/Staged/train-1-0")["cost"]["parameters"] <= 900
    assert [(row["method"], row["searches"]) for row in table()] == [("pdarts", "2")]
    for network in ("model.safetensors", "study/Staged/train-0-0/model_best.pth.tar"):
        flags = ["--checkpoint", network, "--data", "pack", "--no-cuda", "--num-workers", 0]
        assert cli.main(as_args("infer", *flags, "--output", "score.json")) == 0
        score = json.loads(Path("score.json").read_text())
        assert score["loss"] == pytest.approx(stored[1]["val_loss"], rel=1e-4)


def test_study_of_an_earlier_release_with_a_users_method_is_not_taken_for_changed(launched):
    """That release stored max_damaged, and hashed a file of hvdarts along with the method."""
    shutil.copytree(FIXTURES / "format-2", ".", dirs_exist_ok=True)
    folder = "user-study/Fair/search-0"
    assert len(checkpoint(folder)["provenance"]["method"]) == 2
    assert command.main(["user-study.toml", "--save", "user-study"]) == 0
    assert [row["method"] for row in table("user-study")] == ["fair.py"]
    flags = ["--resume", "--save", folder, "--data", "pack", "--method", "fair.py", "--no-cuda"]
    assert cli.main(as_args("search", *flags, "--epochs", 2, "--num-workers", 0)) == 0
    assert list(checkpoint(folder)["provenance"]["method"]) == ["fair.py"]


def test_study_refuses_a_begun_row_whose_search_now_starts_from_another(launched, capsys):
    shutil.copytree(FIXTURES / "format-2", ".", dirs_exist_ok=True)
    shutil.copytree("user-study/Fair/search-0", "other")
    study = Path("user-study.toml")
    study.write_text(study.read_text().replace("nodes = 1", 'nodes = 1, init_from = "other"'))
    message = error_message_of(capsys, command.main, study, "--save", "user-study")
    assert "search.init_from (unset then, other now)" in message and not launched


def test_small_images_get_the_recipe_that_a_search_advises():
    rows = '[rows.A]\nsearch = { recipe = "random", space = "nb201", nodes = 3 }\n'
    Path("study.toml").write_text(TOP.format(SAMPLE_DATA) + rows + GIVEN)
    plan = make_plan(Path("study.toml"), Path("study"), 1, StudyOptions(dry_run=0))
    assert [job.trainings[0].settings["recipe"] for job in plan.jobs[:2]] == ["nb201", "cifar10"]


def test_failed_job_is_named_and_the_other_jobs_still_run(photos, launched, capsys):
    bad = '[rows.Bad]\nsearch = { peak_lr = 1e12, grad_clip = 0, space = "darts" }\nseeds = 1\n'
    Path("study.toml").write_text(TOP.format(photos) + bad + GIVEN)
    message = error_message_of(capsys, command.main, *FLAGS, code=1)
    assert "Job 1 of 2, Bad/search-0: The search diverged" in message
    assert launched == ["Bad/search-0", "Given/train-0-0"]
    failed, given = table()
    assert (failed["name"], failed["seeds"], failed["test_top1"]) == ("Bad", "0", "")
    assert failed["notes"].startswith("failed: Its search failed") and given["test_top1"]
    latex = Path("study/table.tex").read_text()
    assert re.search(r"(?s)Bad(\\textsuperscript\{.\}).*\1\\,Failed: Its search failed", latex)


def test_dry_run_adds_up_the_estimates_and_writes_nothing(photos, launched, capsys):
    Path("study.toml").write_text(TOP.format(photos) + ROWS)
    assert command.main([*FLAGS, "--dry-run"]) == 0 and os.listdir() == ["study.toml"]
    output = capsys.readouterr().out
    *parts, total = (float(size) for size in re.findall(r"([\d.]+) MiB", output))
    assert "Job 4 of 4" in output and len(parts) == 8 and total == pytest.approx(sum(parts))
    assert total > 0 and len(launched) == 3  # Similar runs are measured once.


def fake_runs(monkeypatch, run_body):
    """Replace every run by `run_body()`, which may write a report and returns the exit code."""

    def run_process(words, variables, *_):
        with mock.patch.dict(os.environ, variables):
            return run_body()

    monkeypatch.setattr(launching, "_run_process", run_process)


def test_missing_estimate_is_shown_as_unknown(photos, monkeypatch, capsys, tmp_path_factory):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("logs")))
    fake_runs(monkeypatch, lambda: 0)
    Path("study.toml").write_text(TOP.format(photos) + GIVEN)
    assert command.main([*FLAGS, "--dry-run"]) == 0
    output, warning = capsys.readouterr()
    assert "  unknown: " in output and "are unknown" in output and "MiB" not in output
    assert Path(re.search(r"reported no estimate\. See (.*)\.", warning)[1]).is_file()


def test_run_that_dies_without_a_report_is_named_with_its_log(photos, monkeypatch, capsys):
    fake_runs(monkeypatch, lambda: 1)
    Path("study.toml").write_text(TOP.format(photos) + GIVEN)
    Path("study/Given/train-0-0").mkdir(parents=True)
    Path("study/Given/train-0-0/status.json").write_text('{"state": "failed", "reason": "Stale."}')
    message = error_message_of(capsys, command.main, *FLAGS, code=1)
    assert "exit code 1 and reported no error" in message and "Stale" not in message
    assert "See study/Given/train-0-0/output.txt." in message


@pytest.mark.parametrize(
    ("reason", "exit_code", "runs"), [("the STOP file", 1, 2), ("the time limit", 75, 1)]
)
def test_stop_file_ends_one_run_and_a_time_limit_ends_the_study(
    photos, monkeypatch, capsys, reason, exit_code, runs
):
    def stopped_run():
        record_warning("the same each time")
        record_state("stopped", reason)
        return 75

    run_body = mock.Mock(side_effect=stopped_run)
    fake_runs(monkeypatch, run_body)
    Path("study.toml").write_text(TOP.format(photos) + GIVEN + "retrain_seeds = 2\n")
    assert command.main(FLAGS) == exit_code and run_body.call_count == runs
    output = "".join(capsys.readouterr())
    assert f"topped by {reason}" in output
    assert output.count("the same each time") == 1


def test_all_errors_come_in_one_message_before_any_job_starts(photos, launched, capsys):
    rows = """[rows.A]
search = { recipe = "pc-dart" }
train = { epoch = 3, global_batch_size = 999 }
[rows.B]
train = { arch = "DRATS_V2", unrolled = true }
launcher = "rm -r"
[rows.C]
search = { val_from_train = 0.05 }
max_mult_adds = "1M"
[rows.D]
search = { max_params = "10" }
[rows.E]
[rows.F]
search = { init_from = "one" }
"""
    Path("study.toml").write_text(TOP.format(photos) + rows)
    message = error_message_of(capsys, command.main, *FLAGS)
    for named in (
        *("Did you mean pc-darts", "Did you mean epochs", "batch of 999", "Did you mean DARTS_V2"),
        *("a setting of search.py", "launcher cannot be set", "guided its search", "one thing to"),
        *("The lowest possible limit", "rows.E has no network", "are not independent"),
    ):
        assert named in message
    assert not launched and os.listdir() == ["study.toml"]


@given(st.text(st.characters(exclude_characters="\0"), max_size=20), st.booleans())
def test_any_setting_survives_the_command_line_unchanged(name, flip):
    given = {"name": name, "flip": flip, "mean": (0.1, 0.2, 0.3)}
    _, _, *flags = build_command(StudyRun("train", given, Path("-x")), [])
    assert OptionParser(TrainOptions, "", None).parse_options(flags) == given | {"save": "-x"}


KEYS = st.sampled_from(["rows", "search", "train", "A", "seeds", "epochs", "recipe", "arch", "x"])


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(
            st.lists(KEYS, min_size=1, max_size=4),
            st.sampled_from(["1", '"darts"', "[1]", "{}", "true"]),
        )
    )
)
def test_any_study_file_gives_rows_or_a_usage_error(lines):
    Path("s.toml").write_text("\n".join(f"{'.'.join(keys)} = {value}" for keys, value in lines))
    try:
        errors = StudyErrors("s.toml")
        rows = read_study(Path("s.toml"), errors).rows
        errors.raise_if_any()
    except UsageError as error:
        assert str(error).startswith("s.toml")
    else:
        assert rows and all("train" in row.settings for row in rows)


def assert_kills_change_no_score(study, kills, delays):
    """Run a study unbroken and again with kills, and assert that both end with the same table.

    `study` is the command up to --save. Each kill comes after a random share of the unbroken
    study's time, between the two `delays`.
    """
    began, rng = time.monotonic(), random.Random(0)
    run([*study, "unbroken"])
    length = time.monotonic() - began
    for kill in range(kills):  # In turn: kill all processes, kill only the study, send SIGTERM.
        with running_process([*study, "study"]) as job:
            time.sleep(rng.uniform(*delays) * length)
            if kill % 3 and job.poll() is None:
                job.send_signal((signal.SIGKILL, signal.SIGTERM)[kill % 3 - 1])
                assert job.wait(120) in (-signal.SIGKILL, -signal.SIGTERM, 75, 0)
    run([*study, "study"])
    timed = dict.fromkeys(("run", "device_hours", "search_hours"))
    assert [row | timed for row in table()] == [row | timed for row in table("unbroken")]


@pytest.mark.slow
def test_study_killed_at_random_moments_under_a_launcher_ends_with_the_same_scores(photos):
    Path("study.toml").write_text(TOP.format(photos).replace("epochs = 1", "epochs = 6") + ROWS)
    launcher = ["--launcher", f"{HOROVODRUN} --gloo -np 2"]
    study = as_args(sys.executable, ROOT / "cli.py", "study", "study.toml", *launcher, "--save")
    assert_kills_change_no_score(study, kills=6, delays=(0.1, 0.25))


@pytest.mark.slow
@needs_shared
def test_study_in_the_manual_runs_and_the_pretrained_network_wins():
    page = (ROOT / "docs/study.md").read_text("utf-8")
    Path("study.toml").write_text(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[0])
    Path("flowers").symlink_to(SHARED / "data/flowers")
    run([sys.executable, ROOT / "cli.py", "study", *FLAGS], seconds=3600)
    *searched, pretrained = table()
    assert [row["method"] for row in searched] == ["pc-darts", "random"]
    assert float(pretrained["test_top1"]) > max(float(row["test_top1"]) for row in searched)
