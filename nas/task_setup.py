"""Sets up a new or resumed search: splits the training set, and checks the method and supernet."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import torch

from hvdarts.config.notices import notices
from hvdarts.config.options import ResolvedOptions
from hvdarts.config.recipes import read_recipe
from hvdarts.config.request import RunRequest
from hvdarts.config.resolve import resolve
from hvdarts.config.resuming import settings_mismatch
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.datasets import TaskSplitter
from hvdarts.loaders.sets.group_hold_out import divide_by_group, require_enough_groups
from hvdarts.loaders.sets.held_out import hold_out_by_rank
from hvdarts.loaders.sets.subsets import with_subset_fingerprint
from hvdarts.models.cost import NetworkCost
from hvdarts.models.files.loading import check_code_change
from hvdarts.models.ops.importing import changed_files
from hvdarts.models.ops.user_file import all_operations, read_operations
from hvdarts.models.provenance import HELD_OUT, UsedImages, hash_strings
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas.deriving import check_max_skips
from hvdarts.nas.final_network import build_budget
from hvdarts.nas.learning.stages import SearchStages
from hvdarts.nas.method_loading import find_method_class, import_method_file
from hvdarts.nas.method_settings import complete_settings, setting_values
from hvdarts.nas.methods import TRAINING_FREE_METHODS, USER_METHOD
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.supernet.network import Supernet
from hvdarts.nas.warm_start import inherit_options, start_from_search
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment
from hvdarts.runtime.shared_data import dataset_traits
from hvdarts.training.start.new_run import assemble_experiment
from hvdarts.training.start.task_setup import StartingPoint, TaskSetup
from hvdarts.utils.assignments import from_assignments, to_assignments
from hvdarts.utils.errors import UsageError


def search_options(experiment: Experiment) -> ResolvedSearch:
    """Return `experiment.options`, cast to the search's options class for the type checker."""
    return cast(ResolvedSearch, experiment.options)


def network_spec(request: RunRequest, options: ResolvedSearch, classes: int) -> NetworkSpec:
    """Return a description of the supernet: its sizes, and any user-defined operations it uses."""
    file = read_operations(request.operations)
    used = tuple(name for name in (file.names if file else ()) if name in options.candidates)
    if file and not used:
        raise UsageError(
            f"--candidates names no operation of {file.name}. Add some of: {' '.join(file.names)}"
        )
    return NetworkSpec(
        kind="supernet",
        name=f"supernet #{hash_strings([str(options.edges)])[:8]}" if options.edges else "supernet",
        classes=classes,
        network=options.network,
        init_channels=options.init_channels,
        layers=options.layers,
        image_size=options.image_size,
        operations=replace(file, names=used) if file else None,
    )


def _split_training_set(
    request: RunRequest, stored: ResolvedOptions | None, dataset: Dataset
) -> Dataset:
    """Split the training set into images that train the weights and held-out images that train α.

    Return a Dataset with these two parts as its training and validation splits. The split is
    stratified by class, keeps related images together, and does not depend on --seed.
    """
    options = cast(ResolvedSearch, stored or resolve(request, 1, dataset_traits(dataset)))
    weight_split, held_out = divide_by_group(dataset.train, 1 - options.train_portion)
    require_enough_groups(weight_split, held_out)
    if options.arch_portion and options.arch_portion + options.train_portion < 1 - 1e-9:
        held_out = hold_out_by_rank(held_out, options.arch_portion / (1 - options.train_portion))[1]
    if len(held_out) < 2:
        raise UsageError("Too few images are left for the architecture. Raise --arch-portion.")
    layout = f"two parts of the training images of {dataset.layout}"
    splits = Dataset(layout, weight_split, held_out, dataset.mirror, needs_pack=dataset.needs_pack)
    splits = replace(splits, val_origin=HELD_OUT, all_classes=dataset.all_classes)
    # So a pack and its source folders count as one data set.
    return with_subset_fingerprint(splits)


def _method_hashes(options: ResolvedSearch) -> dict[str, str]:
    """Return {file name: hash} for a user-written search method's code, or {} for a built-in."""
    return import_method_file(options.method_file, options.seed)[1] if options.method_file else {}


def _with_complete_settings(options: ResolvedSearch) -> ResolvedSearch:
    """Return `options` with a checked value in `set` for each of the method's settings."""
    method_class = find_method_class(options.method, options.method_file, options.seed)
    return replace(options, set=complete_settings(method_class, options.set, options.label))


def _resumed_settings(request: RunRequest, stored: ResolvedSearch, where: str) -> tuple[str, ...]:
    """Return the method's settings for a resumed search, or raise a UsageError if one has changed.

    An edited method may have gained or lost settings.
    """
    method_class = find_method_class(stored.method, stored.method_file, stored.seed)
    earlier = from_assignments(stored.set)
    given: tuple[str, ...] = request.user_values.get("set", ())
    if request.resume_from is not None:  # A setting that the command leaves out keeps its value.
        given = (*to_assignments(setting_values(method_class, stored.set)), *given)
    current = complete_settings(method_class, given, stored.label)
    differing = [
        f"--set {name} ({earlier[name]} there, {value} here)"
        for name, value in from_assignments(current).items()
        if earlier.get(name, value) != value
    ]
    if differing:
        raise settings_mismatch(where, ", ".join(differing))
    return current


