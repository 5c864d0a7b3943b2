"""Declares the options that search.py adds to those shared with train.py. Imports no torch."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from hvdarts.config import options
from hvdarts.config.options import ResolvedOptions, SharedOptions, TrainOptions
from hvdarts.config.papers import LATEST_VERSION
from hvdarts.config.recipes import read_recipe
from hvdarts.config.request import Overrides
from hvdarts.nas import recipes
from hvdarts.nas.methods import (
    ALIASES,
    DEFAULT_METHOD,
    METHODS,
    RANDOM_METHOD,
    TRAINING_FREE_METHODS,
    USER_METHOD,
)
from hvdarts.nas.methods.options import MethodSpecificOptions
from hvdarts.nas.spaces.catalog import DARTS_CANDIDATES, MAX_NODES, SPACES, space_options
from hvdarts.nas.spaces.space import NONE, SearchSpace, possible_edges
from hvdarts.utils.errors import UsageError, suggestion
from hvdarts.utils.option_rules import Compare, Resume, Trait
from hvdarts.utils.options import flag_name, option, options_with

NB201_CELLS = 15


@dataclass(frozen=True, kw_only=True)
class SpaceOptions:
    """Options that define the search space."""

    space: str = option(
        "darts", "The search space.",
        Trait.DEFINES_SUPERNET, section="space", metavar="|".join([*SPACES, "FILE.toml"]),
    )  # fmt: skip
    candidates: tuple[str, ...] = option(
        DARTS_CANDIDATES,
        "The candidate operations of each edge.",
        Trait.DEFINES_SUPERNET,
        metavar="NAME",
    )
    nodes: int = option(
        4, "Intermediate nodes in a cell.", Trait.DEFINES_SUPERNET, min=1, max=MAX_NODES
    )
    edges: tuple[str, ...] = option(
        (), "The candidates of each edge, if the edges differ.",
        Resume.FIXED, Compare.BY_EFFECT, Trait.DEFINES_SUPERNET,
    )  # fmt: skip
    max_skips: int | None = option(
        None, "Allow at most this many skip connections in the normal cell.",
        Resume.REDERIVES_CELL, Compare.BY_VALUE, min=0,
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class BudgetOptions:
    """Options that limit the size or latency of the network to be built from the searched cell."""

    max_params: str | None = option(
        None, "Limit on the final network's parameters, such as 3.3M.",
        section="budget", metavar="N",
    )  # fmt: skip
    max_mult_adds: str | None = option(
        None, "Limit on the final network's multiply-adds, such as 600M.", metavar="N"
    )
    max_latency: float | None = option(
        None, "Limit on the final network's latency, in onnxruntime on one core of this machine.",
        above=0, metavar="MS",
    )  # fmt: skip
    budget_weight: float = option(
        1.0, "Weight of the penalty that steers α towards cells within the budget.", min=0
    )
    final_network: str | None = option(
        None,
        "--network of the final network, which will be trained from the cell. Default: the "
        "search's.",
        choices=("imagenet", "cifar"),
    )
    final_image_size: int | None = option(
        None, "--image-size of the final network. Default: the search's.",
        min=options.MIN_IMAGE_SIZE, max=options.MAX_IMAGE_SIZE,
    )  # fmt: skip
    final_init_channels: int | None = option(
        None,
        "--init-channels of the final network. Default: the largest within the budget, or without "
        "a budget that of its training recipe.",
        min=2, max=4096,
    )  # fmt: skip
    final_layers: int | None = option(
        None, "--layers of the final network. Default: that of its training recipe.",
        min=3, max=1000,
    )  # fmt: skip
    final_classes: int | None = option(
        None, "Number of classes of the final network. Default: the search's.", min=2, max=10**6
    )

    @property
    def has_budget(self) -> bool:
        return bool(self.max_params or self.max_mult_adds or self.max_latency)


@dataclass(frozen=True, kw_only=True)
class AlphaOptions:
    """Options for the methods that learn architecture parameters (α) by gradient descent."""

    unrolled: bool = option(
        False, "Use DARTS's second-order gradient for α.", section="architecture"
    )
    arch_learning_rate: float = option(3e-4, "Adam's learning rate for α.", above=0)
    arch_momentum: float = option(0.5, "Adam's first beta for α.", min=0, below=1)
    arch_weight_decay: float = option(1e-3, "L2 weight decay for α.", min=0)
    arch_grad_clip: float = option(
        0.0, "Clip α's gradient to this norm; 0 turns clipping off.", min=0
    )
    arch_start_epoch: int = option(
        0,
        "Train only the weights for this many epochs of each stage. The recipe's value is scaled "
        "if you change --epochs.",
        Trait.SCALES_WITH_EPOCHS, min=0,
    )  # fmt: skip
    edge_normalisation: bool = option(
        False, "Also learn a weight for each edge, as PC-DARTS does.", Trait.DEFINES_SUPERNET
    )


def options_ignored_by(learns: bool, takes: tuple[str, ...]) -> list[str]:
    """Return the names of the options that a search method ignores.

    `learns` says whether the method trains α by gradient descent. Some options apply only to
    certain methods, and `takes` names those that apply to this method.
    """
    optional = (
        fields(MethodSpecificOptions)
        if learns
        else fields(MethodSpecificOptions) + fields(AlphaOptions)
    )
    return [field.name for field in optional if field.name not in takes]


@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    """Options that choose the search method and split the images between the weights and α."""

    method: str = option(
        DEFAULT_METHOD,
        "A file with one subclass of hvdarts.nas.Method, or the name of a built-in method, which "
        "--recipe usually sets. DARTS's method is named gradient.",
        section="search", metavar="NAME|FILE.py",
    )  # fmt: skip
    method_file: str | None = option(
        None, "The file that --method names.", Resume.PER_LAUNCH, Compare.BY_CONTENT
    )
    set: tuple[str, ...] = option(
        (), "Change settings that the method's class declares, as in --set weight=0.3.",
        Resume.SAME_CONTENT, Trait.NOT_IN_PAPERS, by_name=True, metavar="NAME=VALUE",
    )  # fmt: skip
    train_portion: float = option(
        0.5, "Fraction of each class's training images that trains the weights.",
        Trait.NEEDED_AT_START, Trait.DEFINES_SUPERNET, above=0, below=1,
    )  # fmt: skip
    arch_portion: float | None = option(
        None, "Fraction of the training images that trains α and scores cells. Default: the rest.",
        Trait.NEEDED_AT_START, Trait.DEFINES_SUPERNET, above=0, below=1,
    )  # fmt: skip
    partial_channels: int = option(
        1, "Send one channel in N through the candidates, as PC-DARTS does.",
        Trait.DEFINES_SUPERNET, min=1,
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class SearchOptions(
    MethodSpecificOptions, BudgetOptions, AlphaOptions, SpaceOptions, MethodOptions, SharedOptions
):
    """The options of search.py."""

    command, default_recipe, init_recipe = "search", recipes.DEFAULT_RECIPE, recipes.INIT_RECIPE
    recipe_folder, papers, superseded = recipes.FOLDER, recipes.PAPERS, recipes.SUPERSEDED
    stored_config_keys = frozenset({"edges"})
    recipes_without_data = (RANDOM_METHOD,)
    curves = (
        ("Architecture/Entropy_normal", "entropy_normal", 1),
        ("Architecture/Entropy_reduce", "entropy_reduce", 1),
        ("Architecture/Skips", "skips", 1),
        ("Architecture/Gap_top1", "gap_top1", 0.01),
    )

    recipe: str | None = option(
        None, f"Default: {default_recipe}, or demo when there is no data.",
        section="run", choices=recipes.RECIPES,
    )  # fmt: skip
    recipe_version: int | None = option(
        None, "The version of a recipe that has been revised. Default: the latest.",
        Resume.INHERITED, Trait.NOT_IN_PAPERS, min=1, max=LATEST_VERSION,
    )  # fmt: skip
    save: str | None = option(
        None, "The run folder. Default: runs/search-RECIPE-seedN.",
        Resume.COMMAND_LINE_ONLY, Compare.NEVER, metavar="DIR",
    )  # fmt: skip
    init_from: str | None = option(
        None, f"Start from this finished search. The default recipe is then {init_recipe}.",
        Resume.FIXED, Compare.BY_CONTENT, metavar="RUN",
    )  # fmt: skip
    val_from_train: float | None = option(
        None, "Leave out the images on which train.py validates when it gets the same flag.",
        Trait.NEEDED_AT_START, above=0, below=1,
    )  # fmt: skip

    @staticmethod
    def resolved_type() -> type[ResolvedOptions]:
        return ResolvedSearch

    @staticmethod
    def expand_shorthands(overrides: Overrides) -> Overrides:
        name = overrides.get("method", DEFAULT_METHOD)
        if name.endswith(".py"):
            return overrides | {"method": USER_METHOD, "method_file": name}
        known = [*METHODS, *TRAINING_FREE_METHODS]
        # As a config.toml stores it.
        is_user_method = name == USER_METHOD and "method_file" in overrides
        if name not in (*known, *ALIASES) and not is_user_method:
            raise UsageError(
                f"--method cannot be {name!r}. Give FILE.py, or choose from: {', '.join(known)}."
                + suggestion(name, known)
            )
        return overrides | {"method": ALIASES[name]} if name in ALIASES else overrides

    @staticmethod
    def variant(recipe: str, given: Overrides, large: bool) -> str:
        if given.get("space", "").lower() == "nb201":
            variant = f"{recipe}-nb201"
        else:
            variant = f"{recipe}-imagenet" if large else recipe
        if variant == "darts-pt-nb201" and given.get("recipe_version", 2) is None:
            return recipe  # A stored search that began before this variant existed.
        return variant if variant in recipes.RECIPES else recipe

    @staticmethod
    def has_versions(values: Mapping[str, Any]) -> bool:
        in_nb201 = values.get("space", "").lower() == "nb201"
        if in_nb201 and values.get("method") in recipes.REVISED_IN_NB201:
            return True
        recipe = values.get("recipe") or recipes.DEFAULT_RECIPE
        return "recipe_version" in read_recipe(recipe, SearchOptions)

    @staticmethod
    def add_implied_values(values: Overrides, stated: Overrides, flags: Overrides) -> Overrides:
        """Return `values` plus the options that --space implies, such as --candidates."""
        values = values | {"method_file": None} if values.get("method") != USER_METHOD else values
        if SearchOptions.has_versions(values):
            values = {"recipe_version": LATEST_VERSION} | values
        elif "recipe_version" not in flags:  # Flags have replaced the method of a config file.
            values = values | {"recipe_version": None}
        if values.get("edges") and not flags.keys() & {"space", "candidates", "nodes"}:
            return values
        name, requested = values.get("space", "darts"), flags if "space" in flags else stated
        space = {"edges": ()} | space_options(name, values.get("nodes", SpaceOptions.nodes))
        if space["space"] == "nb201":
            space |= {"layers": stated.get("layers", NB201_CELLS)}
            space |= {"candidates": requested.get("candidates", space["candidates"])}
        for key in ("candidates", "nodes"):
            if key in space and requested.get(key, space[key]) != space[key]:
                raise UsageError(f"--space {name} has its own {key}. Leave out {flag_name(key)}.")
        return values | space


BENCHMARK_HELP = (
    "Look up each cell's accuracy in a table: nb201-cifar10, nb201-cifar100, nb201-imagenet16, or "
    "a CSV file with the columns cell and accuracy."
)


@dataclass(frozen=True, kw_only=True)
class SearchFlags(SearchOptions):
    """The flags of search.py: the search's options, and one that the search must never see."""

    benchmark: str | None = option(None, BENCHMARK_HELP, section="result", metavar="NAME|FILE.csv")


