"""Suggests a smaller run for a paper's recipe on few images, or a full-size network on a CPU."""

import shlex

import torch

from hvdarts.config.options import SMALL_RECIPE
from hvdarts.config.papers import PAPER_SETTINGS
from hvdarts.config.request import RunRequest
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runtime.shared_data import data_flags

FEW_IMAGES = 20_000
SMALL_RUN_IMAGES = 5000  # A CPU trains the small network on this many in well under an hour.


def _small_run_command(request: RunRequest, experiment: Experiment, on_cpu: bool) -> str:
    """Return a train.py command that trains a small network on the user's data."""
    options, images = experiment.options, experiment.data.counts["train"]
    command = ["python", "train.py", *data_flags(options), "--arch"]
    command += [
        request.user_values.get("arch", "DARTS_V2"),
        "--init-channels",
        "16",
        "--layers",
        "5",
    ]
    if options.network == "imagenet":
        command += ["--image-size", "96"]
    if on_cpu and images > FEW_IMAGES and options.train_fraction == 1:
        command += ["--train-fraction", f"{SMALL_RUN_IMAGES / images:.1g}"]
    command += ["--epochs", "15"]
    return shlex.join([*command, "--save", "runs/small"])


def first_run_advice(
    request: RunRequest, experiment: Experiment, device: torch.device
) -> list[str]:
    """Return lines that suggest a smaller run, or an empty list if there is no need.

    The advice is left out if the user chose the network's size, or gave --max-steps or --dry-run.
    """
    options, images = experiment.options, experiment.data.counts["train"]
    paper, on_cpu = PAPER_SETTINGS.get(options.recipe), device.type == "cpu"
    size_options = {"init_channels", "layers"} & request.user_values.keys()
    is_full_size = (paper or options.recipe == SMALL_RECIPE) and not size_options
    if not is_full_size or options.max_steps or options.dry_run is not None:
        return []
    too_few_images = paper and paper.data == "ImageNet" and images < FEW_IMAGES
    if not (too_few_images or on_cpu):
        return []
    reason = "A CPU is slow for this network"
    if too_few_images:
        reason = f"{images:,} images are few for the recipe {options.recipe}"
    return [
        f"{reason}; --dry-run estimates its time. Fine-tune a "
        "trained network (--arch timm/resnet18.a1_in1k --pretrained), or start with a small one:",
        f"  {_small_run_command(request, experiment, on_cpu)}",
    ]
