"""All that a search learns beside the supernet's weights: α, β and the method's own state."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hvdarts.models.genotype.wiring import Cells
from hvdarts.nas.learning.hooks import Hooks
from hvdarts.nas.method import Draws, Progress, SupernetEvaluator
from hvdarts.nas.spaces.rules import by_node, cells_of, keepable, places, strongest
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.utils.draws import Purpose, derive_seed

PADDING = -1e4  # The α of a place where an edge has no candidate.
# Each has draws of its own.
OCCASIONS = ("weights", "alpha", "score", "before_epoch", "after_epoch")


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
        columns, spare = self.spec.columns_on(kind, edge), len(self.spec.columns)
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
    """It stays on the host. Its state dict is all that it knows."""

    def __init__(self, hooks: Hooks, spec: SupernetSpec) -> None:
        """α and β are drawn from torch's global generator."""
        super().__init__()
        self.hooks, self.method, self.spec, self.space = hooks, hooks.method, spec, spec.space
        shape, options = self.space.shape, self.method.options
        self.spread = ColumnLayout(spec)
        self.alpha = self.beta = None
        if self.method.learns:
            first = hooks.checked("start", hooks.call("start", shape), shape)
            self.alpha = nn.Parameter(first.detach().to(torch.get_default_dtype(), copy=True))
        if options.edge_normalisation:
            self.beta = nn.Parameter(1e-3 * torch.randn(shape[:2]))
        state = hooks.call("state")
        if not isinstance(state, dict) or not all(
            isinstance(name, str) and name.isidentifier() and isinstance(value, Tensor)
            for name, value in state.items()
        ):
            raise hooks.error("state", "must give a dict from names to tensors")
        for name, value in state.items():
            if hasattr(self, name) or hasattr(self.method, name):
                raise hooks.error("state", f"has the name {name}, which is taken")
            self.register_buffer(name, value.detach().clone())
        hooks.seal(self._buffers)
        self._padding = places(self.space, "")

    def current_alpha(self) -> Tensor:
        """As hooks get it."""
        alpha = torch.zeros(self.space.shape) if self.alpha is None else self.alpha
        return alpha.masked_fill(self._padding, PADDING)

    def seed(self, occasion: str, progress: Progress) -> int:
        """`before_step` has the step's own."""
        keys = [OCCASIONS.index(occasion)] if occasion in OCCASIONS else []
        return derive_seed(self.method.options.seed, Purpose.SEARCH, progress.step, *keys)

    def state_restorer(self) -> Callable[[], None]:
        """Calling it gives the method's state the values that it has now."""
        pairs = [(tensor, tensor.clone()) for tensor in self.buffers()]

        def restore() -> None:
            for tensor, before in pairs:
                tensor.copy_(before)

        return restore

    def _asked(self, hook: str, progress: Progress, *given: Any, seed: int) -> Any:
        """How often a search is scored or saved must not change it."""
        restore = self.state_restorer()
        found = self.hooks.call(hook, self.current_alpha(), *given, progress, seed=seed)
        if progress.purpose == "score":
            found = found.clone() if isinstance(found, Tensor) else found
            restore()
        return found

    def notify(self, hook: str, judge: SupernetEvaluator, progress: Progress) -> None:
        seed = self.seed(hook, progress)
        with torch.no_grad():
            self.hooks.call(hook, judge, Draws(seed), progress, seed=seed)

    def with_beta(self, weights: Tensor) -> Tensor:
        """Edge normalisation: a node's edges share a softmax of β."""
        if self.beta is None:
            return weights
        shares = torch.cat([node.softmax(1) for node in by_node(self.space, self.beta)], dim=1)
        shares = shares if len(weights) == len(shares) else shares[self.spec.kinds]
        return weights * shares.unsqueeze(2)

    def mixing(self, progress: Progress) -> Tensor:
        """What the supernet takes."""
        seed, (kinds, edges, most) = self.seed(progress.purpose, progress), self.space.shape
        found = self._asked("mixing", progress, Draws(seed), seed=seed)
        shapes = [(n, edges, most + len(self.spec.extras)) for n in (kinds, self.spec.layers)]
        found = self.hooks.checked("mixing", found, *shapes)
        if progress.purpose == "alpha" and self.hooks.file and not found.requires_grad:
            raise self.hooks.error("mixing", "passes no gradient to alpha, so nothing is learnt")
        return self.spread(self.with_beta(found if found.is_floating_point() else found.float()))

    def penalty(self, progress: Progress) -> Tensor:
        seed = self.seed("alpha", progress) + 1
        found = self.hooks.call("penalty", self.current_alpha(), progress, seed=seed)
        found = torch.tensor(float(found)) if isinstance(found, int | float) else found
        return self.hooks.checked("penalty", found, (), (1,)).sum()

    @torch.no_grad()
    def _summary(self, hook: str, progress: Progress) -> Tensor:
        progress = replace(progress, purpose="score")
        seed = self.seed("score", progress)
        found = self._asked(hook, progress, seed=seed)
        found = self.hooks.checked(hook, found, self.space.shape)
        return found if found.is_floating_point() else found.float()

    def weights(self, progress: Progress) -> Tensor:
        return self._summary("weights", progress).masked_fill(self._padding, 0)

    @torch.no_grad()
    def scores(self, progress: Progress) -> Tensor:
        found = self.with_beta(self._summary("scores", progress))
        return found.masked_fill(self._padding, -math.inf)

    def chosen(self, scores: Tensor) -> Tensor:
        """By the method's rule alone, which may leave a cell empty."""
        kept = self.hooks.call("derive", scores.clone(), seed=0)
        kept = self.hooks.checked("derive", kept, self.space.shape).bool() & (scores != -math.inf)
        if self.space.skeleton == "nb201" and kept.sum(2).max() > 1:
            raise self.hooks.error("derive", "keeps two candidates on an edge of NAS-Bench-201")
        return kept

    def empty_kinds(self, scores: Tensor) -> list[int]:
        """Those of whose edges the method's rule keeps none that reads an input."""
        kept = self.chosen(scores) & (keepable(self.space, scores) != -math.inf)
        first = [source < self.space.inputs for _, source in self.space.edges]
        return [kind for kind, own in enumerate(kept) if not own[first].any()]

    def rule(self, scores: Tensor) -> Tensor:
        """DARTS's rule stands in where the method's leaves a cell empty."""
        kept = self.chosen(scores)
        for kind in self.empty_kinds(scores):
            kept[kind] = strongest(self.space, scores)[kind]
        return kept

    def cells(self, kept: Tensor, scores: Tensor) -> Cells:
        return cells_of(self.space, kept, scores, self.method.by_source)

    def copied(self) -> dict[str, Tensor]:
        return {key: value.clone() for key, value in self.state_dict().items()}
