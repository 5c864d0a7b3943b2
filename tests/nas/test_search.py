"""End-to-end tests that run whole searches through search.py."""

import math
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from hvdarts import infer, search, train
from hvdarts.config.request import read_request
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.loaders.files.source import FileStore
from hvdarts.loaders.sets.detection import SAMPLE_DATA
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.nas.options import SearchOptions
from hvdarts.training.data import TrainingData
from hvdarts.training.schedules import Schedule
from hvdarts.utils.options import extract_options
from tests.support import (
    FIXTURES,
    ROOT,
    as_args,
    assert_same_run,
    checkpoint,
    error_message_of,
    launch_command,
    read_jsonl,
    run,
    run_many,
    running_process,
    status,
    train_in_process,
    wait_until,
)

SMALL = [
    *("--init-channels", 4, "--layers", 3, "--image-size", 28, "--global-batch-size", 12),
    *("--peak-lr", 0.05, "--num-workers", 0, "--no-cuda", "--epochs", 2),
]
FEW_CANDIDATES = ["--candidates", "none", "skip_connect", "max_pool_3x3", "dil_conv_3x3"]
USER_OPERATIONS = ["--operations", Path(__file__).with_name("useful_and_noise.py")]
# Second order, with gradient accumulation and a candidate that uses random numbers.
SECOND_ORDER = [
    "--recipe",
    "darts-v2",
    "--batch-size",
    6,
    *USER_OPERATIONS,
    "--candidates",
    "useful",
    "noise",
]


def search_here(*flags):
    """Run search.py in this process, and assert that it succeeds."""
    assert search.main(as_args(*flags)) == 0


def assert_same_search(folder, unbroken):
    """Assert that a search ended with the same weights, α, optimizers and cell as `unbroken`."""
    assert_same_run(folder, unbroken)
    actual, expected = (checkpoint(name)["task"] for name in (folder, unbroken))
    torch.testing.assert_close(actual["architecture"], expected["architecture"], rtol=0, atol=0)
    moments = (task["optimizer"].get("state", {}) for task in (actual, expected))
    torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert Path(folder, "genotype.json").read_text() == Path(unbroken, "genotype.json").read_text()


def test_search_writes_a_cell_and_prints_the_command_that_trains_it(photos, monkeypatch, capsys):
    read, real = set(), FileStore.read

    def watched(store, row, name):
        read.add(store.root.name)
        return real(store, row, name)

    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "read", watched)
        search_here(
            *SMALL, *FEW_CANDIDATES, "--data", photos, "--save", "my search", "--max-skips", 0
        )
    assert read == {"train"}
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    last, saved = read_jsonl("my search")[-1], checkpoint("my search")
    alpha = saved["task"]["architecture"]["alpha"].double().numpy()
    shares = np.exp(alpha) / np.exp(alpha).sum(2, keepdims=True)
    np.testing.assert_allclose(last["weights"]["reduce"], shares[1], atol=1e-6)
    assert last["entropy_normal"] == pytest.approx(-(shares[0] * np.log(shares[0])).sum(1).mean())
    # The architecture is in neither the weights' state dict nor their optimizer.
    assert not any("alpha" in key for key in saved["state_dict"])
    assert saved["task"]["optimizer"]["state"][0]["step"] == saved["progress"]["step"] == 6
    assert saved["data"]["counts"] == {"classes": 3, "train": 33, "val": 30}

    cells = resolve_arch("my search").cells
    assert cells == resolve_arch("my search/log.txt").cells == resolve_arch(last["genotype"]).cells
    assert "skip_connect" not in dict(cells.normal.edges)
    assert command[:2] == ["python", "train.py"]
    train_in_process(*command[2:], *SMALL, "--max-steps", 1, "--save", "trained")
    assert checkpoint("trained")["cell_origin"]["file"] == "my search/genotype.json"

    for main, flags, advice in (
        (train.main, ["--data", photos, "--save", "my search"], "--arch 'my search'"),
        (search.main, ["--data", photos, "--save", "trained"], "another command"),
        (infer.main, ["--checkpoint", "my search/checkpoint.pth.tar", "--data", photos], "--arch"),
        (search.main, [*SMALL, "--data", photos, "--save", "my search"], "--candidates"),
    ):
        assert advice in error_message_of(capsys, main, *flags)


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(SECOND_ORDER, marks=pytest.mark.slow),  # The SIGKILL test resumes it too.
        ["--recipe", "pc-darts", "--arch-start-epoch", 1, "--precision", "fp16", *FEW_CANDIDATES],
        ["--recipe", "msr-darts", "--train-portion", 0.5, "--candidates", "dil_conv_3x3"],
    ],
    ids=lambda method: method[1],
)
def test_each_method_resumes_exactly(photos, method):
    flags = [*SMALL, "--data", photos, *method]
    search_here(*flags, "--save", "unbroken", "--eval-steps", 4)
    search_here(*flags, "--save", "run", "--max-steps", 4)
    search_here(*flags, "--save", "run")
    assert_same_search("run", "unbroken")


