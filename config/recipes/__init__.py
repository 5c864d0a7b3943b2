"""The recipes in this folder, and what their papers ran."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from config.options import Options
from utils.options import read_toml


@dataclass(frozen=True)
class Published:
    global_batch: int
    peak_lr: float
    per_pass: int | None  # Images that one BatchNorm pass saw, where the GPU count is known.
    warms_up_above: int = 0  # The paper's script skips warm-up at this batch or less.
    data: str = "ImageNet"


DATA = {
    "ImageNet": {"classes": 1000, "train": 1_281_167, "val": 50_000},
    "CIFAR-10": {"classes": 10, "train": 50_000, "val": 10_000},
}
PUBLISHED = {
    "msr-darts": Published(4096, 3.2, 128),
    "darts": Published(128, 0.1, 128),
    "pdarts": Published(1024, 0.5, 128, warms_up_above=256),
    "pc-darts": Published(1024, 0.5, 128, warms_up_above=256),
    "drnas": Published(768, 0.5, None, warms_up_above=256),
    "cifar10": Published(96, 0.025, 96, data="CIFAR-10"),
}


_FIRST_ORDER = Published(64, 0.025, 64, data="CIFAR-10")
SEARCHES = {
    **dict.fromkeys(("darts", "darts-v2", "beta-darts"), _FIRST_ORDER),
    "pc-darts": Published(256, 0.1, 256, data="CIFAR-10"),
    "pc-darts-imagenet": Published(1024, 0.5, 128, warms_up_above=256),
    "msr-darts": Published(128, 0.025, 128, data="CIFAR-10"),
}


@dataclass(frozen=True)
class Superseded:
    values: dict[str, Any]  # Those that were different.
    warms_up_above: int


# By recipe and `recipe_version`. A stored run resumes with the version that it began with.
SUPERSEDED: dict[tuple[str, int | None], Superseded] = {
    ("pc-darts-imagenet", None): Superseded(
        {"color_jitter": (0.4, 0.4, 0.4, 0.2), "arch_grad_clip": 0.0}, warms_up_above=0
    ),
}


def papers(asks: type[Options]) -> dict[str, Published]:
    return SEARCHES if asks.command == "search" else PUBLISHED


def read_recipe(name: str, asks: type[Options] = Options) -> dict[str, Any]:
    folder = Path(__file__).parent / ("search" if asks.command == "search" else "")
    return read_toml(asks, folder / f"{name}.toml")
