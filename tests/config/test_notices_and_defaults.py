"""Flags give the experiment that the user meant, or else a notice names the flags that would."""

import math
import re
from dataclasses import replace

import pytest
import torch

from hvdarts import infer, train
from hvdarts.config.departures import departures
from hvdarts.config.notices import notices
from hvdarts.config.options import REFUSED_FLAGS, TrainOptions
from hvdarts.config.request import read_request
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.config.resuming import FirstLaunch, resumed_options
from hvdarts.exchange.flat import FlatNetwork, ParameterGroup
from hvdarts.exchange.optimizer import FlatOptimizer, LrSetting, OptimizerSettings
from hvdarts.inference.evaluation import score_warning
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.training.schedules import Schedule
from hvdarts.training.start.new_run import network_spec, paper_recipe_for
from hvdarts.utils.options import OptionParser, extract_options
from tests.config.test_options import learning_rate, options_for
from tests.support import TINY, error_message_of, train_in_process


def request_for(line):
    return read_request(
        OptionParser(TrainOptions, "", "", REFUSED_FLAGS).parse_options(
            ["--data", "x", *line.split()]
        )
    )


def notices_for(line, workers=8, traits=DataTraits()):
    options = resolve(request_for(line), workers, traits)
    spec = network_spec(options, resolve_arch(options.arch), 10)
    return " ".join(notices(request_for(line), options, paper_recipe_for(spec)))


def resumed(first, second, **stored):
    options = replace(resolve(request_for(first), 1), **stored)
    start = FirstLaunch.of(request_for(first), 1)
    return resumed_options(request_for(second), options, start, 1, DataTraits(), "run")


def test_warm_up_scales_with_the_epochs_however_the_learning_rate_is_set():
    for rate in ("", "--peak-lr 0.05", "--learning-rate 0.05", "--global-batch-size 64"):
        assert options_for(f"--epochs 3 {rate}").warmup_epochs == 0.1
    line = "--epochs 20 --peak-lr 0.05"
    assert resumed(line, line, warmup_epochs=10, schedule_version=1).warmup_epochs == 10


def test_only_schedule_version_1_has_an_epoch_at_learning_rate_0():
    line = "--epochs 2 --warmup-epochs 1"
    assert learning_rate(options_for(line), 1) == pytest.approx(0.05)
    assert learning_rate(resumed(line, line, schedule_version=1), 1) == 0


def test_images_never_shrink_when_a_run_is_extended():
    options = resumed("--recipe fast", "--recipe fast --epochs 300")
    sizes = [
        extract_options(Schedule, options).image_size_in(epoch) for epoch in (0, 36, 72, 90, 299)
    ]
    assert sizes == [112, 160, 224, 224, 224]


def test_adam_counts_a_frozen_parameters_steps_from_when_it_is_unfrozen():
    def build():
        flat = FlatNetwork(network, lambda name, _: ParameterGroup(is_head=name == "1"))
        settings = OptimizerSettings(optimizer="adam", weight_decay=0.01)
        return flat, FlatOptimizer(flat, settings, flat.weights, flat.gradient)

    def step(frozen):
        flat.gradient.fill_(3)
        optimizer.step(
            LrSetting(0.1, frozen), optimizer.compute_gradient_norm(LrSetting(0.1, frozen))
        )

    network = torch.nn.ParameterList([torch.ones(1), torch.ones(1)])
    flat, optimizer = build()
    for _ in range(50):
        step(frozen=True)
    state = optimizer.state_dict()
    flat, optimizer = build()
    optimizer.load_state_dict(state)
    step(frozen=False)
    assert network[0].item() == pytest.approx(0.9)  # Adam's first step is as long as the rate.
    assert [entry["step"] for entry in optimizer.state_dict()["state"].values()] == [1, 51]


def test_the_horovod_recipe_follows_its_example():
    options = options_for("--recipe horovod --batches-per-allreduce 2", workers=8)
    assert (options.arch, options.global_batch_size, options.seed) == ("resnet50", 512, 42)
    for epoch, step in [(0, 0), (4, 9), (5, 0), (29, 9), (30, 0), (60, 0), (89, 9)]:
        warming = ((epoch + (step + 1) / 10) * 7 / 5 + 1) / 8
        share = warming if epoch < 5 else 0.1 ** sum(epoch >= e for e in (30, 60, 80))
        assert learning_rate(options, epoch, step, 10) == pytest.approx(0.0125 * 16 * share)
    assert options_for("--recipe horovod --epochs 2").warmup_epochs == 5


@pytest.mark.parametrize(
    ("line", "batch", "rate"),
    [
        ("--batch_size 1024 --learning_rate 0.5", 1024, 0.5),
        ("--batch_size 256", 256, 0.1),
        ("--recipe darts --batch_size 256", 256, 0.1),
    ],
)
def test_notice_for_a_global_batch_size_advises_flags_that_give_it(line, batch, rate):
    advised = re.search(r"--global-batch-size \S+ --peak-lr [\d.]+", notices_for(line))[0]
    options = options_for(advised, workers=8)
    assert (options.global_batch_size, options.peak_lr) == (batch, rate)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--batch_size 1024 --learning_rate 0.5", "--recipe pc-darts"),
        ("--arch PDARTS", "--recipe pdarts"),
        ("--arch DARTS --network cifar", "--recipe cifar10"),
        ("--batch-size 32 --base-lr 0.0125", "--recipe horovod"),
        ("--epochs 290", "--epochs 300"),
    ],
)
def test_notices_name_the_recipe_that_was_meant(line, advice):
    assert advice in notices_for(line)


@pytest.mark.parametrize("line", ["", "--batch_size 128 --learning_rate 0.1", "--recipe pdarts"])
def test_an_unambiguous_command_gets_no_notice(line):
    assert notices_for(line) == ""


def test_other_data_is_a_departure_from_the_paper():
    options, counts = options_for("--recipe darts --precision fp32"), {"classes": 5, "val": 250}
    assert departures(options, [128], counts | {"train": 1000}) == [
        "data 5 classes, 1,000 + 250 images (paper: ImageNet)"
    ]


def test_infer_refuses_network_flags_and_points_to_the_checkpoint(capsys):
    assert "--checkpoint gives" in error_message_of(
        capsys, infer.main, "--auxiliary", "--layers", 14
    )


def test_a_score_near_chance_gets_a_warning(photos, capsys):
    cases = [(16.7, 24, 12), (0.2, 50_000, 1000), (51, 1000, 2), (60, 1000, 2), (1, 50_000, 1000)]
    found = [bool(score_warning(top1, 1, images, classes)) for top1, images, classes in cases]
    assert found == [True, True, True, False, False]
    assert "not finite" in score_warning(90, math.nan, 10, 2)
    train_in_process(*TINY, "--data", photos, "--epochs", 1, "--peak-lr", 1e-9, "--arch", "PDARTS")
    output = capsys.readouterr()
    assert "near chance (33.33%)" in output.err and "--recipe cifar10" not in output.out
    assert "Notice: PDARTS is trained by the default recipe" in output.out
    assert "--lr" in error_message_of(capsys, train.main, "--lr", 1)