# DARTS, except that it can be made to hang before its last step, so that no kill comes too late.
HANGING = """import os, pathlib, time
from hvdarts.nas import Method

class Hanging(Method):
    def before_step(self, judge, draws, progress):
        if progress.step == 6 and "HANG" in os.environ:
            pathlib.Path("hanging").touch()
            time.sleep(600)
"""


def test_search_killed_with_sigkill_resumes_to_the_same_bits(photos):
    Path("hanging.py").write_text(HANGING)
    flags = [*SMALL, *SECOND_ORDER, "--nodes", 2, "--data", photos, "--method", "hanging.py"]
    flags += ["--checkpoint-steps", 4, "--save"]
    command = [sys.executable, ROOT / "search.py", *flags, "run"]
    with running_process(command, env=os.environ | {"HANG": "1"}) as job:
        search_here(*flags, "unbroken")
        wait_until(lambda: Path("hanging").exists() and status("run")["step"] == 4, job)
        job.kill()
        assert job.wait() == -signal.SIGKILL
    # The checkpoint is from inside the second epoch, and the kill has lost step 5.
    assert status("run")["state"] == "running" and checkpoint("run")["progress"]["step"] == 4
    search_here(*flags, "run")
    assert_same_search("run", "unbroken")


def test_ranks_end_with_one_architecture_and_resume_exactly(two_ranks, photos):
    flags = [
        "search",
        *SMALL,
        "--data",
        photos,
        "--recipe",
        "darts-v2",
        *FEW_CANDIDATES[:3],
        "--save",
    ]
    commands = [[*flags, "unbroken"], ["stop-at", 5, *flags, "run"], [*flags, "run"]]
    ends, output = two_ranks(commands)
    # Only rank 0's architecture is saved, so one that had drifted would show after the resume.
    assert ends == [None] * 3 and "Stopped by SIGUSR1 at step 3" in output
    assert_same_search("run", "unbroken")


@pytest.mark.slow
def test_horovodrun_and_torchrun_give_the_same_search_and_resume_each_other(photos):
    flags = ["search", *SMALL, "--data", photos, "--recipe", "darts-v2", *FEW_CANDIDATES, "--save"]
    first, _ = run_many(2, [[*flags, "horovod"], ["stop-at", 3, *flags, "moved"]])
    assert 0 < checkpoint("moved")["progress"]["cursor"] < 33
    second, _ = run_many(2, [[*flags, "torch"], [*flags, "moved"]], "torchrun")
    assert not any(first + second)
    expected = checkpoint("horovod")
    for saved in map(checkpoint, ("torch", "moved")):
        torch.testing.assert_close(saved["state_dict"], expected["state_dict"])
        torch.testing.assert_close(saved["task"]["architecture"], expected["task"]["architecture"])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_search_killed_twice_ends_bit_identical(photos, ranks):
    flags = [ROOT / "search.py", *SMALL, "--data", photos, "--recipe", "darts-v2", "--epochs", 3]
    command = launch_command(ranks, *flags) if ranks > 1 else [sys.executable, *flags]
    command += ["--checkpoint-steps", 1, "--save"]
    run([*command, "unbroken"])
    for step in (2, 5):
        with running_process([*command, "run"]) as job:
            wait_until(lambda: status("run").get("step", 0) >= step, job)  # noqa: B023
        assert status("run")["state"] == "running"
    run([*command, "run"])
    assert_same_search("run", "unbroken")


