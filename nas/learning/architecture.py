"""Holds what a search learns besides the supernet's weights, chiefly α.

It also holds PC-DARTS's edge weights (β), and any tensors that the search method keeps.
"""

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
    """Rearranges per-operation weights shaped like α into the tensor that the supernet reads.

    In α, each edge has entries only for its own candidate operations. The supernet's tensor is
    cells × edges × columns, with one column for every operation in the search space.
    """

    def __init__(self, spec: SupernetSpec) -> None:
        self.spec, edges = spec, range(len(spec.space.edges))
        self._columns = torch.tensor(
            [[self._padded_columns(kind, edge) for edge in edges] for kind in spec.kinds]
        )

    def _padded_columns(self, kind: int, edge: int) -> list[int]:
        # α is padded on edges with fewer operations than others. Each padding entry maps to a
        # spare column, which is dropped later.
        columns, spare = self.spec.edge_columns(kind, edge), len(self.spec.columns)
        offered = len(columns) - len(self.spec.extras)
        padding = [spare for _ in range(offered, self.spec.space.shape[2])]
        return columns[:offered] + padding + columns[offered:]

    def __call__(self, weights: Tensor) -> Tensor:
        """Rearrange α-shaped `weights` into the supernet's tensor of cells × edges × operations.

        The first dimension of `weights` may index either cell types (normal, reduction) or
        individual cells. An operation that is not a candidate on an edge gets weight 0 there.
        """
        if len(weights) == len(self.spec.space.kinds):
            by_kind = weights.unbind()
            weights = torch.stack([by_kind[kind] for kind in self.spec.kinds])
        empty = weights.new_zeros(*weights.shape[:2], len(self.spec.columns) + 1)
        return empty.scatter(2, self._columns[:, :, : weights.shape[2]], weights)[:, :, :-1]


