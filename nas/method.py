"""Defines `Method`, the base class of all search methods, and the arguments of its hooks.

A hook is a function that a subclass may override. The defaults implement first-order DARTS. The
architecture parameters (α) are a CPU tensor of cell types (normal, reduction) × edges × candidates.
Hooks run identically on every rank and outside CUDA graphs, so they may contain any Python code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor

from hvdarts.models.ops.seeding import random_state
from hvdarts.nas.method_settings import declared_settings
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.rules import darts_rule
from hvdarts.nas.spaces.space import SearchSpace
from hvdarts.nas.supernet.edges import MixedEdges
from hvdarts.nas.supernet.network import Supernet

PassPurpose = Literal["weights", "alpha", "score"]


@dataclass(frozen=True)
class Progress:
    """The current stage, epoch and step of a search, as passed to a search method's functions."""

    epoch: int  # Counted from 0 within the stage.
    epochs: int  # The length of the stage.
    stage: int = 0
    step: int = 0  # Counted from 1 over the whole search.
    purpose: PassPurpose = "score"  # What this forward pass updates, or "score" for an evaluation.


@dataclass(frozen=True)
class Draws:
    """Reproducible random numbers for a search method to use.

    They are seeded from --seed and the step, so all ranks get the same numbers, and so does a
    resumed search. The global generators of torch, NumPy and `random` are equally safe.
    """

    seed: int

    def uniform(self, like: Tensor) -> Tensor:
        """Sample uniformly from [0, 1), in the shape of `like`."""
        return torch.rand_like(like)

    def normal(self, like: Tensor) -> Tensor:
        """Sample from the standard normal distribution, in the shape of `like`."""
        return torch.randn_like(like)

    def gumbel(self, like: Tensor) -> Tensor:
        """Sample from the standard Gumbel distribution, in the shape of `like`."""
        return -torch.empty_like(like).exponential_().clamp(min=1e-20).log()

    def dirichlet(self, concentration: Tensor) -> Tensor:
        """Sample differentiably from a Dirichlet distribution over the last dimension."""
        return torch.distributions.Dirichlet(concentration.clamp(min=1e-6)).rsample()

    def below(self, count: int) -> int:
        """Sample an integer from 0 to `count` - 1."""
        return int(torch.randint(count, ()))


@dataclass(frozen=True)
class Stage:
    """A span of a search's epochs during which the supernet keeps the same structure."""

    epochs: int
    keep: int | None = None  # Prune each edge to this many candidates, by their scores so far.
    # Restart the weights, α, both optimizers and the learning rate's decay. Otherwise the stage
    # inherits all of them from the previous stage.
    afresh: bool = False
    layers: int | None = None  # Default: --layers. Only a stage that starts afresh can change it.
    # Default: --partial-channels. A smaller number makes the candidates wider.
    partial_channels: int | None = None
    # Operations added to every edge that have no α. `mixing` must append a column for each.
    extras: tuple[str, ...] = ()
    pool_bn: bool = True  # A BatchNorm follows each pool.
    last_norm: bool = False  # A BatchNorm and a ReLU follow the last cell.


class SupernetEvaluator(Protocol):
    """Gives a search method the supernet, α, and a way to measure the supernet's accuracy.

    Callbacks such as `Method.before_epoch` receive it as their `judge` argument.
    """

    supernet: Supernet

    @property
    def alpha(self) -> Tensor:
        """Return a detached copy of the architecture parameters (α)."""

    def top1(
        self, mixings: Sequence[Tensor], batches: int | None = None, training: bool = False
    ) -> Tensor:
        """Return the supernet's top-1 accuracy, in percent, under each set of weights in `mixings`.

        Each set has α's shape, and all are evaluated on the same augmented held-out images.
        `batches` limits the number of batches. With `training`, BatchNorm uses batch statistics. A
        search method may call this only from its `before_epoch` and `after_epoch` callbacks.
        """

    def unaugmented_top1(self, mixings: Sequence[Tensor], images: int) -> Tensor:
        """Return accuracies as `top1` does, but on `images` random held-out images, unaugmented."""


