"""The text that a run prints about itself: its settings, warnings, advice and how it ended.

The "plan" is the summary of settings that a run prints when it starts.
"""

import os
from pathlib import Path

from hvdarts.config.adapting import PER_WORKER
from hvdarts.config.data_defaults import SMALL_SET_IMAGES
from hvdarts.config.departures import departures, join_with_or
from hvdarts.config.options import SMALL_RECIPE, KernelOptions, ResolvedOptions, TechniqueOptions
from hvdarts.exchange import rules
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.world import World
from hvdarts.inference.evaluation import score_warning
from hvdarts.loaders.batches.sampler import EpochSampler
from hvdarts.models.cost import NetworkCost
from hvdarts.models.genotype.catalog import paper_of
from hvdarts.models.spec import NetworkSpec
from hvdarts.runfolder.checkpoint import Checkpoint, Experiment
from hvdarts.runfolder.ownership import LOCK_FILE
from hvdarts.runfolder.progress import RunProgress
from hvdarts.runtime.exits import SharedError
from hvdarts.runtime.machine import Machine
from hvdarts.runtime.shared_data import data_paths
from hvdarts.training.schedules import Schedule
from hvdarts.training.start.task_setup import StartingPoint
from hvdarts.utils.options import extract_options, flag_name


class LogOnly(str):
    """A line of a run's start-up summary that goes to log.txt but not to the terminal."""


def demo_notice(options: ResolvedOptions) -> list[str]:
    """Return a notice that the run uses the built-in demo images, or [] if the user gave data."""
    if options.data or options.train_dir:
        return []
    return [
        "This is a demo on the embedded Fashion-MNIST sample. "
        "Pass --data to train on your own images."
    ]


def network_lines(spec: NetworkSpec, cost: NetworkCost) -> list[str]:
    """Return lines to print about a network: its cell, shape, parameter count and mult-adds."""
    head = f" (+{cost.auxiliary_parameters:,} in the auxiliary head)" if spec.auxiliary else ""
    size = f"Size: {cost.parameters:,} parameters{head}, {cost.mult_adds / 1e6:,.1f}M mult-adds"
    if spec.is_baseline:
        return [
            f"Network: {spec.kind}'s {spec.name.removeprefix('timm/')} at {spec.image_size} px",
            size,
        ]
    paper = paper_of(spec.name)
    return [
        f"Cell: {spec.name}" + (f" ({paper.authors} {paper.year})" if paper else ""),
        f"Network: {spec.summary}, variant {spec.variant}, {spec.image_size} px",
        *(spec.operations.plan_lines() if spec.operations else ()),
        size,
    ]


def describe_plan(
    start: StartingPoint, sampler: EpochSampler, task_lines: list[str], folder: Path
) -> list[str]:
    """Return the lines of the summary that a run prints at its start, saying what it will do.

    Lines of the type `LogOnly` are details meant only for log.txt.
    """
    experiment, options = start.experiment, start.experiment.options
    (counts, sizes), steps = sampler.micro_batch_counts_and_sizes(), sampler.steps_per_epoch
    method = rules.method_flags(extract_options(ExchangeOptions, options))
    details = [
        f"Batch: global batch {sampler.global_batch:,} = {sampler.workers} worker(s) × "
        f"{join_with_or(counts)} micro-batch(es) × {join_with_or(sizes)} images, "
        f"{options.precision}",
        f"Learning rate: peak {options.peak_lr:g}, {options.warmup_epochs:.4g} epochs of warm-up, "
        f"{options.scheduler} decay, {options.optimizer}",
        f"Length: {options.epochs:,} epochs × {steps:,} steps = {options.epochs * steps:,} steps",
        *start.check_results,
    ]
    log_hint = " (its log.txt has the details)" if options.dry_run is None else ""
    lines = [
        *demo_notice(options),
        *([f"Note: {options.note}"] if options.note else []),
        *task_lines,
        f"Data: {experiment.data.summary} ({start.layout} in {data_paths(options)})",
        _training_line(start, sampler),
        *([f"Exchange: {method}"] if method else []),
        _recipe_line(experiment, sizes),
        *map(LogOnly, details),
        *start.plan_notes,
        f"Run folder: {folder}{log_hint}",
    ]
    if start.checkpoint:
        lines += _resume_lines(start.checkpoint, start.source, options, sampler)
    return lines


