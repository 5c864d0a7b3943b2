"""Holds all that a search learns besides the supernet's weights: α, β and the method's state."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.learning.hooks import HookRunner
from hvdarts.nas.method import Draws, Progress, SupernetEvaluator
from hvdarts.nas.spaces.rules import (
    candidate_mask,
    cells_from_mask,
    darts_rule,
    mask_unkeepable,
    split_by_node,
)
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.utils.rng import Purpose, derive_seed

# Fills the unused slots of α, on edges that offer fewer candidates than others.
PADDING_ALPHA = -1e4
# Within one step, each of these purposes and hooks gets different random numbers.
SEED_STREAMS = ("weights", "alpha", "score", "before_epoch", "after_epoch")


class ColumnLayout:
    """Converts weights from α's shape to the supernet's: cells × edges × columns.

    An edge of α lists only the candidates that the edge offers, while the supernet has a column
    for every candidate of the space, and one for each of the stage's extra operations.
    """

    def __init__(self, spec: SupernetSpec) -> None:
        self.spec, edges = spec, range(len(spec.space.edges))
        self._columns = torch.tensor(
            [[self._padded_columns(kind, edge) for edge in edges] for kind in spec.kinds]
        )

    def _padded_columns(self, kind: int, edge: int) -> list[int]:
        """Return an edge's columns. Its padding goes to a spare column, which is later dropped."""
        columns, spare = self.spec.edge_columns(kind, edge), len(self.spec.columns)
        offered = len(columns) - len(self.spec.extras)
        padding = [spare for _ in range(offered, self.spec.space.shape[2])]
        return columns[:offered] + padding + columns[offered:]

    def __call__(self, weights: Tensor) -> Tensor:
        """Return `weights` in the supernet's shape, with 0 in each column that they do not fill.

        `weights` may have a row for each kind of cell, or for each cell.
        """
        if len(weights) == len(self.spec.space.kinds):
            by_kind = weights.unbind()
            weights = torch.stack([by_kind[kind] for kind in self.spec.kinds])
        empty = weights.new_zeros(*weights.shape[:2], len(self.spec.columns) + 1)
        return empty.scatter(2, self._columns[:, :, : weights.shape[2]], weights)[:, :, :-1]


