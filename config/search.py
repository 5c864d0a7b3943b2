"""The options of a search: those that all commands share, and those of its method."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any

from config import options
from config.options import Options, Resolved, SharedOptions
from config.papers import Published, Superseded
from utils.errors import UsageError
from utils.options import flag_name, option

RECIPES = (
    *("darts", "darts-v2", "pc-darts", "pc-darts-imagenet", "beta-darts", "msr-darts"),
    *("random", "demo"),
)
CANDIDATES = (
    *("none", "max_pool_3x3", "avg_pool_3x3", "skip_connect"),
    *("sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5"),
)
NONE, SKIP, NODES = "none", "skip_connect", 4
_FIRST_ORDER = Published(64, 0.025, 64, data="CIFAR-10")
PAPERS = {
    **dict.fromkeys(("darts", "darts-v2", "beta-darts"), _FIRST_ORDER),
    "pc-darts": Published(256, 0.1, 256, data="CIFAR-10"),
    "pc-darts-imagenet": Published(1024, 0.5, 128, warms_up_above=256),
    "msr-darts": Published(128, 0.025, 128, data="CIFAR-10"),
}
SUPERSEDED: dict[tuple[str, int | None], Superseded] = {  # By recipe and `recipe_version`.
    ("pc-darts-imagenet", None): Superseded(
        {"color_jitter": (0.4, 0.4, 0.4, 0.2), "arch_grad_clip": 0.0}, warms_up_above=0
    ),
}


@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    method: str = option(
        "gradient",
        "How candidates are judged.",
        section="search",
        choices=("gradient", "stable-rank", "random"),
    )
    candidates: tuple[str, ...] = option(CANDIDATES, "Operations to choose from.", metavar="NAME")
    max_skips: int | None = option(None, "Most skip connections in the normal cell.", least=0)
    train_portion: float = option(
        0.5, "Share of each training class that trains the weights.", above=0, below=1
    )
    arch_portion: float | None = option(
        None, "Share that judges the architecture. Default: the rest.", above=0, below=1
    )
    unrolled: bool = option(False, "Use DARTS's second-order gradient.")
    arch_learning_rate: float = option(3e-4, "Adam's rate for the architecture.", above=0)
    arch_weight_decay: float = option(1e-3, "Its L2 weight decay.", least=0)
    arch_grad_clip: float = option(0.0, "Limit on its gradient's norm; 0 for none.", least=0)
    arch_start_epoch: int = option(
        0, "Epochs in which only the weights learn; --epochs alone scales the recipe's.", least=0
    )
    partial_channels: int = option(1, "One channel in N passes through the candidates.", least=1)
    edge_normalisation: bool = option(False, "Also learn a weight for each edge.")
    beta_decay: float = option(0.0, "Rise in each epoch of β-DARTS's regulariser.", least=0)


@dataclass(frozen=True, kw_only=True)
class SearchOptions(MethodOptions, SharedOptions):
    command, default_recipe, recipe_folder = "search", "darts", "search"
    papers, superseded, recipes_without_data = PAPERS, SUPERSEDED, ("random",)
    scaled_epochs, divides_data = ("arch_start_epoch",), ("train_portion", "arch_portion")
    once_stored = asdict(Options())

    recipe: str | None = option(
        None, "Default: darts, or demo when there is no data.", section="run", choices=RECIPES
    )
    recipe_version: int | None = option(None, "Set by a recipe that has been revised.", least=2)
    save: str | None = option(
        None, "The run folder. Default: runs/search-RECIPE-seedN.", metavar="DIR"
    )
    val_from_train: float | None = option(
        None, "Leave out the images on which train.py validates with this flag.", above=0, below=1
    )

    @staticmethod
    def resolved_type() -> type[Resolved]:
        return ResolvedSearch


@dataclass(frozen=True, kw_only=True)
class ResolvedSearch(Resolved, SearchOptions):
    asked_type = SearchOptions

    def check(self) -> None:
        if self.train_portion + (self.arch_portion or 0) > 1 + 1e-9:
            raise UsageError("--train-portion and --arch-portion add up to over 1. Lower one.")
        only_skips = set(self.candidates) - {NONE} == {SKIP}
        if only_skips and self.max_skips is not None and self.max_skips < 2 * NODES:
            raise UsageError(
                f"--max-skips {self.max_skips} cannot be met, since --candidates offers nothing "
                f"but {SKIP}. Add a candidate, or leave the limit out."
            )
        if self.method != "gradient":
            for name in ("unrolled", "beta_decay", "edge_normalisation", "arch_start_epoch"):
                if getattr(self, name):
                    raise UsageError(f"{flag_name(name)} needs --method gradient. Leave it out.")
        elif self.arch_start_epoch >= self.epochs:
            raise UsageError(
                "--arch-start-epoch leaves the architecture no epoch to learn in. Lower it, or "
                "raise --epochs."
            )
        if self.unrolled and (self.optimizer != "sgd" or self.nesterov or not self.decay_norms):
            raise UsageError(
                "--unrolled looks one step of plain SGD ahead. Leave out --optimizer, --nesterov "
                "and --no-decay-norms."
            )

    def whole_data(self, counts: dict[str, int], paper: dict[str, int]) -> bool:
        """Its two parts stand in for the training images."""
        share = self.train_portion + (self.arch_portion or 1 - self.train_portion)
        whole = math.isclose(
            (counts["train"] + counts["val"]) / share, paper["train"], rel_tol=0.01
        )
        return whole and counts["classes"] == paper["classes"]

    def own_departures(self, paper: Any) -> list[tuple[str, Any, Any]]:
        both = bool(self.beta_decay and self.unrolled)
        return [("β-decay in", "second order", "first order only")] * both


def check_new_search(options: ResolvedSearch) -> None:
    """Flags that would have no effect, or give the search a false name."""
    if options.recipe == "random" != options.method:
        raise UsageError(
            f"--recipe random learns nothing, so it does not go with --method {options.method}. "
            "Choose another --recipe."
        )
    for name in ("arch_learning_rate", "arch_weight_decay", "arch_grad_clip"):
        if options.method == "stable-rank" and getattr(options, name) != getattr(
            MethodOptions, name
        ):
            raise UsageError(f"{flag_name(name)} needs --method gradient. Leave it out.")


_OF_TRAINING = {f.name for f in fields(Options)} - {f.name for f in fields(SearchOptions)}
RETIRED = options.RETIRED | {
    **{
        flag_name(no + name): "Only train.py takes it."
        for name in _OF_TRAINING
        for no in ("", "no_")
    },
    "--init-from": "Only train.py takes it.",
    "--recipe-version": "Only a recipe sets it.",
    "--k": "Pass --partial-channels.",
    "--begin": "Pass --arch-start-epoch.",
}
