"""Search for a cell. Run the same command again to resume the search.

python search.py --data /cifar10 --recipe pc-darts
horovodrun -np 8 python search.py --data /imagenet --recipe pc-darts

A first search needs only these:
  --data DIR       the data set; without it, a demo of about two minutes runs
  --recipe NAME    the method, such as darts, pc-darts, drnas, pdarts, gdas or random
  --method FILE.py a search method that you wrote
  --set NAME=VALUE a setting of that method
  --save DIR       the run folder, which train.py then takes as --arch
  --epochs N       the number of epochs to search for
  --dry-run        show the plan, and estimate the time and memory

The defaults below are those of the default recipe, darts.
"""

import sys

from hvdarts.config.recipes import read_recipe
from hvdarts.config.request import Overrides, read_request
from hvdarts.nas.methods import TRAINING_FREE_METHODS
from hvdarts.nas.options import REFUSED_FLAGS, SearchFlags, SearchOptions
from hvdarts.runtime.watchdog import Watchdog, run_watched
from hvdarts.utils.options import OptionParser, extract_options


def search(flags: Overrides, watchdog: Watchdog) -> None:
    """Run this rank's part of an architecture search, with the parsed command-line `flags`.

    The search saves the cell that it finds as genotype.json in the run folder.
    """
    # Imported here because torch takes seconds to load, and --help should not.
    from hvdarts.exchange.joining import join_world
    from hvdarts.nas.benchmark.lookup import ResultLookup
    from hvdarts.nas.random_search import RandomSearch
    from hvdarts.nas.task import SearchTask
    from hvdarts.nas.task_setup import SearchSetup, search_options
    from hvdarts.runtime.rank_errors import run_on_rank_0, synchronised_errors
    from hvdarts.training.dry_run import dry_run
    from hvdarts.training.start.prepare import prepare_launch
    from hvdarts.training.trainer import Trainer

    world = join_world(*watchdog.limits)
    benchmark = flags.pop("benchmark", None)  # The search and its method never learn of it.
    request = run_on_rank_0(world, lambda: read_request(flags, SearchOptions))
    # Nothing is trained.
    if extract_options(SearchOptions, request.merged).method in TRAINING_FREE_METHODS:
        sampler = RandomSearch(request, world, watchdog)
        lookup = ResultLookup(benchmark, sampler.options.first_space, world)
        path = sampler.run()
        return lookup.print_accuracy(path) if sampler.options.dry_run is None else None
    start, dataset, folder, machine = prepare_launch(request, SearchSetup(), world, watchdog)
    lookup = ResultLookup(benchmark, search_options(start.experiment).first_space, world)
    with synchronised_errors(world):
        task = SearchTask(start, dataset, machine, world)  # The supernet, α and their optimizers.

    if start.experiment.options.dry_run is not None:
        return dry_run(task, start, folder, machine, watchdog)
    with Trainer(task, start, folder, world, watchdog) as trainer:
        for epoch in trainer.epochs():
            trainer.train(epoch)  # Each step updates the architecture and the weights.
            trainer.validate()  # Scores the held-out images, then derives the cell.
            trainer.save()
        if trainer.finished:
            task.require_result(trainer.progress)
    if trainer.finished:
        lookup.print_accuracy(folder.path)


def main(argv: list[str] | None = None) -> int:
    defaults = read_recipe(SearchOptions.default_recipe, SearchOptions)
    parser = OptionParser(SearchFlags, "search.py", __doc__, REFUSED_FLAGS, defaults=defaults)
    return run_watched(search, parser, argv)


if __name__ == "__main__":
    sys.exit(main())
