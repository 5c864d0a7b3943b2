"""Works out what a run starts from: random weights, pretrained weights or a checkpoint.

`TaskSetup` holds the start-up steps that differ between training and architecture search.
"""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdarts.config.data_defaults import with_data_defaults
from hvdarts.config.notices import notices
from hvdarts.config.options import CellOptions, ResolvedOptions
from hvdarts.config.request import RunRequest
from hvdarts.config.resuming import settings_mismatch
from hvdarts.inference.trained_model import TrainedModel, read_trained_model
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.labels.output_mapping import match_outputs
from hvdarts.loaders.sets.datasets import TaskSplitter
from hvdarts.models.build import build_network
from hvdarts.models.files.conventions import LEARNT_IMAGENET
from hvdarts.models.files.loading import attach_operations, read_checkpoint
from hvdarts.models.files.recognition import first_mismatch
from hvdarts.models.files.storage import is_hvdarts_file
from hvdarts.models.files.timm_weights import fetch_pretrained_weights
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.ops.user_file import read_operations
from hvdarts.models.provenance import HELD_OUT, UsedImages
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.timm_models import timm_preprocessing
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment
from hvdarts.runtime.shared_data import dataset_traits
from hvdarts.training.start.external_run import (
    convert_checkpoint,
    network_overrides,
    require_matching_network,
)
from hvdarts.training.start.fine_tuning import (
    classifier_rows,
    inherit_provenance,
    inherited_options,
    select_initial_weights,
    weights_hash,
    with_source_crop,
)
from hvdarts.training.start.first_run_advice import first_run_advice
from hvdarts.training.start.new_run import new_experiment, paper_recipe_for
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import extract_options

_WITHOUT_PROBE = {"linear_probe": False}  # For a run that keeps its classifier.
_FROM_SCRATCH = _WITHOUT_PROBE | {"freeze_batch_norm": "with-body"}  # Even in the finetune recipe.


@dataclass(frozen=True)
class StartingPoint:
    """What a new or resumed run starts from: its settings, and any checkpoint or initial weights.

    Rank 0 works it out and broadcasts it, so the other ranks need no access to the run folder.
    """

    experiment: Experiment
    notes: tuple[str, ...] = ()  # Shown after the plan.
    weights: dict[str, Tensor] = field(default_factory=dict)  # Initial weights for a fine-tune.
    task: dict[str, Any] | None = None  # Any other initial state of a new task.
    checkpoint: Checkpoint | None = None  # The checkpoint to resume from.
    source: Path | None = None  # The file that `checkpoint` was read from.
    damaged: list[Path] = field(default_factory=list)  # Unreadable checkpoints, to be set aside.
    best: Path | None = None  # The file from which to restore a missing model_best.pth.tar.
    flags: frozenset[str] = frozenset()  # The names of the options on the command line.
    layout: str = ""  # How the data set is laid out on disk, for the plan.
    on_gpu: bool = False
    check_results: tuple[str, ...] = ()  # What the start-up checks found, for the log.
    plan_notes: tuple[str, ...] = ()  # Shown in the plan: the kernels chosen, and any advice.
    warnings: tuple[str, ...] = ()


def _read_init_from(request: RunRequest) -> TrainedModel:
    """Read the checkpoint or exported model that --init-from names."""
    trained = read_trained_model(
        str(request.merged.init_from),
        request.user_values.get("arch"),
        request.operations,
        request.merged.accept_changed_code,
        image_size=request.user_values.get("image_size"),
        needs_classifier=False,
    )
    spec = trained.stored.spec
    if spec.kind == "timm" and not is_hvdarts_file(trained.stored.content):
        return replace(trained, preprocessing=timm_preprocessing(spec.name))  # As for a download.
    return trained


