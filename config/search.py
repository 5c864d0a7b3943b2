"""The options of a search: those of training, less some, and those of its method."""

from dataclasses import dataclass, fields
from typing import ClassVar

from config import options
from config.options import Options, Resolved
from exchange.options import ExchangeOptions
from utils.options import option

RECIPES = (
    *("darts", "darts-v2", "pc-darts", "pc-darts-imagenet", "beta-darts", "msr-darts"),
    *("random", "demo"),
)
CANDIDATES = (
    *("none", "max_pool_3x3", "avg_pool_3x3", "skip_connect"),
    *("sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5"),
)
NONE, SKIP, NODES = "none", "skip_connect", 4
RETIRED = options.RETIRED | {
    "--k": "Pass --partial-channels.",
    "--begin": "Pass --arch-start-epoch.",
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
class SearchOptions(MethodOptions, Options):
    command: ClassVar[str] = "search"
    unused: ClassVar[tuple[str, ...]] = (
        *("arch", "max_mult_adds", "variant", "auxiliary", "auxiliary_weight", "drop_path_prob"),
        *("init_from", "freeze_epochs", "ema", "start_size", "growth_epochs", "schedule_version"),
        *("kernels", "compile", "grad_checkpointing", "recipe_version"),
        *(field.name for field in fields(ExchangeOptions)),
    )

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


@dataclass(frozen=True, kw_only=True)
class ResolvedSearch(Resolved, SearchOptions):
    """The options of a search, with nothing left open."""


def resolved_type(command: str) -> type[Resolved]:
    return ResolvedSearch if command == SearchOptions.command else Resolved
