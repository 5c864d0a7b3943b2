"""Finds errors in the TOML file of `hvdarts study`, by setting up each run without training."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

import torch

from hvdarts.config.data_defaults import with_data_defaults
from hvdarts.config.options import TrainOptions
from hvdarts.config.request import Overrides, RunRequest, read_request
from hvdarts.config.resolve import resolve
from hvdarts.exchange.world import World
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.data_provenance import record_dataset
from hvdarts.loaders.sets.datasets import TaskSplitter
from hvdarts.models.exporting import require_onnx
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.provenance import Provenance, UsedImages
from hvdarts.models.width import limits_of
from hvdarts.nas.benchmark.table import Benchmark
from hvdarts.nas.final_network import SIZE_OPTIONS, build_budget, recipe_for_small_images
from hvdarts.nas.method import Method
from hvdarts.nas.method_loading import find_method_class
from hvdarts.nas.methods import RANDOM_METHOD, TRAINING_FREE_METHODS
from hvdarts.nas.options import ResolvedSearch, SearchOptions, options_ignored_by
from hvdarts.nas.random_search import RandomSearch
from hvdarts.nas.spaces.rules import cells_from_mask, darts_rule, random_scores
from hvdarts.nas.task_setup import SearchSetup
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runfolder.rotation import RecoveredCheckpoint
from hvdarts.runtime.expected_inputs import input_hashes
from hvdarts.runtime.shared_data import dataset_traits, open_shared_dataset
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.tools.study.jobs import StudyRun, settings_for_seed
from hvdarts.tools.study.keys import COMMANDS
from hvdarts.tools.study.method_settings import settings_of_row
from hvdarts.tools.study.record import RowRecord
from hvdarts.tools.study.rows import StudyRow
from hvdarts.training.data import require_valid_global_batch
from hvdarts.training.start.baseline_options import names_baseline
from hvdarts.training.start.resolve_run import resolve_run
from hvdarts.training.start.task_setup import TaskSetup
from hvdarts.utils.errors import UsageError
from hvdarts.utils.option_rules import Trait
from hvdarts.utils.options import OptionParser, options_with

PLACEHOLDER_CELL = "DARTS_V2"  # Replaces a row's cell if the options of its search are invalid.
_ENOUGH_RANKS = 1024  # Assumed if the number is unknown: every exchange method accepts it.
_DATA_INPUTS = ("data", "pixels", "image_bytes", "shrunk")


@dataclass(frozen=True)
class CheckedRun:
    """Holds what `hvdarts study` learns about a run before starting it, such as its epoch count."""

    epochs: int
    provenance: Provenance
    inputs: dict[str, str]  # A hash of each input that is known beforehand.
    # The hashes of the data, once the images that the row's search reads are kept out of scoring.
    inputs_after_search: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class CheckedRow:
    """Holds the checked settings of one method that `hvdarts study` compares."""

    row: StudyRow  # With the settings that its runs really get.
    runs: dict[str, CheckedRun]  # By command. A run whose settings are invalid is left out.
    placeholder_cell: str  # A random cell of the row's search space, to set up trainings with.
    training: Experiment | None  # A new training of the row, unless its settings are invalid.
    # The training options that do nothing to the row's network.
    idle_settings: frozenset[str] = frozenset()
    given_cell: Cells | None = None  # The cell of a row that is only looked up.


class _OfflineSetup(TaskSetup):
    """Sets up a training without the weights that --pretrained would download."""

    fetches_weights = False


def _only(hashes: dict[str, str], *names: str) -> dict[str, str]:
    return {name: value for name, value in hashes.items() if name in names}


@dataclass(frozen=True)
class Preflight:
    """Finds errors in the settings of `hvdarts study` before any search or training starts.

    It parses each run's options and opens its data in this process. It trains nothing, and writes
    nothing in the study's folder.
    """

    folder: Path
    ranks: int | None  # None if a launcher decides; each run then checks the number itself.
    is_dry_run: bool
    errors: StudyErrors
    benchmark: Benchmark | None = None
    # By their settings' text, since the rows of a sweep often have the same search.
    _checked_searches: dict[str, CheckedRun] = field(default_factory=dict)

    def _parse_settings(self, command: str, settings: Overrides) -> RunRequest:
        """Turn `settings` into flags, and return them as parsed by search.py or train.py.

        `command` is "search" or "train", and selects the parser.
        """
        run = StudyRun(command, settings, self.folder / ".preflight")
        options_type = COMMANDS[command]
        arguments = [*run.arguments, "--dry-run"] if self.is_dry_run else run.arguments
        flags = OptionParser(options_type, command, None).parse_options(arguments)
        data = flags.get("data") or flags.get("train_dir") or os.environ.get("HVDARTS_DATA")
        needs_no_data = self.benchmark and flags.get("recipe") == RANDOM_METHOD
        if not (data or needs_no_data or flags.get("recipe") == "demo"):
            raise UsageError('There is no data. Set data = "FOLDER" at the top of the file.')
        return read_request(flags, options_type)

    def _open_data(
        self, request: RunRequest, seen: UsedImages, use: TaskSplitter | None = None
    ) -> Dataset:
        return open_shared_dataset(World(), request.merged, None, seen, use)

    def _set_up_run(self, request: RunRequest, setup: TaskSetup) -> Experiment:
        """Open the data of a search or training and fill in its default options, without training.

        Return a description of the run: its final options, its network and its data.
        """
        dataset = self._open_data(request, setup.seen_images(request), setup.custom_split(request))
        cpu = torch.device("cpu")
        folder, ranks = Path(str(request.merged.save)), self.ranks or _ENOUGH_RANKS
        experiment = resolve_run(
            request, setup, dataset, folder, RecoveredCheckpoint(), ranks, cpu
        ).experiment
        traits, fewest_ranks = dataset_traits(dataset), self.ranks or 1
        smallest = resolve(with_data_defaults(request, traits, fewest_ranks), fewest_ranks, traits)
        require_valid_global_batch(smallest.global_batch_size, len(dataset.train), fewest_ranks)
        return experiment

    def _check_search(self, settings: Overrides) -> CheckedRun:
        key = repr(settings)
        if key not in self._checked_searches:
            self._checked_searches[key] = self._set_up_search(settings)
        return self._checked_searches[key]

    def _set_up_search(self, settings: Overrides) -> CheckedRun:
        """Check a search's `settings` by setting the search up with seed 0, without running it.

        Return its number of epochs and the hashes of its inputs.
        """
        request = self._parse_settings("search", settings_for_seed(settings, 0))
        if cast(SearchOptions, request.merged).method not in TRAINING_FREE_METHODS:
            experiment = self._set_up_run(request, SearchSetup())
            options = cast(ResolvedSearch, experiment.options)
            inputs = input_hashes(experiment.provenance, request.operations, options.edges)
            return CheckedRun(options.epochs, experiment.provenance, inputs)
        random_search = RandomSearch(request, World(), Watchdog(1, 1))
        provenance = Provenance()
        if random_search.dataset:
            budget = build_budget(
                random_search.options,
                dataset_traits(random_search.dataset),
                random_search.network,
                {},
            )
            if budget:
                budget.prepare(random_search.options.first_space)
            if random_search.proxy and random_search.proxy.reads_images:
                provenance = record_dataset(provenance, random_search.dataset)
        provenance = replace(provenance, code=random_search.network.code)
        inputs = input_hashes(provenance, request.operations, random_search.options.edges)
        return CheckedRun(1, provenance, inputs)

    def _search_settings(self, row: StudyRow) -> tuple[Overrides, ResolvedSearch]:
        """Return the search.py settings of `row`, which is one method that a study compares.

        The result is a pair: a dict of the user's settings, and the full options including
        defaults.
        """
        settings = row.settings["search"]
        if row.options.seeds > 1 and "{seed}" not in settings.get("init_from", "{seed}"):
            raise UsageError(
                "Seeds that all continue the same search are not independent. Set seeds = 1, or "
                "put {seed} into init_from, as in runs/base/DARTS/search-{seed}."
            )
        stated = cast(SearchOptions, self._parse_settings("search", settings).merged)
        method = Method
        if stated.method in TRAINING_FREE_METHODS:
            unused = options_ignored_by(
                False, () if stated.method == RANDOM_METHOD else ("samples",)
            )
        else:
            method = find_method_class(stated.method, stated.method_file)
            unused = options_ignored_by(method.learns, method.takes)
        # Drop the settings inherited from the top of the TOML file that this method does not use.
        applicable = {
            k: v
            for k, v in settings.items()
            if k != "set" and (k not in unused or k in row.local_settings["search"])
        }
        assignments = settings_of_row(row, method, stated.method_file or stated.method)
        if assignments:
            applicable["set"] = assignments
        return applicable, cast(
            ResolvedSearch, resolve(self._parse_settings("search", applicable), 1)
        )

    def _check_looked_up_row(self, row: StudyRow, benchmark: Benchmark) -> CheckedRow:
        """Check a row of a study that looks its cells up in `benchmark`, and trains nothing."""
        if "search" not in row.settings:
            cells = None
            with self.errors.collecting(row.location):
                cells = resolve_arch(row.looked_up_arch).cells if row.looked_up_arch else None
                if cells is None:
                    raise UsageError("it has no cell to look up. Give a cell as arch, or a search.")
                benchmark.require_cells([("the row", cells)])
            return CheckedRow(row, {}, PLACEHOLDER_CELL, None, given_cell=cells)
        with self.errors.collecting(f"{row.location}.search"):
            settings, search = self._search_settings(row)
            benchmark.require_space(search.first_space)
            if search.has_budget:
                settings = _with_final_sizes(settings, benchmark.final_network, "benchmark trained")
            runs = {"search": self._check_search(settings)}
            return CheckedRow(
                replace(row, settings={"search": settings}), runs, PLACEHOLDER_CELL, None
            )
        return CheckedRow(row, {}, PLACEHOLDER_CELL, None)

    def check_row(
        self, row: StudyRow, fetches_weights: bool, old_record: RowRecord | None
    ) -> CheckedRow:
        """Set up the search and training of `row` (one method in a study), without running them.

        Return their final settings, epoch counts and input hashes. Errors in the settings are added
        to `self.errors` instead of being raised. Pretrained weights are downloaded only with
        `fetches_weights`. `old_record` is given for a begun row of an older release's study.
        """
        if self.benchmark:
            return self._check_looked_up_row(row, self.benchmark)
        settings, runs, placeholder = dict(row.settings), dict[str, CheckedRun](), PLACEHOLDER_CELL
        setup, idle = TaskSetup() if fetches_weights else _OfflineSetup(), frozenset[str]()
        search = training = None
        if "search" in settings:
            with self.errors.collecting(f"{row.location}.search"):
                settings["search"], search = self._search_settings(row)
                space = search.first_space
                scores = random_scores(space, 0)
                placeholder = cells_from_mask(space, darts_rule(space, scores), scores).text()
        with self.errors.collecting(f"{row.location}.train"):
            cell = {"arch": placeholder} if "search" in settings else {}
            if not cell:
                idle = _idle_settings(row, old_record)
                settings["train"] = {k: v for k, v in settings["train"].items() if k not in idle}
            request = self._parse_settings("train", settings["train"] | cell)
            _refuse_timed_width(settings["train"] | cell)
            training = self._set_up_run(request, setup)
            advised = _advised_recipe(request, training)
            if advised:
                settings["train"] = settings["train"] | {"recipe": advised}
                request = self._parse_settings("train", settings["train"] | cell)
                training = self._set_up_run(request, setup)
            if row.options.latency:
                require_onnx("latency = true")
            inputs = input_hashes(training.provenance, request.operations, ())
            if cell:
                inputs = _only(inputs, *_DATA_INPUTS, "operations_file", "weights")
            runs["train"] = CheckedRun(training.options.epochs, training.provenance, inputs)
        if search is None:
            return CheckedRow(replace(row, settings=settings), runs, placeholder, training, idle)
        with self.errors.collecting(f"{row.location}.search"):
            if training and search.has_budget:
                settings["search"] = _with_final_network(settings["search"], training, old_record)
            runs["search"] = self._check_search(settings["search"])
            if "train" in runs:  # Refuses a training that would validate on what the search reads.
                seen = runs["search"].provenance.used_images | setup.seen_images(request)
                facts = record_dataset(Provenance(), self._open_data(request, seen)).facts()
                runs["train"] = replace(
                    runs["train"], inputs_after_search=_only(facts, *_DATA_INPUTS)
                )
        return CheckedRow(replace(row, settings=settings), runs, placeholder, training)


def _idle_settings(row: StudyRow, old_record: RowRecord | None) -> frozenset[str]:
    """Return the options to drop because the row trains a baseline, which has no cells.

    An option that the row sets itself is kept, for train.py to refuse. Older releases accepted it.
    """
    settings = row.settings["train"]
    if not ({"arch", "init_from"} & settings.keys() and names_baseline(settings)):
        return frozenset()
    names = frozenset(options_with(TrainOptions, Trait.CELL_NETWORKS_ONLY))
    return names if old_record else names.difference(row.local_settings["train"])


def _refuse_timed_width(settings: Overrides) -> None:
    """Raise a UsageError if each of a row's trainings would choose its width by timing."""
    has_width = settings.keys() & {"init_channels", "init_from"}
    if settings.get("max_latency") and not has_width and not names_baseline(settings):
        raise UsageError(
            "max_latency could give each seed another width. Set init_channels to the width that "
            "train.py --max-latency --dry-run chooses."
        )


