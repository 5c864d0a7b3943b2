"""Tests of the options that search recipes set, and of the training command that is suggested."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hvdarts import search
from hvdarts.config.departures import departures
from hvdarts.config.request import read_request
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.config.resuming import FirstLaunch, resumed_options
from hvdarts.loaders.files.source import FileStore
from hvdarts.loaders.sets.datasets import open_dataset
from hvdarts.loaders.sets.detection import SAMPLE_DATA, DataPaths
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.nas.options import SearchOptions
from hvdarts.nas.results import closing_lines
from tests.nas.test_search import FEW_CANDIDATES, SMALL, options_for, search_here
from tests.support import checkpoint, train_in_process

PHOTOS, IMAGENET = DataTraits(), DataTraits(classes=1000, is_imagenet=True)


def test_pc_darts_imagenet_recipe_matches_the_authors_settings():
    for batch, warmup in ((1024, 5), (257, 5), (256, 0)):
        options = options_for(IMAGENET, recipe="pc-darts", global_batch_size=batch)
        assert (options.warmup_epochs, options.arch_grad_clip) == (warmup, 5)
        assert options.color_jitter == (0, 0, 0, 0)
    assert options_for(recipe="pc-darts").arch_grad_clip == 0


@pytest.mark.parametrize("recipe", ["pc-darts", "pc-darts-imagenet"])
@pytest.mark.parametrize("more", [{}, {"resume": ""}])
def test_resumed_imagenet_search_keeps_its_stored_settings(recipe, more):
    flags = {"data": "x", "recipe": recipe, "global_batch_size": 64, "epochs": 10}
    request = read_request(flags | more, SearchOptions)
    new = resolve(request, 1, IMAGENET)
    old = replace(new, recipe_version=None, arch_grad_clip=0.0, warmup_epochs=1.0)
    for stored in (new, replace(old, color_jitter=(0.4, 0.4, 0.4, 0.2))):
        start = FirstLaunch.of(request, 1)
        assert resumed_options(request, stored, start, 1, IMAGENET, "run") == stored


def test_config_file_of_a_revised_recipe_resumes_its_search(photos):
    flags = [*SMALL, *FEW_CANDIDATES[:3], "--data", photos, "--recipe", "pc-darts-imagenet"]
    search_here(*flags, "--train-portion", 0.5, "--save", "run", "--max-steps", 1)
    search_here("--config", "run/config.toml", "--save", "run", "--max-steps", 2)
    assert checkpoint("run")["progress"]["step"] == 2


def test_the_clip_limits_the_norm_of_alpha_and_beta_together(photos):
    flags = [
        *SMALL,
        *FEW_CANDIDATES,
        "--data",
        photos,
        "--edge-normalisation",
        "--arch-weight-decay",
        0,
    ]
    search_here(*flags, "--arch-grad-clip", 1e-4, "--max-steps", 1, "--save", "run")
    state = checkpoint("run")["task"]["optimizer"]["state"]
    moments = torch.cat([state[i]["exp_avg"].flatten() for i in (0, 1)])
    assert moments.norm().item() == pytest.approx(0.5e-4, rel=1e-3)  # Adam takes half.


def test_beta_decay_with_second_order_is_listed_as_a_departure_from_the_paper():
    counts = {"classes": 10, "train": 25_000, "val": 25_000}
    for flags, listed in (
        ({"recipe": "beta-darts"}, False),
        ({"recipe": "beta-darts", "unrolled": True}, True),
        ({"recipe": "darts-v2", "beta_decay": 0.5}, True),
    ):
        lines = departures(options_for(**flags), [64], counts)
        assert ("β-decay in second order (paper: first order only)" in lines) == listed


def test_help_shows_the_default_recipes_values(capsys):
    with pytest.raises(SystemExit):
        search.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    for ending in ("warm-up. Default: 50.", "cells. Default: 16.", "augmentation. Default: 2."):
        assert ending in text
    assert "over all classes. Default: 0." in text and "--val-from-train" in text


@pytest.mark.parametrize(
    ("traits", "flags", "expected"),
    [
        (DataTraits(32), {}, "--recipe cifar10"),
        (DataTraits(64), {"image_size": 32}, "--recipe cifar10 --image-size 32"),
        (DataTraits(32), {"network": "imagenet"}, "--network imagenet"),
        (DataTraits(32), {"image_size": 96}, "--network imagenet --image-size 96"),
        (DataTraits(28), {"recipe": "demo"}, "--recipe demo"),
        (PHOTOS, {}, ""),
        (PHOTOS, {"image_size": 64}, "--image-size 64"),
        (PHOTOS, {"network": "cifar"}, "--recipe cifar10"),
    ],
)
def test_suggested_training_command_fits_the_searched_network(traits, flags, expected):
    cells, options = resolve_arch("DARTS_V2").cells, options_for(traits, **flags)
    command = closing_lines(cells, options, traits, Path("run"))[-1]
    assert command == f"python train.py --arch run --data x {expected}".strip()


def test_random_search_suggests_the_training_recipe_for_its_data(capsys):
    search_here("--recipe", "random", "--data", SAMPLE_DATA)
    assert capsys.readouterr().out.endswith("--recipe cifar10\n")


def test_a_search_reads_no_image_on_which_its_cell_is_validated(photos, monkeypatch, capsys):
    read, real = [], FileStore.read

    def watched(store, row, name):
        read.append(name)
        return real(store, row, name)

    monkeypatch.setattr(FileStore, "read", watched)
    search_here(
        *SMALL, *FEW_CANDIDATES[:3], "--data", photos, "--val-from-train", 0.25, "--save", "search"
    )
    searched = set(read)
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert "--val-from-train" in command
    train_in_process(*command[2:], *SMALL, "--max-steps", 1, "--save", "run")
    paths = DataPaths(str(photos), val_from_train=0.25)
    val = open_dataset(paths, paths.index()).val
    assert checkpoint("run")["data"]["counts"]["val"] == len(val)
    read.clear()
    for i in range(len(val)):
        val.read(i)
    assert len(searched) > 40 and len(set(read)) > 10 and not searched & set(read)
