"""Tests that stopping a training run or a search, anywhere and in any way, leaves no trace."""

import itertools
import json
import shutil
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hvdarts import search, train
from hvdarts.exchange.flat import FlatNetwork
from hvdarts.runfolder import rotation
from hvdarts.runtime.stopping import StopRequests
from hvdarts.training.compiling import CompiledNetwork
from tests.support import as_args, assert_same_run, checkpoint, read_jsonl, status, write_photos

# Two epochs of three steps, on 9 training images.
COMMON = [
    *("--network", "cifar", "--init-channels", 2, "--layers", 3, "--image-size", 28),
    *("--epochs", 2, "--peak-lr", 0.05, "--val-batch-size", 3, "--num-workers", 0, "--no-cuda"),
]
CELL = "|nor_conv_1x1~0|+|skip_connect~0|none~1|+|skip_connect~0|none~1|nor_conv_1x1~2|"
TRAINING = [*COMMON, "--arch", CELL, "--no-auxiliary", "--global-batch-size", 3]
SEARCH = [*COMMON, "--global-batch-size", 2, "--nodes", 1, "--train-portion", 0.67]
SEARCH += ["--candidates", "skip_connect", "dil_conv_3x3"]
COMMANDS = {
    "plain": (train.main, TRAINING),
    "averaged": (train.main, [*TRAINING, "--eval-steps", 2, "--ema", 0.5, "--balance"]),
    "probe": (train.main, [*TRAINING, "--linear-probe", "--optimizer", "muon", "--ema", 0.5]),
    "local": (train.main, [*TRAINING, "--exchange", "local", "--local-steps", 2]),
    "overlap": (train.main, [*TRAINING, "--exchange", "overlap", "--local-steps", 1, "--ema", 0.5]),
    "darts": (search.main, [*SEARCH, "--eval-steps", 4, "--arch-learning-rate", 0.1]),
    "rsps": (search.main, [*SEARCH, "--recipe", "rsps"]),
}
# A run polls for stop requests after each step, and after each batch that it scores.
STOPS = st.one_of(
    st.tuples(st.just("max-steps"), st.integers(1, 6)),
    st.tuples(st.sampled_from(["request", "crash"]), st.integers(1, 20)),
    st.tuples(st.just("crash in a save"), st.integers(1, 4)),
)


class Crash(BaseException):
    """Ends a run at once, as a kill does."""


def launch(command, folder, data, kind=None, at=None):
    """Run a command in this process, and stop it in the way that `kind` names at moment `at`."""
    main, flags = COMMANDS[command]
    flags = as_args(*flags, "--data", data, "--save", folder)
    calls = itertools.count(1)

    def poll(_):
        if next(calls) < at:
            return None
        if kind == "crash":
            raise Crash
        return "a test"

    def write(real_write, *arguments):
        if next(calls) >= at:
            raise Crash
        return real_write(*arguments)

    with pytest.MonkeyPatch.context() as patch, suppress(Crash):
        if kind == "max-steps":
            flags += ["--max-steps", str(at)]
        elif kind == "crash in a save":
            for name in ("write_atomically", "open_atomically"):
                patch.setattr(rotation, name, partial(write, getattr(rotation, name)))
        elif kind:
            patch.setattr(StopRequests, "reason", poll)
        assert main(flags) in ((0, 75) if kind == "request" else (0,))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_photos(tmp_path_factory.mktemp("stops"), counts=(3, 4))
    for image in folder.glob("val/*/0[23].jpg"):
        (folder / "test" / image.parent.name).mkdir(parents=True, exist_ok=True)
        image.rename(folder / "test" / image.parent.name / image.name)
    return folder


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    """Return a function that gives the folder of a command's run that was never stopped."""

    @cache
    def folder_of(command):
        folder = tmp_path_factory.mktemp(command) / "run"
        launch(command, folder, data)
        return folder

    return folder_of


