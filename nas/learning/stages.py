"""Builds the supernet of each search stage, and passes weights and α from one stage to the next."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hvdarts.models.ops.operation_state import check_resumable
from hvdarts.models.ops.seeding import python_and_numpy_seeded
from hvdarts.models.ops.user_file import all_operations
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.learning.architect import Architect
from hvdarts.nas.learning.architecture import Architecture
from hvdarts.nas.learning.hooks import HookRunner
from hvdarts.nas.learning.repeatability import call_hooks, check_repeatable
from hvdarts.nas.method import Progress
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.budget import Budget
from hvdarts.nas.spaces.rules import mask_unkeepable, top_k_mask
from hvdarts.nas.spaces.space import SearchSpace
from hvdarts.nas.supernet.inheritance import inherit_weights
from hvdarts.nas.supernet.network import Supernet
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.runfolder.checkpoint import TrainingState
from hvdarts.utils.rng import Purpose, derive_seed


def tensor_shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in tensors.items()}


def stage_seed(seed: int, number: int) -> int:
    """Return the seed that initialises stage `number` of a search whose --seed is `seed`."""
    return derive_seed(seed, Purpose.STAGE, number) if number else seed


class SearchStages:
    """Divides a search into stages, as P-DARTS does, and builds the supernet of each stage."""

    def __init__(
        self,
        options: ResolvedSearch,
        network: NetworkSpec,
        method_hashes: dict[str, str] | None = None,
    ) -> None:
        self.options, self.network, self._method_hashes = options, network, method_hashes
        self.hooks = HookRunner(options, options.first_space, method_hashes)
        self.all = self.hooks.stages()

    def progress(self, epoch: int, step: int = 0) -> Progress:
        """Return the search stage that contains `epoch`, and the epoch's index within that stage.

        `epoch` counts from 0 over the whole search.
        """
        for number, stage in enumerate(self.all):
            if epoch < stage.epochs or number == len(self.all) - 1:
                break
            epoch -= stage.epochs
        return Progress(epoch, stage.epochs, number, step)

    def lr_decay_epochs(self, number: int) -> range:
        """Return the range of epochs in the learning-rate schedule that search stage `number` uses.

        One schedule can span several stages, because it restarts only at a stage that reinitialises
        the supernet's weights.
        """
        starts = [sum(stage.epochs for stage in self.all[:i]) for i in range(len(self.all) + 1)]
        restarts = [i for i, stage in enumerate(self.all) if stage.afresh]
        first = max((i for i in restarts if i <= number), default=0)
        return range(starts[first], starts[min((i for i in restarts if i > number), default=-1)])

    def spec(self, number: int, space: SearchSpace) -> SupernetSpec:
        """Return the sizes and settings from which to build search stage `number`'s supernet."""
        stage, network = self.all[number], self.network
        return SupernetSpec(
            space=space,
            init_channels=network.init_channels,
            layers=stage.layers or network.layers,
            classes=network.classes,
            network=network.network,
            image_size=network.image_size,
            partial_channels=stage.partial_channels or self.options.partial_channels,
            extras=tuple(stage.extras),
            pool_bn=stage.pool_bn,
            last_norm=stage.last_norm,
        )

    def seed(self, number: int) -> int:
        """Return the random seed that initialises the supernet and α of search stage `number`."""
        return stage_seed(self.options.seed, number)

    def build(self, number: int, space: SearchSpace | None = None) -> tuple[Supernet, Architecture]:
        """Return a newly initialised supernet and α for search stage `number`, both on the CPU."""
        space = space or self.options.first_space
        hooks, spec = HookRunner(self.options, space, self._method_hashes), self.spec(number, space)
        torch.manual_seed(self.seed(number))
        operations = all_operations(self.network.operations)
        supernet = Supernet(spec, operations, lambda edges: hooks.call("adapt", edges))
        architecture = Architecture(hooks, spec)
        hooks.watch(supernet)
        return supernet, architecture

    def preflight(self) -> Supernet:
        """Call the search method's functions before training, to reveal errors in a user's code.

        This builds the supernet of every search stage. The first stage's supernet is tested with
        one forward pass, and is returned.
        """
        for number in reversed(range(len(self.all))):
            supernet, architecture = self.build(number)
            progress = Progress(0, self.all[number].epochs, number, 1)
            call_hooks(architecture, progress)
        side = self.network.image_size
        mixing = architecture.mixing(progress).detach().float()
        with python_and_numpy_seeded(0):
            supernet(torch.randn(2, 3, side, side), mixing)
        architecture.hooks.refuse_lost_state()
        if self.network.operations:
            check_resumable(self.network.operations, supernet)
        if self.hooks.file:
            check_repeatable(lambda: self.build(0)[1], progress)
        return supernet

    def matches_checkpoint(self, saved: TrainingState) -> bool:
        """Return whether a checkpoint's tensors could be loaded into a newly built supernet and α.

        Only the tensors' names and shapes are compared.
        """
        number, space = self.stored_stage(saved.task)
        if number >= len(self.all):
            return False
        stored = saved.state_dict, (saved.task or {})["architecture"]
        pairs = zip(self.build(number, space), stored, strict=True)
        return all(
            tensor_shapes(built.state_dict()) == tensor_shapes(tensors) for built, tensors in pairs
        )

    def stored_stage(self, task: dict[str, Any] | None) -> tuple[int, SearchSpace]:
        """Return the number of the search stage saved in a checkpoint, and its search space.

        `task` is the search-specific part of the checkpoint. If it is None, return the first stage.
        """
        return (task or {}).get("stage", 0), stored_space(task or {}, self.options)