@dataclass(frozen=True, kw_only=True)
class ResolvedSearch(ResolvedOptions, SearchOptions):
    """The final options of search.py, with every default filled in."""

    unresolved_type = SearchOptions

    @property
    def first_space(self) -> SearchSpace:
        """The search space at the start of the search, before any candidate is pruned."""
        skeleton = "nb201" if self.space == "nb201" else "darts"
        uniform = SearchSpace.uniform(self.candidates, self.nodes, skeleton)
        if not self.edges:
            return uniform
        names, count = [tuple(edge.split()) for edge in self.edges], len(uniform.edges)
        offered = (tuple(names[i : i + count]) for i in range(0, len(names), count))
        return SearchSpace(self.candidates, tuple(offered), self.nodes, skeleton)

    @property
    def label(self) -> str:
        """The search method's name, for display.

        This is the value of --recipe, unless --method replaced that recipe's method.
        """
        if self.method == read_recipe(self.recipe, SearchOptions).get("method", DEFAULT_METHOD):
            return self.recipe
        return self.format_option("method")

    def format_option(self, name: str) -> str:
        if name != "method":
            return super().format_option(name)
        aliases = {method: alias for alias, method in ALIASES.items()}
        return Path(self.method_file or "").name or aliases.get(self.method, self.method)

    def check(self) -> None:
        if self.recipe_version and not self.has_versions(vars(self)):
            raise UsageError(
                f"--recipe-version {self.recipe_version} does not apply, since --recipe "
                f"{self.recipe} has only one version. Leave it out."
            )
        if self.train_portion + (self.arch_portion or 0) > 1 + 1e-9:
            raise UsageError("--train-portion and --arch-portion add up to over 1. Lower one.")
        repeated = [name for name, count in Counter(self.candidates).items() if count > 1]
        if repeated:
            raise UsageError(f"--candidates names {repeated[0]} more than once. Name it once.")
        if not set(self.candidates) - {NONE}:
            raise UsageError(
                "--candidates has no operation that a cell can keep. Add one other than none."
            )
        inputs = 1 if self.space == "nb201" else 2
        edges, known = [edge.split() for edge in self.edges], set(self.candidates)
        if len(edges) not in (0, inputs * len(possible_edges(self.nodes, inputs))) or not all(
            edge and len(known.intersection(edge)) == len(edge) for edge in edges
        ):
            raise UsageError(
                "edges in --config does not fit its candidates and nodes. Use --space."
            )
        if self.optimizer == "muon":
            raise UsageError(
                "--optimizer muon is for train.py: it would move a supernet's unused candidates as "
                "fast as the others. Leave it out, or choose sgd, adam or adamw."
            )
        if self.unrolled and (self.optimizer != "sgd" or self.nesterov or not self.decay_norms):
            raise UsageError(
                "--unrolled looks one step of plain SGD ahead. Leave out --optimizer and "
                "--no-decay-norms, and pass --no-nesterov."
            )

    def refuse_ignored_options(self, learns: bool, takes: tuple[str, ...]) -> None:
        """Raise a UsageError if an option is set that the search method would ignore."""
        for name in options_ignored_by(learns, takes):
            if getattr(self, name) != getattr(SearchOptions, name):
                needs = (
                    "another method"
                    if hasattr(MethodSpecificOptions, name)
                    else "a method that learns α"
                )
                raise UsageError(
                    f"{flag_name(name)} needs {needs}: {self.label} does not read it. Leave "
                    "it out, or choose a --recipe that does not set it."
                )

    def refuse_ignored_derive_options(self, takes: tuple[str, ...]) -> None:
        """Raise a UsageError if --derive or --threshold is set but the search method ignores it.

        `takes` names the options that the method uses.
        """
        # A resumed search may change these two options, so only they need checking again.
        fixed = options_with(MethodSpecificOptions, Resume.FIXED)
        self.refuse_ignored_options(True, (*takes, *fixed))

    def has_paper_dataset(self, counts: dict[str, int], paper: dict[str, int]) -> bool:
        """Return whether the search's data set is as large as in the paper that it reproduces.

        `counts` holds the search's numbers of classes and images, and `paper` holds the paper's.
        """
        # A search cuts both its splits from one training set, so compare the size of that set.
        share = self.train_portion + (self.arch_portion or 1 - self.train_portion)
        whole = math.isclose(
            (counts["train"] + counts["val"]) / share, paper["train"], rel_tol=0.01
        )
        return whole and counts["classes"] == paper["classes"]

    def extra_departures(self, paper: Any) -> list[tuple[str, Any, Any]]:
        return [*self.method_departures(self.unrolled)]


_TRAINING_ONLY = {f.name for f in fields(TrainOptions)} - {f.name for f in fields(SearchOptions)}
REFUSED_FLAGS = {
    **{flag: advice for flag, advice in options.REFUSED_FLAGS.items() if flag != "--set"},
    **{
        flag_name(no + name): "Only train.py takes it."
        for name in _TRAINING_ONLY
        for no in ("", "no_")
    },
    "--edges": "Give each edge's candidates in a file: --space FILE.toml.",
    "--method-file": "Pass --method FILE.py.",
    "--k": "Pass --partial-channels.",
    "--begin": "Pass --arch-start-epoch.",
}