def test_a_search_of_format_1_still_resumes_and_gives_its_cell():
    shutil.copytree(FIXTURES / "search-1", "run")
    first = read_jsonl("run")[0]
    assert resolve_arch("run").cells.normal.edges[:2] == [("skip_connect", 1), ("avg_pool_3x3", 0)]
    search_here("--resume", "--save", "run", "--data", FIXTURES / "format-1/pack", "--epochs", 2)
    assert [row["epoch"] for row in read_jsonl("run")] == [1, 2] and read_jsonl("run")[0] == first


def test_resumed_search_keeps_its_classes_when_the_class_list_is_deleted(photos):
    Path("list.txt").write_text("cow\nant\n")
    flags = [*SMALL, "--data", photos, "--candidates", "skip_connect", "max_pool_3x3", "--balance"]
    flags += ["--classes", "list.txt", "--train-fraction", 0.6, "--save", "run"]
    search_here(*flags, "--max-steps", 1)
    Path("list.txt").unlink()
    search_here(*flags)
    counts = checkpoint("run")["data"]["counts"]
    assert checkpoint("run")["classes"] == ["ant", "cow"] and counts["train"] + counts["val"] == 26


def test_beta_decay_pulls_the_architecture_down_from_the_second_epoch(photos):
    flags = [
        *SMALL,
        *FEW_CANDIDATES[:3],
        "--data",
        photos,
        "--recipe",
        "beta-darts",
        "--beta-decay",
        1e6,
    ]
    search_here(*flags, "--save", "run", "--max-steps", 3)
    first = checkpoint("run")["task"]
    search_here(*flags, "--save", "run", "--max-steps", 4)
    moment = checkpoint("run")["task"]["optimizer"]["state"][0]["exp_avg"]
    assert first["optimizer"]["state"][0]["exp_avg"].abs().max() < 1
    # The gradient of a mean of 14 log-sum-exps is softmax / 14, and Adam's first beta is 0.5.
    expected = 0.5 * 1e6 * first["architecture"]["alpha"].softmax(2) / 14
    torch.testing.assert_close(moment, expected, rtol=1e-3, atol=0)


def test_the_architecture_and_the_weights_learn_from_different_images(photos, monkeypatch):
    names, real = {}, TrainingData.feed

    def feed(data, steps, *others):
        steps = list(steps)
        indices = np.concatenate(
            [micro_batch for step in steps for micro_batch in step.micro_batches]
        )
        names.setdefault(data, set()).update(map(data.sources["train"].name, indices))
        return real(data, steps, *others)

    monkeypatch.setattr(TrainingData, "feed", feed)
    search_here(*SMALL, *FEW_CANDIDATES[:3], "--data", photos)
    weights, architecture = names.values()
    assert len(weights) == 33 and len(architecture) > 24 and not weights & architecture


def test_a_search_does_not_even_open_the_test_file():
    data = shutil.copytree(SAMPLE_DATA, "data")
    Path("data/t10k-images-idx3-ubyte.gz").write_bytes(b"unreadable")
    search_here(
        *SMALL, *FEW_CANDIDATES[:3], "--data", data, "--arch-portion", 0.01, "--max-steps", 1
    )
    assert checkpoint("runs/search-darts-seed2")["data"]["counts"]["val"] < 50


def test_a_collapsed_cell_gets_a_warning_with_the_remedies_that_fit(photos, capsys):
    flags = [*SMALL, "--data", photos, "--max-steps", 1]
    search_here(*flags, *FEW_CANDIDATES[:3])
    warning = capsys.readouterr().err
    assert "the search collapsed: 8 of the normal cell's 8 edges are skip connections" in warning
    assert "--max-skips 2" in warning and "--recipe pc-darts" in warning
    search_here(*flags, "--candidates", "max_pool_3x3", "--recipe", "pc-darts")
    warning = capsys.readouterr().err
    assert "--arch-start-epoch" in warning
    assert "--max-skips" not in warning and "--recipe pc-darts" not in warning


