"""Tests of the scaled minimum learning rate, and of runs that began under earlier defaults."""

from dataclasses import asdict, replace
from pathlib import Path

import pytest

from hvdarts.config.recipes import read_recipe
from hvdarts.config.request import read_request
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.config.resuming import FirstLaunch, resumed_options
from hvdarts.nas.options import SearchOptions
from hvdarts.nas.recipes import RECIPES
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import to_toml

TINY_IMAGES = DataTraits(16)


def request_for(recipe="fair-darts", **flags):
    return read_request({"data": "d", "recipe": recipe} | flags, SearchOptions)


def resume(request, stored):
    return resumed_options(request, stored, FirstLaunch.of(request, 1), 1, TINY_IMAGES, "run")


@pytest.mark.parametrize(
    ("flags", "peak", "minimum"),
    [
        ({}, 0.005, 0.001),  # FairDARTS's values, for batches of 128.
        ({"global_batch_size": 16}, 0.000625, 0.000125),
        ({"global_batch_size": 384}, 0.015, 0.003),
        ({"global_batch_size": 16, "learning_rate_min": 0.0005}, 0.000625, 0.0005),
        ({"global_batch_size": 16, "peak_lr": 0.005}, 0.005, 0.001),
    ],
)
def test_the_batch_size_scales_the_minimum_learning_rate_with_the_peak(flags, peak, minimum):
    options = resolve(request_for(**flags), 1)
    assert (options.peak_lr, options.learning_rate_min) == (peak, minimum)


def test_every_search_recipe_takes_the_smallest_batch():
    for recipe in RECIPES:
        stated = read_recipe(recipe, SearchOptions)
        options = resolve(request_for(recipe, global_batch_size=2), 1)
        ratio = stated.get("learning_rate_min", 0) / stated["peak_lr"]
        assert options.learning_rate_min / options.peak_lr == pytest.approx(ratio), recipe


@pytest.mark.parametrize("more", [{}, {"resume": ""}])
def test_the_command_that_began_a_run_resumes_it_under_the_defaults_of_its_release(more):
    request = request_for(global_batch_size=32)
    today = resolve(request, 1, TINY_IMAGES)
    assert (today.learning_rate_min, today.image_size) == (0.00025, 16)
    for stored in (today, replace(today, learning_rate_min=0.001, image_size=28)):
        assert replace(resume(request.with_flags(more), stored), resume=None) == stored


@pytest.mark.parametrize("flags", [{"learning_rate_min": 0.00025}, {"image_size": 16}])
def test_an_earlier_run_still_refuses_a_flag_that_changes_it(flags):
    today = resolve(request_for(global_batch_size=32), 1, TINY_IMAGES)
    stored = replace(today, learning_rate_min=0.001, image_size=28)
    with pytest.raises(UsageError, match=next(iter(flags)).replace("_", "-")):
        resume(request_for(global_batch_size=32, **flags), stored)


def test_an_earlier_run_of_a_recipes_variant_resumes_with_its_command():
    request = request_for("drnas", space="nb201", global_batch_size=8)
    stored = replace(resolve(request, 1, TINY_IMAGES), learning_rate_min=0.001)
    assert resume(request, stored) == stored


@pytest.mark.parametrize("more", [{}, {"resume": ""}])
@pytest.mark.parametrize(("there", "here"), [(1, 2), (2, 1)])
def test_a_resume_refuses_another_recipe_version(there, here, more):
    request = request_for("gdas", space="nb201", recipe_version=there, **more)
    stored = resolve(request, 1, TINY_IMAGES)
    assert resume(request, stored) == stored
    with pytest.raises(UsageError, match=rf"--recipe-version \({there} there, {here} here\)"):
        resume(request.with_flags({"recipe_version": here}), stored)


def options_from_config(text, **flags):
    Path("config.toml").write_text(text, "utf-8")
    return resolve(read_request({"config": "config.toml"} | flags, SearchOptions), 1, TINY_IMAGES)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("recipe", ["gdas", "darts-pt", "naswot"])
def test_a_config_toml_repeats_its_runs_recipe_version(recipe, version):
    stored = resolve(request_for(recipe, space="nb201", recipe_version=version), 1, TINY_IMAGES)
    text = to_toml(asdict(stored))
    assert replace(options_from_config(text), config=None) == stored
    other = options_from_config(text, recipe_version=3 - version)
    assert other.format_option("recipe_version") == str(3 - version)
    assert options_from_config(text, recipe="darts", method="gradient").recipe_version is None


def test_a_config_that_chose_no_version_gets_the_latest():
    handwritten = 'data = "d"\nrecipe = "gdas"\nspace = "nb201"\n'
    assert options_from_config(handwritten).recipe_version == 2
    assert options_from_config(handwritten + "recipe_version = 1").recipe_version is None
    of_darts = to_toml(asdict(resolve(request_for("darts", space="nb201"), 1, TINY_IMAGES)))
    assert options_from_config(of_darts, method="gdas").recipe_version == 2
