"""For a first run that would take days, or that a recipe for ImageNet does not suit."""

import math
import shlex
import time

import torch

from config.papers import PUBLISHED
from config.request import Request
from models.build import build_network
from runfolder.checkpoint import Experiment
from runtime.shared_data import data_flags
from utils.durations import format_duration

FEW_IMAGES, LONG_SECONDS = 20_000, 3600
SHORT_SECONDS = 120  # Below this, starting, loading and saving take longer than the network.
SMALL_RUN_IMAGES = 5000  # A CPU trains the small network on these in well under an hour.
GPU_MULT_ADDS = 4740 * 530e6  # In a second: DARTS_V2's images on an H200.
PROBE_MULT_ADDS = 2e9


def _cpu_seconds(experiment: Experiment) -> float:
    """For one image, in forward and backward passes of a copy of the network."""
    spec, options = experiment.network, experiment.options
    most = min(options.batch_size, options.global_batch_size)
    count = min(most, max(2, math.ceil(PROBE_MULT_ADDS / experiment.cost.mult_adds)))
    with torch.random.fork_rng([]):
        network = build_network(spec).placed(torch.device("cpu"))
        images = torch.randn(count, spec.image_size, spec.image_size, 3).permute(0, 3, 1, 2)
        for _ in range(2):  # The first also allocates.
            started = time.perf_counter()
            network(images)[0].sum().backward()
    return (time.perf_counter() - started) / count


def _small_command(request: Request, experiment: Experiment, on_cpu: bool) -> str:
    options, images = experiment.options, experiment.data.counts["train"]
    words = ["python", "train.py", *data_flags(options), "--arch"]
    words += [request.given.get("arch", "DARTS_V2"), "--init-channels", "16", "--layers", "5"]
    words += ["--image-size", "96"] * (options.network == "imagenet")
    if on_cpu and images > FEW_IMAGES and options.train_fraction == 1:
        words += ["--train-fraction", f"{SMALL_RUN_IMAGES / images:.1g}"]
    words += ["--epochs", "15", "--global-batch-size", str(min(32, images)), "--peak-lr", "0.05"]
    return shlex.join([*words, "--save", "runs/small"])


def first_run_advice(
    request: Request, experiment: Experiment, device: torch.device, workers: int
) -> list[str]:
    options, counts, on_cpu = experiment.options, experiment.data.counts, device.type == "cpu"
    paper = PUBLISHED.get(options.recipe)
    oversized = paper is not None and paper.data == "ImageNet" and counts["train"] < FEW_IMAGES
    oversized = oversized and not {"init_channels", "layers"} & request.given.keys()
    if options.max_steps or options.dry_run is not None or not (on_cpu or oversized):
        return []
    each = _cpu_seconds(experiment) if on_cpu else experiment.cost.mult_adds / GPU_MULT_ADDS
    # An image costs about a third as much to validate as to train on.
    seconds = options.epochs * (counts["train"] + counts["val"] / 3) * each / workers
    if seconds < SHORT_SECONDS and not oversized:
        return []
    where = "on this CPU" if on_cpu else "on a recent GPU, if loading keeps up"
    lines = [
        f"Expected time: roughly {format_duration(seconds)} {where}, for the network's work alone; "
        "--dry-run measures all of it."
    ]
    if oversized or (seconds > LONG_SECONDS and options.recipe in PUBLISHED):
        why = f"{counts['train']:,} images are few" if oversized else "A CPU is slow"
        lines += [
            f"{why} for the recipe {options.recipe}. Fine-tune a trained network with --init-from "
            "FILE, or start with a small one:",
            f"  {_small_command(request, experiment, on_cpu)}",
        ]
    return lines
