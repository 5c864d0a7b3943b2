"""Implements search.py's --benchmark, which looks up a search's cell once the search has ended."""

from pathlib import Path

from hvdarts.exchange.world import World
from hvdarts.models.genotype.run_cell import read_run_cell
from hvdarts.nas.benchmark.loading import load_benchmark
from hvdarts.nas.spaces.space import SearchSpace
from hvdarts.runfolder.log import Log
from hvdarts.runtime.rank_errors import synchronised_errors


class ResultLookup:
    """Holds a benchmark on rank 0, outside the search. All ranks must call its methods together."""

    def __init__(self, name: str | None, space: SearchSpace, world: World) -> None:
        """Read the benchmark called `name`, if any, and refuse it if it is not for `space`."""
        self._world = world
        with synchronised_errors(world):
            self._benchmark = load_benchmark(name) if name is not None and world.is_main else None
            if self._benchmark:
                self._benchmark.require_space(space)

    def print_accuracy(self, folder: Path) -> None:
        """Print the benchmark's accuracy for the cell of the search in `folder`."""
        with synchronised_errors(self._world):
            if self._benchmark:
                cells = read_run_cell(folder)[0]
                Log(has_file=False).info(self._benchmark.describe(str(folder), cells))