def _training_line(start: StartingPoint, sampler: EpochSampler) -> str:
    """Return a line to print with the run's epochs, workers, batch size and learning rate."""
    options = start.experiment.options
    epochs = "1 epoch" if options.epochs == 1 else f"{options.epochs:,} epochs"
    workers = "1 worker" if sampler.workers == 1 else f"{sampler.workers} workers"
    limit = f"; --max-steps ends it at step {options.max_steps:,}" if options.max_steps else ""
    return (
        f"Training: {epochs} on {workers} ({'GPU' if start.on_gpu else 'CPU'}), global batch "
        f"{sampler.global_batch:,}, {_describe_learning_rates(options)}{limit}"
    )


def _describe_learning_rates(options: ResolvedOptions) -> str:
    """Return the run's peak learning rates, with the name of any optimizer other than SGD."""
    techniques = extract_options(TechniqueOptions, options)
    text = f"peak learning rate {options.peak_lr:g}"
    if techniques.bias_lr:
        text += f" (biases {techniques.bias_lr:g})"
    if options.optimizer == "muon":
        return f"Muon at {techniques.muon_lr:g}, and SGD with {text}"
    return text if options.optimizer == "sgd" else f"{options.optimizer} with {text}"


def _describe_augmentation(options: ResolvedOptions) -> str:
    crops = f"crops of {options.crop_scale:.0%} of a photo or more"
    if options.network == "cifar":
        crops = f"shifts of up to {options.pad} px" if options.pad else "no shifts"
    return f"{crops}, {'' if any(options.color_jitter) else 'no '}colour jitter"


def _recipe_line(experiment: Experiment, micro_batch_sizes: list[int]) -> str:
    """Return a line to print that names the run's --recipe, a preset of training settings.

    If the preset comes from a paper, the line also says how this run differs from that paper.
    """
    options = experiment.options
    line = f"Recipe: {options.recipe}"
    if options.recipe == SMALL_RECIPE:
        head = "an" if experiment.network.auxiliary else "no"
        return (
            f"{line}, for under {SMALL_SET_IMAGES:,} images: epochs and batch as above, "
            f"{_describe_augmentation(options)}, {head} auxiliary head"
        )
    if options.recipe == "fast":
        return f"{line}, which is not comparable with papers and has not yet been run on ImageNet"
    if options.recipe not in options.papers:
        return LogOnly(line)
    differences = departures(options, micro_batch_sizes, experiment.data.counts)
    if differences:
        return f"{line}; unlike its paper: {', '.join(differences)}"
    return f"{line}, as in its paper"


def _resume_lines(
    saved: Checkpoint, source: Path | None, options: ResolvedOptions, sampler: EpochSampler
) -> list[str]:
    """Return lines to print that say from which checkpoint and step a run resumes.

    If --epochs was raised, they also say how that changes the learning rate.
    """
    progress, stored_epochs = saved.progress, saved.experiment.options.epochs
    lines = [
        f"Resuming from {source} at step {progress.step:,}, in epoch {progress.epoch + 1}.",
        LogOnly(
            f"{progress.epoch} epoch(s) and {progress.cursor:,} images are done. The global batch "
            "and the peak learning rate keep the values of the first launch."
        ),
    ]
    if progress.history and progress.history[-1].get("imported") and progress.best_top1:
        lines.append(
            f"The old run's best top-1 of {progress.best_top1:.2f}% carries over; its weights stay "
            "in the old folder, and model_best.pth.tar appears here once it is beaten."
        )
    if options.epochs > stored_epochs:
        step = progress.cursor // sampler.global_batch
        lr = extract_options(Schedule, options).lr_at(progress.epoch, step, sampler.steps_per_epoch)
        stretches = options.scheduler in ("cosine", "linear", "triangular")
        effect = "is stretched over the new length" if stretches else "carries on"
        caveat = "; this differs from a run planned at that length" if stretches else ""
        lines.append(
            f"Extending the run from {stored_epochs} to {options.epochs} epochs. The "
            f"{options.scheduler} decay {effect}, so the learning rate goes from "
            f"{progress.rate:.4g} to {lr:.4g}{caveat}."
        )
    return lines