def _check_method(options: ResolvedSearch, stages: SearchStages) -> None:
    """Raise a UsageError if the options do not suit the search method."""
    method_class = stages.hooks.method_class
    if read_recipe(options.recipe, options.unresolved_type).get("method") in TRAINING_FREE_METHODS:
        raise UsageError(
            f"--recipe {options.recipe} learns nothing, so it does not go with --method "
            f"{options.label}. Choose another --recipe."
        )
    options.refuse_ignored_options(method_class.learns, method_class.takes)
    check_max_skips(options)
    stages.hooks.call("check")
    if method_class.learns and options.arch_start_epoch >= min(
        stage.epochs for stage in stages.all
    ):
        raise UsageError(
            "--arch-start-epoch leaves the architecture no epoch to learn in. Lower it, or "
            "raise --epochs."
        )
    if method_class.continues and not options.init_from:
        raise UsageError(f"{options.label} starts from a finished search. Add --init-from RUN.")


class SearchSetup(TaskSetup):
    """Prepares a new or resumed search: resolves its options, splits its data and runs checks."""

    def folder_prefix(self, request: RunRequest) -> str:
        file = request.user_values.get("method_file")
        return f"search-{self.safe_name(Path(file).stem)}" if file else "search"

    def custom_split(
        self, request: RunRequest, stored: ResolvedOptions | None = None
    ) -> TaskSplitter:
        return partial(_split_training_set, request if stored else inherit_options(request), stored)

    def seen_images(self, request: RunRequest) -> UsedImages:
        return UsedImages()

    def start_new(self, request: RunRequest, dataset: Dataset, workers: int) -> StartingPoint:
        """Resolve and check the options of a new search, and return its starting state."""
        request, traits = inherit_options(request), dataset_traits(dataset)
        options = _with_complete_settings(cast(ResolvedSearch, resolve(request, workers, traits)))
        spec = network_spec(request, options, len(dataset.classes))
        stages = SearchStages(options, spec)
        _check_method(options, stages)
        supernet = stages.preflight()
        cost = NetworkCost(sum(parameter.numel() for parameter in supernet.parameters()), 0, 0)
        experiment = assemble_experiment(request, options, spec, cost, dataset, workers)
        provenance = replace(experiment.provenance, method=_method_hashes(options))
        notes = tuple(f"Notice: {text}" for text in notices(request, options))
        start = StartingPoint(replace(experiment, provenance=provenance), notes)
        start = start_from_search(start, stages) if options.init_from else start
        budget = build_budget(options, traits, spec, {})
        if budget:
            budget.prepare(options.first_space)
            start = replace(start, task=(start.task or {}) | {"budget": budget.measurements()})
        return start

    def start_from_external(
        self, request: RunRequest, dataset: Dataset, workers: int, path: Path
    ) -> StartingPoint:
        """Raise a UsageError, since a search cannot resume from another program's checkpoint."""
        raise UsageError(
            f"{path} is not a checkpoint of search.py, and other programs' searches save too "
            "little to be resumed. Leave out --resume, and choose a new --save."
        )

    def check_resumed_network(
        self, request: RunRequest, options: ResolvedOptions, saved: Checkpoint, where: str
    ) -> tuple[Experiment, list[str]]:
        """Raise a UsageError if the user's options or code do not match the checkpoint `saved`.

        Return the run's updated description, and a note for each edited --method or --operations
        file. Such edits are allowed only with --accept-changed-code.
        """
        stored, options = saved.experiment, cast(ResolvedSearch, options)
        if stored.network.operations and not request.operations:
            raise stored.network.operations.missing_error(where)
        if options.method == USER_METHOD and not options.method_file:
            name = next(iter(stored.provenance.method))
            raise UsageError(
                f"{where} was searched with the method in {name}, and hvdarts imports only files "
                f"that the command names. Add --method {name}, with its folder."
            )
        network = network_spec(request, options, stored.network.classes)
        method_hashes = _method_hashes(options)
        accepted = request.merged.accept_changed_code
        flag = f"--method {options.method_file}"
        changes = check_code_change(
            changed_files(stored.provenance.method, method_hashes), flag, where, accepted
        )
        options = replace(options, set=_resumed_settings(request, options, where))
        stages = SearchStages(options, network)
        options.refuse_ignored_derive_options(stages.hooks.method_class.takes)
        check_max_skips(options)
        stages.hooks.call("check")
        if len(stages.all) > 1 and options.epochs != stored.options.epochs:
            epochs = f"{stored.options.epochs} there, {options.epochs} here"
            raise settings_mismatch(where, f"--epochs ({epochs}; that would move its stages)")
        if not stages.matches_checkpoint(saved.state):
            raise UsageError(
                f"--operations or --method builds layers or state that the search in {where} does "
                "not have. Give the files that the search started with, or choose another --save."
            )
        changed_operations = (
            changed_files(stored.network.code, network.code)
            if stored.network.code
            else list(network.code)
        )
        changes += check_code_change(
            changed_operations, f"--operations {request.operations}", where, accepted
        )
        provenance = replace(stored.provenance, method=method_hashes)
        return replace(stored, options=options, network=network, provenance=provenance), changes

    def new_run_advice(
        self, request: RunRequest, experiment: Experiment, device: torch.device
    ) -> list[str]:
        options = experiment.options
        is_slow = device.type == "cpu" and options.recipe != "demo" and options.dry_run is None
        return ["A search is slow on a CPU; --dry-run estimates its time."] if is_slow else []

    def network_to_test(self, experiment: Experiment, spec: NetworkSpec) -> torch.nn.Module:
        """Build a supernet on the CPU, so that its layers' numerical accuracy can be tested."""
        # The search method's changes to the layers, such as spectral normalisation, are left out
        # so that each layer can be compared with float64 on its own.
        stages = SearchStages(search_options(experiment), spec)
        first_spec = stages.spec(0, stages.options.first_space)
        return Supernet(first_spec, all_operations(spec.operations)).to_device(torch.device("cpu"))
