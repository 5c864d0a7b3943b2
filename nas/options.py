"""The options of a search: those that all commands share, and its own. No torch."""

import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from hvdarts.config import options
from hvdarts.config.options import Options, Resolved, SharedOptions
from hvdarts.config.recipes import read_recipe
from hvdarts.config.request import Layer
from hvdarts.nas import recipes
from hvdarts.nas.methods import ALIASES, DEFAULT, DRAWN, METHODS, OWN, RANDOM
from hvdarts.nas.methods.options import DERIVING, OwnOptions
from hvdarts.nas.spaces.catalog import DARTS, MOST_NODES, SPACES, space_options
from hvdarts.nas.spaces.space import NONE, Space, edges_of
from hvdarts.utils.errors import UsageError, suggestion
from hvdarts.utils.options import flag_name, option

NB201_CELLS = 15


@dataclass(frozen=True, kw_only=True)
class SpaceOptions:
    space: str = option(
        "darts", "What may be chosen.", section="space", metavar="|".join([*SPACES, "FILE.toml"])
    )
    candidates: tuple[str, ...] = option(DARTS, "Operations to choose from.", metavar="NAME")
    nodes: int = option(4, "Nodes in a cell.", least=1, most=MOST_NODES)
    edges: tuple[str, ...] = option((), "Each edge's candidates, where they differ.")
    max_skips: int | None = option(None, "Most skip connections in the normal cell.", least=0)


@dataclass(frozen=True, kw_only=True)
class BudgetOptions:
    max_params: str | None = option(
        None, "Of the final network, such as 3.3M.", section="budget", metavar="N"
    )
    max_mult_adds: str | None = option(None, "Of the final network, such as 600M.", metavar="N")
    max_latency: float | None = option(
        None, "Of the final network, in onnxruntime on one core here.", above=0, metavar="MS"
    )
    budget_weight: float = option(1.0, "Of the penalty that steers α within a budget.", least=0)
    final_network: str | None = option(
        None, "The network that will be trained from the cell. Default: the search's.",
        choices=("imagenet", "cifar"),
    )  # fmt: skip
    final_image_size: int | None = option(None, "Default: the search's.", least=28, most=4096)
    final_init_channels: int | None = option(
        None, "Default: that of the advised recipe.", least=2, most=4096
    )
    final_layers: int | None = option(None, "The same.", least=3, most=1000)

    @property
    def has_budget(self) -> bool:
        return bool(self.max_params or self.max_mult_adds or self.max_latency)


@dataclass(frozen=True, kw_only=True)
class AlphaOptions:
    """For the methods that learn α."""

    unrolled: bool = option(False, "Use the second-order gradient.", section="architecture")
    arch_learning_rate: float = option(3e-4, "Adam's rate for the architecture.", above=0)
    arch_momentum: float = option(0.5, "Its first beta.", least=0, below=1)
    arch_weight_decay: float = option(1e-3, "Its L2 weight decay.", least=0)
    arch_grad_clip: float = option(0.0, "Limit on its gradient's norm; 0 for none.", least=0)
    arch_start_epoch: int = option(
        0, "Epochs of a stage in which only the weights learn; --epochs alone scales the recipe's.",
        least=0,
    )  # fmt: skip
    edge_normalisation: bool = option(False, "Also learn a weight for each edge.")


def unread_by(learns: bool, takes: tuple[str, ...]) -> list[str]:
    """The options that mean nothing to such a method."""
    others = fields(OwnOptions) + fields(AlphaOptions) * (not learns)
    return [own.name for own in others if own.name not in takes]


@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    method: str = option(
        DEFAULT, "The recipe sets it. A file holds one subclass of hvdarts.nas.Method.",
        section="search", metavar="NAME|FILE.py",
    )  # fmt: skip
    method_file: str | None = option(None, "The file that --method names.")
    train_portion: float = option(
        0.5, "Share of each training class that trains the weights.", above=0, below=1
    )
    arch_portion: float | None = option(
        None, "Share that judges the architecture. Default: the rest.", above=0, below=1
    )
    partial_channels: int = option(1, "One channel in N passes through the candidates.", least=1)