def _ineffective_options(start: StartingPoint, ranks: int, on_gpu: bool) -> dict[str, str]:
    """Return the options that are set but can have no effect, as a map from name to reason."""
    options, reasons = start.experiment.options, {}
    if options.gpu is not None and (ranks > 1 or not on_gpu):
        reasons["gpu"] = (
            "CUDA_VISIBLE_DEVICES picks the ranks' GPUs" if on_gpu else "no GPU is in use"
        )
    if (
        extract_options(KernelOptions, options).grad_checkpointing
        and start.experiment.network.is_baseline
    ):
        reasons["grad_checkpointing"] = "it applies only to cells"
    if "muon_lr" in start.flags and options.optimizer != "muon":
        reasons["muon_lr"] = "it needs --optimizer muon"
    sends_fp16 = options.fp16_allreduce or extract_options(ExchangeOptions, options).codec == "fp16"
    if options.gradient_predivide_factor != 1 and not sends_fp16:
        reasons["gradient_predivide_factor"] = "it needs --fp16-allreduce"
    return reasons


def startup_warnings(
    start: StartingPoint, world: World, ranks: int, machine: Machine, folder: Path
) -> tuple[str, ...]:
    """Return the warnings to show at start-up, mostly about options that have no effect.

    An example is --gpu on a machine without a GPU. If the user typed such a flag on the command
    line, this may raise a SharedError instead.
    """
    options, on_gpu = start.experiment.options, machine.device.type == "cuda"
    exchange = extract_options(ExchangeOptions, options)
    warnings = [
        *machine.warnings,
        *rules.experiment_warnings(exchange, exchange.count_workers(ranks)),
    ]
    ineffective = _ineffective_options(start, ranks, on_gpu)
    for name, reason in ineffective.items():
        if name in start.flags:
            raise SharedError(f"{flag_name(name)} has no effect: {reason}. Leave it out.")
        warnings.append(f"The stored {flag_name(name)} has no effect: {reason}.")
    if options.recipe in options.papers and not on_gpu:
        warnings.append(f"The recipe {options.recipe} is meant for GPUs, and this run is on a CPU.")
    # These only warn: one job script may run on machines with and without a GPU or NCCL, and the
    # options do not change its result.
    if options.cuda_graphs and "cuda_graphs" in start.flags and not on_gpu:
        warnings.append("--cuda-graphs needs a GPU; going on without.")
    if on_gpu and not options.cuda_graphs and "cuda_graphs" not in start.flags:
        warnings.append("CUDA graphs are off in this run; --cuda-graphs is several times faster.")
    if options.gradient_predivide_factor != 1 and "gradient_predivide_factor" not in ineffective:
        if on_gpu and world.has_nccl:
            warnings.append(
                "--gradient-predivide-factor does nothing: NCCL's average divides first."
            )
        elif ranks == 1:
            warnings.append("--gradient-predivide-factor does nothing: there is only one worker.")
    # This is not an error, since a requeued script with several runs may be reaching this one for
    # the first time. A lock file shows that the folder did survive the requeue.
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    if requeued and start.checkpoint is None and not os.path.exists(folder / LOCK_FILE):
        warnings.append(
            f"THIS JOB WAS REQUEUED, BUT {folder.absolute()} HOLDS NO CHECKPOINT: "
            "TRAINING STARTS OVER. If it had trained before, put --save on lasting storage."
        )
    return tuple(warnings)


