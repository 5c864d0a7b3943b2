"""Reads a run folder's options, scores and cell, for the tables that compare runs."""

import statistics
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from hvdarts.config.departures import departures
from hvdarts.config.migration import read_config
from hvdarts.config.options import CellOptions, ResolvedOptions
from hvdarts.config.papers import DATASET_SIZES, PAPER_SETTINGS
from hvdarts.config.recipes import read_recipe
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import method_flags
from hvdarts.models.errors import ModelError
from hvdarts.models.genotype.catalog import find_cell_name, paper_of
from hvdarts.models.genotype.run_cell import GENOTYPE_FILE, read_run_cell
from hvdarts.models.genotype.wiring import Cells
from hvdarts.models.provenance import Provenance
from hvdarts.nas.methods import RANDOM_METHOD, TRAINING_FREE_METHODS
from hvdarts.nas.options import ResolvedSearch, SearchOptions
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runfolder.final_score import FinalScore, read_final_score
from hvdarts.runfolder.progress import MetricsRow, RunProgress
from hvdarts.runfolder.rotation import find_latest_checkpoint
from hvdarts.utils.errors import UsageError
from hvdarts.utils.option_rules import Compare
from hvdarts.utils.options import extract_options, options_with


@dataclass(frozen=True)
class RunSummary:
    """The options, scores and DARTS cell read from one run folder, for `hvdarts report`."""

    folder: str
    options: ResolvedOptions
    cells: Cells | None  # For a search, the cells that it derived last.
    experiment: Experiment | None = None  # None for a cell that was sampled without training.
    progress: RunProgress = field(default_factory=RunProgress)
    micro_batch_sizes: list[int] = field(default_factory=list)
    test: FinalScore | None = None

    @property
    def trained(self) -> Experiment | None:
        """The setup (options, network, data) saved by a training run, or None for a search."""
        return self.experiment if self.options.command == "train" else None

    @property
    def provenance(self) -> Provenance:
        return self.experiment.provenance if self.experiment else Provenance()

    @property
    def is_search(self) -> bool:
        """Whether the run is a search that trained a supernet."""
        return self.experiment is not None and self.trained is None

    @property
    def cell_name(self) -> str:
        if self.trained:
            return self.trained.network.name
        if not self.cells:
            return "none yet"
        return find_cell_name(self.cells) or f"cell-{self.cells.short_hash()}"

    @property
    def cell_origin(self) -> dict[str, Any]:
        """The recipe, seed and cost of the search that found this run's cell, or else {}."""
        origin = self.provenance.cell_origin
        return origin if {"recipe", "seed"} <= origin.keys() else {}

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
        default = 0.0 if self.cell_origin.get("recipe") == RANDOM_METHOD else None
        return self.cell_origin.get("device_seconds", default)

    @property
    def is_finished(self) -> bool:
        return self.experiment is None or self.progress.epoch >= self.options.epochs

    @cached_property
    def scores(self) -> list[MetricsRow]:
        """A dict of metrics for each validation of the run, mid-epoch ones too, oldest first."""
        rows = self.progress.history + self.progress.evaluations
        scored = (row for row in rows if row.get("val_top1") is not None)
        return sorted(scored, key=lambda row: (row["epoch"], row.get("step", 0)))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The option values that two runs must share to count as repeats of one experiment.

        The seed is left out. Paths such as --data are left out too, because runs' input files are
        compared by their hashes instead.
        """
        compared = options_with(type(self.options), Compare.BY_VALUE)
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

    def exchange_mean(self, key: str) -> float | None:
        """Return the mean over epochs of the communication metric `key`, such as "bytes_sent".

        Return None if the run did not log that metric.
        """
        rows = (row.get("exchange", {}) for row in self.progress.history or self.scores)
        values = [row[key] for row in rows if key in row]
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


def _read_sampled_cell(folder: Path) -> RunSummary | None:
    """Read the run folder of a search that trains nothing, such as a random search.

    Such a folder has a genotype but no checkpoint. Return None for any other folder.
    """
    config = folder / "config.toml"
    if not ((folder / GENOTYPE_FILE).is_file() and config.is_file()):
        return None
    values = read_config(SearchOptions, config)
    if values.get("method") not in TRAINING_FREE_METHODS:
        return None
    try:
        return RunSummary(str(folder), ResolvedSearch(**values), read_run_cell(folder)[0])
    except TypeError:
        raise UsageError(f"{config} lacks some options. Run its search again.") from None
    except ModelError as error:
        raise UsageError(f"{folder}: {error} Or leave the folder out.") from None


def read_run(text: str) -> RunSummary:
    """Read the run folder at the path `text`. Raise a UsageError if it is not a run folder."""
    folder = Path(text)
    if not folder.exists():
        raise UsageError(f"{text} does not exist. Give run folders: hvdarts report runs/*")
    saved = find_latest_checkpoint(folder).checkpoint if folder.is_dir() else None
    if saved is None:
        sampled = _read_sampled_cell(folder)
        if sampled:
            return sampled
        raise UsageError(f"{text} is not a run folder with a checkpoint of hvdarts. Leave it out.")
    experiment, progress = saved.experiment, saved.progress
    derived = (progress.last_row or {}).get("cells")
    cells = Cells.from_dict(derived) if derived else experiment.network.cells
    test = read_final_score(folder)
    if test and (test.step != progress.best_step or progress.epoch < experiment.options.epochs):
        test = None  # It belongs to an earlier best checkpoint.
    return RunSummary(
        str(folder), experiment.options, cells, experiment, progress, saved.micro_batch_sizes, test
    )
