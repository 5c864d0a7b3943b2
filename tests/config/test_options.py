import math
import subprocess
import sys
import tomllib
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hvdarts.config.departures import departures
from hvdarts.config.options import RECIPES, REFUSED_FLAGS, TrainOptions
from hvdarts.config.request import read_request
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.loaders.batches.sampler import EpochSampler
from hvdarts.models.build import build_network
from hvdarts.models.cost import measure_cost, parse_budget
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.training.schedules import Schedule
from hvdarts.training.start.new_run import network_spec
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import OptionParser, extract_options, to_toml
from tests.support import ROOT

IMAGENET = {"classes": 1000, "train": 1_281_167, "val": 50_000}


def options_for(line, workers=1, traits=DataTraits(is_imagenet=True)):
    flags = OptionParser(TrainOptions, "", "", REFUSED_FLAGS).parse_options(
        ["--data", "x", *line.split()]
    )
    return resolve(read_request(flags), workers, traits)


@pytest.mark.parametrize(
    ("workers", "line", "batch", "peak", "passes", "images"),
    [
        (8, "", 1024, 0.8, [1], [128]),
        (8, "--batch-size 64 --learning-rate 0.05 --batches-per-allreduce 2", 1024, 0.8, [2], [64]),
        (8, "--global-batch-size 4096 --peak-lr 3.2", 4096, 3.2, [4], [128]),
        (2, "--recipe pc-darts", 1024, 0.5, [4], [128]),
        (24, "--recipe pc-darts", 1024, 0.5, [1], [42, 43]),
        (8, "--recipe pc-darts --global-batch-size 512", 512, 0.25, [1], [64]),
        (8, "--global_batch_size=4096", 4096, 3.2, [4], [128]),
        (3, "--batch_size 32 --base-lr 0.1", 96, 0.3, [1], [32]),
    ],
)
def test_batch_flags_give_the_global_batch_learning_rate_and_micro_batches(
    workers, line, batch, peak, passes, images
):
    options = options_for(line, workers)
    assert (options.global_batch_size, options.peak_lr) == (batch, peak)
    sampler = EpochSampler(
        images=10**6, global_batch=batch, max_micro_batch=options.batch_size, workers=workers
    )
    assert sampler.micro_batch_counts_and_sizes() == (passes, images)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--recipe pc-darts --learning-rate 0.5", "--peak-lr"),
        ("--peak-lr 1 --batches-per-allreduce 2", "--global-batch-size"),
        ("--epoch 3", "Did you mean --epochs"),
        ("--epochs 2.5", "whole number"),
        ("--epochs 0", "at least 1"),
        ("--momentum nan", "takes a number"),
        ("--epochs", "expected one argument"),
        ("--epochs 3 --warmup-epochs 4", "--warmup-epochs"),
        ("--parallel", "horovodrun"),
        ("--cutout_length 16", "--cutout 16"),
        ("--cifar100", "--data"),
        ("--lr 0.1", "--peak-lr"),
        ("--timeout 1e300", "--timeout is over the limit"),
        ("--start-timeout 1e12", "--start-timeout must be at most"),
        ("--num-workers 1e6", "--num-workers must be at most"),
        ("--tmp_data_dir /x", "--data"),
        ("--use-adasum", "--warmup-epochs"),
        ("--precision half", "fp16"),
        ("--color-jitter 1 1", "four numbers"),
        ("--time-limit soon", "--time-limit"),
        ("--checkpoint-format {exp.__class__}-{epoch}", "--checkpoint-format"),
        ("--checkpoint-format {exp}/same.pt", "--checkpoint-format"),
    ],
)
def test_a_bad_flag_raises_an_error_that_names_it(line, named):
    with pytest.raises(UsageError, match=named):
        options_for(line)


