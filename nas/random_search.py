"""Random search without training: one random cell, or the best of several by a zero-cost proxy."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice, product, repeat
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from hvdarts.config.papers import LATEST_VERSION
from hvdarts.config.request import Overrides, RunRequest
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.config.resuming import earlier_flags, settings_mismatch
from hvdarts.exchange.world import World
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.data_provenance import record_dataset
from hvdarts.loaders.sets.datasets import TaskSplitter, open_dataset
from hvdarts.loaders.sets.group_hold_out import without_copies
from hvdarts.loaders.sets.stale_packs import require_current_pack
from hvdarts.models.build import build_network
from hvdarts.models.errors import WarningText
from hvdarts.models.genotype.run_cell import GENOTYPE_FILE, read_run_cell
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.ops.user_file import all_operations
from hvdarts.models.provenance import NO_GROUPS, Provenance
from hvdarts.models.spec import NetworkSpec
from hvdarts.nas import results
from hvdarts.nas.deriving import CellDeriver, check_max_skips
from hvdarts.nas.final_network import build_budget
from hvdarts.nas.method_settings import require_known_settings
from hvdarts.nas.methods.proxies import PROXIES, sample_proxy_batch
from hvdarts.nas.options import ResolvedSearch
from hvdarts.nas.spaces.rules import darts_rule, random_scores
from hvdarts.nas.supernet.spec import SupernetSpec
from hvdarts.nas.task_setup import SearchSetup, network_spec
from hvdarts.runfolder.folder import RunFolder
from hvdarts.runfolder.progress import MetricsRow, RunProgress
from hvdarts.runtime import job_report
from hvdarts.runtime.exits import mark_files_changed
from hvdarts.runtime.expected_inputs import require_expected_inputs
from hvdarts.runtime.machine import configure_machine
from hvdarts.runtime.rank_errors import run_on_rank_0, synchronised_errors
from hvdarts.runtime.shared_data import data_paths, dataset_traits, open_shared_dataset
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.training.start.new_run import preprocessing_for
from hvdarts.training.start.recovery import choose_run_folder, find_resume_checkpoint
from hvdarts.utils.durations import format_duration
from hvdarts.utils.errors import UsageError

# How many random cells are tried for one that fits the budget. If none fits, the first one is
# made cheaper until it does.
MAX_TRIES = 2000


def _sample_scores(deriver: CellDeriver, seed: int) -> Iterator[Tensor]:
    """Yield random α-shaped operation scores forever. Each tensor defines one random cell.

    Cells that exceed the user's size or latency limits are redrawn, up to a fixed number of times.
    """
    space = deriver.space
    scores = (random_scores(space, seed, index) for index in count())
    # Redrawing a cell that is too costly, unlike making it cheaper, favours no particular cell.
    fits = deriver.budget.fits(space) if deriver.budget else lambda kept: True
    for tries in chain([MAX_TRIES], repeat(MAX_TRIES // 10)):
        first = next(scores)
        attempts = chain([first], islice(scores, tries - 1))
        yield next(
            (sample for sample in attempts if fits(deriver.rule_with_skip_limit(sample))), first
        )


def _data_traits(request: RunRequest) -> DataTraits:
    """Return facts about the data, such as its image size, or defaults if it cannot be opened."""
    if request.has_data:
        # A failure is harmless: drawing a random cell needs no data, and the facts only shape the
        # train.py command that is suggested at the end.
        with suppress(UsageError):
            paths = data_paths(request.merged)
            return dataset_traits(open_dataset(paths, paths.index()))
    return DataTraits()


def _split_without_copies(split: TaskSplitter, dataset: Dataset) -> Dataset:
    """Drop copied files before splitting, so that they do not change which images are scored."""
    return split(replace(dataset, train=without_copies(dataset.train)))


class RandomSearch:
    """A search without training: draws one random cell, or the best of many by a zero-cost proxy.

    The ranks divide the cells to be scored among them. Rank 0 writes the result to the run folder.
    """

    def __init__(self, request: RunRequest, world: World, watchdog: Watchdog) -> None:
        self.request, self.world, self.watchdog = request, world, watchdog
        with synchronised_errors(world):
            options = cast(ResolvedSearch, resolve(request, world.size))
            self.proxy = PROXIES.get(options.method)
            self._check(options)
        self.dataset: Dataset | None = None
        self.metadata: MetricsRow = {}
        if self.proxy or options.has_budget:
            use = SearchSetup().custom_split(request)
            if self.proxy and self.proxy.reads_images:
                use = partial(_split_without_copies, use)
            self.dataset = dataset = open_shared_dataset(world, request.merged, use=use)
            paths, accepted = data_paths(options), options.accept_changed_data
            run_on_rank_0(world, lambda: require_current_pack(paths, accepted, dataset.train))
            options = cast(ResolvedSearch, resolve(request, world.size, dataset_traits(dataset)))
        with synchronised_errors(world):
            self.options, classes = options, len(self.dataset.classes) if self.dataset else 1
            self.network = network_spec(request, options, classes)
            spec = SupernetSpec(space=options.first_space, layers=options.layers)
            spec.resolve_operations(all_operations(self.network.operations))
        provenance = Provenance(code=self.network.code)
        if self.dataset:
            provenance = record_dataset(provenance, self.dataset)
            self.metadata["search"] = " ".join(provenance.facts().values())
        run_on_rank_0(
            world, lambda: require_expected_inputs(provenance, request.operations, options.edges)
        )

    def _check(self, options: ResolvedSearch) -> None:
        """Raise a UsageError if the options make no sense for a search that trains nothing."""
        # Training flags are accepted and ignored, so that one config file serves every recipe.
        ignored = ("arch_learning_rate", "arch_weight_decay", "arch_grad_clip", "arch_momentum")
        options.refuse_ignored_options(False, (*ignored, "samples") if self.proxy else ignored)
        require_known_settings({}, options.set, options.label)
        check_max_skips(options)
        if options.init_from:
            raise UsageError(f"{options.label} trains no supernet. Leave out --init-from.")
        if (self.proxy or options.has_budget) and not self.request.has_data:
            raise UsageError(
                "A proxy or a budget needs the data set, since a network's size depends on its "
                "classes and images. Pass --data."
            )

    def _identify_ungrouped_data(self) -> str | None:
        """Return the "search" field that genotype.json would have with --group-by none."""
        if not self.dataset:
            return None
        paths = replace(data_paths(self.options), group_by=NO_GROUPS, training_only=True)
        split = SearchSetup().custom_split(self.request)
        dataset = open_dataset(paths, paths.index(), task_splitter=split)
        return " ".join(
            record_dataset(Provenance(code=self.network.code), dataset).facts().values()
        )

    def _adopt_stored_settings(self, settings_hash: object, folder: RunFolder) -> None:
        """Switch to the earlier defaults or recipe version that give a stored cell's hash, if any.

        Raise a UsageError if the user asks for another version than the stored cell's.
        """
        traits = dataset_traits(self.dataset) if self.dataset else DataTraits()
        defaults = [Overrides(), earlier_flags(self.request, self.options, traits)]
        versions = (LATEST_VERSION, 1) if self.options.has_versions(vars(self.options)) else (None,)
        for flags, version in product(defaults, versions):
            request = self.request.with_flags(flags | {"recipe_version": version})
            try:
                options = cast(ResolvedSearch, resolve(request, self.world.size, traits))
            except UsageError:  # No search can have begun with these settings.
                continue
            if results.settings_hash(options) == settings_hash:
                asked = self.request.user_values.get("recipe_version", version)
                if version and asked != version:
                    difference = f"--recipe-version ({version} there, {asked} here)"
                    raise settings_mismatch(str(folder.path), difference)
                self.request, self.options = request, options
                return

    def _read_stored_result(self, folder: RunFolder) -> tuple[Cells, MetricsRow] | None:
        """Return the cell and metadata in `folder`'s genotype.json, or None if there is no file.

        Raise a UsageError if the folder holds a different run, such as a search with other options.
        """
        conflict = UsageError(f"{folder.path} holds another run or cell. Choose another --save.")
        if find_resume_checkpoint(self.request, folder, may_hold_cell=True).path:
            raise conflict
        if not (folder.path / GENOTYPE_FILE).exists():
            return None
        cells = read_run_cell(folder.path)[0]
        stored = json.loads((folder.path / GENOTYPE_FILE).read_bytes())
        self._adopt_stored_settings(stored.get("settings"), folder)
        expected = results.identity_fields(self.options) | self.metadata
        # A stored search keeps its split, and earlier releases knew no groups.
        if stored.get("search") != expected.get("search") and self.options.group_by is None:
            expected["search"] = self._identify_ungrouped_data()
        if any(stored.get(key) != value for key, value in expected.items()):
            raise conflict
        return cells, stored

    def _pick_best(self, cells: list[Cells], dataset: Dataset) -> tuple[int, MetricsRow]:
        """Score each cell's untrained network with a zero-cost proxy, and find the highest score.

        Return that cell's index in `cells`, and metadata for genotype.json that includes its score.
        The ranks divide the cells among them.
        """
        assert self.proxy
        options, world = self.options, self.world
        device, all_scores = configure_machine(options, world).device, list[float]()
        with synchronised_errors(world):
            images, seen_images = sample_proxy_batch(
                dataset.train, preprocessing_for(options), options.seed
            )
        for first in range(0, len(cells), world.size):
            self.watchdog.expect("the scoring of a cell", slow=True)
            local_scores = []
            with synchronised_errors(world):
                for cell in cells[first + world.rank :][:1]:
                    # A cell gets the same initial weights on any rank.
                    torch.manual_seed(options.seed)
                    spec: NetworkSpec = replace(self.network, kind="darts", cells=cell)
                    network = build_network(spec).to_device(device)
                    local_scores.append(self.proxy.score(network, images.to(device)))
            all_scores += [score for scores in world.gather(local_scores) for score in scores]
        best = int(torch.tensor(all_scores, dtype=torch.float64).nan_to_num(-torch.inf).argmax())
        metadata: MetricsRow = {
            "score": all_scores[best] if math.isfinite(all_scores[best]) else None
        }
        if metadata["score"] is None:
            metadata["doubts"] = [f"no cell had a finite {options.label} score"]
        if self.proxy.reads_images:
            metadata["provenance"] = Provenance(searched=seen_images).to_dict()
        return best, metadata

    def _choose_cell(self) -> tuple[Cells, MetricsRow]:
        """Draw a random cell, and return it together with its metadata for genotype.json.

        If the search uses a zero-cost proxy, draw --samples cells and return the highest-scoring.
        """
        options, world, started = self.options, self.world, time.perf_counter()
        space, traits = options.first_space, self.dataset and dataset_traits(self.dataset)
        budget = build_budget(options, traits or DataTraits(), self.network, {})
        deriver = CellDeriver(space, partial(darts_rule, space), options.max_skips, budget)

        def sample_cells() -> tuple[list[Tensor], list[Cells]]:
            if budget:
                budget.prepare(space)
            samples = options.samples if self.proxy else 1
            scores = list(islice(_sample_scores(deriver, options.seed), samples))
            return scores, [deriver.derive(sample, final=False).cells for sample in scores]

        scores, cells = run_on_rank_0(world, sample_cells)
        best, metadata = (
            self._pick_best(cells, self.dataset) if self.proxy and self.dataset else (0, {})
        )
        self.watchdog.expect("measuring the cell", slow=True)
        derived = run_on_rank_0(world, lambda: deriver.derive(scores[best], final=True))
        metadata = {
            "costs": derived.costs,
            "budget": budget.record(derived.width) if budget else {},
            **metadata,
            "doubts": metadata.get("doubts", []) + derived.warnings,
        }
        if self.proxy:
            metadata["device_seconds"] = round((time.perf_counter() - started) * world.size, 1)
        return derived.cells, self.metadata | metadata

    def _write(self, folder: RunFolder, cells: Cells, metadata: MetricsRow) -> None:
        """Save the search's resulting `cells` as genotype.json in `folder`, and print a summary.

        With --dry-run, only print the genotype.
        """
        options, request = self.options, self.request
        if options.dry_run is not None:
            job_report.record_estimate(seconds=0, disk_bytes=0)  # Nothing is left to compute.
            return folder.log.info(f"Dry run; nothing was written. genotype = {cells.text()}")
        traits = dataset_traits(self.dataset) if self.dataset else _data_traits(request)
        as_searched = cast(ResolvedSearch, resolve(request, self.world.size, traits))
        lines: list[str] = [
            WarningText(f"this cell may be unreliable: {warning}.")
            for warning in metadata.get("doubts", ())
        ]
        lines += results.cost_lines(metadata.get("costs", {}))
        width = metadata.get("budget", {}).get("init_channels")
        lines += results.closing_lines(cells, as_searched, traits, folder.path, width)
        files = results.genotype_file(cells, options, metadata)
        folder.open(options, RunProgress(), [], publish=True, results=lambda _: files)
        mark_files_changed()
        description = "a random cell"
        if self.proxy:
            description = f"the best of {options.samples:,} cells by {options.label}"
        summary = f"Drew {description} from --seed {options.seed}."
        folder.end("finished", "a random cell was drawn", summary, lines, RunProgress())

    def run(self) -> Path:
        """Draw a random cell, or the best of many by a zero-cost proxy, and save its genotype.

        If the same command has already saved a cell in the run folder, that cell is reused. Return
        the run folder.
        """
        world = self.world
        path = run_on_rank_0(world, lambda: choose_run_folder(self.request, SearchSetup()))
        with closing(RunFolder(path, world)) as folder:
            stored = run_on_rank_0(world, lambda: self._read_stored_result(folder))
            if self.options.dry_run is not None and self.proxy and not stored:
                self._print_estimate(folder)
            else:
                result = stored or self._choose_cell()
                run_on_rank_0(world, lambda: self._write(folder, *result))
        return path

    def _print_estimate(self, folder: RunFolder) -> None:
        """For --dry-run, print how long scoring all the random cells would take.

        The time is extrapolated from scoring one cell on each rank.
        """
        samples, self.options = self.options.samples, replace(self.options, samples=self.world.size)
        seconds = self._choose_cell()[1]["device_seconds"] / self.world.size**2
        job_report.record_estimate(seconds * samples, disk_bytes=0)  # It writes no checkpoint.
        total = format_duration(seconds * samples)
        folder.log.info(f"Dry run; nothing was written.\n  Time: {total} for {samples:,} cells")
