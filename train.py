"""Train a DARTS-style network. The same command again resumes it.

horovodrun -np 8 python train.py --data /imagenet
python train.py --data photos --arch DARTS_V2
"""

import sys
import time
from typing import Any

from config.options import RETIRED, Options
from exchange.options import ExchangeOptions
from runtime.exits import parse_flags, run_command
from runtime.watchdog import Watchdog
from utils.options import Parser


def train(flags: dict[str, Any], watchdog: Watchdog, started: float) -> None:
    # Imported here because torch takes seconds to load, and --help should not.
    from config.request import read_request
    from exchange.joining import join_world
    from runfolder.folder import RunFolder
    from runtime.checks import check_operations, check_ranks
    from runtime.machine import claim_machine
    from runtime.shared_data import open_shared_dataset
    from runtime.together import from_rank_0, on_every_rank
    from training.job import Job
    from training.run import Run
    from training.start.settle import choose_folder, settle
    from training.trainer import record, train_steps, validate

    world = join_world(*watchdog.limits)
    request = from_rank_0(world, lambda: read_request(flags))
    stated = request.stated
    watchdog.set_limits(stated.timeout, stated.start_timeout)
    folder = RunFolder(from_rank_0(world, lambda: choose_folder(request)))
    machine = claim_machine(stated, world)
    findings = check_ranks(world, machine, stated.allow_no_nccl)
    dataset = open_shared_dataset(world, stated)

    # Only rank 0 reads the checkpoint; its content travels inside the experiment.
    experiment = from_rank_0(world, lambda: settle(request, dataset, folder, world.size))
    run = on_every_rank(world, lambda: Run(experiment, dataset, world, machine))
    if machine.device.type == "cuda" if stated.self_test is None else stated.self_test:
        tested = (experiment.spec, machine.device, run.options.precision)
        findings.append(on_every_rank(world, lambda: check_operations(*tested)))
    run.take_state_from_rank_0()

    job = Job(run, folder, watchdog, started)
    with job.running(findings):
        while not (run.finished or job.stopping):
            if not run.validation_due:
                train_steps(job)
            score = None if job.stopping else validate(job)
            job.save(best=score is not None and record(job, score))


def main(argv: list[str] | None = None) -> int:
    def command() -> None:
        started = time.monotonic()
        apart = {"--help-exchange": ExchangeOptions}
        flags = parse_flags(Parser(Options, "train.py", __doc__, RETIRED, apart=apart), argv)
        stated = Options(**flags)
        with Watchdog(stated.timeout, stated.start_timeout) as watchdog:
            train(flags, watchdog, started)

    return run_command(command)


if __name__ == "__main__":
    sys.exit(main())
