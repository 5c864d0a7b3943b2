"""The steps with which every launch begins, on all ranks together. None changes a file."""

from dataclasses import replace

from config.request import Layer, read_request
from exchange.world import World
from loaders.source import Dataset
from runfolder.folder import RunFolder
from runtime.checks import check_operations, check_ranks
from runtime.machine import Machine, claim_machine
from runtime.shared_data import open_shared_dataset
from runtime.together import from_rank_0, on_every_rank
from runtime.watchdog import Watchdog
from training.start.settle import Start, choose_folder, settle
from training.summary import warnings_about


def prepare(
    flags: Layer, world: World, watchdog: Watchdog
) -> tuple[Start, Dataset, RunFolder, Machine]:
    request = from_rank_0(world, lambda: read_request(flags))
    stated = request.stated
    watchdog.set_limits(stated.timeout, stated.start_timeout)
    folder = RunFolder(from_rank_0(world, lambda: choose_folder(request)), world)
    machine = claim_machine(stated, world)
    findings = check_ranks(world, machine, stated.allow_no_nccl)
    dataset = open_shared_dataset(world, stated)
    start = from_rank_0(world, lambda: settle(request, dataset, folder, world.size, machine.device))
    experiment = start.experiment
    if machine.device.type == "cuda" if stated.self_test is None else stated.self_test:
        with on_every_rank(world):
            precision = experiment.options.precision
            findings.append(check_operations(experiment.network, machine.device, precision))
    warnings = warnings_about(start, world, machine, folder.path)
    return replace(start, findings=tuple(findings), warnings=warnings), dataset, folder, machine
