"""Starting a row's search and training in this process, as far as they go with no step."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch

from hvdarts.config.options import Options
from hvdarts.config.request import Layer, Request, read_request
from hvdarts.config.resolve import resolve
from hvdarts.exchange.world import World
from hvdarts.loaders.files.source import Dataset
from hvdarts.loaders.sets.datasets import Use
from hvdarts.loaders.sets.record import going_on_with
from hvdarts.models.exporting import require_onnx
from hvdarts.models.provenance import Provenance, Seen
from hvdarts.nas.control import Draw
from hvdarts.nas.final import SIZES, budget_of, recipe_for_small_images
from hvdarts.nas.methods import DRAWN, RANDOM
from hvdarts.nas.opening import SearchOpening
from hvdarts.nas.options import ResolvedSearch, SearchOptions, unread_by
from hvdarts.nas.own_method import method_class
from hvdarts.nas.spaces.rules import cells_of, random_scores, strongest
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runfolder.rotation import Recovered
from hvdarts.runtime.shared_data import open_shared_dataset, traits_of
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.tools.study.errors import StudyErrors
from hvdarts.tools.study.jobs import Run, for_seed
from hvdarts.tools.study.rows import COMMANDS, Row
from hvdarts.training.data import require_batch
from hvdarts.training.start.opening import Opening
from hvdarts.training.start.settle import settle
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import Parser

STAND_IN = "DARTS_V2"  # For a cell whose search cannot even be resolved.
_ENOUGH_RANKS = 1024  # For any exchange method.


@dataclass(frozen=True)
class CheckedRun:
    epochs: int
    provenance: Provenance
    edges: tuple[str, ...] = ()  # Of a search's space, where they differ.


@dataclass(frozen=True)
class CheckedRow:
    row: Row  # With the settings that its runs really get.
    runs: dict[str, CheckedRun]  # By command. One that has a mistake is left out.
    stand_in: str  # A cell of its space.


@dataclass(frozen=True)
class Preflight:
    """It writes nothing in the study's folder."""

    folder: Path
    ranks: int | None  # None: a launcher's, whose number each run checks for itself.
    dry: bool
    errors: StudyErrors

    def _request(self, command: str, settings: Layer) -> Request:
        run, asks = Run(command, settings, self.folder / ".preflight"), COMMANDS[command]
        flags = Parser(asks, command, None).given([*run.words, *["--dry-run"] * self.dry])
        given = flags.get("data") or flags.get("train_dir") or os.environ.get("HVDARTS_DATA")
        if not (given or flags.get("recipe") == "demo"):
            raise UsageError('There is no data. Set data = "FOLDER" at the top of the file.')
        return read_request(flags, asks)

    def _data(self, request: Request, seen: Seen, use: Use | None = None) -> Dataset:
        return open_shared_dataset(World(), request.stated, None, seen, use)

    def _started(self, request: Request, opening: Opening) -> Experiment:
        dataset, cpu = (
            self._data(request, opening.seen(request), opening.use(request)),
            torch.device("cpu"),
        )
        where, ranks = Path(str(request.stated.save)), self.ranks or _ENOUGH_RANKS
        experiment = settle(request, opening, dataset, where, Recovered(), ranks, cpu).experiment
        least = resolve(request, self.ranks or 1, traits_of(dataset)).global_batch_size
        require_batch(least, len(dataset.train), self.ranks or 1)
        return experiment

    def _search(self, settings: Layer) -> CheckedRun:
        request = self._request("search", for_seed(settings, 0))
        if cast(SearchOptions, request.stated).method not in DRAWN:
            experiment = self._started(request, SearchOpening())
            options = cast(ResolvedSearch, experiment.options)
            return CheckedRun(options.epochs, experiment.provenance, options.edges)
        draw = Draw(request, World(), Watchdog(1, 1))
        if draw.dataset and (
            budget := budget_of(draw.options, traits_of(draw.dataset), draw.network, {})
        ):
            budget.prepare(draw.options.first_space)
        reads = draw.dataset and draw.proxy and draw.proxy.reads_images
        known = (
            going_on_with(Provenance(), draw.dataset) if draw.dataset and reads else Provenance()
        )
        return CheckedRun(1, replace(known, code=draw.network.code), draw.options.edges)

    def _taken(self, row: Row) -> tuple[Layer, ResolvedSearch]:
        """A shared setting goes only to the methods that read it."""
        settings = row.settings["search"]
        if row.repeats.seeds > 1 and "{seed}" not in settings.get("init_from", "{seed}"):
            raise UsageError(
                "Seeds that go on from one search are no repeats. Set seeds = 1, or put {seed} "
                "into init_from, as in runs/base/DARTS/search-{seed}."
            )
        stated = cast(SearchOptions, self._request("search", settings).stated)
        if stated.method in DRAWN:
            unread = unread_by(False, ("samples",) * (stated.method != RANDOM))
        else:
            kind = method_class(stated.method, stated.method_file)
            unread = unread_by(kind.learns, kind.takes)
        taken = {k: v for k, v in settings.items() if k not in unread or k in row.own["search"]}
        return taken, cast(ResolvedSearch, resolve(self._request("search", taken), 1))

    def of(self, row: Row) -> CheckedRow:
        settings, runs, stand_in = dict(row.settings), dict[str, CheckedRun](), STAND_IN
        search = trained = None
        if "search" in settings:
            with self.errors.noted(f"rows.{row.name}.search"):
                settings["search"], search = self._taken(row)
                scores = random_scores(space := search.first_space, 0)
                stand_in = cells_of(space, strongest(space, scores), scores).text()
        with self.errors.noted(f"rows.{row.name}.train"):
            cell = {"arch": stand_in} if "search" in settings else {}
            request = self._request("train", settings["train"] | cell)
            trained = self._started(request, Opening())
            if advised := _advised_recipe(request, trained):
                settings["train"] = settings["train"] | {"recipe": advised}
                request = self._request("train", settings["train"] | cell)
                trained = self._started(request, Opening())
            if row.repeats.latency:
                require_onnx("latency = true")
            runs["train"] = CheckedRun(trained.options.epochs, trained.provenance)
        if search is None:
            return CheckedRow(replace(row, settings=settings), runs, stand_in)
        with self.errors.noted(f"rows.{row.name}.search"):
            if trained and search.has_budget:
                settings["search"] = _for_network(settings["search"], trained)
            runs["search"] = self._search(settings["search"])
            if trained:  # Refuses a training that would validate on what the search reads.
                self._data(request, runs["search"].provenance.seen)
        return CheckedRow(replace(row, settings=settings), runs, stand_in)


def _advised_recipe(request: Request, trained: Experiment) -> str | None:
    """As a search advises it for its cell: the default is one for ImageNet."""
    spec, chosen = (
        trained.network,
        "recipe" in request.given or request.recipe != Options.default_recipe,
    )
    if chosen or spec.network != "cifar" or not spec.cells:
        return None
    return recipe_for_small_images(spec.cells.skeleton)


def _for_network(settings: Layer, trained: Experiment) -> Layer:
    """A budget is for the network that the row trains."""
    sizes = {f"final_{name}": getattr(trained.options, name) for name in SIZES}
    if other := [name for name, size in sizes.items() if settings.get(name, size) != size]:
        raise UsageError(f"{other[0]} is not that of the row's training. Leave it out.")
    if getattr(trained.options, "max_mult_adds", None):
        raise UsageError(
            "max_mult_adds of its training would move the budget's network. Leave it out."
        )
    return settings | sizes
