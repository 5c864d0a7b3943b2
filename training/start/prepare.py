"""The start-up steps that all ranks take before training or searching.

They do not change an existing run's checkpoints or logs.
"""

import math
from dataclasses import replace
from functools import partial

from hvdarts.config.data_defaults import default_recipe_for, recipe_follows_data
from hvdarts.config.options import KernelOptions, ResolvedTraining
from hvdarts.config.request import RunRequest
from hvdarts.config.resuming import with_stored_settings
from hvdarts.exchange.world import World
from hvdarts.loaders.files.source import Dataset
from hvdarts.models.provenance import UsedImages
from hvdarts.runfolder.folder import RunFolder
from hvdarts.runfolder.rotation import RecoveredCheckpoint
from hvdarts.runtime.checks import check_operations, check_ranks
from hvdarts.runtime.exits import SharedError
from hvdarts.runtime.expected_inputs import require_expected_inputs
from hvdarts.runtime.machine import Machine, configure_machine
from hvdarts.runtime.rank_errors import run_on_rank_0, synchronised_errors
from hvdarts.runtime.shared_data import dataset_traits, open_shared_dataset
from hvdarts.runtime.watchdog import Watchdog
from hvdarts.training.fusing.cache import KernelCache
from hvdarts.training.fusing.choice import KernelChoice, choose_kernels
from hvdarts.training.fusing.trial import KernelWorkload
from hvdarts.training.schedules import Schedule
from hvdarts.training.start.recovery import (
    choose_run_folder,
    find_resume_checkpoint,
    recipe_of_begun_run,
)
from hvdarts.training.start.resolve_run import resolve_run
from hvdarts.training.start.task_setup import StartingPoint, TaskSetup
from hvdarts.training.summary import startup_warnings
from hvdarts.utils.options import extract_options


def _select_kernels(
    start: StartingPoint,
    world: World,
    ranks: int,
    machine: Machine,
    folder: RunFolder,
    watchdog: Watchdog,
) -> KernelChoice:
    """Return whether this run should use the fused Triton kernels or torch's layers.

    With --kernels auto, this may time both to find the faster. A search always uses torch's
    layers, and so does a run with --compile or with frozen BatchNorm. All ranks must call this.
    """
    options = start.experiment.options
    if not isinstance(options, ResolvedTraining):
        return KernelChoice("auto")
    if options.compile or options.freeze_batch_norm == "always":
        return KernelChoice("auto")
    worker_batch = math.ceil(options.global_batch_size / options.count_workers(ranks))
    smaller_sizes = extract_options(Schedule, options).image_sizes() - {
        start.experiment.network.image_size
    }
    work = KernelWorkload(
        spec=start.experiment.network,
        batch=max(math.ceil(worker_batch / math.ceil(worker_batch / options.batch_size)), 2),
        precision=options.precision,
        smaller_sizes=tuple(sorted(smaller_sizes)),
        drop_path=options.drop_path_prob > 0,
        gradient_checkpointing=options.grad_checkpointing,
        graphs=options.cuda_graphs,
        check=options.kernels == "auto" or options.self_test is not False,
    )
    before = KernelChoice("auto")
    if start.checkpoint:
        stored = start.checkpoint.experiment
        before = KernelChoice(
            extract_options(KernelOptions, stored.options).kernels, stored.kernels_chosen_on
        )
    return choose_kernels(
        options.kernels,
        work,
        world,
        machine.device,
        previous=before,
        cache=KernelCache(folder.path) if options.dry_run is None else None,
        timeout=options.timeout,
        progress=partial(watchdog.expect, "the trial of the fused kernels", slow=True),
    )


