"""The options of infer.py."""

from dataclasses import dataclass

from hvdarts.config.options import DataOptions, MachineOptions
from hvdarts.utils.options import option


@dataclass(frozen=True, kw_only=True)
class OwnOptions:
    checkpoint: str | None = option(
        None,
        "A checkpoint, or a .safetensors or .onnx export.",
        section="network",
        aliases=("model_path",),
        metavar="FILE",
    )
    arch: str | None = option(None, "The cell, for a checkpoint from another program.")
    operations: str | None = option(None, "The network's own operations.", metavar="FILE.py")
    accept_changed_code: bool = option(False, "Use --operations although it has changed.")
    image_size: int | None = option(None, "Default: the checkpoint's.", least=28, most=4096)
    mean: tuple[float, ...] = option((), "Of red, green and blue. Default: the checkpoint's.")
    std: tuple[float, ...] = option((), "The same for the standard deviation.", above=0)
    batch_size: int | None = option(
        None, "Default: the run's, which repeats its score exactly.",
        aliases=("val_batch_size",), least=1,
    )  # fmt: skip
    fold: bool | None = option(
        None,
        "Fold BatchNorm: faster, and equal to rounding. Default: on for images, off for --data.",
    )
    output: str | None = option(
        None, "A .json file for a score; .csv or .jsonl for predictions.",
        section="results", metavar="FILE",
    )  # fmt: skip
    split: str = option("val", "The images of --data to score.", choices=("train", "val", "test"))
    top_k: int = option(5, "Labels to give for each image.", least=1)
    features: str | None = option(None, "Save each image's pooled features.", metavar="FILE.npy")
    per_class: bool = option(False, "Add each class's accuracy, and the most confused pairs.")
    outputs: str = option(
        "all", "Score over all outputs, or those of the classes in the data.",
        choices=("all", "present"),
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class InferOptions(MachineOptions, DataOptions, OwnOptions):
    """Fields come in the reverse order of the bases, which is the order of --help."""


# Flags of the DARTS family's test scripts.
RETIRED = {
    **dict.fromkeys(
        ("--auxiliary", "--layers", "--init-channels"),
        "The --checkpoint gives the width, the depth and the auxiliary head, and --arch the cell. "
        "Leave out --auxiliary, --layers and --init-channels.",
    ),
    **dict.fromkeys(
        ("--drop-path-prob", "--cutout", "--cutout-length", "--seed", "--report-freq"),
        "It changes no score of a --checkpoint. Leave it out.",
    ),
    **dict.fromkeys(("--cifar100", "--set", "--tmp-data-dir"), "Give the set's folder to --data."),
}
