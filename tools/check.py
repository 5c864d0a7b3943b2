"""Test this machine, the ranks and the data before a long job. Run it alone or with horovodrun.

    horovodrun -np 8 hvdarts check --data /imagenet --save runs/x

With --data, every image is decoded. The exit code is 1 if an image is damaged or occurs in two
splits (such as training and validation), or if there are GPUs that torch cannot use.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hvdarts.config.options import KERNELS, PRECISIONS, DataOptions, MachineOptions
from hvdarts.models.errors import WarningText
from hvdarts.runtime.exits import parse_flags, run_command
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.utils.files import require_writable
from hvdarts.utils.options import OptionParser, option


@dataclass(frozen=True, kw_only=True)
class CheckOptions(MachineOptions, DataOptions):
    save: str = option(
        "runs", "A run folder that must be writable.", section="the job", metavar="DIR"
    )
    batch_size: int = option(128, "Images per micro-batch, for the shared-memory check.", min=1)
    image_size: int = option(224, "The images' side in pixels, for the same check.", min=1)
    self_test: bool = option(True, "Test each kind of operation against float64.")
    precision: str = option("auto", "The precision of the self-test.", choices=PRECISIONS)
    kernels: str = option("auto", "On a GPU, auto also tries the fused kernels.", choices=KERNELS)
    allow_no_nccl: bool = option(False, "Accept several GPUs without NCCL.")


def check(options: CheckOptions, watchdog: Watchdog) -> int:
    """Run all the checks of `hvdarts check`, print their results, and return the exit code."""
    from hvdarts.exchange.joining import describe_installed_horovod, join_world
    from hvdarts.models.build import spec_with_every_operation
    from hvdarts.runfolder.log import Log
    from hvdarts.runtime.checks import (
        check_operations,
        check_ranks,
        check_shared_memory,
        time_all_reduce,
    )
    from hvdarts.runtime.machine import configure_machine
    from hvdarts.runtime.precision import choose_precision
    from hvdarts.runtime.rank_errors import run_on_rank_0, synchronised_errors
    from hvdarts.tools.data_check import check_data
    from hvdarts.training.fusing.choice import choose_kernels
    from hvdarts.training.fusing.trial import KernelWorkload

    world = join_world(*watchdog.limits)
    log = Log(world.is_main, world.launched, has_file=False)
    machine = configure_machine(options, world)
    log.info("\n".join(check_ranks(world, machine, options.allow_no_nccl)))
    for warning in machine.warnings:
        log.warn(warning)
    if options.self_test or options.kernels == "fused":
        with synchronised_errors(world):
            precision = choose_precision(options.precision, None, machine.device)
            if options.self_test:
                log.info(check_operations(spec_with_every_operation(), machine.device, precision))
        spec = replace(spec_with_every_operation(), image_size=64)
        work = KernelWorkload(
            spec=spec, batch=8, precision=precision, drop_path=True, check=options.self_test
        )
        choice = choose_kernels(
            options.kernels,
            work,
            world,
            machine.device,
            timed=False,
            timeout=options.timeout,
            progress=partial(watchdog.expect, "the trial of the fused kernels", slow=True),
        )
        log.notes([*choice.lines, *(WarningText(text) for text in choice.warnings)])
    if world.size > 1:
        seconds = time_all_reduce(world, machine.device, 6_000_000)
        log.info(f"All-reduce: 24 MB, the size of a DARTS gradient, takes {seconds * 1000:.1f} ms")
    elif not world.launched:
        log.info(
            f"Installed: {describe_installed_horovod()}. To test the ranks, run this under "
            "horovodrun."
        )
    sizes = (world.local_size, options.batch_size, options.image_size)
    with synchronised_errors(world):
        check_shared_memory(machine, *sizes)
    log.info("Shared memory: enough")
    run_on_rank_0(world, lambda: require_writable(Path(options.save, "log.txt"), "--save"))
    log.info(f"Run folder: {options.save} is writable")
    failures = []
    if options.data or options.train_dir:
        problems = check_data(options, world, machine, watchdog, log)
        if problems:
            failures.append(f"Found {problems:,} problem(s) in the data.")
    if machine.warnings:
        failures.append("No GPU can be used.")
    log.info(" ".join(failures) or "All checks passed.")
    world.barrier()
    return 1 if failures else 0


def main(argv: list[str] | None = None) -> int:
    def command() -> int:
        options = CheckOptions(
            **parse_flags(OptionParser(CheckOptions, "hvdarts check", __doc__), argv)
        )
        with Watchdog(options.timeout, options.start_timeout) as watchdog:
            return check(options, watchdog)

    return run_command(command)
