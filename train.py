"""Train a DARTS-style network. Run the same command again to resume the training.

horovodrun -np 8 python train.py --data /imagenet
python train.py --data photos --arch DARTS_V2

A first run needs only these flags:
  --data DIR       the images, usually with one folder for each class
  --arch CELL      the name of a published cell, or the run folder of a search
  --recipe NAME    a named set of training settings, such as a paper's
  --save DIR       the run folder, for checkpoints and logs
  --epochs N       the number of epochs to train
  --dry-run        show the settings, and estimate the time and memory

The recipe overrides the defaults that are listed below. docs/recipes.md gives each recipe's values.
"""

import sys
from functools import partial

from hvdarts.config.options import REFUSED_FLAGS, ResolvedTraining, TrainOptions
from hvdarts.config.request import Overrides, read_request
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.runtime.watchdog import Watchdog, run_watched
from hvdarts.utils.options import OptionParser, extract_options


def train(flags: Overrides, watchdog: Watchdog) -> None:
    """Train a network as the flags say, resuming if the run folder has a checkpoint."""
    # Imported here because torch takes seconds to load, and --help should not.
    from hvdarts.exchange.joining import join_world
    from hvdarts.inference.loss import SmoothedCrossEntropy
    from hvdarts.models.build import initial_network
    from hvdarts.runtime.rank_errors import run_on_rank_0, synchronised_errors
    from hvdarts.training.classification import ClassificationTask
    from hvdarts.training.data import TrainingData
    from hvdarts.training.dry_run import dry_run
    from hvdarts.training.final_score import score_test_split
    from hvdarts.training.optimizer import distributed_optimizer
    from hvdarts.training.schedules import Schedule
    from hvdarts.training.start.prepare import prepare_launch
    from hvdarts.training.start.task_setup import TaskSetup
    from hvdarts.training.trainer import Trainer

    world = join_world(*watchdog.limits)
    request = run_on_rank_0(world, lambda: read_request(flags))
    # Opens the data and the run folder, and reads the checkpoint if there is one to resume.
    start, dataset, folder, machine = prepare_launch(request, TaskSetup(), world, watchdog)
    experiment = start.experiment
    options = extract_options(ResolvedTraining, start.experiment.options)
    with synchronised_errors(world):
        network = initial_network(experiment.network, options.seed, start.weights, machine.device)
        optimizer = distributed_optimizer(network, options, world)  # Averages the gradients.
        data = TrainingData(dataset, experiment.preprocessing, options, machine, optimizer)
        loss = extract_options(SmoothedCrossEntropy, options)
        schedule = extract_options(Schedule, options)
        task = ClassificationTask(network, optimizer, data, loss, schedule, options)
    score_on_test_split = partial(score_test_split, experiment, folder, machine, world, watchdog)

    if options.dry_run is not None:
        return dry_run(task, start, folder, machine, watchdog)
    with Trainer(task, start, folder, world, watchdog) as trainer:  # Broadcasts the state.
        for epoch in trainer.epochs():
            trainer.train(epoch)
            trainer.validate()
            trainer.save()  # Rank 0 logs and saves.
        trainer.finish(score_on_test_split)


def main(argv: list[str] | None = None) -> int:
    parser = OptionParser(
        TrainOptions,
        "train.py",
        __doc__,
        REFUSED_FLAGS,
        help_pages={"--help-exchange": ExchangeOptions},
    )
    return run_watched(train, parser, argv)


if __name__ == "__main__":
    sys.exit(main())
