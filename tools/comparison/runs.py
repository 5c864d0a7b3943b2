"""Reading run folders, and grouping the seeds of one experiment."""

import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from config.departures import departures
from config.options import Resolved
from config.recipes import DATA, PUBLISHED, read_recipe
from config.resuming import MAY_CHANGE
from exchange.rules import method_flags
from models.catalog import paper_of
from models.cost import Cost
from models.spec import NetworkSpec
from runfolder.checkpoint import DataRecord
from runfolder.progress import Progress, Row
from runfolder.rotation import recover
from utils.errors import UsageError

# These may change on a resume, but still make two runs different experiments.
_COMPARED_ANYWAY = {"epochs", "precision", "fp16_allreduce"}


@dataclass(frozen=True)
class RunSummary:
    name: str
    options: Resolved
    spec: NetworkSpec
    progress: Progress
    cost: Cost
    data: DataRecord
    per_pass: list[int]

    @property
    def finished(self) -> bool:
        return self.progress.epoch >= self.options.epochs

    @property
    def scores(self) -> list[Row]:
        rows = self.progress.history + self.progress.evaluations
        scored = (row for row in rows if row.get("val_top1") is not None)
        return sorted(scored, key=lambda row: (row["epoch"], row.get("step", 0)))

    @property
    def settings(self) -> dict[str, Any]:
        """All that makes it the experiment that it is, except the seed."""
        skipped = (MAY_CHANGE - _COMPARED_ANYWAY) | {"seed"}
        own = {key: value for key, value in asdict(self.options).items() if key not in skipped}
        data = f"{self.data.counts['train']:,} images #{self.data.fingerprint[:6]}"
        cell = (self.spec.name, self.spec.cells)
        sizes, method = "/".join(map(str, self.per_pass)), method_flags(self.options) or "default"
        own["operations"] = (file := self.spec.operations) and f"{file.name} #{file.sha256[:8]}"
        return own | {"arch": cell, "data": data, "batch_size": sizes, "exchange": method}

    def exchange_mean(self, key: str) -> float | None:
        """Over the epochs that measured it."""
        rows = (row.get("exchange", {}) for row in self.progress.history or self.scores)
        values = [row[key] for row in rows if key in row]
        return statistics.fmean(values) if values else None

    @property
    def paper_top1(self) -> tuple[float, bool] | None:
        """The paper's top-1, and whether it was confirmed; if cell, data and recipe are its own."""
        recipe, paper = self.options.recipe, paper_of(self.spec.name)
        if recipe not in PUBLISHED or recipe == "cifar10" or self.data.counts != DATA["ImageNet"]:
            return None
        if not paper or paper.title != paper_of(read_recipe(recipe)["arch"]).title:
            return None
        error = paper.imagenet_top1_error
        return None if error is None else (100 - error, paper.error_confirmed)

    @property
    def departures(self) -> list[str]:
        found = departures(self.options, self.per_pass, self.data.counts) if self.paper_top1 else []
        return [line for line in found if not line.startswith("cell ")]


def read_run(text: str) -> RunSummary:
    folder = Path(text)
    if not folder.exists():
        raise UsageError(f"{text} does not exist. Give run folders: hvdarts report runs/*")
    saved = recover(folder).checkpoint if folder.is_dir() else None
    if saved is None:
        raise UsageError(f"{text} is not a run folder with a checkpoint of hvdarts. Leave it out.")
    run = saved.experiment
    return RunSummary(
        str(folder),
        run.options,
        run.network,
        saved.progress,
        run.cost,
        run.data,
        saved.images_per_pass,
    )


def group_seeds(runs: list[RunSummary]) -> list[list[RunSummary]]:
    """An unfinished run, or a repeat of a seed, would bend the mean, so it has its own row."""
    groups: list[list[RunSummary]] = []
    for run in runs:
        for group in groups:
            alike = run.finished and group[0].finished and group[0].settings == run.settings
            if alike and all(other.options.seed != run.options.seed for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups
