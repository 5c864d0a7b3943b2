"""Search for a cell. The same command again resumes the search.

python search.py --data /cifar10 --recipe pc-darts
horovodrun -np 8 python search.py --data /imagenet --recipe pc-darts

A first search needs only these:
  --data DIR       the images; without it, a demo of about two minutes
  --recipe NAME    darts, darts-v2, pc-darts, beta-darts, msr-darts or random
  --save DIR       the run folder, which train.py then takes as --arch
  --epochs N       the search's length
  --dry-run        show the plan, and estimate the time and memory

The defaults below are those of the default recipe, darts.
"""

import sys

from config.recipes import read_recipe
from config.request import Layer, read_request
from config.search import RETIRED, SearchOptions, check_new_search
from runtime.exits import parse_flags, run_command
from runtime.watchdog import Watchdog
from utils.options import Parser, group


def search(flags: Layer, watchdog: Watchdog) -> None:
    # Imported here because torch takes seconds to load, and --help should not.
    from exchange.joining import join_world
    from nas.control import draw_cell
    from nas.opening import SearchOpening, initial_supernet, search_options
    from nas.task import Search, search_data
    from runtime.shared_data import traits_of
    from runtime.together import from_rank_0, on_every_rank
    from training.dry_run import dry_run
    from training.optimizer import distributed_optimizer
    from training.schedules import Schedule
    from training.start.prepare import prepare
    from training.trainer import Trainer

    world = join_world(*watchdog.limits)
    request = from_rank_0(world, lambda: read_request(flags, SearchOptions))
    if getattr(request.stated, "method") == "random":  # noqa: B009
        return from_rank_0(world, lambda: draw_cell(request, world))
    start, dataset, folder, machine = prepare(request, SearchOpening(), world, watchdog)
    experiment, options = start.experiment, search_options(start.experiment)
    with on_every_rank(world):
        if start.checkpoint is None:
            check_new_search(options)
        supernet, architecture = initial_supernet(experiment, machine.device)
        optimizer = distributed_optimizer(supernet, options, world)  # The weights' only.
        data = search_data(dataset, experiment.preprocessing, options, machine, optimizer)
        schedule, traits = group(Schedule, options), traits_of(dataset)
        task = Search(supernet, architecture, optimizer, *data, schedule, options, traits)

    if options.dry_run is not None:
        return dry_run(task, start, folder, machine, watchdog)
    with Trainer(task, start, folder, world, watchdog) as trainer:
        for epoch in trainer.epochs():
            trainer.train(epoch)  # Each step: first the architecture, then the weights.
            trainer.validate()  # On the architecture's images; then the cell is derived.
            trainer.save()
        if trainer.finished:
            task.require_finite(trainer.progress)


def main(argv: list[str] | None = None) -> int:
    def command() -> None:
        defaults = read_recipe(SearchOptions.default_recipe, SearchOptions)
        parser = Parser(SearchOptions, "search.py", __doc__, RETIRED, defaults=defaults)
        flags = parse_flags(parser, argv)
        stated = SearchOptions(**flags)
        with Watchdog(stated.timeout, stated.start_timeout) as watchdog:
            search(flags, watchdog)

    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
