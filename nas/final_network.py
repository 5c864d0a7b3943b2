"""Describes the network that train.py will build from the cell that a search finds.

It works out that network's train.py flags, and the user's limits on its size and latency.
"""

from dataclasses import replace
from typing import Any

from hvdarts.config.options import TrainOptions
from hvdarts.config.request import Overrides, RunRequest
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.width import limits_of
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.budget import Budget

# A default may depend on earlier ones.
SIZE_OPTIONS = (
    "network",
    "image_size",
    "init_channels",
    "layers",
)


def _resolve_training_options(flags: Overrides, traits: DataTraits) -> Any:
    """Return the final options that train.py would use if it were given `flags`.

    `traits` holds facts about the data set, such as its image size, which decide some defaults.
    """
    return resolve(
        RunRequest(flags.get("recipe", TrainOptions.default_recipe), {}, flags), 1, traits
    )


def recipe_for_small_images(skeleton: str) -> str:
    return "nb201" if skeleton == "nb201" else "cifar10"


def training_flags(options: ResolvedSearch, traits: DataTraits) -> Overrides:
    """Return the train.py flags to use for training the cell that this search finds.

    The flags select a --recipe preset that suits the image size. They also set the network's stem,
    image size, width and depth, where these differ from the preset's.
    """
    wanted = {name: getattr(options, f"final_{name}") for name in SIZE_OPTIONS}
    wanted |= {name: wanted[name] or getattr(options, name) for name in SIZE_OPTIONS[:2]}
    small_image_recipe = recipe_for_small_images(options.first_space.skeleton)
    recipe = small_image_recipe if wanted["network"] == "cifar" else TrainOptions.default_recipe
    recipe = "demo" if options.recipe == "demo" else recipe
    flags: Overrides = {} if recipe == TrainOptions.default_recipe else {"recipe": recipe}
    for name, value in wanted.items():
        if value not in (None, getattr(_resolve_training_options(flags, traits), name)):
            flags[name] = value
    return flags


def with_final_classes(options: ResolvedSearch, traits: DataTraits) -> ResolvedSearch:
    """Return `options` with the --classes for training the cell, which follow --final-classes."""
    wanted = options.final_classes
    if wanted is None or wanted == traits.classes:
        return options
    return replace(options, classes=str(wanted) if wanted < traits.all_classes else None)


def build_budget(
    options: ResolvedSearch, traits: DataTraits, searched: NetworkSpec, measured: dict[str, Any]
) -> Budget | None:
    """Return the user's limits on the size and latency of the network built from a searched cell.

    Return None if the options set no limit. `searched` describes the supernet. `measured` holds
    cost measurements restored from a checkpoint, and is empty for a new search.
    """
    if not options.has_budget:
        return None
    trained = _resolve_training_options(training_flags(options, traits), traits)
    sizes = {name: getattr(trained, name) for name in SIZE_OPTIONS}
    classes = options.final_classes or searched.classes
    network = replace(searched, kind="darts", name="the cell", classes=classes, **sizes)
    chooses_width = options.final_init_channels is None
    return Budget(limits_of(options), network, options.max_skips, chooses_width, **measured)
