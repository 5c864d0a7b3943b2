"""The network that will be trained from a search's cell, and its budget."""

from dataclasses import replace
from typing import Any

from hvdarts.config.options import Options
from hvdarts.config.request import Layer, Request
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.models.cost import parse_budget
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.budget import Budget
from hvdarts.nas.spaces.costs import LATENCY, MULT_ADDS, PARAMETERS
from hvdarts.utils.options import flag_name

SIZES = ("network", "image_size", "init_channels", "layers")  # Each may depend on those before.


def _as_trained(flags: Layer, traits: DataTraits) -> Any:
    return resolve(Request(flags.get("recipe", Options.default_recipe), {}, flags), 1, traits)


def recipe_for_small_images(skeleton: str) -> str:
    return "nb201" if skeleton == "nb201" else "cifar10"


def training_flags(options: ResolvedSearch, traits: DataTraits) -> Layer:
    """The recipe that fits the network, and what that recipe would choose otherwise."""
    wanted = {name: getattr(options, f"final_{name}") for name in SIZES}
    wanted |= {name: wanted[name] or getattr(options, name) for name in SIZES[:2]}
    small = recipe_for_small_images(options.first_space.skeleton)
    recipe = small if wanted["network"] == "cifar" else Options.default_recipe
    recipe = "demo" if options.recipe == "demo" else recipe
    flags: Layer = {} if recipe == Options.default_recipe else {"recipe": recipe}
    for name, value in wanted.items():
        if value not in (None, getattr(_as_trained(flags, traits), name)):
            flags[name] = value
    return flags


def budget_of(
    options: ResolvedSearch, traits: DataTraits, searched: NetworkSpec, measured: dict[str, Any]
) -> Budget | None:
    """`measured` is what an earlier `Budget` has found, if any."""
    if not options.has_budget:
        return None
    counts = {name: text for name in (PARAMETERS, MULT_ADDS) if (text := getattr(options, name))}
    limits: dict[str, float] = {n: parse_budget(text, flag_name(n)) for n, text in counts.items()}
    limits |= {LATENCY: options.max_latency} if options.max_latency else {}
    trained = _as_trained(training_flags(options, traits), traits)
    sizes = {name: getattr(trained, name) for name in SIZES}
    network = replace(searched, kind="darts", name="the cell", **sizes)
    return Budget(limits, network, options.max_skips, **measured)