def test_flags_of_the_darts_and_horovod_scripts_are_accepted():
    options = options_for(
        "--batch_size 8 --learning_rate 0.1 --weight_decay 0 --warmup_epochs 2 --lr_scheduler step "
        "--gamma 0.9 --decay_period 2 --init_channels 8 --auxiliary --auxiliary_weight 0.3 "
        "--drop_path_prob 0.1 --grad_clip 1 --label_smooth 0 --report_freq 50.0 --note x --gpu 0 "
        "--num_workers 2 --workers 4 --resume --resume_dir d --wd 1e-4 --no-cuda --log-dir l"
    )
    assert (options.scheduler, options.weight_decay, options.report_freq) == ("step", 1e-4, 50)


def learning_rate(options, *place):
    return extract_options(Schedule, options).lr_at(*place)


def linear(e):
    return (245 - e) / 245 if e < 245 else (250 - e) / (5 * 245)


def msr(e, i, steps):
    if e < 10:
        return 0.1 * (1 + 31 * (e + (i + 1) / steps) / 10)
    return 3.2 * (1 + math.cos(math.pi * min(e - 9, 289.5) / 290)) / 2


@pytest.mark.parametrize(
    ("recipe", "epochs", "parameters", "with_head", "formula"),
    [
        ("msr-darts", 300, 5671744, 6932520, msr),
        ("darts", 250, 4718752, 5979528, lambda e, *_: 0.1 * 0.97**e),
        (
            "pdarts",
            250,
            4944352,
            6205128 + 1536,
            lambda e, *_: 0.5 * linear(e) * min(1, (e + 1) / 5),
        ),
        (
            "pc-darts",
            250,
            5342464,
            6603240,
            lambda e, *_: 0.1 * (e + 1) if e < 5 else 0.5 * linear(e),
        ),
        ("drnas", 250, 5726368, 6987144, lambda e, *_: 0.1 * (e + 1) if e < 5 else 0.5 * linear(e)),
        (
            "cifar10",
            600,
            3349342,
            None,
            lambda e, *_: 0.025 * (1 + math.cos(math.pi * e / 600)) / 2,
        ),
    ],
)
def test_each_recipe_has_its_papers_network_size_and_learning_rates(
    recipe, epochs, parameters, with_head, formula
):
    options = options_for(f"--recipe {recipe}", workers=32)
    spec = network_spec(options, resolve_arch(options.arch), 10 if recipe == "cifar10" else 1000)
    cost = measure_cost(build_network(spec))
    assert (options.epochs, cost.parameters) == (epochs, parameters)
    assert spec.auxiliary and with_head in (None, cost.parameters + cost.auxiliary_parameters)
    assert (spec.variant == "pool_bn") == (recipe == "drnas")
    for epoch in range(epochs):
        for step in (0, 3, 6):
            assert learning_rate(options, epoch, step, 7) == pytest.approx(formula(epoch, step, 7))


def test_step_multistep_drop_path_and_resizing_schedules_have_the_expected_values():
    step = options_for("--scheduler step --gamma 0.5 --decay-period 2")
    assert [learning_rate(step, e, 0, 9) for e in (10, 11, 13)] == [0.1, 0.05, 0.025]
    multi = options_for("--scheduler multistep --epochs 90")
    assert [learning_rate(multi, e, 0, 9) for e in (29, 30, 80)] == pytest.approx([0.1, 0.01, 1e-4])
    assert options_for("--recipe pdarts --global-batch-size 256").warmup_epochs == 0
    assert options_for("--epochs 15").warmup_epochs == 0.5
    assert extract_options(Schedule, options_for("--recipe cifar10")).drop_path_rate(
        150
    ) == pytest.approx(0.05)
    fast = extract_options(Schedule, options_for("--recipe fast"))
    assert [fast.image_size_in(e) for e in (0, 18, 36, 54, 72, 89)] == [
        112,
        144,
        160,
        192,
        224,
        224,
    ]