def _start_from_checkpoint(request: RunRequest, dataset: Dataset, workers: int) -> StartingPoint:
    """Return the settings and initial weights of a run that fine-tunes the --init-from model."""
    path, trained = str(request.merged.init_from), _read_init_from(request)
    inherited = inherited_options(trained.stored.spec, trained.preprocessing)
    if classifier_rows(trained, list(dataset.classes)):
        inherited |= _WITHOUT_PROBE
    request = replace(request, inherited=inherited)
    experiment, notes = new_experiment(request, dataset, workers)
    network = build_network(experiment.network)
    weights, note = select_initial_weights(trained, network, experiment.classes, path)
    experiment = replace(
        experiment, provenance=inherit_provenance(experiment.provenance, trained.stored)
    )
    experiment = with_source_crop(experiment, trained.preprocessing)
    return StartingPoint(experiment, (*trained.stored.notes, *notes, note), weights)


def _start_from_pretrained(
    request: RunRequest, dataset: Dataset, workers: int, fetch: bool
) -> StartingPoint:
    """Return the settings and initial weights of a run that fine-tunes a timm model.

    The pretrained weights are downloaded through timm, unless `fetch` is false.
    """
    arch = resolve_arch(extract_options(CellOptions, request.merged).arch, request.operations)
    if arch.kind != "timm" or request.merged.init_from:
        raise UsageError(
            "--pretrained downloads the weights of --arch timm/NAME, such as "
            "timm/resnet18.a1_in1k. For a file of weights, give only --init-from FILE."
        )
    settings, spec = timm_preprocessing(arch.name), NetworkSpec(kind=arch.kind, name=arch.name)
    inherited = inherited_options(spec, settings)
    has_same_classes = dataset_traits(dataset).is_imagenet and len(dataset.classes) == 1000
    request = replace(request, inherited=inherited | (_WITHOUT_PROBE if has_same_classes else {}))
    experiment, notes = new_experiment(request, dataset, workers)
    weights = fetch_pretrained_weights(experiment.network) if fetch else {}
    provenance = replace(
        experiment.provenance,
        trained=experiment.provenance.trained | LEARNT_IMAGENET,
        started_from=weights_hash(weights) if fetch else "",
    )
    experiment = with_source_crop(replace(experiment, provenance=provenance), settings)
    note = f"Starting from the pretrained {arch.name}, with its preprocessing."
    return StartingPoint(experiment, (*notes, note), weights)