def _advised_recipe(request: RunRequest, training: Experiment) -> str | None:
    """Return the name of a recipe (preset of options) to recommend for `training`, or None.

    The default recipes are meant for photos. So a recipe for small images is recommended if the
    user trains the CIFAR network without choosing a recipe.
    """
    spec = training.network
    has_recipe = "recipe" in request.user_values or request.recipe != TrainOptions.default_recipe
    if has_recipe or spec.network != "cifar" or not spec.cells:
        return None
    # A finished search recommends this same recipe for its cell.
    return recipe_for_small_images(spec.cells.skeleton)


def _with_final_sizes(settings: Overrides, sizes: Overrides, owner: str) -> Overrides:
    """Return a search's `settings` plus `sizes`, those of the network that its budget is for."""
    conflicts = [name for name, size in sizes.items() if settings.get(name, size) != size]
    if conflicts:
        raise UsageError(f"{conflicts[0]} differs from the network that the {owner}. Leave it out.")
    return settings | sizes


def _with_final_network(
    settings: Overrides, training: Experiment, old_record: RowRecord | None
) -> Overrides:
    """Return a search's `settings`, plus the size and classes of the network that the row trains.

    The size is read from `training`. The search needs the size to check a cost limit, such as a
    maximum of mult-adds. Raise a UsageError if the user's settings conflict with that size.
    """
    sizes = {f"final_{name}": getattr(training.options, name) for name in SIZE_OPTIONS}
    # A search that an older release began goes on counting its own classes.
    if not old_record or "final_classes" in old_record.settings.get("search", ()):
        sizes["final_classes"] = training.network.classes
    settings = _with_final_sizes(settings, sizes, "row trains")
    training_limits = limits_of(training.options)
    if training_limits:
        raise UsageError(
            f"{' and '.join(training_limits)} in the row's training would resize the network that "
            "the search's budget is for. Leave it out."
        )
    return settings