@given(
    st.sampled_from(["cosine", "linear", "step", "multistep"]),
    st.sampled_from(["smooth", "stairs", "decaying-stairs"]),
    st.integers(1, 40),
    st.floats(0, 1),
)
@example("linear", "smooth", 14, 6.185 / 14)
def test_learning_rate_is_positive_and_never_rises_after_warm_up(scheduler, warmup, epochs, share):
    base = options_for(f"--scheduler {scheduler} --warmup {warmup} --epochs {epochs}", workers=4)
    options = replace(base, warmup_epochs=round(share * epochs, 3))
    rates = [learning_rate(options, e, i, 3) for e in range(epochs) for i in range(3)]
    assert all(0 < rate <= 0.4 + 1e-12 for rate in rates)
    later = rates[3 * math.ceil(options.warmup_epochs) :]
    assert all(b <= a + 1e-12 for a, b in pairwise(later))


@pytest.mark.parametrize(("side", "expected"), [(8, 16), (16, 16), (20, 20), (32, 32)])
def test_small_images_keep_their_size_down_to_16_px(side, expected):
    assert options_for("", traits=DataTraits(side)).image_size == expected


def test_small_images_get_the_cifar_network():
    small = options_for("", traits=DataTraits(64, can_flip=False))
    assert (small.network, small.image_size, small.flip, small.exif) == ("cifar", 64, False, True)
    large = options_for("")
    assert (large.network, large.image_size, large.flip, large.exif) == (
        "imagenet",
        224,
        True,
        False,
    )


def test_the_plan_lists_departures_from_the_paper():
    assert departures(options_for("--precision fp32", workers=32), [128], IMAGENET) == []
    assert departures(
        options_for("--recipe darts --precision bf16 --epochs 9 --wd 0"), [64], IMAGENET
    ) == [
        "micro-batch 64 (paper: 128)",
        "epochs 9 (paper: 250)",
        "precision bf16 (paper: fp32)",
        "--weight-decay 0 (paper: 3e-05)",
    ]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_written_config_gives_the_same_run_on_any_number_of_workers(recipe):
    options = options_for(f"--recipe {recipe} --epochs 7 --seed 3", workers=8)
    Path("c.toml").write_text(to_toml(asdict(options) | {"save": "old"}))
    assert options_for("--config c.toml", workers=3) == replace(options, config="c.toml")
    assert options_for("--config c.toml --seed 4").seed == 4


@given(st.text(st.characters(codec="utf-8")))
def test_any_text_survives_toml(text):
    assert tomllib.loads(to_toml({"note": text})) == {"note": text}


@pytest.mark.parametrize(
    "text",
    ["epochs = [", "[run]\nepochs = 3", "epochs = true", "a = " + "[" * 5000, "#" * 2**21],
    ids=len,
)
def test_a_bad_config_names_its_file(text):
    Path("c.toml").write_text(text)
    with pytest.raises(UsageError, match=r"c\.toml"):
        options_for("--config c.toml")


@pytest.mark.parametrize("typed", ['"600M"', "600_000_000", "600e6"])
def test_a_count_in_a_config_needs_no_quotes(typed):
    Path("c.toml").write_text(f"max_mult_adds = {typed}\nname = 2024")
    options = options_for("--config c.toml")
    assert (parse_budget(options.max_mult_adds), options.name) == (600_000_000, "2024")


def test_no_data_means_the_demo_unless_that_would_waste_a_job(monkeypatch):
    assert read_request({}).recipe == read_request({"data": ""}).recipe == "demo"
    for flags in ({"recipe": "darts"}, {"resume": ""}):
        with pytest.raises(UsageError, match="No data"):
            read_request(flags)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(UsageError, match="Slurm"):
        read_request({})
    monkeypatch.setenv("HVDARTS_DATA", "/d")
    assert (read_request({}).recipe, read_request({}).merged.data) == ("msr-darts", "/d")
    assert not read_request({"recipe": "demo"}).has_data


@pytest.mark.parametrize("script", ["train.py", "infer.py"])
def test_help_loads_neither_torch_nor_numpy(script):
    command = [sys.executable, "-X", "importtime", ROOT / script, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--data" in done.stdout and "torch" not in done.stderr and "numpy" not in done.stderr