@dataclass(frozen=True, kw_only=True)
class SearchOptions(
    OwnOptions, BudgetOptions, AlphaOptions, SpaceOptions, MethodOptions, SharedOptions
):
    command, default_recipe, init_recipe = "search", recipes.DEFAULT_RECIPE, recipes.INIT_RECIPE
    recipe_folder, papers, superseded = recipes.FOLDER, recipes.PAPERS, recipes.SUPERSEDED
    recipes_without_data, once_stored = (RANDOM,), asdict(Options())
    scaled_epochs = ("arch_start_epoch", "samples")
    divides_data = ("train_portion", "arch_portion")
    per_launch, rederived = ("method_file",), ("max_skips", *DERIVING)
    known_by_content = ("method_file", "init_from", "edges")
    curves = (
        ("Architecture/Entropy_normal", "entropy_normal", 1),
        ("Architecture/Entropy_reduce", "entropy_reduce", 1),
        ("Architecture/Skips", "skips", 1),
        ("Architecture/Gap_top1", "gap_top1", 0.01),
    )

    recipe: str | None = option(
        None, f"Default: {default_recipe}, or demo when there is no data.", section="run",
        choices=recipes.RECIPES,
    )  # fmt: skip
    recipe_version: int | None = option(None, "Set by a recipe that has been revised.", least=2)
    save: str | None = option(
        None, "The run folder. Default: runs/search-RECIPE-seedN.", metavar="DIR"
    )
    init_from: str | None = option(
        None, f"Go on from this finished search; by default with {init_recipe}.", metavar="RUN"
    )
    val_from_train: float | None = option(
        None, "Leave out the images on which train.py validates with this flag.", above=0, below=1
    )

    @staticmethod
    def resolved_type() -> type[Resolved]:
        return ResolvedSearch

    @staticmethod
    def spelled_out(layer: Layer) -> Layer:
        name = layer.get("method", DEFAULT)
        if name.endswith(".py"):
            return layer | {"method": OWN, "method_file": name}
        known = [*METHODS, *DRAWN]
        if name not in (*known, *ALIASES, *[OWN] * ("method_file" in layer)):
            raise UsageError(
                f"--method cannot be {name!r}. Give FILE.py, or choose from: {', '.join(known)}."
                + suggestion(name, known)
            )
        return layer | {"method": ALIASES[name]} if name in ALIASES else layer

    @staticmethod
    def variant(recipe: str, given: Layer, large: bool) -> str:
        suffix = "nb201" if given.get("space", "").lower() == "nb201" else "imagenet" * large
        return f"{recipe}-{suffix}" if f"{recipe}-{suffix}" in recipes.RECIPES else recipe

    @staticmethod
    def completed(values: Layer, stated: Layer, flags: Layer) -> Layer:
        """A space's own candidates and nodes take the place of the recipe's."""
        values = values | {"method_file": None} if values.get("method") != OWN else values
        if values.get("edges") and not flags.keys() & {"space", "candidates", "nodes"}:
            return values
        name, asked = values.get("space", "darts"), flags if "space" in flags else stated
        own = {"edges": ()} | space_options(name, values.get("nodes", SpaceOptions.nodes))
        if own["space"] == "nb201":
            own |= {"layers": stated.get("layers", NB201_CELLS)}
            own |= {"candidates": asked.get("candidates", own["candidates"])}
        for key in ("candidates", "nodes"):
            if key in own and asked.get(key, own[key]) != own[key]:
                raise UsageError(f"--space {name} has its own {key}. Leave out {flag_name(key)}.")
        return values | own


