"""Starts a search from the supernet, α and Adam state of a finished search (--init-from)."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from hvdarts.config.request import RunRequest
from hvdarts.models.provenance import hash_strings
from hvdarts.nas.learning.stages import SearchStages, stored_space, tensor_shapes
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.results import has_finite_loss, settings_hash
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.runfolder.checkpoint import Checkpoint
from hvdarts.runfolder.rotation import RecoveredCheckpoint, find_latest_checkpoint
from hvdarts.training.start.task_setup import StartingPoint
from hvdarts.utils.errors import UsageError
from hvdarts.utils.option_rules import Trait
from hvdarts.utils.options import options_with


def read_search_checkpoint(name: str | Path, flag: str = "") -> Checkpoint:
    """Read a search's checkpoint. `name` is the checkpoint file, or its run folder.

    `flag` is the command-line flag that gave this path, for the error message.
    """
    path = Path(name)
    checkpoint = (
        RecoveredCheckpoint.read(path) if path.is_file() else find_latest_checkpoint(path)
    ).checkpoint
    if checkpoint is None or not isinstance(checkpoint.experiment.options, ResolvedSearch):
        fix = "Give the run folder or checkpoint of a search that trained a supernet."
        raise UsageError(f"{flag} {name} holds no supernet. {fix}".strip())
    return checkpoint


def inherit_options(request: RunRequest) -> RunRequest:
    """Return `request` with option defaults copied from the finished search given as --init-from.

    Only the options that define the supernet and the data split are copied. Without --init-from,
    `request` is returned unchanged.
    """
    name = request.user_values.get("init_from")
    if not name:
        return request
    checkpoint = read_search_checkpoint(name, "--init-from")
    options, row = cast(ResolvedSearch, checkpoint.experiment.options), checkpoint.progress.last_row
    if checkpoint.progress.epoch < options.epochs or not (row and has_finite_loss(row)):
        raise UsageError(
            f"--init-from {name} has not finished, or has diverged. Finish that search, or give "
            "another one."
        )
    names = sorted(options_with(ResolvedSearch, Trait.DEFINES_SUPERNET))
    values = {key: getattr(options, key) for key in names}
    task = checkpoint.state.task or {}
    if task.get("stage"):  # A later stage's supernet differs from what the options describe.
        spec = SupernetSpec.from_dict(task["supernet"])
        edges = tuple(" ".join(edge) for kind in spec.space.offered for edge in kind)
        values |= {"edges": edges, "layers": spec.layers, "partial_channels": spec.partial_channels}
    return replace(request, inherited=values)


def start_from_search(start: StartingPoint, stages: SearchStages) -> StartingPoint:
    """Return a new search's starting state, initialised from the search given as --init-from.

    The result is `start` plus that earlier search's weights, α and Adam state. Raise a UsageError
    if the earlier search used different data or a different supernet.
    """
    name, provenance = str(stages.options.init_from), start.experiment.provenance
    checkpoint = read_search_checkpoint(name)
    source_provenance = checkpoint.experiment.provenance
    weights = checkpoint.state.state_dict
    task = checkpoint.state.task or {}
    differing = {"data", "pixels", "operations"} & set(provenance.differences(source_provenance))
    if differing:
        raise UsageError(
            f"--init-from {name} was searched with other {' and '.join(sorted(differing))} "
            f"({source_provenance.data.summary} there, {provenance.data.summary} here). Give the "
            "same --data, --operations and flags that split the data; they are in its config.toml. "
            "A search from before release 0.4.0 needs --group-by none."
        )
    supernet, architecture = stages.build(0)
    source_options = cast(ResolvedSearch, checkpoint.experiment.options)
    arch_parameters = {
        key: tensor for key, tensor in task["architecture"].items() if key in ("alpha", "beta")
    }
    same_space = stages.options.first_space == stored_space(task, source_options)
    same_supernet = tensor_shapes(supernet.state_dict()) == tensor_shapes(weights)
    same_alpha = arch_parameters and tensor_shapes(
        dict(architecture.named_parameters())
    ) == tensor_shapes(arch_parameters)
    if not (same_space and same_supernet and same_alpha):
        raise UsageError(
            f"--init-from {name} has a different supernet or α from the one that "
            f"{stages.options.label} builds with these flags. Leave out the flags that shape the "
            "supernet, or give a search that used the default recipe."
        )
    # A method such as DARTS-PT scores the trained supernet, so it must mix candidates the same way.
    if stages.hooks.method_class.continues and "mixing" in task:
        architecture.load_state_dict(arch_parameters, strict=False)
        totals = architecture.mixing(stages.progress(0)).sum(2), task["mixing"].sum(2)
        if not torch.allclose(*totals, atol=1e-3):
            raise UsageError(
                f"--init-from {name} mixed its candidate operations differently from "
                f"{stages.options.label}. Give a search that used the default recipe."
            )
    seconds = checkpoint.progress.device_seconds + source_provenance.cell_origin.get(
        "device_seconds", 0
    )
    combined = replace(
        provenance.with_events(*source_provenance.history),
        searched=provenance.searched | source_provenance.searched,
        started_from=hash_strings(
            [
                settings_hash(source_options),
                str(source_options.epochs),
                source_provenance.started_from,
                *source_provenance.method.values(),
            ]
        ),
        cell_origin={
            "device_seconds": seconds,
            "seed": source_provenance.cell_origin.get("seed", source_options.seed),
        },
    )
    experiment = replace(start.experiment, provenance=combined)
    task_state = {"architecture": arch_parameters, "optimizer": task["optimizer"]}
    return replace(start, experiment=experiment, weights=weights, task=task_state)
