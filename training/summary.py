"""What a run is about to do, in words."""

import math
from dataclasses import asdict

from config.options import Options
from config.recipes import PUBLISHED, read_recipe
from config.request import Request
from config.resolve import PER_WORKER, DataTraits, resolve
from config.resuming import MAY_CHANGE
from exchange.rules import method_flags, warnings_about
from models.catalog import paper_of
from runtime.shared_data import data_paths
from training.run import Run
from training.schedules import learning_rate
from utils.options import flag_name, shown

SAMPLE_NOTICE = (
    "This is a demo on the embedded Fashion-MNIST sample. Pass --data to train on your own images."
)
_BATCH_AND_RATE = {"global_batch_size", "peak_lr", "warmup_from"}


def departures(options: Options, per_pass: list[int]) -> list[str]:
    """Every way in which a run differs from its recipe's paper."""
    recipe = str(options.recipe)
    paper, own = PUBLISHED[recipe], asdict(options)
    batch = {"global_batch_size": paper.global_batch, "peak_lr": paper.peak_lr}
    theirs = asdict(
        resolve(Request(recipe, {}, batch), 1, DataTraits(imagenet=recipe != "cifar10"))
    )
    pairs = [
        (
            "cell",
            options.arch if "(" not in options.arch else "custom",
            read_recipe(recipe)["arch"],
        ),
        ("global batch", options.global_batch_size, paper.global_batch),
        ("peak rate", options.peak_lr, paper.peak_lr),
        ("epochs", options.epochs, theirs["epochs"]),
        ("precision", options.precision, "fp32"),
        ("gradients sent as", "fp16" if options.fp16_allreduce else "fp32", "fp32"),
        ("exchange", method_flags(options) or "all-reduce", "all-reduce"),
    ]
    if paper.per_pass:
        pairs.insert(2, ("images per BatchNorm pass", _either(per_pass), str(paper.per_pass)))
    skipped = MAY_CHANGE | _BATCH_AND_RATE | {"seed"}
    if options.epochs != theirs["epochs"]:  # The warm-up is then expected to scale with it.
        scaled = theirs["warmup_epochs"] * options.epochs / theirs["epochs"]
        skipped |= {"warmup_epochs"} if math.isclose(options.warmup_epochs, scaled) else set()
    pairs += [(flag_name(name), own[name], theirs[name]) for name in own if name not in skipped]
    return [
        f"{what} {shown(here)} (paper: {shown(there)})"
        for what, here, there in pairs
        if here != there
    ]


def _either(numbers: list[int]) -> str:
    return " or ".join(map(str, numbers))


def _network_lines(run: Run) -> list[str]:
    spec, cost = run.network.spec, run.cost
    head = f" (+{cost.auxiliary_parameters:,} in the auxiliary head)" if spec.auxiliary else ""
    size = f"Size: {cost.parameters:,} parameters{head}, {cost.mult_adds / 1e6:,.1f}M mult-adds"
    if spec.cells is None:
        return [f"Network: torchvision's {spec.name} at {spec.image_size} px", size]
    paper = paper_of(spec.name)
    return [
        f"Cell: {spec.name}" + (f" ({paper.authors} {paper.year})" if paper else ""),
        f"Network: {spec.network}, width {spec.init_channels}, {spec.layers} cells, "
        f"variant {spec.variant}, {spec.image_size} px",
        size,
    ]


