"""Tests of the defaults that follow the size of the data, and of runs that began without them."""

from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hvdarts.config.data_defaults import with_data_defaults
from hvdarts.config.notices import optimizer_notices
from hvdarts.config.request import read_request
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.config.resuming import FirstLaunch, resumed_options
from hvdarts.training.schedules import Schedule
from hvdarts.utils.options import extract_options, to_toml
from tests.config.test_notices_and_defaults import request_for
from tests.support import checkpoint, train_in_process

FLOWERS = DataTraits(images=800)


def started(line, traits=FLOWERS, workers=1):
    """Return a new run's options, and the record of its first launch."""
    request = with_data_defaults(request_for(line), traits, workers)
    return resolve(request, workers, traits), FirstLaunch.of(request, workers)


@pytest.mark.parametrize(
    ("traits", "expected"),
    [
        (DataTraits(images=20), ("small", 20, 100)),
        (FLOWERS, ("small", 32, 100)),
        (DataTraits(images=99_999), ("small", 128, 60)),
        (DataTraits(images=100_000), ("msr-darts", 128, 300)),
        (DataTraits(images=9469, is_imagenet=True, all_classes=10), ("small", 32, 100)),
        (DataTraits(images=64_000, is_imagenet=True, all_classes=1000), ("msr-darts", 128, 300)),
    ],
)
def test_the_number_of_images_chooses_the_recipe(traits, expected):
    options, _ = started("", traits)
    assert (options.recipe, options.global_batch_size, options.epochs) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", (32, 0.05, "muon", 0.8)),
        ("--global-batch-size 64", (64, 0.1, "muon", 0.8)),
        ("--batch-size 8", (16, 0.025, "muon", 0.8)),
        ("--batch-size 16 --learning-rate 0.01", (32, 0.02, "sgd", None)),
        ("--batches-per-allreduce 2", (64, 0.1, "muon", 0.8)),
        ("--peak-lr 0.3", (32, 0.3, "sgd", None)),
        ("--momentum 0", (32, 0.05, "sgd", None)),
        ("--weight-decay 0.001", (32, 0.05, "sgd", None)),
        ("--peak-lr 0.3 --optimizer muon", (32, 0.3, "muon", 0.8)),
        ("--optimizer adamw --peak-lr 0.001", (32, 0.001, "adamw", None)),
        ("--recipe msr-darts", (256, 0.2, "sgd", None)),
        ("--recipe-version 1", (256, 0.2, "sgd", None)),
        ("--recipe fast --recipe-version 1", (1024, 0.8, "sgd", None)),
        ("--pretrained", (32, 2e-4, "adamw", None)),
        ("--pretrained --global-batch-size 128", (128, 4e-4, "adamw", None)),
        ("--pretrained --optimizer sgd", (32, 0.01, "sgd", None)),
        ("--pretrained --peak-lr 0.01", (32, 0.01, "sgd", None)),
        ("--pretrained --recipe-version 1 --global-batch-size 64", (64, 0.02, "sgd", None)),
    ],
)
def test_flags_keep_their_meaning_and_a_run_resumes_and_repeats_with_its_settings(line, expected):
    options, first = started(line, workers=2)
    chosen = options.global_batch_size, options.peak_lr, options.optimizer, options.bias_lr
    assert chosen == expected
    grown = DataTraits(images=150_000)
    assert resumed_options(request_for(line), options, first, 3, grown, "run") == options
    Path("config.toml").unlink(missing_ok=True)
    Path("config.toml").write_text(to_toml(asdict(options)), "utf-8")
    repeated = with_data_defaults(read_request({"config": "config.toml"}), FLOWERS, 2)
    assert replace(resolve(repeated, 2, FLOWERS), config=None) == options


@pytest.mark.parametrize("line", ["", "--recipe fast", "--pretrained", "--freeze-epochs 2"])
def test_the_command_of_an_earlier_release_resumes_its_run(line):
    options, first = started(f"{line} --recipe-version 1")
    assert resumed_options(request_for(line), options, first, 1, FLOWERS, "run") == options
    assert options.freeze_batch_norm == ("never" if options.freeze_epochs else "with-body")