def test_a_random_cell_needs_no_data_and_follows_the_seed(capsys):
    for folder, seed in (("a", 1), ("b", 1), ("c", 2), ("a", 1)):
        search_here("--recipe", "random", "--seed", seed, "--save", folder)
    a, b, c = (resolve_arch(folder).cells for folder in "abc")
    assert a == b != c and status("a")["state"] == "finished"
    flags = ["--recipe", "random", "--seed", 3, "--save", "a"]
    assert "another run or cell" in error_message_of(capsys, search.main, *flags)
    for main in (search.main, train.main):
        assert "holds a cell" in error_message_of(capsys, main, "--save", "a")


def options_for(traits=DataTraits(32), **flags):
    """Return the resolved options of a search with these flags, on eight ranks."""
    return resolve(read_request({"data": "x"} | flags, SearchOptions), 8, traits)


def test_recipes_use_their_papers_learning_rates():
    darts = extract_options(Schedule, options_for())
    expected = [0.001 + 0.012 * (1 + math.cos(math.pi * epoch / 50)) for epoch in range(50)]
    assert list(map(darts.lr_at, range(50))) == pytest.approx(expected)
    large = options_for(DataTraits(classes=1000), recipe="pc-darts")
    assert (large.partial_channels, large.arch_start_epoch, large.train_portion) == (2, 35, 0.1)
    assert extract_options(Schedule, large).lr_at(1) == pytest.approx(0.2)
    assert options_for(DataTraits(64, is_imagenet=True), recipe="pc-darts").partial_channels == 4
    assert options_for(recipe="pc-darts", epochs=10).arch_start_epoch == 3


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--arch DARTS", "--arch does not apply"),
        ("--exchange local", "--exchange does not apply"),
        ("--candidates sep_conv_3x4", "Did you mean sep_conv_3x3"),
        ("--recipe msr-darts --unrolled", "--unrolled needs"),
        ("--arch_start_epoch 2", "no epoch to learn in"),
        ("--train_portion 0.9 --arch_portion 0.2", "over 1"),
        ("--candidates none skip_connect --max-skips 7", "--max-skips 7 cannot be met"),
        ("--recipe random --candidates skip_connect --max-skips 0", "cannot be met"),
        ("--recipe random --method gradient", "learns nothing"),
        ("--recipe msr-darts --arch-learning-rate 0.1", "--arch-learning-rate needs"),
        ("--candidates none", "--candidates has no operation"),
        ("--candidates skip_connect skip_connect", "names skip_connect more than once"),
        ("--layers 2", "at least 3"),
        ("--partial-channels 3", "multiple of 3"),
        ("--recipe msr-darts --candidates none sep_conv_3x3", "names none, but MSR-DARTS"),
        ("--recipe msr-darts --space s2", "--space names skip_connect, but MSR-DARTS"),
        ("--recipe fair-darts --space nb201 --derive edge", "NAS-Bench-201 has one"),
        ("--recipe pdarts", "has 3 stages, so --epochs 2 is too few"),
        ("--recipe darts-pt", "Add --init-from"),
        ("--init-from nowhere", "holds no supernet"),
        ("--threshold 0.5", "--threshold needs another method"),
        ("--recipe random --samples 5", "--samples needs another method"),
        ("--method p-darts", "Did you mean pdarts"),
        ("--space s9", "FILE.toml"),
        ("--space s2 --candidates sep_conv_3x3", "has its own candidates"),
        ("--space s1 --nodes 3", "has its own nodes"),
        ("--max-params lots", "--max-params lots is not a count"),
        ("--recipe-version 2", "does not apply"),
        ("--learning_rate 0.1", "--peak-lr"),
    ],
)
def test_bad_flags_are_refused_with_a_message_that_names_the_fault(photos, flags, expected, capsys):
    assert expected in error_message_of(
        capsys, search.main, *SMALL, "--data", photos, *flags.split()
    )
    assert not Path("runs").exists()
