"""Reads a run folder's options, result and cell, for the tables that compare runs."""

import statistics
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from hvdarts.config.departures import departures
from hvdarts.config.migration import read_config
from hvdarts.config.options import CellOptions, ResolvedOptions, TrainOptions
from hvdarts.config.papers import DATASET_SIZES, PAPER_SETTINGS
from hvdarts.config.recipes import read_recipe
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import method_flags
from hvdarts.models.errors import ModelError
from hvdarts.models.exporting import require_onnx
from hvdarts.models.files.loading import read_checkpoint
from hvdarts.models.genotype.catalog import cell_name, paper_of
from hvdarts.models.genotype.run_cell import GENOTYPE_FILE, read_run_cell
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.latency import UnrepeatableTiming, measure_latency
from hvdarts.models.preprocessing import Preprocessing
from hvdarts.models.provenance import Provenance
from hvdarts.nas.methods import RANDOM_METHOD, TRAINING_FREE_METHODS
from hvdarts.nas.options import ResolvedSearch, SearchOptions
from hvdarts.nas.results import scope_hash
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runfolder.final_score import read_final_score
from hvdarts.runfolder.progress import RunProgress
from hvdarts.runfolder.rotation import best_or_latest, find_latest_checkpoint
from hvdarts.runfolder.status import read_status
from hvdarts.tools.comparison.results import (
    NoScore,
    RunResult,
    Scores,
    recorded_failure,
    run_result,
    validation_rows,
)
from hvdarts.utils.assignments import from_assignments
from hvdarts.utils.errors import UsageError, printable
from hvdarts.utils.option_rules import Compare, Trait
from hvdarts.utils.options import extract_options, options_with
from hvdarts.utils.toml_files import load_toml