@pytest.mark.parametrize("workers", [1, 8, 64])
def test_per_worker_flags_count_the_workers_once(workers):
    options, _ = started("--batch-size 8", DataTraits(images=5000), workers)
    assert options.global_batch_size == 8 * workers
    assert options.peak_lr == pytest.approx(0.05 * 8 * workers / 32)
    options, _ = started("--learning-rate 0.01", DataTraits(images=5000), workers)
    assert options.global_batch_size == max(32, 8 * workers)
    assert options.peak_lr == pytest.approx(0.01 * workers)


def test_fine_tuning_takes_a_set_that_is_smaller_than_its_batch():
    options, _ = started("--pretrained", DataTraits(images=12))
    assert (options.global_batch_size, options.peak_lr) == (12, 2e-4)


def test_a_flag_that_implies_sgd_is_named():
    line = "--recipe small --weight-decay 0.001"
    (notice,) = optimizer_notices(request_for(line), started(line)[0])
    assert "--weight-decay" in notice and "--optimizer muon" in notice
    line += " --optimizer muon"
    assert not optimizer_notices(request_for(line), started(line)[0])


def test_the_auxiliary_weight_brings_the_auxiliary_head():
    assert [started(line)[0].auxiliary for line in ("", "--auxiliary-weight 0.2")] == [False, True]


def test_triangular_schedule_rises_and_falls_at_every_step():
    schedule = extract_options(Schedule, started("--epochs 3 --warmup-epochs 1")[0])
    rates = [schedule.lr_at(epoch, step, 2) for epoch in range(3) for step in range(2)]
    assert rates == pytest.approx([0.025, 0.05, 0.05, 0.0375, 0.025, 0.0125])


@given(
    st.integers(1, 20), st.floats(0, 1), st.integers(1, 9), st.sampled_from(["smooth", "stairs"])
)
def test_triangular_schedule_never_wastes_a_step(epochs, warmup_share, steps, warmup):
    values = {"epochs": epochs, "warmup_epochs": warmup_share * epochs, "warmup": warmup}
    schedule = replace(extract_options(Schedule, started("")[0]), **values)
    rates = [schedule.lr_at(epoch, step, steps) for epoch in range(epochs) for step in range(steps)]
    assert all(0 < rate <= 0.05 + 1e-12 for rate in rates)


def test_default_folder_is_named_after_the_recipe_and_an_earlier_run_keeps_its_own(photos, capsys):
    flags = ["--data", photos, "--init-channels", 2, "--layers", 3, "--image-size", 32]
    flags += ["--batch-size", 8, "--num-workers", 0, "--no-cuda", "--max-steps"]
    train_in_process(*flags, 1, "--recipe", "msr-darts")
    train_in_process(*flags, 1)
    assert "Recipe: small, for under 100,000 images" in capsys.readouterr().out
    train_in_process(*flags, 2, "--resume")
    train_in_process(*flags, 1, "--seed", 1, "--recipe-version", 1)
    train_in_process(*flags, 1, "--seed", 1)
    earlier = checkpoint("runs/MSRDARTS-msr-darts-seed1")
    del earlier["options"]["recipe_version"], earlier["first_start"]["inherited"]["recipe_version"]
    torch.save(earlier, "runs/MSRDARTS-msr-darts-seed1/checkpoint.pth.tar")
    train_in_process(*flags, 3, "--seed", 1)
    steps = {run.name: checkpoint(run)["progress"]["step"] for run in Path("runs").iterdir()}
    assert steps == {
        "MSRDARTS-msr-darts-seed0": 1,
        "MSRDARTS-small-seed0": 2,
        "MSRDARTS-msr-darts-seed1": 3,
        "MSRDARTS-small-seed1": 1,
    }