class Architecture(nn.Module):
    """The architecture parameters (α, and β for edge normalisation) and the method's state tensors.

    Its methods call the search method's hooks and check what they return. The module stays on the
    CPU, and its state dict is its complete state.
    """

    def __init__(self, hooks: HookRunner, spec: SupernetSpec) -> None:
        """Initialise α, β and the method's state, using torch's global random generator."""
        super().__init__()
        self.hooks, self.method, self.spec, self.space = hooks, hooks.method, spec, spec.space
        shape, options = self.space.shape, self.method.options
        self.to_columns = ColumnLayout(spec)
        self.alpha = self.beta = None
        if self.method.learns:
            initial_alpha = hooks.check_tensor("start", hooks.call("start", shape), shape)
            self.alpha = nn.Parameter(
                initial_alpha.detach().to(torch.get_default_dtype(), copy=True)
            )
        if options.edge_normalisation:
            self.beta = nn.Parameter(1e-3 * torch.randn(shape[:2]))
        state = hooks.call("state")
        if not isinstance(state, dict) or not all(
            isinstance(name, str) and name.isidentifier() and isinstance(value, Tensor)
            for name, value in state.items()
        ):
            raise hooks.error("state", "must return a dict from names to tensors")
        for name, value in state.items():
            if hasattr(self, name) or hasattr(self.method, name):
                raise hooks.error("state", f"uses the name {name}, which is already taken")
            self.register_buffer(name, value.detach().clone())
        hooks.freeze_attributes(self._buffers)
        self._padding = candidate_mask(self.space, "")

    def current_alpha(self) -> Tensor:
        """Return α as hooks receive it: padding is masked, and a method without α gets zeros."""
        alpha = torch.zeros(self.space.shape) if self.alpha is None else self.alpha
        return alpha.masked_fill(self._padding, PADDING_ALPHA)

    def seed(self, stream: str, progress: Progress) -> int:
        """Return the random seed for one purpose or hook in the current step.

        `before_step` is not in `SEED_STREAMS`, and gets the step's base seed.
        """
        keys = [SEED_STREAMS.index(stream)] if stream in SEED_STREAMS else []
        return derive_seed(self.method.options.seed, Purpose.SEARCH, progress.step, *keys)

    def state_restorer(self) -> Callable[[], None]:
        """Return a function that resets the method's state tensors to their current values."""
        pairs = [(tensor, tensor.clone()) for tensor in self.buffers()]

        def restore() -> None:
            for tensor, snapshot in pairs:
                tensor.copy_(snapshot)

        return restore

    def _call_with_alpha(self, hook: str, progress: Progress, *args: Any, seed: int) -> Any:
        """Call a hook that takes α as its first argument, and return its result.

        If the call is only for scoring, its changes to the method's state are undone, so that a
        search does not depend on how often it is validated or saved.
        """
        restore = self.state_restorer()
        result = self.hooks.call(hook, self.current_alpha(), *args, progress, seed=seed)
        if progress.purpose == "score":
            result = result.clone() if isinstance(result, Tensor) else result
            restore()
        return result

    def run_callback(self, hook: str, evaluator: SupernetEvaluator, progress: Progress) -> None:
        """Call `before_epoch`, `before_step` or `after_epoch`, seeded and without gradients."""
        seed = self.seed(hook, progress)
        with torch.no_grad():
            self.hooks.call(hook, evaluator, Draws(seed), progress, seed=seed)

    def apply_beta(self, weights: Tensor) -> Tensor:
        """Apply PC-DARTS's edge normalisation: scale a node's edges by the softmax of their β."""
        if self.beta is None:
            return weights
        shares = torch.cat(
            [node.softmax(1) for node in split_by_node(self.space, self.beta)], dim=1
        )
        shares = shares if len(weights) == len(shares) else shares[self.spec.kinds]
        return weights * shares.unsqueeze(2)

    def mixing(self, progress: Progress) -> Tensor:
        """Return the mixing weights for the supernet's forward pass, as cells × edges × columns."""
        seed, (kinds, edges, slots) = self.seed(progress.purpose, progress), self.space.shape
        weights = self._call_with_alpha("mixing", progress, Draws(seed), seed=seed)
        shapes = [(n, edges, slots + len(self.spec.extras)) for n in (kinds, self.spec.layers)]
        weights = self.hooks.check_tensor("mixing", weights, *shapes)
        if progress.purpose == "alpha" and self.hooks.file and not weights.requires_grad:
            raise self.hooks.error("mixing", "passes no gradient to alpha, so nothing is learnt")
        return self.to_columns(
            self.apply_beta(weights if weights.is_floating_point() else weights.float())
        )

    def penalty(self, progress: Progress) -> Tensor:
        """Return the method's regularisation term for the architecture step, as a scalar tensor."""
        seed = self.seed("alpha", progress) + 1
        value = self.hooks.call("penalty", self.current_alpha(), progress, seed=seed)
        value = torch.tensor(float(value)) if isinstance(value, int | float) else value
        return self.hooks.check_tensor("penalty", value, (), (1,)).sum()

    @torch.no_grad()
    def _call_for_scoring(self, hook: str, progress: Progress) -> Tensor:
        """Call the `weights` or `scores` hook, and return its result as floats in α's shape."""
        progress = replace(progress, purpose="score")
        seed = self.seed("score", progress)
        values = self._call_with_alpha(hook, progress, seed=seed)
        values = self.hooks.check_tensor(hook, values, self.space.shape)
        return values if values.is_floating_point() else values.float()

    def weights(self, progress: Progress) -> Tensor:
        """Return the candidates' weights for the run's records, with 0 in the padding."""
        return self._call_for_scoring("weights", progress).masked_fill(self._padding, 0)

    @torch.no_grad()
    def scores(self, progress: Progress) -> Tensor:
        """Return the candidates' scores for pruning and deriving, with -∞ in the padding."""
        scores = self.apply_beta(self._call_for_scoring("scores", progress))
        return scores.masked_fill(self._padding, -math.inf)

    def method_choice(self, scores: Tensor) -> Tensor:
        """Return the mask of candidates that the method's `derive` keeps, which may leave a cell
        empty.
        """
        kept = self.hooks.call("derive", scores.clone(), seed=0)
        kept = self.hooks.check_tensor("derive", kept, self.space.shape).bool() & (
            scores != -math.inf
        )
        if self.space.skeleton == "nb201" and kept.sum(2).max() > 1:
            raise self.hooks.error(
                "derive", "keeps two candidates on one edge, but NAS-Bench-201 allows only one"
            )
        return kept

    def empty_kinds(self, scores: Tensor) -> list[int]:
        """Return the kinds of cell in which the method keeps no edge that reads an input of the
        cell.
        """
        kept = self.method_choice(scores) & (mask_unkeepable(self.space, scores) != -math.inf)
        reads_input = [source < self.space.inputs for _, source in self.space.edges]
        return [kind for kind, cell_mask in enumerate(kept) if not cell_mask[reads_input].any()]

    def choose(self, scores: Tensor) -> Tensor:
        """Return the mask of candidates to keep: by the method's rule, or DARTS's if a cell is
        empty.
        """
        kept = self.method_choice(scores)
        for kind in self.empty_kinds(scores):
            kept[kind] = darts_rule(self.space, scores)[kind]
        return kept

    def cells(self, kept: Tensor, scores: Tensor) -> Cells:
        """Build the cells whose operations are marked in `kept`."""
        return cells_from_mask(self.space, kept, scores, self.method.by_source)

    def clone_state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the state dict that later updates do not change."""
        return {key: value.clone() for key, value in self.state_dict().items()}
