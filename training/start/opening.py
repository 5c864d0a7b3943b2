"""Where a launch starts, and the part of finding that out which depends on the task."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdarts.config.notices import notices
from hvdarts.config.options import CellOptions, Resolved
from hvdarts.config.request import Request
from hvdarts.config.resuming import other_settings
from hvdarts.inference.trained import Trained, read_trained
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.labels.outputs import match_outputs
from hvdarts.loaders.sets.datasets import Use
from hvdarts.models.build import build_network
from hvdarts.models.files.loading import read_checkpoint, with_operations
from hvdarts.models.files.recognition import first_misfit
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.ops.user_file import read_operations
from hvdarts.models.provenance import HELD_OUT, Seen
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.timm_models import fetch_weights, timm_preprocessing
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment
from hvdarts.training.start.advice import first_run_advice
from hvdarts.training.start.finetuned import (
    descended,
    inherited_options,
    kept_weights,
    require_not_from_imagenet,
    weights_digest,
    with_its_crop,
)
from hvdarts.training.start.foreign import as_checkpoint, network_layer, require_fit
from hvdarts.training.start.fresh import fresh, recipe_of
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import group


@dataclass(frozen=True)
class Start:
    """Where this launch starts. Rank 0 broadcasts it, so no other needs to see the run folder."""

    experiment: Experiment
    notes: tuple[str, ...] = ()
    weights: dict[str, Tensor] = field(default_factory=dict)  # To fine-tune from.
    task: dict[str, Any] | None = None  # What else a new task starts from.
    checkpoint: Checkpoint | None = None  # To go on from.
    source: Path | None = None  # Its file.
    damaged: list[Path] = field(default_factory=list)  # Checkpoints to set aside.
    best: Path | None = None  # A file from which to make a missing model_best.
    flags: frozenset[str] = frozenset()  # The options that the command itself sets.
    layout: str = ""  # Of the data.
    on_gpu: bool = False
    findings: tuple[str, ...] = ()  # What the start-up checks found, for the log.
    plan_notes: tuple[str, ...] = ()  # Shown in the plan: the kernels chosen, and any advice.
    warnings: tuple[str, ...] = ()


def _source(request: Request) -> Trained:
    path, accepted = str(request.stated.init_from), request.stated.accept_changed_code
    return read_trained(path, request.given.get("arch"), request.operations, accepted)


def _fine_tuned(request: Request, dataset: Dataset, workers: int) -> Start:
    path, trained = str(request.stated.init_from), _source(request)
    request = replace(
        request, inherited=inherited_options(trained.stored.spec, trained.preprocessing)
    )
    experiment, notes = fresh(request, dataset, workers)
    network = build_network(experiment.network)
    weights, note = kept_weights(trained, network, experiment.classes, path)
    experiment = replace(experiment, provenance=descended(experiment.provenance, trained.stored))
    experiment = with_its_crop(experiment, trained.preprocessing)
    return Start(experiment, (*trained.stored.notes, *notes, note), weights)


def _pretrained(request: Request, dataset: Dataset, workers: int) -> Start:
    arch = resolve_arch(group(CellOptions, request.stated).arch, request.operations)
    if arch.kind != "timm" or request.stated.init_from:
        raise UsageError(
            "--pretrained downloads the weights of --arch timm/NAME, such as "
            "timm/resnet18.a1_in1k. For a file of weights, give only --init-from FILE."
        )
    require_not_from_imagenet(dataset.val)
    settings, bare = timm_preprocessing(arch.name), NetworkSpec(kind=arch.kind, name=arch.name)
    request = replace(request, inherited=inherited_options(bare, settings))
    experiment, notes = fresh(request, dataset, workers)
    weights = fetch_weights(experiment.network)
    known = replace(experiment.provenance, started_from=weights_digest(weights))
    experiment = with_its_crop(replace(experiment, provenance=known), settings)
    note = f"Starting from the pretrained {arch.name}, with its preprocessing."
    return Start(experiment, (*notes, note), weights)


class Opening:
    """As for training a classifier. Another task overrides it."""

    def name(self, request: Request) -> str:
        """The first word of the run folder's default name."""
        stated = request.stated
        if stated.init_from and "arch" not in request.given:
            cell = _source(request).stored.spec.name
        else:
            cell = resolve_arch(group(CellOptions, stated).arch, request.operations).name
        return self.as_name(cell)

    @staticmethod
    def as_name(text: str) -> str:
        return re.sub(r"[^0-9A-Za-z_-]", "_", text)

    def use(self, request: Request, stored: Resolved | None = None) -> Use | None:
        """For a task that makes its own two parts of the training images, and reads no others."""
        return None

    def seen(self, request: Request) -> Seen:
        """The images that went into the cell and the weights from which a new run starts."""
        stated, seen = request.stated, Seen()
        if stated.init_from:
            seen = _source(request).stored.provenance.seen
        if "arch" in request.given or not stated.init_from:
            arch = group(CellOptions, stated).arch
            seen |= resolve_arch(arch, request.operations).provenance.seen
        return seen

    def new(self, request: Request, dataset: Dataset, workers: int) -> Start:
        if request.given.get("pretrained"):
            return _pretrained(request, dataset, workers)
        if request.stated.init_from:
            return _fine_tuned(request, dataset, workers)
        experiment, notes = fresh(request, dataset, workers)
        advice = notices(request, experiment.options, recipe_of(experiment.network))
        return Start(experiment, (*notes, *(f"Notice: {text}" for text in advice)))

    def foreign(self, request: Request, dataset: Dataset, workers: int, path: Path) -> Start:
        """Go on from a checkpoint that another program wrote."""
        stored = read_checkpoint(path, request.given.get("arch"), request.operations)
        require_fit(path, stored, request, len(dataset.classes))
        if dataset.val_origin == HELD_OUT:
            raise UsageError(
                f"{path} does not say which images it has trained on, so none can be held out. "
                "Give the validation images of its own run as --val-dir, with no --val-from-train."
            )
        request = replace(request, inherited=network_layer(stored.spec))
        experiment, notes = fresh(request, dataset, workers)
        if misfit := first_misfit(experiment.network, stored.state):
            raise UsageError(f"{path} does not fit these flags: {misfit}. Leave out --variant.")
        order = request.stated.class_order
        outputs = match_outputs(dataset.train, stored.spec.classes, None, order, str(path))
        notes = (*stored.notes, *notes, *outputs.notes[len(dataset.train.notes) :])
        known = experiment.provenance.after("continued from another program's run")
        experiment = replace(experiment, provenance=known)
        return Start(experiment, notes, checkpoint=as_checkpoint(path, stored, experiment))

    def going_on(
        self, request: Request, options: Resolved, saved: Checkpoint, where: str
    ) -> tuple[Experiment, list[str]]:
        """Refuse a request for another network. Returns the stored run, and changes of its code."""
        then, insists = saved.experiment, request.resume_from is not None
        file = read_operations(request.operations)
        if file and not then.network.operations and file.used_by(then.network.cells):
            raise other_settings(where, f"--operations (the built-in ones there, {file.name} here)")
        state, accepted = saved.state.state_dict, request.stated.accept_changed_code
        network, changed = with_operations(then.network, state, request.operations, where, accepted)
        if not insists or "arch" in request.given:
            stated = replace(request, inherited=then.first_start.inherited).stated
            arch = resolve_arch(group(CellOptions, stated).arch, request.operations)
            if not arch.builds(network):
                wired = ", wired differently" * (arch.name == then.network.name)
                raise other_settings(
                    where, f"--arch ({then.network.name} there, {arch.name} here{wired})"
                )
        return replace(then, network=network), changed

    def advice(self, request: Request, experiment: Experiment, device: torch.device) -> list[str]:
        """Lines for the plan of a new run."""
        return first_run_advice(request, experiment, device)

    def network_to_test(self, experiment: Experiment, spec: NetworkSpec) -> torch.nn.Module:
        """For the self-test, whose `spec` may be smaller than the experiment's."""
        return build_network(spec).placed(torch.device("cpu"))