def out_of_memory_advice(start: StartingPoint, sampler: EpochSampler) -> str:
    """Return advice for an out-of-memory error: the flags that halve the micro-batch size.

    The suggested flags keep the global batch size and the learning rate unchanged.
    """
    options, largest = start.experiment.options, max(sampler.micro_batch_counts_and_sizes()[1])
    per_worker = [flag_name(name) for name in PER_WORKER if name in start.flags]
    # A lower --batch-size alone would shrink a global batch that is set per worker.
    advice = (
        "To use smaller micro-batches with the same global batch and learning rate, add: "
        f"--global-batch-size {options.global_batch_size} --peak-lr {options.peak_lr:.12g} "
        f"--batch-size {max(2, largest // 2)} "
        f"--val-batch-size {max(1, options.val_batch_size // 2)}"
    )
    if options.optimizer != "sgd":  # A learning rate alone would mean SGD.
        advice += f" --optimizer {options.optimizer}"
    if per_worker:
        advice += f" (in place of {' and '.join(per_worker)})"
    if isinstance(options, KernelOptions):
        return f"{advice}. To keep BatchNorm's batches too, add --grad-checkpointing instead."
    return f"{advice}."


def not_finite_advice(options: ResolvedOptions, ranks: int) -> str:
    """Return advice for a run whose loss is NaN or infinite, naming only flags that could help."""
    flags = []
    if options.precision != "fp32":
        flags.append("--precision fp32")
    if ranks > 1 and options.fp16_allreduce:
        flags.append("--no-fp16-allreduce")
    if ranks > 1 and extract_options(ExchangeOptions, options).codec == "fp16":
        flags.append("--codec dense")
    opening_words = f"Resume with {' '.join(flags)}, or start" if flags else "Start"
    if options.optimizer == "muon":
        return f"{opening_words} a run with a lower --muon-lr and --bias-lr."
    keep = "" if options.optimizer == "sgd" else f" and --optimizer {options.optimizer}"
    return f"{opening_words} a run with a lower learning rate{keep}."


def describe_ending(
    options: ResolvedOptions, progress: RunProgress, stopped_by: str | None, was_finished: bool
) -> tuple[str, str, str]:
    """Return (state, reason, line to print) for a run that has finished or was stopped.

    The state is "finished" or "stopped", and goes into status.json with the reason. `stopped_by`
    names what stopped the run, if anything did. `was_finished` means that the run was already
    complete when this command started.
    """
    epoch, step = progress.epoch, progress.step
    if stopped_by:
        line = f"Stopped by {stopped_by} at step {step:,}, and saved. The same command resumes."
        return "stopped", stopped_by, line
    all_epochs = epoch >= options.epochs
    reason = f"{epoch} epochs done" if all_epochs else f"--max-steps reached at step {step:,}"
    if not was_finished:
        return "finished", reason, f"Finished: {reason}."
    flag = "--epochs" if all_epochs else "--max-steps"
    return "finished", reason, f"Already finished: {reason}. To continue training, raise {flag}."


def finished_run_warning(experiment: Experiment, progress: RunProgress) -> str | None:
    """Return a warning if a finished run's best top-1 is near chance or its loss is not finite."""
    last_row = progress.history[-1] if progress.epoch >= experiment.options.epochs else {}
    if "val_images" not in last_row:
        return None
    scores = progress.best_top1 or 0, last_row["val_loss"], last_row["val_images"]
    imbalance = (progress.best_row.get(key) for key in ("val_balanced_top1", "val_commonest_share"))
    return score_warning(*scores, len(experiment.classes), *imbalance)
