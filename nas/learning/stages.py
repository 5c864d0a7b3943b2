"""A search's stages: the supernet of each, and what one hands on to the next."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hvdarts.models.ops.user_file import all_operations
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.learning.architecture import Architecture
from hvdarts.nas.learning.hooks import Hooks
from hvdarts.nas.learning.learner import Learner
from hvdarts.nas.method import Progress
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.budget import Budget
from hvdarts.nas.spaces.rules import highest, keepable
from hvdarts.nas.spaces.space import Space
from hvdarts.nas.supernet.carrying import carried
from hvdarts.nas.supernet.network import Supernet
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.runfolder.checkpoint import State
from hvdarts.utils.draws import Purpose, derive_seed


def shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in tensors.items()}


class Stages:
    def __init__(self, options: ResolvedSearch, network: NetworkSpec) -> None:
        self.options, self.network = options, network
        self.hooks = Hooks(options, options.first_space)
        self.all = self.hooks.stages()

    def progress(self, epoch: int, step: int = 0) -> Progress:
        """Of an epoch of the whole search, from 0."""
        for number, stage in enumerate(self.all):
            if epoch < stage.epochs or number == len(self.all) - 1:
                break
            epoch -= stage.epochs
        return Progress(epoch, stage.epochs, number, step)

    def decay_of(self, number: int) -> range:
        """The epochs of the whole search that share this stage's decay of the rate."""
        starts = [sum(stage.epochs for stage in self.all[:i]) for i in range(len(self.all) + 1)]
        fresh = [i for i, stage in enumerate(self.all) if stage.afresh]
        first = max((i for i in fresh if i <= number), default=0)
        return range(starts[first], starts[min((i for i in fresh if i > number), default=-1)])

    def spec(self, number: int, space: Space) -> SupernetSpec:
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
        seed = self.options.seed
        return derive_seed(seed, Purpose.STAGE, number) if number else seed

    def build(self, number: int, space: Space | None = None) -> tuple[Supernet, Architecture]:
        """On the host, and drawn from the seed."""
        space = space or self.options.first_space
        hooks, spec = Hooks(self.options, space), self.spec(number, space)
        torch.manual_seed(self.seed(number))
        operations = all_operations(self.network.operations)
        supernet = Supernet(spec, operations, lambda edges: hooks.call("adapt", edges))
        return supernet, Architecture(hooks, spec)

    def rehearsed(self) -> Supernet:
        """Try each stage, so that a fault in a user's code shows at once. Returns the first's."""
        for number in reversed(range(len(self.all))):
            supernet, architecture = self.build(number)
            now = Progress(0, self.all[number].epochs, number, 1)
            for purpose in ("alpha", "weights")[not architecture.method.learns :]:
                architecture.mixing(replace(now, purpose=purpose))  # type: ignore[arg-type]
            architecture.penalty(now)
            architecture.rule(architecture.scores(now))
        side = self.network.image_size
        supernet(torch.randn(2, 3, side, side), architecture.mixing(now).detach().float())
        return supernet

    def fit(self, saved: State) -> bool:
        """Whether a checkpoint has the tensors of its stage."""
        number, space = self.stored(saved.task)
        if number >= len(self.all):
            return False
        stored = saved.state_dict, (saved.task or {})["architecture"]
        pairs = zip(self.build(number, space), stored, strict=True)
        return all(shapes(built.state_dict()) == shapes(own) for built, own in pairs)

    def stored(self, task: dict[str, Any] | None) -> tuple[int, Space]:
        """The stage that a checkpoint is in, and its space."""
        return (task or {}).get("stage", 0), stored_space(task or {}, self.options)


def stored_space(task: dict[str, Any], options: ResolvedSearch) -> Space:
    """A checkpoint from before there were stages has its options'."""
    if "supernet" not in task:
        return options.first_space
    return SupernetSpec.from_dict(task["supernet"]).space


def pruned(space: Space, scores: Tensor, keep: int | None) -> Space:
    """Each edge keeps its best candidates, in their order. Of equals, the first is dropped."""
    if keep is None:
        return space
    kept = highest(keepable(space, scores) if keep == 1 else scores, keep, last=True).tolist()
    offered = tuple(
        tuple(
            tuple(name for name, stays in zip(*edge, strict=True) if stays)
            for edge in zip(*kind, strict=True)
        )
        for kind in zip(space.names, kept, strict=True)
    )
    return replace(space, offered=offered)


def pruned_within(space: Space, scores: Tensor, keep: int | None, budget: Budget | None) -> Space:
    """Where that would leave no cell within the budget, the cheapest cell's candidates stay."""
    usual = pruned(space, scores, keep)
    if budget is None or budget.fits(usual)(budget.cheapest(usual)):
        return usual
    return pruned(space, scores.masked_fill(budget.cheapest(space), math.inf), keep)


def _moments_carried(moments: dict[str, Any], states: list[dict[str, Tensor]]) -> dict[str, Any]:
    return {
        "state": dict(enumerate(states)),
        "param_groups": [moments["param_groups"][0] | {"params": list(range(len(states)))}],
    }


def _weights_carried(old: Learner, new: Supernet, seed: int) -> State:
    """With their moments, which grow by the same channels."""
    host = {key: x.cpu() for key, x in old.supernet.state_dict().items()}
    names, moments = [name for name, _ in old.supernet.named_parameters()], old.optimizer.moments()
    states: dict[str, dict[str, Tensor]] = {name: {} for name, _ in new.named_parameters()}
    for moment, sample in moments["state"].get(0, {}).items():
        own = {name: moments["state"][i][moment] for i, name in enumerate(names)}
        found = {} if moment == "step" else carried(old.supernet, new, host | own, seed)
        for name, state in states.items():
            state[moment] = found.get(name, sample)
    weights = carried(old.supernet, new, host, seed)
    return State(
        weights, _moments_carried(moments, list(states.values())), old.optimizer.state_dict()
    )


def handed_on(old: Learner, supernet: Supernet, architecture: Architecture, seed: int) -> State:
    """What a stage that does not start afresh takes from the one before it."""
    before, now = old.architecture.space, architecture.space
    index = torch.tensor(
        [
            [
                [then.index(name) if name else 0 for name in own]
                for then, own in zip(*kind, strict=True)
            ]
            for kind in zip(before.names, now.names, strict=True)
        ]
    )

    def narrowed(x: Tensor) -> Tensor:
        return x.gather(2, index) if x.shape == before.shape else x

    state = architecture.copied()
    for key, value in old.architecture.copied().items():
        if key in state and narrowed(value).shape == state[key].shape:
            state[key] = narrowed(value)
    moments = old.adam.state_dict() if old.adam else {}
    for own in moments.get("state", {}).values():
        own.update({name: narrowed(value) for name, value in own.items()})
    task = {"architecture": state, "optimizer": moments}
    return replace(_weights_carried(old, supernet, seed), task=task)