def split_epochs(epochs: int, count: int) -> list[int]:
    """Divide `epochs` into `count` stage lengths that differ by at most one."""
    return [epochs * (i + 1) // count - epochs * i // count for i in range(count)]


class Method:
    """The base class of search methods. Its defaults implement DARTS; override what differs.

    Declare each value that users may change as a `Setting`, and record metrics with `self.log`.
    If your method has tensors that change during the search, declare them by overriding `state()`,
    so that checkpoints save them. A multi-stage search creates a new instance for each stage.
    """

    learns: ClassVar[bool] = True  # Whether α is trained by gradient descent.
    # Skip the candidates whose mixing weight is 0. This rules out CUDA graphs.
    sparse: ClassVar[bool] = False
    weights_first: ClassVar[bool] = False  # Each step updates the weights before α.
    by_source: ClassVar[bool] = False  # A node lists its edges by source state, not best first.
    continues: ClassVar[bool] = False  # The method needs a finished search, from --init-from.
    takes: ClassVar[tuple[str, ...]] = ()  # The options of methods/options.py that it reads.

    def __init__(self, options: ResolvedSearch, space: SearchSpace) -> None:
        self.options, self.space = options, space

    def log(self, **metrics: Tensor | float) -> None:
        """Record numbers by name. Their mean over each epoch is written to metrics.jsonl."""
        vars(self)["_logged_metrics"].add(metrics)

    def check(self) -> None:
        """Raise a UsageError if the method cannot work with `self.space` or `self.options`."""

    def stages(self) -> list[Stage]:
        """Return the search's stages: spans of epochs, each with its own supernet, as in P-DARTS.

        Their lengths must add up to --epochs. The default is a single stage.
        """
        return [Stage(self.options.epochs)]

    def adapt(self, edges: MixedEdges) -> None:
        """Override this to modify the supernet's layers as they are built.

        `edges` is the module that holds all the edges leaving one node or input of a cell. This
        function is called once for each such module.
        """

    def start(self, shape: tuple[int, int, int]) -> Tensor:
        """Return the initial architecture parameters (α)."""
        return 1e-3 * torch.randn(shape)

    def state(self) -> dict[str, Tensor]:
        """Return the initial values of any tensors that the method changes during the search.

        Each becomes an attribute of the method, is saved in checkpoints, and is restored on a
        resume.
        """
        return {}

    def mixing(self, alpha: Tensor, draws: Draws, progress: Progress) -> Tensor:
        """Return the operations' mixing weights for one forward pass: softmax(α) by default.

        The result normally has α's shape, so all cells of one type use the same mixing weights. To
        mix each cell differently, return a tensor whose first dimension is the number of cells.
        """
        return alpha.softmax(-1)

    def penalty(self, alpha: Tensor, progress: Progress) -> Tensor | float:
        """Return a regularisation term that is added to the loss of the architecture step."""
        return 0.0

    def before_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        """Override this to run code before each epoch.

        Use `judge` to read the supernet and α, and `judge.top1` to measure the supernet's accuracy.
        """

    def before_step(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        """Override this to run code before each training step.

        Use `judge` to read the supernet and α. Do not call `judge.top1` here: accuracy can be
        measured only between epochs.
        """

    def after_epoch(self, judge: SupernetEvaluator, draws: Draws, progress: Progress) -> None:
        """Override this to run code after each epoch's validation, before the cell is derived."""

    def weights(self, alpha: Tensor, progress: Progress) -> Tensor:
        """Return the candidate operations' weights to log in metrics.jsonl and show in reports."""
        state_before = random_state()
        mixing = self.mixing(alpha, Draws(0), progress)
        is_deterministic = random_state() == state_before
        # Random or per-cell mixing weights are replaced by softmax(α).
        if is_deterministic and len(mixing) == len(alpha):
            return mixing[..., : alpha.shape[-1]]
        return alpha.softmax(-1)

    def scores(self, alpha: Tensor, progress: Progress) -> Tensor:
        """Return the scores by which candidates are pruned and chosen. Higher is better."""
        return self.weights(alpha, progress)

    def derive(self, scores: Tensor) -> Tensor:
        """Discretize `scores`: return a mask that is True for each candidate that the cell keeps.

        A score of -∞ marks a candidate ruled out by the user's limits on skips, size or latency.
        """
        return darts_rule(self.space, scores)

    def __getattr__(self, name: str) -> Any:
        """Expose the tensors that `self.state()` returned as attributes."""
        state = vars(self).get("_state", {})
        if name in state:
            return state[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute, refusing any change that a checkpoint would not save.

        Assigning to a tensor declared by `self.state()` copies `value` into that tensor in place.
        After initialisation, assigning to any other attribute raises an AttributeError.
        """
        state = vars(self).get("_state")
        if state is None and name in declared_settings(type(self)):
            raise AttributeError(f"self.{name} is a Setting, which only --set may change")
        if state is None:
            super().__setattr__(name, value)
        elif name in state:
            state[name].copy_(torch.as_tensor(value).detach())
        else:
            raise AttributeError(f"a resume would lose self.{name}; return it from state()")