class Architecture(nn.Module):
    """Holds α, PC-DARTS's edge weights (β), and any tensors that the search method keeps.

    It calls the search method to turn α into mixing weights, operation scores and a discrete cell,
    and checks the results. This module stays on the CPU.
    """

    def __init__(self, hooks: HookRunner, spec: SupernetSpec) -> None:
        """Initialise α, the edge weights β and the search method's tensors from torch's RNG."""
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
        # This exposes the tensors as the method's attributes, and makes its others read-only.
        vars(self.method)["_state"] = self._buffers
        self._padding = candidate_mask(self.space, "")

    def current_alpha(self) -> Tensor:
        """Return α, or zeros if the search method learns no α.

        Edges with fewer operations than others are padded with a large negative value.
        """
        alpha = torch.zeros(self.space.shape) if self.alpha is None else self.alpha
        return alpha.masked_fill(self._padding, PADDING_ALPHA)

    def seed(self, stream: str, progress: Progress) -> int:
        """Return a random seed derived from --seed, the current search step and `stream`.

        `stream` names what the random numbers are for, such as "weights" (the weight update) or
        "alpha" (the α update), so that different uses get different numbers.
        """
        # `before_step` is not in `SEED_STREAMS`, and gets the step's base seed.
        keys = [SEED_STREAMS.index(stream)] if stream in SEED_STREAMS else []
        return derive_seed(self.method.options.seed, Purpose.SEARCH, progress.step, *keys)

    def state_restorer(self) -> Callable[[], None]:
        """Snapshot the method's tensors and metrics, and return a function that restores them."""
        pairs = [(tensor, tensor.clone()) for tensor in self.buffers()]
        logged = self.hooks.log.state_dict()

        def restore() -> None:
            self.hooks.log.load_state_dict(logged)
            for tensor, snapshot in pairs:
                tensor.copy_(snapshot)

        return restore

    def _call_with_alpha(self, hook: str, progress: Progress, *args: Any, seed: int) -> Any:
        """Call the search method's function named `hook` with α, and return its result."""
        restore = self.state_restorer()
        result = self.hooks.call(hook, self.current_alpha(), *args, progress, seed=seed)
        if progress.purpose == "score":
            # Undo any change to the method's own tensors, so that validating more often cannot
            # change the outcome of the search.
            result = result.clone() if isinstance(result, Tensor) else result
            restore()
        return result

    def run_callback(self, hook: str, evaluator: SupernetEvaluator, progress: Progress) -> None:
        """Call the search method's `before_epoch`, `before_step` or `after_epoch` callback.

        The callback runs with seeded random numbers and without gradients.
        """
        seed = self.seed(hook, progress)
        with torch.no_grad():
            self.hooks.call(hook, evaluator, Draws(seed), progress, seed=seed)

    def apply_beta(self, weights: Tensor) -> Tensor:
        """Return the operations' `weights` scaled by PC-DARTS's edge normalisation, if enabled.

        Each edge is scaled by the softmax of β over all the edges that enter the same node.
        """
        if self.beta is None:
            return weights
        shares = torch.cat(
            [node.softmax(1) for node in split_by_node(self.space, self.beta)], dim=1
        )
        shares = shares if len(weights) == len(shares) else shares[self.spec.kinds]
        return weights * shares.unsqueeze(2)

    def mixing(self, progress: Progress) -> Tensor:
        """Return the mixing weights for a supernet forward pass, as cells × edges × operations."""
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
        """Return the search method's regularisation term for α's loss, as a scalar tensor."""
        seed = self.seed("alpha", progress) + 1
        value = self.hooks.call("penalty", self.current_alpha(), progress, seed=seed)
        value = torch.tensor(float(value)) if isinstance(value, int | float) else value
        return self.hooks.check_tensor("penalty", value, (), (1,)).sum()

    @torch.no_grad()
    def _call_for_scoring(self, hook: str, progress: Progress) -> Tensor:
        """Return the search method's weight or score for each operation, in α's shape.

        `hook` names the function of the search method to call: "weights" or "scores".
        """
        progress = replace(progress, purpose="score")
        seed = self.seed("score", progress)
        values = self._call_with_alpha(hook, progress, seed=seed)
        values = self.hooks.check_tensor(hook, values, self.space.shape)
        return values if values.is_floating_point() else values.float()

    def weights(self, progress: Progress) -> Tensor:
        """Return each operation's mixing weight, such as softmax(α), for logs and reports.

        The result has α's shape. Edges with fewer operations than others are padded with 0.
        """
        return self._call_for_scoring("weights", progress).masked_fill(self._padding, 0)

    @torch.no_grad()
    def scores(self, progress: Progress) -> Tensor:
        """Return the scores by which operations are pruned and chosen, in α's shape.

        Edges with fewer operations than others are padded with -∞.
        """
        scores = self.apply_beta(self._call_for_scoring("scores", progress))
        return scores.masked_fill(self._padding, -math.inf)

    def method_choice(self, scores: Tensor) -> Tensor:
        """Return a mask of the operations that the search method's `derive` keeps for `scores`.

        The mask is not guaranteed to describe a usable cell: it may keep no operation at all.
        """
        restore = self.state_restorer()
        kept = self.hooks.call("derive", scores.clone())
        kept = kept.clone() if isinstance(kept, Tensor) else kept
        restore()  # Only rank 0 derives the cell, and it does so at every validation.
        kept = self.hooks.check_tensor("derive", kept, self.space.shape).bool() & (
            scores != -math.inf
        )
        if self.space.skeleton == "nb201" and kept.sum(2).max() > 1:
            raise self.hooks.error(
                "derive", "keeps two candidates on one edge, but NAS-Bench-201 allows only one"
            )
        return kept

    def empty_kinds(self, scores: Tensor) -> list[int]:
        """Return the cell types (0 normal, 1 reduction) that discretizing `scores` leaves empty.

        A cell counts as empty if the search method keeps no edge from any of the cell's inputs.
        """
        kept = self.method_choice(scores) & (mask_unkeepable(self.space, scores) != -math.inf)
        reads_input = [source < self.space.inputs for _, source in self.space.edges]
        return [kind for kind, cell_mask in enumerate(kept) if not cell_mask[reads_input].any()]

    def choose(self, scores: Tensor) -> Tensor:
        """Return a mask of the operations to keep, as chosen from `scores` by the search method.

        If the method would leave the normal or reduction cell empty, that cell is chosen as in
        DARTS instead: each node keeps its two best edges.
        """
        kept = self.method_choice(scores)
        for kind in self.empty_kinds(scores):
            kept[kind] = darts_rule(self.space, scores)[kind]
        return kept

    def cells(self, kept: Tensor, scores: Tensor) -> Cells:
        """Return the genotype made of the operations that are True in the α-shaped mask `kept`."""
        return cells_from_mask(self.space, kept, scores, self.method.by_source)

    def named_state(self) -> dict[str, Tensor]:
        """Return α, β and the search method's tensors, under the names that error messages use."""
        names = {"alpha": "α", "beta": "β"}
        return {names.get(key, f"self.{key}"): value for key, value in self.state_dict().items()}

    def clone_state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the state dict that later updates do not change."""
        return {key: value.clone() for key, value in self.state_dict().items()}