class TaskSetup:
    """The start-up steps for training a classifier, such as naming the run folder.

    Other kinds of run, such as an architecture search, subclass this and override what differs.
    """

    fetches_weights = True  # If False, --pretrained downloads nothing, and the run cannot start.

    def folder_prefix(self, request: RunRequest) -> str:
        """Return the first part of the default run folder's name: the architecture's name."""
        stated = request.merged
        if stated.init_from and "arch" not in request.user_values:
            cell = _read_init_from(request).stored.spec.name
        else:
            cell = resolve_arch(extract_options(CellOptions, stated).arch, request.operations).name
        return self.safe_name(cell)

    @staticmethod
    def safe_name(text: str) -> str:
        """Return `text` with an underscore for each character that is unsafe in a folder name."""
        return re.sub(r"[^0-9A-Za-z_-]", "_", text)

    def custom_split(
        self, request: RunRequest, stored: ResolvedOptions | None = None
    ) -> TaskSplitter | None:
        """Return a function that re-splits the data set, or None to use its splits as they are.

        An architecture search overrides this to divide the training images into one part for the
        weights and one for α.
        """
        return None

    def seen_images(self, request: RunRequest) -> UsedImages:
        """Return the images that have already influenced a new run's cell or initial weights.

        They are the images of the search that found the cell, and those that the --init-from or
        --pretrained model was trained on. They must not appear in the new run's validation or test
        split.
        """
        stated = request.merged
        seen = LEARNT_IMAGENET if request.user_values.get("pretrained") else UsedImages()
        if stated.init_from:
            seen = _read_init_from(request).stored.provenance.used_images
        if "arch" in request.user_values or not stated.init_from:
            arch = extract_options(CellOptions, stated).arch
            seen |= resolve_arch(arch, request.operations).provenance.used_images
        return seen

    def start_new(self, request: RunRequest, dataset: Dataset, workers: int) -> StartingPoint:
        """Return the settings and any initial weights of a new run.

        The weights come from --init-from or --pretrained. Without either, the run trains from
        scratch.
        """
        if request.user_values.get("pretrained"):
            return _start_from_pretrained(request, dataset, workers, self.fetches_weights)
        if request.merged.init_from:
            return _start_from_checkpoint(request, dataset, workers)
        request = replace(request, inherited=_FROM_SCRATCH)
        request = with_data_defaults(request, dataset_traits(dataset), workers)
        experiment, notes = new_experiment(request, dataset, workers)
        advice = notices(request, experiment.options, paper_recipe_for(experiment.network))
        return StartingPoint(experiment, (*notes, *(f"Notice: {text}" for text in advice)))

    def start_from_external(
        self, request: RunRequest, dataset: Dataset, workers: int, path: Path
    ) -> StartingPoint:
        """Return the settings and state with which to resume another program's checkpoint."""
        arch, size = (request.user_values.get(name) for name in ("arch", "image_size"))
        stored = read_checkpoint(path, arch, request.operations, image_size=size)
        require_matching_network(path, stored, request, len(dataset.classes))
        if dataset.val_origin == HELD_OUT:
            raise UsageError(
                f"{path} does not say which images it has trained on, so none can be held out. "
                "Give the validation images of its own run as --val-dir, with no --val-from-train."
            )
        spec = stored.spec
        settings = timm_preprocessing(spec.name) if spec.kind == "timm" else None
        inherited = inherited_options(spec, settings) if settings else network_overrides(spec)
        experiment, notes = new_experiment(replace(request, inherited=inherited), dataset, workers)
        experiment = with_source_crop(experiment, settings) if settings else experiment
        misfit = first_mismatch(experiment.network, stored.state)
        if misfit:
            flag = "--image-size" if spec.is_baseline else "--variant"
            raise UsageError(f"{path} does not fit these flags: {misfit}. Leave out {flag}.")
        order = request.merged.class_order
        outputs = match_outputs(dataset.train, stored.spec.classes, None, order, str(path))
        notes = (*stored.notes, *notes, *outputs.notes[len(dataset.train.notes) :])
        provenance = experiment.provenance.with_events("continued from another program's run")
        provenance = replace(provenance, trained=provenance.trained | stored.provenance.trained)
        experiment = replace(experiment, provenance=provenance)
        return StartingPoint(
            experiment, notes, checkpoint=convert_checkpoint(path, stored, experiment)
        )

    def check_resumed_network(
        self, request: RunRequest, options: ResolvedOptions, saved: Checkpoint, run_folder: str
    ) -> tuple[Experiment, list[str]]:
        """Raise a UsageError if --arch or --operations does not match the checkpoint `saved`.

        Otherwise return the run's description, with `options`, and a list of messages that describe
        any edits to the --operations file that the user allowed with --accept-changed-code.
        """
        stored, explicit_resume = saved.experiment, request.resume_from is not None
        operations_file = read_operations(request.operations)
        if (
            operations_file
            and not stored.network.operations
            and operations_file.used_by(stored.network.cells)
        ):
            raise settings_mismatch(
                run_folder, f"--operations (the built-in ones there, {operations_file.name} here)"
            )
        state, accepted = saved.state.state_dict, request.merged.accept_changed_code
        network, code_changes = attach_operations(
            stored.network, state, request.operations, run_folder, accepted
        )
        if not explicit_resume or "arch" in request.user_values:
            stated = replace(request, inherited=stored.first_start.inherited).merged
            arch = resolve_arch(extract_options(CellOptions, stated).arch, request.operations)
            if not arch.matches(network):
                wired = ", wired differently" if arch.name == stored.network.name else ""
                raise settings_mismatch(
                    run_folder, f"--arch ({stored.network.name} there, {arch.name} here{wired})"
                )
        return replace(stored, options=options, network=network), code_changes

    def new_run_advice(
        self, request: RunRequest, experiment: Experiment, device: torch.device
    ) -> list[str]:
        """Return any advice to print when a new run starts, such as a lighter command for a CPU."""
        return first_run_advice(request, experiment, device)

    def network_to_test(self, experiment: Experiment, spec: NetworkSpec) -> torch.nn.Module:
        """Build and return a CPU network from `spec`, for the numerical self-test at start-up.

        `spec` may have smaller images and fewer classes than the run's real network.
        """
        return build_network(spec).to_device(torch.device("cpu"))
