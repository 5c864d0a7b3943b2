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
from hvdarts.nas.learning.evaluator import HeldOutEvaluator
from hvdarts.nas.options import SearchOptions
from hvdarts.nas.results import closing_lines
from tests.nas.test_search import FEW_CANDIDATES, SMALL, options_for, search_here
from tests.support import checkpoint, read_jsonl, train_in_process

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


def test_drnas_imagenet_freezes_alpha_for_ten_epochs_and_clips_its_gradient():
    options = options_for(IMAGENET, recipe="drnas")
    assert (options.arch_start_epoch, options.arch_grad_clip) == (10, 5)


def test_naswot_normalises_with_the_authors_values_for_cifar_10():
    options = options_for(DataTraits(32), recipe="naswot")
    levels = [255 * value for value in (*options.mean, *options.std)]
    assert levels == pytest.approx([125.3, 123.0, 113.9, 63.0, 62.1, 66.7])


def test_darts_pt_supernet_recipes_match_the_authors_first_search():
    options = options_for(recipe="darts-pt-supernet")
    assert (len(options.candidates), options.epochs) == (7, 50) and "none" not in options.candidates
    options = options_for(recipe="darts-pt-supernet", space="nb201")
    assert (len(options.candidates), options.epochs, options.layers) == (5, 100, 15)


@pytest.mark.parametrize(
    ("flags", "traits", "as_stored"),
    [
        ({"recipe": "drnas"}, IMAGENET, {"arch_start_epoch": 0, "arch_grad_clip": 0.0}),
        ({"recipe": "gdas", "space": "nb201"}, PHOTOS, {}),
        ({"method": "gdas", "space": "nb201"}, PHOTOS, {}),
        ({"recipe": "rsps-nb201"}, PHOTOS, {}),
        ({"recipe": "naswot"}, PHOTOS, {"mean": SearchOptions.mean, "std": SearchOptions.std}),
        ({"recipe": "darts-pt", "space": "nb201"}, PHOTOS, {"recipe": "darts-pt", "epochs": 81}),
    ],
)
def test_search_from_before_a_recipes_revision_resumes_unchanged(flags, traits, as_stored):
    request = read_request({"data": "x"} | flags, SearchOptions)
    new = resolve(request, 1, traits)
    assert new.recipe_version == 2
    for stored in (new, replace(new, recipe_version=None, **as_stored)):
        start = FirstLaunch.of(request, 1)
        assert resumed_options(request, stored, start, 1, traits, "run") == stored


def test_rsps_in_nb201_scores_each_cell_once_on_unaugmented_images(photos, monkeypatch):
    calls, real = [], HeldOutEvaluator.unaugmented_top1

    def watched(judge, cells, images):
        calls.append((cells, images, real(judge, cells, images)))
        return calls[-1][2]

    monkeypatch.setattr(HeldOutEvaluator, "unaugmented_top1", watched)
    monkeypatch.delattr(HeldOutEvaluator, "top1")
    flags = ["--recipe", "rsps-nb201", "--samples", 5, "--epochs", 1, "--val-batch-size", 20]
    search_here(*SMALL, "--data", photos, *flags, "--save", "run")
    ((cells, images, top1),) = calls
    assert (len(cells), images) == (5, 512)
    assert torch.equal(checkpoint("run")["task"]["architecture"]["best"], cells[top1.argmax()])
    # All held-out images are among the 512, so validation must measure the same accuracy.
    assert read_jsonl("run")[-1]["val_top1"] == pytest.approx(top1.max().item())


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
