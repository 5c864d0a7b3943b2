"""--init-from: a search that starts from the supernet, α and Adam of a finished one."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from hvdarts.config.request import Request
from hvdarts.models.provenance import digest_of
from hvdarts.nas.learning.stages import Stages, shapes, stored_space
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.results import is_finite, settings_digest
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.runfolder.checkpoint import Checkpoint
from hvdarts.runfolder.rotation import Recovered, recover
from hvdarts.training.start.opening import Start
from hvdarts.utils.errors import UsageError

INHERITED = (
    *("space", "candidates", "nodes", "edges", "network", "init_channels", "layers", "image_size"),
    *("partial_channels", "edge_normalisation", "train_portion", "arch_portion"),
    *("mean", "std", "exif", "pad"),
)


def read_search(name: str | Path, flag: str = "") -> Checkpoint:
    """From a search's folder, or one of its checkpoints."""
    path = Path(name)
    saved = (Recovered.of(path) if path.is_file() else recover(path)).checkpoint
    if saved is None or not isinstance(saved.experiment.options, ResolvedSearch):
        fix = "Give the folder of a search that has trained one."
        raise UsageError(f"{flag} {name} holds no supernet. {fix}".strip())
    return saved


def with_inherited(request: Request) -> Request:
    if not (name := request.given.get("init_from")):
        return request
    saved = read_search(name, "--init-from")
    options, row = cast(ResolvedSearch, saved.experiment.options), saved.progress.last_row
    if saved.progress.epoch < options.epochs or not (row and is_finite(row)):
        raise UsageError(
            f"--init-from {name} has not finished, or has diverged. Finish it, or give another."
        )
    values = {key: getattr(options, key) for key in INHERITED}
    if (task := saved.state.task or {}).get("stage"):  # Its last stage has a supernet of its own.
        spec = SupernetSpec.from_dict(task["supernet"])
        edges = tuple(" ".join(edge) for kind in spec.space.offered for edge in kind)
        values |= {"edges": edges, "layers": spec.layers, "partial_channels": spec.partial_channels}
    return replace(request, inherited=values)


def continued(start: Start, stages: Stages) -> Start:
    name, own = str(stages.options.init_from), start.experiment.provenance
    saved = read_search(name)
    then, state, task = saved.experiment.provenance, saved.state.state_dict, saved.state.task or {}
    if differing := {"data", "pixels", "operations"} & set(own.differences(then)):
        raise UsageError(
            f"--init-from {name} was searched with other {' and '.join(sorted(differing))} "
            f"({then.data.summary} there, {own.data.summary} here). Give its --data and "
            "--operations, with the flags that divide the data; they are in its config.toml."
        )
    supernet, architecture = stages.build(0)
    searched = cast(ResolvedSearch, saved.experiment.options)
    learnt = {key: x for key, x in task["architecture"].items() if key in ("alpha", "beta")}
    same_space = stages.options.first_space == stored_space(task, searched)
    fits = shapes(supernet.state_dict()) == shapes(state) and same_space
    if not (fits and learnt and shapes(dict(architecture.named_parameters())) == shapes(learnt)):
        raise UsageError(
            f"--init-from {name} has another supernet or α than {stages.options.label} builds with "
            "these flags. Leave out those that shape the supernet, or give a search by the "
            "default recipe."
        )
    if stages.hooks.kind.continues and "mixing" in task:  # It judges the supernet as it is.
        architecture.load_state_dict(learnt, strict=False)
        totals = architecture.mixing(stages.progress(0)).sum(2), task["mixing"].sum(2)
        if not torch.allclose(*totals, atol=1e-3):
            raise UsageError(
                f"--init-from {name} weighted its candidates in another way than "
                f"{stages.options.label} does. Give a search by the default recipe."
            )
    seconds = saved.progress.device_seconds + then.cell_origin.get("device_seconds", 0)
    known = replace(
        own.after(*then.history),
        searched=own.searched | then.searched,
        started_from=digest_of(
            [
                settings_digest(searched),
                str(searched.epochs),
                then.started_from,
                *then.method.values(),
            ]
        ),
        cell_origin={
            "device_seconds": seconds,
            "seed": then.cell_origin.get("seed", searched.seed),
        },
    )
    experiment = replace(start.experiment, provenance=known)
    moments = {"architecture": learnt, "optimizer": task["optimizer"]}
    return replace(start, experiment=experiment, weights=state, task=moments)