@dataclass(frozen=True)
class RunSummary:
    """The options, result and DARTS cell read from one run folder, for `hvdarts report`."""

    folder: str
    options: ResolvedOptions
    result: RunResult
    cells: Cells | None = None  # For a search, the cells that it derived last.
    warnings: tuple[str, ...] = ()  # Reasons not to trust the cell, such as a collapsed search.
    experiment: Experiment | None = None  # None if the run has no checkpoint.
    progress: RunProgress = field(default_factory=RunProgress)
    micro_batch_sizes: list[int] = field(default_factory=list)
    # The recipe, seed and cost of the search that found this run's cell, or else {}.
    cell_origin: dict[str, Any] = field(default_factory=dict)
    sampling_seconds: float = 0.0  # The device time of a search that trains nothing.

    @property
    def scores(self) -> Scores | None:
        """The run's scores, or None if it failed, diverged or is unfinished."""
        return self.result if isinstance(self.result, Scores) else None

    @property
    def label(self) -> str:
        """The run's folder for a chart or a heading, as in "runs/a" or "runs/b (diverged)"."""
        state = f" ({self.result.kind})" if isinstance(self.result, NoScore) else ""
        return printable(self.folder) + state

    @property
    def kind(self) -> Literal["training", "search", "sample"]:
        """The kind of run. A "sample" is a search that trains nothing, such as a random search."""
        if not isinstance(self.options, ResolvedSearch):
            return "training"
        return "sample" if self.options.method in TRAINING_FREE_METHODS else "search"

    @property
    def trained(self) -> Experiment | None:
        """The setup (options, network, data) saved by a training run, or None for a search."""
        return self.experiment if self.options.command == "train" else None

    @property
    def provenance(self) -> Provenance:
        return self.experiment.provenance if self.experiment else Provenance()

    @property
    def preprocessing(self) -> Preprocessing | None:
        """The stored settings that decide the network's input, or None without a checkpoint."""
        if self.experiment is None:
            return None
        settings = self.experiment.preprocessing
        # Earlier releases did not store `crop_pct`, and only timm's own transform reads it.
        return settings if settings.needs_timm else replace(settings, crop_pct=None)

    @property
    def is_search(self) -> bool:
        """Whether the run is a search that trains a supernet."""
        return self.kind == "search"

    @property
    def cell_name(self) -> str:
        if self.trained:
            return self.trained.network.name
        if not self.cells:
            return "none yet" if self.is_search else ""
        return cell_name(self.cells)

    @property
    def search(self) -> tuple[str, str | None, int] | None:
        """Identifies the search that found this run's cell, by its recipe, settings and seed."""
        origin = self.cell_origin
        return (origin["recipe"], origin.get("settings"), origin["seed"]) if origin else None

    @property
    def method(self) -> str:
        """The name of the search method that found this run's cell, such as "darts".

        If no search found the cell, it is "pretrained" for a run from pretrained weights, and
        otherwise "".
        """
        if isinstance(self.options, ResolvedSearch):
            return self.options.label
        if self.cell_origin.get("recipe"):
            return self.cell_origin["recipe"]
        return "pretrained" if extract_options(CellOptions, self.options).pretrained else ""

    @property
    def search_seconds(self) -> float | None:
        """The device-seconds of the search that found this run's cell, or None if not recorded."""
        if self.kind != "training":
            earlier = self.provenance.cell_origin.get("device_seconds", 0)  # With --init-from.
            return earlier + self.progress.device_seconds + self.sampling_seconds
        default = 0.0 if self.cell_origin.get("recipe") == RANDOM_METHOD else None
        return self.cell_origin.get("device_seconds", default)

    @property
    def search_seed(self) -> int | None:
        """The seed of the search that found this run's cell, or None if no search did."""
        return self.cell_origin.get("seed") if self.kind == "training" else self.options.seed

    @property
    def scope(self) -> str | None:
        """A hash of the search space and limits within which this run's cell was found, if any."""
        if isinstance(self.options, ResolvedSearch):
            return scope_hash(self.options)
        return self.cell_origin.get("scope")

    @property
    def method_settings(self) -> dict[str, str]:
        """The settings (--set) of the search method that found this run's cell, as text."""
        if isinstance(self.options, ResolvedSearch):
            return from_assignments(self.options.set)
        return self.cell_origin.get("set", {})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The option values that two runs must share to count as repeats of one experiment.

        The seed is left out. Paths such as --data are left out too, because runs' input files are
        compared by their hashes instead.
        """
        compared = options_with(type(self.options), Compare.BY_VALUE)
        if self.trained and self.trained.network.is_baseline:
            compared -= options_with(type(self.options), Trait.CELL_NETWORKS_ONLY)
        values = {key: value for key, value in asdict(self.options).items() if key in compared}
        if self.experiment is None:
            return values
        sizes = "/".join(map(str, self.micro_batch_sizes))
        method = method_flags(extract_options(ExchangeOptions, self.options)) or "default"
        return values | {"batch_size": sizes, "exchange": method}

    @property
    def stage_ends(self) -> list[int]:
        """The epochs after which a progressive search, such as P-DARTS, began its next stage."""
        pairs = pairwise(self.progress.history)
        return [
            row["epoch"]
            for row, following in pairs
            if following.get("stage", 1) > row.get("stage", 1)
        ]

    @cached_property
    def latency(self) -> float | None:
        """The latency in milliseconds of the run's best network, or None if it cannot be timed."""
        # A report imports no user code, so it cannot build a network with user-defined operations.
        if not self.trained or self.trained.network.operations:
            return None
        require_onnx("Measuring latency")
        network = read_checkpoint(best_or_latest(Path(self.folder))).build()
        try:
            return measure_latency(network)
        except UnrepeatableTiming:
            raise
        except ModelError:  # Not every classifier has an ONNX form.
            return None

    def exchange_mean(self, key: str) -> float | None:
        """Return the mean over epochs of the communication metric `key`, such as "bytes_sent".

        Return None if the run did not log that metric.
        """
        rows = self.progress.history or validation_rows(self.progress)
        values = [row["exchange"][key] for row in rows if key in row.get("exchange", {})]
        return statistics.fmean(values) if values else None

    @property
    def paper_top1(self) -> tuple[float, bool] | None:
        """The ImageNet top-1 that a paper reports for this run's cell, and a "confirmed" flag.

        The flag says whether the number was confirmed in the paper itself. The property is None
        unless the run trains a published cell on ImageNet with the paper's recipe.
        """
        recipe, paper = self.options.recipe, paper_of(self.cell_name)
        if not self.trained or self.trained.data.counts != DATASET_SIZES["ImageNet"]:
            return None
        if recipe not in PAPER_SETTINGS or PAPER_SETTINGS[recipe].data != "ImageNet":
            return None
        if not paper or paper.title != paper_of(read_recipe(recipe)["arch"]).title:
            return None
        error = paper.imagenet_top1_error
        return None if error is None else (100 - error, paper.error_confirmed)

    @property
    def departures(self) -> list[str]:
        """Phrases that say how this run's settings differ from the paper that it reproduces.

        The list is empty unless the run trains a published cell on ImageNet with the paper's
        recipe.
        """
        if not self.paper_top1:
            return []
        # The cell is known to be the paper's, however --arch spelt it.
        same_cell = {"arch": read_recipe(self.options.recipe)["arch"]}
        options = replace(self.options, **same_cell)
        return departures(options, self.micro_batch_sizes, DATASET_SIZES["ImageNet"])


