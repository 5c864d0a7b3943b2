"""What a search method may decide. Every hook's default is first-order DARTS.

α is on the host, and its shape is kinds of cell × edges × candidates. Hooks run outside CUDA
graphs, and alike on every rank, so they may be any Python.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor

from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.rules import strongest
from hvdarts.nas.spaces.space import Space
from hvdarts.nas.supernet.edges import MixedEdges
from hvdarts.nas.supernet.network import Supernet

Purpose = Literal["weights", "alpha", "score"]


@dataclass(frozen=True)
class Progress:
    epoch: int  # In the stage, from 0.
    epochs: int  # Of the stage.
    stage: int = 0
    step: int = 0  # In the whole search, from 1.
    purpose: Purpose = "score"  # Of the pass: what it updates, or that it only scores.


@dataclass(frozen=True)
class Draws:
    """They follow the seed, the step and the purpose. So does torch's own generator in a hook."""

    seed: int

    def uniform(self, like: Tensor) -> Tensor:
        return torch.rand_like(like)

    def normal(self, like: Tensor) -> Tensor:
        return torch.randn_like(like)

    def gumbel(self, like: Tensor) -> Tensor:
        return -torch.empty_like(like).exponential_().clamp(min=1e-20).log()

    def dirichlet(self, concentration: Tensor) -> Tensor:
        """Over the last dimension, with a gradient."""
        return torch.distributions.Dirichlet(concentration.clamp(min=1e-6)).rsample()

    def below(self, count: int) -> int:
        return int(torch.randint(count, ()))


@dataclass(frozen=True)
class Stage:
    """A span of epochs with one supernet."""

    epochs: int
    keep: int | None = None  # Each edge keeps this many candidates, by their scores so far.
    afresh: bool = False  # New weights, α, optimizers and decay of the rate. Else all carry on.
    layers: int | None = None  # Default: --layers. Only a stage that starts afresh changes it.
    partial_channels: int | None = None  # Default: --partial-channels. Fewer widen the candidates.
    extras: tuple[str, ...] = ()  # On every edge, with no α. `mixing` adds a column for each.
    pool_bn: bool = True  # A BatchNorm follows each pool.
    last_norm: bool = False  # A BatchNorm and a ReLU follow the last cell.


class SupernetEvaluator(Protocol):
    """The `judge` argument of a hook: the supernet, α, and a way to score mixing weights."""

    supernet: Supernet

    @property
    def alpha(self) -> Tensor:
        """Return a detached copy of the architecture parameters (α)."""

    def top1(
        self, mixings: Sequence[Tensor], batches: int | None = None, training: bool = False
    ) -> Tensor:
        """Return the supernet's top-1 accuracy, in percent, under each of `mixings`.

        Each mixing has α's shape. All are scored on the same augmented batches of held-out images:
        the first `batches`, or by default all. With `training`, BatchNorm uses each batch's own
        statistics. Only `before_epoch` and `after_epoch` may call this.
        """


def even_spans(epochs: int, count: int) -> list[int]:
    return [epochs * (i + 1) // count - epochs * i // count for i in range(count)]


class Method:
    """Each stage has an instance. What changes during a search must be in `state`."""

    learns: ClassVar[bool] = True  # Whether α takes steps.
    sparse: ClassVar[bool] = False  # Only weights that are not 0 run. No CUDA graph can hold that.
    weights_first: ClassVar[bool] = False  # In a step, α comes after the weights.
    by_source: ClassVar[bool] = False  # A node lists its edges by source, not best first.
    continues: ClassVar[bool] = False  # It needs a finished search, by --init-from.
    takes: ClassVar[tuple[str, ...]] = ()  # The options of `OwnOptions` that it reads.

    def __init__(self, options: ResolvedSearch, space: Space) -> None:
        self.options, self.space = options, space

    def check(self) -> None:
        """Refuse a space or options that make no sense for it, with a UsageError."""

    def stages(self) -> list[Stage]:
        """Their epochs add up to --epochs."""
        return [Stage(self.options.epochs)]

    def adapt(self, edges: MixedEdges) -> None:
        """Change the edges that leave one state, as the supernet is built."""

    def start(self, shape: tuple[int, int, int]) -> Tensor:
        """The first α."""
        return 1e-3 * torch.randn(shape)

    def state(self) -> dict[str, Tensor]:
        """Further tensors, which become attributes. They are saved, and restored on a resume."""
        return {}

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        """Each candidate's weight in a pass: in α's shape, or with a row for each cell."""
        return alpha.softmax(-1)

    def penalty(self, alpha: Tensor, progress: Progress) -> Tensor | float:
        """Added to the loss of α's step."""
        return 0.0

    def before_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        """`judge` has the supernet and α, and scores mixings."""

    def before_step(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        pass

    def after_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        """After the validation, and before the cell is derived."""

    def weights(self, alpha: Tensor, progress: Progress) -> Tensor:
        """For the records: `mixing`, or the softmax where that draws or differs between cells."""
        before = torch.get_rng_state()
        mixing = self.mixing(alpha, Draws(0), progress)
        fixed = torch.equal(before, torch.get_rng_state()) and len(mixing) == len(alpha)
        return mixing[..., : alpha.shape[-1]] if fixed else alpha.softmax(-1)

    def scores(self, alpha: Tensor, progress: Progress) -> Tensor:
        """By which candidates are pruned and chosen: the higher, the better."""
        return self.weights(alpha, progress)

    def derive(self, scores: Tensor) -> Tensor:
        """True for what the cell keeps. A limit rules a candidate out by a score of -∞."""
        return strongest(self.space, scores)

    def __getattr__(self, name: str) -> Any:
        if name in (state := vars(self).get("_state", {})):
            return state[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if (state := vars(self).get("_state")) is None:
            super().__setattr__(name, value)
        elif name in state:
            state[name].copy_(torch.as_tensor(value).detach())
        else:
            raise AttributeError(f"a resume would lose self.{name}; return it from state()")