def without_timings(value):
    """Return nested dicts and lists without the entries that depend on the clock or the path."""
    if isinstance(value, list):
        return list(map(without_timings, value))
    if isinstance(value, dict):
        skipped = ("time", "images_per_s", "data_wait", "exchange", "checkpoint", "seconds")
        return {key: without_timings(item) for key, item in value.items() if key not in skipped}
    return round(value, 9) if isinstance(value, float) else value


def results(folder):
    """Return a run's test score or derived cell, and its validations inside epochs."""
    names = {path.name for path in Path(folder).iterdir()}
    (name,) = names & {"test.json", "genotype.json"}
    evaluations = read_jsonl(folder, "evaluations.jsonl") if "evaluations.jsonl" in names else None
    final = json.loads(Path(folder, name).read_text())
    return without_timings([final, evaluations, status(folder)["best_top1"]])


def assert_stops_leave_no_trace(command, stops, data, unbroken):
    shutil.rmtree("run", ignore_errors=True)
    for kind, at in stops:
        launch(command, "run", data, kind, at)
    launch(command, "run", data)
    expected = unbroken(command)
    assert_same_run("run", expected)
    assert results("run") == results(expected)
    for name in ("checkpoint.pth.tar", "model_best.pth.tar"):
        ours, theirs = checkpoint("run", name), checkpoint(expected, name)
        assert ours["progress"]["step"] == theirs["progress"]["step"]
        for key in ("state_dict", "training_state_dict"):
            torch.testing.assert_close(ours.get(key), theirs.get(key), rtol=0, atol=0)
        alphas = (content.get("task", {}).get("architecture") for content in (ours, theirs))
        torch.testing.assert_close(*alphas, rtol=0, atol=0)


@settings(max_examples=3)
@given(st.just("averaged"), st.lists(STOPS, min_size=1, max_size=2))
@example("overlap", [("max-steps", 1)])
@example("probe", [("request", 2), ("request", 24), ("crash", 26)])
@example("darts", [("max-steps", 2), ("request", 3)])
def test_a_stopped_run_ends_as_an_unbroken_one(data, unbroken, command, stops):
    assert_stops_leave_no_trace(command, stops, data, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
@settings(max_examples=20)
@given(stops=st.lists(STOPS, min_size=1, max_size=4))
def test_every_command_survives_many_stops(data, unbroken, command, stops):
    assert_stops_leave_no_trace(command, stops, data, unbroken)


def test_max_steps_prints_a_score_and_leaves_a_network_to_try(data, capsys):
    launch("plain", "run", data, "max-steps", 2)
    (row,) = read_jsonl("run", "evaluations.jsonl")
    assert f"Validation at step 2: top-1 {row['val_top1']:.2f}%" in capsys.readouterr().out
    assert row["provisional"] and status("run")["best_top1"] == row["val_top1"]
    assert checkpoint("run", "model_best.pth.tar")["progress"]["step"] == 2


def test_a_run_killed_in_its_only_save_still_gets_a_test_score(data, monkeypatch):
    monkeypatch.setitem(COMMANDS, "short", (train.main, [*TRAINING, "--epochs", 1]))
    launch("short", "run", data, "crash in a save", 2)
    assert not Path("run/checkpoint.pth.tar").exists()
    launch("short", "run", data)
    assert json.loads(Path("run/test.json").read_text())["step"] == 3


def test_the_retry_after_a_failed_compile_draws_the_same_dropout():
    draws = []

    def forward_backward():
        draws.append(torch.rand(4))
        if len(draws) == 1:
            raise OSError("no compiler")

    compiled = CompiledNetwork(None, FlatNetwork(torch.nn.Linear(1, 1)), [], lambda text: None)
    compiled.sizes = [2]  # As after torch.compile, which is slow to import.
    torch.manual_seed(5)
    compiled.with_eager_fallback(forward_backward)()
    assert draws[0].equal(draws[1])