def _with_recipe_for_folder(request: RunRequest, setup: TaskSetup, world: World) -> RunRequest:
    """Return `request` with its recipe decided, if the run folder is to be named after it.

    This may open the data to count its images. All ranks must call this.
    """
    if request.merged.save or request.resume_from or not recipe_follows_data(request):
        return request
    recipe = run_on_rank_0(world, lambda: recipe_of_begun_run(request, setup))
    if recipe is None:
        seen = run_on_rank_0(world, lambda: setup.seen_images(request))
        dataset = open_shared_dataset(world, request.merged, seen=seen)
        recipe = default_recipe_for(dataset_traits(dataset))
    return replace(request, recipe=recipe)


def prepare_launch(
    request: RunRequest, setup: TaskSetup, world: World, watchdog: Watchdog
) -> tuple[StartingPoint, Dataset, RunFolder, Machine]:
    """Do the start-up work for a new or resumed run. All ranks must call this.

    Returns the run's settings with any checkpoint (the StartingPoint), the opened data set, the run
    folder and this rank's hardware settings.
    """
    watchdog.set_limits(request.merged.timeout, request.merged.start_timeout)
    request = _with_recipe_for_folder(request, setup, world)
    folder = RunFolder(run_on_rank_0(world, lambda: choose_run_folder(request, setup)), world)
    # The checkpoint reaches the other ranks later, inside `start`.
    with synchronised_errors(world):
        recovered = (
            find_resume_checkpoint(request, folder) if world.is_main else RecoveredCheckpoint()
        )
    stored_experiment = world.broadcast(
        recovered.checkpoint.experiment if recovered.checkpoint else None
    )
    if stored_experiment and request.resume_from is not None:
        request = with_stored_settings(request, stored_experiment.options)
    stated = request.merged
    watchdog.set_limits(stated.timeout, stated.start_timeout)
    if stated.dry_run and world.size not in (1, stated.dry_run):
        raise SharedError(f"--dry-run {stated.dry_run} needs no launcher. Run it as one process.")
    machine = configure_machine(stated, world)
    check_results = check_ranks(world, machine, stated.allow_no_nccl)
    stored_provenance, stored_options = (
        (stored_experiment.provenance, stored_experiment.options)
        if stored_experiment
        else (None, None)
    )
    resplit = run_on_rank_0(world, lambda: setup.custom_split(request, stored_options))
    seen = run_on_rank_0(
        world, lambda: UsedImages() if recovered.path else setup.seen_images(request)
    )
    dataset = open_shared_dataset(world, stated, stored_provenance, seen, resplit)
    ranks = stated.dry_run or world.size
    start = run_on_rank_0(
        world,
        lambda: resolve_run(request, setup, dataset, folder.path, recovered, ranks, machine.device),
    )
    experiment = start.experiment
    with synchronised_errors(world):
        # A resumed run has already been compared with its checkpoint.
        if world.is_main and start.checkpoint is None:
            edges = getattr(experiment.options, "edges", ())
            require_expected_inputs(experiment.provenance, request.operations, edges)
    on_gpu = machine.device.type == "cuda"
    wants_self_test = on_gpu if stated.self_test is None else stated.self_test
    if wants_self_test:
        with synchronised_errors(world):
            precision = experiment.options.precision
            build = partial(setup.network_to_test, experiment)
            check_results.append(
                check_operations(experiment.network, machine.device, precision, build)
            )
    choice = _select_kernels(start, world, ranks, machine, folder, watchdog)
    if isinstance(experiment.options, ResolvedTraining):
        options = replace(experiment.options, kernels=choice.kernels)
        experiment = replace(experiment, options=options, kernels_chosen_on=choice.gpus)
    start = replace(start, experiment=experiment, on_gpu=on_gpu)
    plan_notes = list(choice.lines)
    with synchronised_errors(world):
        if world.is_main and start.checkpoint is None:
            plan_notes += setup.new_run_advice(request, experiment, machine.device)
    warnings = (*choice.warnings, *startup_warnings(start, world, ranks, machine, folder.path))
    start = replace(
        start, check_results=tuple(check_results), plan_notes=tuple(plan_notes), warnings=warnings
    )
    return start, dataset, folder, machine
