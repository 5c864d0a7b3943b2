"""The batch sizes, learning rates and data sets of the papers that --recipe can reproduce."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PaperSettings:
    """The batch sizes, learning rate and data set with which a paper trained its network."""

    global_batch: int
    peak_lr: float
    micro_batch: int | None  # The images that BatchNorm saw at once, if the GPU count is known.
    warms_up_above: int = 0  # The paper's script skips warm-up at this batch size or less.
    data: str = "ImageNet"


DATASET_SIZES = {
    "ImageNet": {"classes": 1000, "train": 1_281_167, "val": 50_000},
    "CIFAR-10": {"classes": 10, "train": 50_000, "val": 10_000},
}
PAPER_SETTINGS = {
    "msr-darts": PaperSettings(4096, 3.2, 128),
    "darts": PaperSettings(128, 0.1, 128),
    "pdarts": PaperSettings(1024, 0.5, 128, warms_up_above=256),
    "pc-darts": PaperSettings(1024, 0.5, 128, warms_up_above=256),
    "drnas": PaperSettings(768, 0.5, None, warms_up_above=256),
    "cifar10": PaperSettings(96, 0.025, 96, data="CIFAR-10"),
    "nb201": PaperSettings(256, 0.1, 256, data="CIFAR-10"),
}


@dataclass(frozen=True)
class SupersededRecipe:
    """An earlier version of a --recipe preset, kept so that runs started with it can resume."""

    values: dict[str, Any]  # The options that differ from today's recipe.
    warms_up_above: int = 0


LATEST_VERSION = 2  # The `recipe_version` of every recipe that has been revised.
_SGD_WITH_COSINE = {"optimizer": "sgd", "scheduler": "cosine", "warmup_from": None}
SUPERSEDED_TRAINING: dict[tuple[str, int | None], SupersededRecipe] = {  # By recipe and version.
    ("finetune", None): SupersededRecipe(
        _SGD_WITH_COSINE
        | {"peak_lr": 0.01, "warmup_epochs": 0.5, "crop_scale": 0.35, "linear_probe": False}
        | {"freeze_epochs": 1, "freeze_batch_norm": "with-body"}
    ),
    ("fast", None): SupersededRecipe(
        _SGD_WITH_COSINE
        | {"bias_lr": None, "warmup_epochs": 5.0, "auxiliary": True}
        | {"crop_scale": 0.08, "color_jitter": (0.4, 0.4, 0.4, 0.2)}
    ),
}