@dataclass(frozen=True, kw_only=True)
class ResolvedSearch(Resolved, SearchOptions):
    asked_type = SearchOptions

    @property
    def first_space(self) -> Space:
        skeleton = "nb201" if self.space == "nb201" else "darts"
        alike = Space.alike(self.candidates, self.nodes, skeleton)
        if not self.edges:
            return alike
        names, count = [tuple(edge.split()) for edge in self.edges], len(alike.edges)
        offered = (tuple(names[i : i + count]) for i in range(0, len(names), count))
        return Space(self.candidates, tuple(offered), self.nodes, skeleton)

    @property
    def label(self) -> str:
        """The method's name in a table: its recipe's, unless --method has chosen another."""
        if self.method == read_recipe(self.recipe, SearchOptions).get("method", DEFAULT):
            return self.recipe
        names = {method: name for name, method in ALIASES.items()}
        return Path(self.method_file or "").name or names.get(self.method, self.method)

    def check(self) -> None:
        if self.train_portion + (self.arch_portion or 0) > 1 + 1e-9:
            raise UsageError("--train-portion and --arch-portion add up to over 1. Lower one.")
        if repeated := [name for name in self.candidates if self.candidates.count(name) > 1]:
            raise UsageError(f"--candidates names {repeated[0]} more than once. Name it once.")
        if not set(self.candidates) - {NONE}:
            raise UsageError(
                "--candidates has no operation that a cell can keep. Add one other than none."
            )
        inputs = 1 if self.space == "nb201" else 2
        edges = [set(edge.split()) for edge in self.edges]
        if len(edges) not in (0, inputs * len(edges_of(self.nodes, inputs))) or not all(
            edge and edge <= set(self.candidates) for edge in edges
        ):
            raise UsageError(
                "edges in --config does not fit its candidates and nodes. Use --space."
            )
        if self.unrolled and (self.optimizer != "sgd" or self.nesterov or not self.decay_norms):
            raise UsageError(
                "--unrolled looks one step of plain SGD ahead. Leave out --optimizer and "
                "--no-decay-norms, and pass --no-nesterov."
            )

    def require_read(self, learns: bool, takes: tuple[str, ...]) -> None:
        """Refuse an option that the method would ignore."""
        for name in unread_by(learns, takes):
            if getattr(self, name) != getattr(SearchOptions, name):
                needs = "another method" if hasattr(OwnOptions, name) else "a method that learns α"
                raise UsageError(
                    f"{flag_name(name)} needs {needs}: {self.label} does not read it. Leave "
                    "it out, or choose a --recipe that does not set it."
                )

    def require_derivable(self, takes: tuple[str, ...]) -> None:
        """The same for those that a resume may change."""
        others = (own.name for own in fields(OwnOptions) if own.name not in DERIVING)
        self.require_read(True, (*takes, *others))

    def whole_data(self, counts: dict[str, int], paper: dict[str, int]) -> bool:
        """Its two parts stand in for the training images."""
        share = self.train_portion + (self.arch_portion or 1 - self.train_portion)
        whole = math.isclose(
            (counts["train"] + counts["val"]) / share, paper["train"], rel_tol=0.01
        )
        return whole and counts["classes"] == paper["classes"]

    def own_departures(self, paper: Any) -> list[tuple[str, Any, Any]]:
        return [*self.own_departures_of(self.unrolled)]


_OF_TRAINING = {f.name for f in fields(Options)} - {f.name for f in fields(SearchOptions)}
RETIRED = options.RETIRED | {
    **{
        flag_name(no + name): "Only train.py takes it."
        for name in _OF_TRAINING
        for no in ("", "no_")
    },
    "--recipe-version": "Only a recipe sets it.",
    "--edges": "Give each edge's candidates in a file: --space FILE.toml.",
    "--method-file": "Pass --method FILE.py.",
    "--k": "Pass --partial-channels.",
    "--begin": "Pass --arch-start-epoch.",
}
