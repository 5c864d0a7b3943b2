"""Turns a new run's flags and data set into its options, network shape and preprocessing."""

from dataclasses import replace

from hvdarts.config.data_defaults import with_data_defaults
from hvdarts.config.notices import optimizer_notices
from hvdarts.config.options import CellOptions, ResolvedOptions, ResolvedTraining
from hvdarts.config.papers import PAPER_SETTINGS
from hvdarts.config.recipes import read_recipe
from hvdarts.config.request import RunRequest
from hvdarts.config.resolve import resolve
from hvdarts.config.resuming import FirstLaunch
from hvdarts.loaders.batches.settings import Preprocessing
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.data_provenance import record_dataset
from hvdarts.models.baselines import Baseline
from hvdarts.models.build import build_network, check_user_operations
from hvdarts.models.cost import NetworkCost, measure_cost
from hvdarts.models.genotype.arch import ResolvedArch, resolve_arch
from hvdarts.models.genotype.catalog import paper_of
from hvdarts.models.provenance import Provenance
from hvdarts.models.spec import NetworkSpec
from hvdarts.models.width import Costs, describe_costs, fit_width, limits_of, require_within_limits
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runtime.shared_data import dataset_traits
from hvdarts.training.start.baseline_options import (
    BASELINE_VALUES,
    check_growing_images,
    chosen_values,
    refuse_cell_options,
)
from hvdarts.utils.options import extract_options


def network_spec(options: ResolvedOptions, arch: ResolvedArch, classes: int) -> NetworkSpec:
    """Return the specification of the network that the options and the parsed --arch describe."""
    cell = extract_options(CellOptions, options)
    return NetworkSpec(
        kind=arch.kind,
        name=arch.name,
        cells=arch.cells,
        operations=arch.operations,
        classes=classes,
        network=options.network,
        init_channels=options.init_channels,
        layers=options.layers,
        auxiliary=cell.auxiliary and arch.kind == "darts",
        variant=cell.variant,
        image_size=options.image_size,
    )


def preprocessing_for(options: ResolvedOptions) -> Preprocessing:
    size, resize = options.image_size, Preprocessing.default_resize
    return Preprocessing(
        image_size=size,
        resize=resize(size, options.network == "cifar"),
        mean=options.mean,
        std=options.std,
        exif=options.exif,
    )


def assemble_experiment(
    request: RunRequest,
    options: ResolvedOptions,
    spec: NetworkSpec,
    cost: NetworkCost,
    dataset: Dataset,
    workers: int,
    cell_provenance: Provenance = Provenance(),
) -> Experiment:
    """Bundle a new run's options, network, classes and preprocessing into an Experiment.

    The result also records which data and code the run uses. `cell_provenance` describes the
    architecture search that found the network's cell, if the cell came from a search.
    """
    settings, first_launch = preprocessing_for(options), FirstLaunch.of(request, workers)
    provenance = record_dataset(
        replace(cell_provenance, cell=spec.identity, code=spec.code), dataset
    )
    # A pack fixes the validation fraction when it is made.
    fraction = dataset.read_options.get("val_fraction", options.val_fraction)
    options = replace(options, val_fraction=fraction)
    return Experiment(
        options, spec, cost, list(dataset.classes), settings, provenance, first_launch
    )


def _within_limits(request: RunRequest, spec: NetworkSpec, limits: Costs) -> tuple[RunRequest, str]:
    """Return `request` with the largest width that meets `limits`, and a note to print.

    If the user or a checkpoint has given the network `spec`, only check that it meets them.
    """
    if spec.is_baseline or "init_channels" in request.inherited:
        costs = require_within_limits(spec, limits, "choose a smaller network or --image-size")
    elif "init_channels" in request.user_values:
        fix = "leave out --init-channels to get the widest network that fits"
        costs = require_within_limits(spec, limits, fix)
    else:
        fitted = fit_width(spec, limits)
        request = replace(request, inherited=request.inherited | {"init_channels": fitted.width})
        widest = f"The widest network within the budget has --init-channels {fitted.width}"
        return request, f"{widest}, with {describe_costs(fitted.costs)}."
    return request, f"The network is within the budget, with {describe_costs(costs)}."


def new_experiment(
    request: RunRequest, dataset: Dataset, workers: int
) -> tuple[Experiment, tuple[str, ...]]:
    """Work out a new training run's options, network and preprocessing from its flags and data.

    Returns them as an Experiment, together with notes for the user on --arch and on any budget.
    """
    traits = dataset_traits(dataset)
    request = with_data_defaults(request, traits, workers)
    stated, classes = extract_options(CellOptions, request.merged), len(dataset.classes)
    arch = resolve_arch(stated.arch, request.operations)
    if arch.cells is None:
        refuse_cell_options(NetworkSpec(kind=arch.kind, name=arch.name), chosen_values(request))
        request = replace(request, inherited=request.inherited | BASELINE_VALUES)
    notes, limits = arch.notes, limits_of(stated)
    if limits:
        spec = network_spec(resolve(request, workers, traits), arch, classes)
        request, note = _within_limits(request, spec, limits)
        notes = (*notes, note)
    options = extract_options(ResolvedTraining, resolve(request, workers, traits))
    options = replace(options, arch=arch.text())
    spec = network_spec(options, arch, classes)
    check_user_operations(spec)
    network = build_network(spec)
    cost = measure_cost(network)
    if isinstance(network, Baseline):
        check_growing_images(network, options)
    experiment = assemble_experiment(
        request, options, spec, cost, dataset, workers, arch.provenance
    )
    return experiment, (*notes, *optimizer_notices(request, options))


def paper_recipe_for(spec: NetworkSpec) -> str | None:
    """Return the name of the --recipe that trains the network `spec` as its paper did, or None.

    A recipe is a preset of training settings. CIFAR networks get the paper's CIFAR-10 recipe, and
    other networks get its ImageNet recipe.
    """
    paper, cifar = paper_of(spec.name), spec.network == "cifar"
    if spec.cells and spec.cells.skeleton == "nb201":
        return "nb201"
    for name, published in PAPER_SETTINGS.items():
        recipe_paper = paper_of(read_recipe(name)["arch"])
        same_paper = paper and recipe_paper and paper.title == recipe_paper.title
        if same_paper and cifar == (published.data == "CIFAR-10"):
            return name
    return None
