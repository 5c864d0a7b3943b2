"""How a search starts: its two parts of the training set, and its supernet."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import torch

from config.notices import notices
from config.request import Request
from config.resolve import resolve
from config.search import ResolvedSearch
from loaders.files.source import Dataset
from loaders.sets.datasets import Use
from loaders.sets.held_out import hold_out_by_rank
from loaders.sets.subsets import known_by_its_images
from models.cost import Cost
from models.files.loading import code_change
from models.ops.user_file import all_operations, read_operations
from models.provenance import HELD_OUT, Seen
from models.spec import NetworkSpec
from nas.architecture import Architecture, build_architecture
from nas.spaces.space import SupernetSpec
from nas.supernet.network import Supernet
from runfolder.checkpoint import Checkpoint, Experiment
from runtime.shared_data import traits_of
from training.start.fresh import experiment_of
from training.start.opening import Opening, Start
from utils.errors import UsageError


def search_options(experiment: Experiment) -> ResolvedSearch:
    return cast(ResolvedSearch, experiment.options)


def _supernet(options: ResolvedSearch, network: NetworkSpec) -> Supernet:
    spec = SupernetSpec(
        candidates=options.candidates,
        init_channels=network.init_channels,
        layers=network.layers,
        classes=network.classes,
        network=network.network,
        image_size=network.image_size,
        partial_channels=options.partial_channels,
        edge_normalisation=options.edge_normalisation,
        spectral_norm=options.method == "stable-rank",
    )
    return Supernet(spec, all_operations(network.operations))


def initial_supernet(experiment: Experiment, device: torch.device) -> tuple[Supernet, Architecture]:
    torch.manual_seed(experiment.options.seed)
    supernet = _supernet(search_options(experiment), experiment.network)
    return supernet.placed(device), build_architecture(supernet.spec).to(device)


def _network_spec(request: Request, options: ResolvedSearch, classes: int) -> NetworkSpec:
    file = read_operations(request.operations)
    used = tuple(name for name in (file.names if file else ()) if name in options.candidates)
    if file and not used:
        raise UsageError(
            f"--candidates names no operation of {file.name}. Add some of: {' '.join(file.names)}"
        )
    return NetworkSpec(
        kind="supernet",
        name="supernet",
        classes=classes,
        network=options.network,
        init_channels=options.init_channels,
        layers=options.layers,
        image_size=options.image_size,
        operations=replace(file, names=used) if file else None,
    )


def _two_parts(request: Request, dataset: Dataset) -> Dataset:
    """Each class is split, and no --seed changes the parts."""
    options = cast(ResolvedSearch, resolve(request, 1, traits_of(dataset)))
    weights, rest = hold_out_by_rank(dataset.train, 1 - options.train_portion)
    if options.arch_portion and options.arch_portion + options.train_portion < 1 - 1e-9:
        rest = hold_out_by_rank(rest, options.arch_portion / (1 - options.train_portion))[1]
    if len(rest) < 2:
        raise UsageError("Too few images are left for the architecture. Raise --arch-portion.")
    layout = f"two parts of the training images of {dataset.layout}"
    parts = Dataset(layout, weights, rest, dataset.mirror, needs_pack=dataset.needs_pack)
    parts = replace(parts, val_origin=HELD_OUT, all_classes=dataset.all_classes)
    return known_by_its_images(parts)  # The same from a pack as from its folders.


class SearchOpening(Opening):
    def name(self, request: Request) -> str:
        return "search"

    def use(self, request: Request) -> Use:
        return partial(_two_parts, request)

    def seen(self, request: Request) -> Seen:
        return Seen()

    def new(self, request: Request, dataset: Dataset, workers: int) -> Start:
        options = cast(ResolvedSearch, resolve(request, workers, traits_of(dataset)))
        spec = _network_spec(request, options, len(dataset.classes))
        supernet = _supernet(options, spec)
        # One pass, so that a fault in a user's candidate shows before the run starts.
        supernet(torch.randn(2, 3, spec.image_size, spec.image_size))
        cost = Cost(sum(parameter.numel() for parameter in supernet.parameters()), 0, 0)
        experiment = experiment_of(request, options, spec, cost, dataset, workers)
        return Start(experiment, tuple(f"Notice: {text}" for text in notices(request, options)))

    def foreign(self, request: Request, dataset: Dataset, workers: int, path: Path) -> Start:
        raise UsageError(
            f"{path} is no checkpoint of search.py, and other scripts' searches save too little "
            "to go on from. Leave out --resume, and choose a new --save."
        )

    def same_network(
        self, request: Request, saved: Checkpoint, where: str
    ) -> tuple[NetworkSpec, list[str]]:
        then = saved.experiment.network
        if then.operations and not request.operations:
            raise then.operations.missing(where)
        options = search_options(saved.experiment)
        now = _network_spec(request, options, then.classes)
        found = {key: value.shape for key, value in _supernet(options, now).state_dict().items()}
        if found != {key: value.shape for key, value in saved.state.state_dict.items()}:
            raise UsageError(
                f"--operations {request.operations} builds other layers than the search in {where} "
                "has. Give the file that it began with, or choose another --save."
            )
        changes = (
            now.operations.changes_since(then.operations)
            if now.operations and then.operations
            else list(now.code)
        )
        flag, accepted = f"--operations {request.operations}", request.stated.accept_changed_code
        return now, code_change(changes, flag, where, accepted)

    def advice(self, request: Request, experiment: Experiment, device: torch.device) -> list[str]:
        options = experiment.options
        slow = device.type == "cpu" and options.recipe != "demo" and options.dry_run is None
        return ["A search is slow on a CPU; --dry-run estimates its time."] * slow

    def network_to_test(self, experiment: Experiment, spec: NetworkSpec) -> torch.nn.Module:
        # Without their spectral norms, its convolutions are layers that can be tested alone.
        options = replace(search_options(experiment), method="gradient")
        return _supernet(options, spec).placed(torch.device("cpu"))
