"""The command-line options of infer.py."""

from dataclasses import dataclass

from hvdarts.config.options import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE, DataOptions, MachineOptions
from hvdarts.utils.files import OVERWRITE_HELP
from hvdarts.utils.options import option

REVIEW_SUFFIXES = (".html", ".csv")


@dataclass(frozen=True, kw_only=True)
class InferOnlyOptions:
    """The options that only infer.py has: which network to load, and which results to write."""

    checkpoint: str | None = option(
        None,
        "A checkpoint, or a .safetensors or .onnx export.",
        section="network",
        aliases=("model_path",),
        metavar="FILE",
    )
    arch: str | None = option(
        None, "The network's cell. Needed only for a checkpoint from another program."
    )
    operations: str | None = option(
        None, "The Python file with the network's user-defined operations.", metavar="FILE.py"
    )
    accept_changed_code: bool = option(
        False, "Use the --operations file although it has changed since training."
    )
    accept_changed_data: bool = option(
        False, "Score a pack although its source images have changed since packing."
    )
    image_size: int | None = option(
        None,
        "The side of the input images in pixels. Default: the checkpoint's.",
        min=MIN_IMAGE_SIZE,
        max=MAX_IMAGE_SIZE,
    )
    mean: tuple[float, ...] = option(
        (), "The red, green and blue means for normalisation. Default: the checkpoint's."
    )
    std: tuple[float, ...] = option(
        (), "The standard deviations for normalisation. Default: the checkpoint's.", above=0
    )
    batch_size: int | None = option(
        None, "Images per batch. Default: as in the run's validation, to repeat its score exactly.",
        aliases=("val_batch_size",), min=1,
    )  # fmt: skip
    fold: bool | None = option(
        None,
        "Fold BatchNorm into the convolutions, which is faster and differs only by rounding. "
        "Default: on for labelling images, off for scoring --data.",
    )
    output: str | None = option(
        None,
        "The file to write. With --data: .json for the score, .html for a page of the mistakes, or "
        ".csv for every image's prediction. With images to label: .csv or .jsonl.",
        section="results", metavar="FILE",
    )  # fmt: skip
    overwrite: bool = option(False, OVERWRITE_HELP)
    split: str = option("val", "The split of --data to score.", choices=("train", "val", "test"))
    top_k: int = option(5, "The number of labels to predict for each image.", min=1)
    features: str | None = option(None, "Save each image's pooled features.", metavar="FILE.npy")
    per_class: bool = option(
        False, "Also report each class's accuracy, and the pairs of classes most often confused."
    )
    outputs: str = option(
        "all", "Let the network predict all of its classes, or only those present in the data.",
        choices=("all", "present"),
    )  # fmt: skip


# --help lists the options of the last base class first.
@dataclass(frozen=True, kw_only=True)
class InferOptions(MachineOptions, DataOptions, InferOnlyOptions):
    """All options of infer.py."""

    @property
    def writes_review(self) -> bool:
        """Whether --output names a review of the predictions, when --data is scored."""
        return (self.output or "").lower().endswith(REVIEW_SUFFIXES)


# Flags of the original DARTS test scripts that infer.py rejects, each with what to do instead.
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
