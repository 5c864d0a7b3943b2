"""For a first run that a paper's recipe does not suit."""

import shlex

import torch

from hvdarts.config.papers import PUBLISHED
from hvdarts.config.request import Request
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.runtime.shared_data import data_flags

FEW_IMAGES = 20_000
SMALL_RUN_IMAGES = 5000  # A CPU trains the small network on these in well under an hour.


def _small_command(request: Request, experiment: Experiment, on_cpu: bool) -> str:
    options, images = experiment.options, experiment.data.counts["train"]
    words = ["python", "train.py", *data_flags(options), "--arch"]
    words += [request.given.get("arch", "DARTS_V2"), "--init-channels", "16", "--layers", "5"]
    words += ["--image-size", "96"] * (options.network == "imagenet")
    if on_cpu and images > FEW_IMAGES and options.train_fraction == 1:
        words += ["--train-fraction", f"{SMALL_RUN_IMAGES / images:.1g}"]
    words += ["--epochs", "15", "--global-batch-size", str(min(32, images)), "--peak-lr", "0.05"]
    return shlex.join([*words, "--save", "runs/small"])


def first_run_advice(request: Request, experiment: Experiment, device: torch.device) -> list[str]:
    options, images = experiment.options, experiment.data.counts["train"]
    paper, on_cpu = PUBLISHED.get(options.recipe), device.type == "cpu"
    sized = {"init_channels", "layers"} & request.given.keys()
    if paper is None or sized or options.max_steps or options.dry_run is not None:
        return []
    few = paper.data == "ImageNet" and images < FEW_IMAGES
    if not (few or on_cpu):
        return []
    why = f"{images:,} images are few" if few else "A CPU is slow"
    return [
        f"{why} for the recipe {options.recipe}; --dry-run estimates its time. Fine-tune a trained "
        "network (--arch timm/resnet18.a1_in1k --pretrained), or start with a small one:",
        f"  {_small_command(request, experiment, on_cpu)}",
    ]