def plan_lines(run: Run) -> list[str]:
    options, sampler, dataset = run.options, run.sampler, run.dataset
    passes, sizes = sampler.pass_sizes()
    steps = sampler.steps_per_epoch
    trial = f"; this trial ends at step {options.max_steps:,}" if options.max_steps else ""
    lines = [
        *([f"Note: {options.note}"] if options.note else []),
        *run.experiment.notes,
        *_network_lines(run),
        f"Data: {dataset.summary} ({dataset.layout} in {data_paths(options)})",
        f"Batch: global batch {sampler.global_batch:,} = {sampler.workers} worker(s) × "
        f"{_either(passes)} pass(es) × {_either(sizes)} images, {options.precision}",
        f"Rate: peak {options.peak_lr:g}, {options.warmup_epochs:.4g} epochs of warm-up, "
        f"{options.scheduler} decay, {options.optimizer}",
        f"Length: {options.epochs:,} epochs × {steps:,} steps = "
        f"{options.epochs * steps:,} steps{trial}",
        *([f"Exchange: {method_flags(options)}"] if method_flags(options) else []),
        f"Recipe: {options.recipe}",
    ]
    if options.recipe == "fast":
        lines[-1] += ", which is not comparable with papers and has not yet been run on ImageNet"
    if options.recipe in PUBLISHED:
        found = departures(options, sizes)
        lines[-1] += f"; unlike its paper: {', '.join(found)}" if found else ", as in its paper"
    if options.gpu is not None and (run.world.size > 1 or run.machine.device.type != "cuda"):
        why = (
            "each rank takes the GPU of its local rank"
            if run.world.size > 1
            else "no GPU is in use"
        )
        lines.append(f"--gpu {options.gpu} is ignored: {why}.")
    if run.machine.device.type == "cuda" and not options.cuda_graphs:
        lines.append("Speed: CUDA graphs are off; --cuda-graphs makes a step several times faster.")
    return lines


def plan_warnings(run: Run) -> list[str]:
    options, on_gpu = run.options, run.machine.device.type == "cuda"
    found = [*run.machine.warnings, *warnings_about(options, run.exchange.workers)]
    if options.recipe in PUBLISHED and not on_gpu:
        found.append(f"The recipe {options.recipe} is meant for GPUs, and this run is on a CPU.")
    if options.cuda_graphs and "cuda_graphs" in run.experiment.flags and not on_gpu:
        found.append("--cuda-graphs needs a GPU; going on without.")
    if options.gradient_predivide_factor != 1:
        if on_gpu and run.world.has_nccl:
            found.append("--gradient-predivide-factor does nothing: NCCL's average divides first.")
        elif run.world.size == 1 or not (options.fp16_allreduce or options.codec == "fp16"):
            found.append("--gradient-predivide-factor does nothing: no fp16 sum is sent.")
    return found


def out_of_memory_advice(run: Run) -> str:
    """A lower --batch-size alone would shrink a global batch that is set per worker."""
    options, largest = run.options, max(run.sampler.pass_sizes()[1])
    per_worker = [flag_name(name) for name in PER_WORKER if name in run.experiment.flags]
    return (
        f"To keep the global batch and the rate with smaller passes, add: --global-batch-size "
        f"{options.global_batch_size} --peak-lr {options.peak_lr:.12g} --batch-size "
        f"{max(2, largest // 2)} --val-batch-size {max(1, options.val_batch_size // 2)}"
        + (f" (in place of {' and '.join(per_worker)})" if per_worker else "")
        + ". To keep BatchNorm's batches too, add --grad-checkpointing instead."
    )


def resume_lines(run: Run) -> list[str]:
    experiment, progress, options = run.experiment, run.progress, run.options
    if experiment.saved is None:
        return []
    lines = [
        f"Resuming from {experiment.saved_path}: {progress.epoch} epoch(s) and "
        f"{progress.cursor:,} images done, step {progress.step:,}. The global batch and the rate "
        "stay as they began."
    ]
    if progress.history and progress.history[-1].get("imported") and progress.best_top1:
        lines.append(
            f"The old run's best top-1 of {progress.best_top1:.2f}% carries over; its weights stay "
            "in the old folder, and model_best.pth.tar appears here once it is beaten."
        )
    before = experiment.saved["options"]["epochs"]
    if options.epochs > before:
        step = progress.cursor // run.sampler.global_batch
        rate = learning_rate(options, progress.epoch, step, run.sampler.steps_per_epoch)
        stretches = options.scheduler in ("cosine", "linear")
        lines.append(
            f"Extending the run from {before} to {options.epochs} epochs. The {options.scheduler} "
            f"decay {'is stretched over the new length' if stretches else 'carries on'}, so the "
            f"rate goes from {progress.rate:.4g} to {rate:.4g}"
            + ("; this differs from a run planned at that length." if stretches else ".")
        )
    return lines
