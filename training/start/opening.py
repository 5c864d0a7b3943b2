"""Where a launch starts, and the part of finding that out which depends on the task."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from config.notices import notices
from config.options import CellOptions
from config.request import Request
from config.resuming import other_settings
from inference.trained import read_trained
from loaders.files.source import Dataset
from loaders.labels.outputs import match_outputs
from models.build import build_network
from models.files.loading import read_checkpoint, with_operations
from models.files.recognition import first_misfit
from models.genotype.arch import resolve_arch
from models.ops.user_file import read_operations
from models.spec import NetworkSpec
from runfolder.checkpoint import Checkpoint, Experiment
from training.start.advice import first_run_advice
from training.start.finetuned import inherited_options, kept_weights
from training.start.foreign import as_checkpoint, network_layer, require_fit
from training.start.fresh import fresh, recipe_of
from utils.errors import UsageError
from utils.options import group


@dataclass(frozen=True)
class Start:
    """Where this launch starts. Rank 0 broadcasts it, so no other needs to see the run folder."""

    experiment: Experiment
    notes: tuple[str, ...] = ()
    weights: dict[str, Tensor] = field(default_factory=dict)  # To fine-tune from.
    checkpoint: Checkpoint | None = None  # To go on from.
    source: Path | None = None  # Its file.
    damaged: list[Path] = field(default_factory=list)  # Checkpoints to set aside.
    best: Path | None = None  # A file from which to make a missing model_best.
    flags: frozenset[str] = frozenset()  # The options that the command itself sets.
    layout: str = ""  # Of the data.
    findings: tuple[str, ...] = ()  # Of the start-up checks.
    warnings: tuple[str, ...] = ()


def _fine_tuned(request: Request, dataset: Dataset, workers: int) -> Start:
    path = str(request.stated.init_from)
    trained = read_trained(path, request.given.get("arch"), request.operations)
    request = replace(request, inherited=inherited_options(trained))
    experiment, notes = fresh(request, dataset, workers)
    network = build_network(experiment.network)
    weights, note = kept_weights(trained, network, experiment.classes, path)
    return Start(experiment, (*trained.stored.notes, *notes, note), weights)


class Opening:
    """As for training a classifier. Another task overrides it."""

    def name(self, request: Request) -> str:
        """The first word of the run folder's default name."""
        stated = request.stated
        if stated.init_from and "arch" not in request.given:
            cell = read_checkpoint(stated.init_from, None, request.operations).spec.name
        else:
            cell = resolve_arch(group(CellOptions, stated).arch, request.operations).name
        return re.sub(r"[^0-9A-Za-z_-]", "_", cell)

    def images(self, dataset: Dataset, request: Request) -> Dataset:
        """Those that the task trains and validates on."""
        return dataset

    def new(self, request: Request, dataset: Dataset, workers: int) -> Start:
        if request.stated.init_from:
            return _fine_tuned(request, dataset, workers)
        experiment, notes = fresh(request, dataset, workers)
        advice = notices(request, experiment.options, recipe_of(experiment.network))
        return Start(experiment, (*notes, *(f"Notice: {text}" for text in advice)))

    def foreign(self, request: Request, dataset: Dataset, workers: int, path: Path) -> Start:
        """Go on from a checkpoint that another program wrote."""
        stored = read_checkpoint(path, request.given.get("arch"), request.operations)
        require_fit(path, stored, request, len(dataset.classes))
        request = replace(request, inherited=network_layer(stored.spec))
        experiment, notes = fresh(request, dataset, workers)
        if misfit := first_misfit(experiment.network, stored.state):
            raise UsageError(f"{path} does not fit these flags: {misfit}. Leave out --variant.")
        order = request.stated.class_order
        outputs = match_outputs(dataset.train, stored.spec.classes, None, order, str(path))
        notes = (*stored.notes, *notes, *outputs.notes[len(dataset.train.notes) :])
        return Start(experiment, notes, checkpoint=as_checkpoint(path, stored, experiment))

    def same_network(
        self, request: Request, saved: Checkpoint, where: str
    ) -> tuple[NetworkSpec, tuple[str, ...]]:
        """Refuse a request for another network. Returns the stored one, and warnings."""
        then, insists = saved.experiment, request.resume_from is not None
        file = read_operations(request.operations)
        if file and not then.network.operations and file.used_by(then.network.cells):
            raise other_settings(where, f"--operations (the built-in ones there, {file.name} here)")
        network, changed = with_operations(
            then.network, saved.state.state_dict, request.operations, where
        )
        if not insists or "arch" in request.given:
            stated = replace(request, inherited=then.first_start.inherited).stated
            arch = resolve_arch(group(CellOptions, stated).arch, request.operations)
            if not arch.builds(network):
                wired = ", wired differently" * (arch.name == then.network.name)
                raise other_settings(
                    where, f"--arch ({then.network.name} there, {arch.name} here{wired})"
                )
        return network, changed

    def advice(self, request: Request, experiment: Experiment, device: torch.device) -> list[str]:
        """Lines for the plan of a new run."""
        return first_run_advice(request, experiment, device)

    def network_to_test(self, experiment: Experiment, spec: NetworkSpec) -> torch.nn.Module:
        """For the self-test, whose `spec` may be smaller than the experiment's."""
        return build_network(spec).placed(torch.device("cpu"))