def _read_search_result(folder: Path) -> tuple[Cells, Provenance]:
    """Return the cell in a search's genotype.json, and the search's record of that cell."""
    try:
        return read_run_cell(folder)
    except ModelError as error:
        raise UsageError(f"{folder}: {error} Or leave the folder out.") from None


def _read_without_checkpoint(folder: Path) -> RunSummary:
    """Read a search that trains nothing, or a run that has not reached its first checkpoint."""
    config, status = folder / "config.toml", read_status(folder)
    has_cell = (folder / GENOTYPE_FILE).is_file()
    if not (config.is_file() and (has_cell or "state" in status)):
        raise UsageError(
            f"{folder} is not a run folder of hvdarts. Leave it out; if it is a study, give its "
            f"runs as {folder}/*/train-* or its searches as {folder}/*/search-*"
        )
    options_type = SearchOptions if "method" in load_toml(config) else TrainOptions
    try:
        options = options_type.resolved_type()(**read_config(options_type, config))
    except TypeError:
        raise UsageError(f"{config} lacks some options. Run its command again.") from None
    result = recorded_failure(status) or NoScore("unfinished", "it has no checkpoint")
    run = RunSummary(str(folder), options, result)
    if run.kind != "sample" or not has_cell:
        return run
    cells, found = _read_search_result(folder)
    seconds = found.cell_origin.get("device_seconds", 0.0)
    return replace(
        run, result=Scores(), cells=cells, warnings=found.doubts, sampling_seconds=seconds
    )


def read_run(text: str) -> RunSummary:
    """Read the run folder at the path `text`. Raise a UsageError if it is not a run folder."""
    folder = Path(text)
    if not folder.exists():
        raise UsageError(f"{text} does not exist. Give run folders: hvdarts report runs/*")
    saved = find_latest_checkpoint(folder).checkpoint if folder.is_dir() else None
    if saved is None:
        return _read_without_checkpoint(folder)
    experiment, progress = saved.experiment, saved.progress
    derived = (progress.last_row or {}).get("cells")
    origin, warnings = experiment.provenance.cell_origin, experiment.provenance.doubts
    if derived and (folder / GENOTYPE_FILE).is_file():
        warnings = _read_search_result(folder)[1].doubts
    return RunSummary(
        str(folder),
        experiment.options,
        run_result(experiment, progress, read_status(folder), read_final_score(folder)),
        Cells.from_dict(derived) if derived else experiment.network.cells,
        warnings,
        experiment,
        progress,
        saved.micro_batch_sizes,
        origin if {"recipe", "seed"} <= origin.keys() else {},
    )