def stored_space(task: dict[str, Any], options: ResolvedSearch) -> SearchSpace:
    """Return the search space saved in `task`, the search-specific part of a checkpoint.

    If `task` has none, as in checkpoints from earlier releases, build the space from `options`.
    """
    if "supernet" not in task:
        return options.first_space
    return SupernetSpec.from_dict(task["supernet"]).space


def prune_space(space: SearchSpace, scores: Tensor, keep: int | None) -> SearchSpace:
    """Return `space` with only the `keep` best-scoring candidate operations on each edge.

    The remaining candidates keep their order. If two scores tie, the later candidate is preferred.
    """
    if keep is None:
        return space
    kept = top_k_mask(
        mask_unkeepable(space, scores) if keep == 1 else scores, keep, last=True
    ).tolist()
    offered = tuple(
        tuple(
            tuple(name for name, stays in zip(*edge, strict=True) if stays)
            for edge in zip(*kind, strict=True)
        )
        for kind in zip(space.names, kept, strict=True)
    )
    return replace(space, offered=offered)


def prune_space_within_budget(
    space: SearchSpace, scores: Tensor, keep: int | None, budget: Budget | None
) -> SearchSpace:
    """Return `space` with only the `keep` best-scoring candidate operations on each edge.

    `budget` limits the size or latency of the derived network. If no cell of the pruned space could
    meet those limits, the cheapest cell's operations are kept in place of low-scoring ones.
    """
    unconstrained = prune_space(space, scores, keep)
    if budget is None or budget.fits(unconstrained)(budget.cheapest(unconstrained)):
        return unconstrained
    return prune_space(space, scores.masked_fill(budget.cheapest(space), math.inf), keep)


def _optimizer_state_dict(
    moments: dict[str, Any], states: list[dict[str, Tensor]]
) -> dict[str, Any]:
    """Build an optimizer state dict from `states`, which holds one entry for each parameter.

    The hyperparameters are copied from `moments`, an existing optimizer state dict.
    """
    return {
        "state": dict(enumerate(states)),
        "param_groups": [moments["param_groups"][0] | {"params": list(range(len(states)))}],
    }


def _inherit_weights_and_moments(old: Architect, new: Supernet, seed: int) -> TrainingState:
    """Convert the previous search stage's weights and optimizer state to fit supernet `new`.

    Layers that are wider in `new` get duplicated channels.
    """
    cpu_state = {key: tensor.cpu() for key, tensor in old.supernet.state_dict().items()}
    names = [name for name, _ in old.supernet.named_parameters()]
    moments = old.optimizer.optimizer_state_dict()
    states: dict[str, dict[str, Tensor]] = {name: {} for name, _ in new.named_parameters()}
    for moment, sample in moments["state"].get(0, {}).items():
        old_moments = {name: moments["state"][i][moment] for i, name in enumerate(names)}
        inherited = (
            {}
            if moment == "step"
            else inherit_weights(old.supernet, new, cpu_state | old_moments, seed)
        )
        for name, state in states.items():
            state[moment] = inherited.get(name, sample)
    weights = inherit_weights(old.supernet, new, cpu_state, seed)
    return TrainingState(
        weights, _optimizer_state_dict(moments, list(states.values())), old.optimizer.state_dict()
    )


def inherit_state(
    old: Architect, supernet: Supernet, architecture: Architecture, seed: int
) -> TrainingState:
    """Return the training state for a new search stage, copied from the previous stage (`old`).

    The state holds the supernet's weights, α, the search method's tensors and both optimizers'
    states. Entries that belong to pruned operations are dropped.
    """
    old_space, new_space = old.architecture.space, architecture.space
    # For each candidate that stays, the slot of α that it had in the previous stage.
    index = torch.tensor(
        [
            [
                [old_names.index(name) if name else 0 for name in entry]
                for old_names, entry in zip(*kind, strict=True)
            ]
            for kind in zip(old_space.names, new_space.names, strict=True)
        ]
    )

    def drop_pruned(tensor: Tensor) -> Tensor:
        return tensor.gather(2, index) if tensor.shape == old_space.shape else tensor

    state = architecture.clone_state_dict()
    for key, value in old.architecture.clone_state_dict().items():
        if key in state and drop_pruned(value).shape == state[key].shape:
            state[key] = drop_pruned(value)
    moments = old.adam.state_dict() if old.adam else {}
    for entry in moments.get("state", {}).values():
        entry.update({name: drop_pruned(value) for name, value in entry.items()})
    task = {"architecture": state, "optimizer": moments}
    return replace(_inherit_weights_and_moments(old, supernet, seed), task=task)
