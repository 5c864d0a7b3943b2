"""Declares every option of a training run, as dataclass fields.

The flags, --help and the keys of config files are generated from these fields. Each field also says
whether the option may change when a run resumes, and whether it matters when runs are compared.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from hvdarts.config.papers import (
    LATEST_VERSION,
    PAPER_SETTINGS,
    SUPERSEDED_TRAINING,
    PaperSettings,
    SupersededRecipe,
)
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.utils.errors import UsageError
from hvdarts.utils.option_rules import Compare, Resume, Trait
from hvdarts.utils.options import format_value, option

SMALL_RECIPE = "small"
RECIPES = (
    "msr-darts",
    "darts",
    "pdarts",
    "pc-darts",
    "drnas",
    "cifar10",
    "nb201",
    "horovod",
    SMALL_RECIPE,
    "fast",
    "finetune",
    "demo",
)

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 16, 4096
CLASS_FOLDERS, CLASS_ORDERS = ("outer", "inner", "both", "none", "literal"), ("number", "text")
PRECISIONS, KERNELS = ("auto", "fp32", "bf16", "fp16"), ("auto", "fused", "torch")

# Flags of other training scripts that hvdarts refuses, and what to do instead.
REFUSED_FLAGS = {
    "--parallel": "For several GPUs, run: horovodrun -np N python train.py",
    "--tmp-data-dir": "Pass --data with the folder that holds train/ and val/.",
    "--lr": "Pass --peak-lr for the global learning rate, or --learning-rate for one worker's.",
    "--cutout-length": "Give the length to --cutout, as in --cutout 16.",
    **dict.fromkeys(
        ("--cifar100", "--set", "--dataset"),
        "Give the data set's folder to --data. The papers train CIFAR-100 with --recipe cifar10 "
        "--mean 0.5071 0.4867 0.4408 --std 0.2675 0.2565 0.2761.",
    ),
    **dict.fromkeys(
        ("--model-path", "--evaluate"),
        "Fine-tune from weights with --init-from FILE, or score them with infer.py --checkpoint.",
    ),
    **dict.fromkeys(
        ("--gpus", "--world-size", "--local-rank", "--dist-url", "--multiprocessing-distributed"),
        "The launcher sets up the processes: horovodrun -np N python train.py",
    ),
    "--amp": "Mixed precision is the default on a GPU; see --precision.",
    "--start-epoch": "The same command resumes; for another program's run, pass --resume FILE.",
    "--use-adasum": (
        "Adasum leaves no averaged gradient to clip. For large batches, use --warmup-epochs."
    ),
}


@dataclass(frozen=True, kw_only=True)
class MachineOptions:
    """Options for devices, data-loader processes and timeouts, which several commands share."""

    cuda: bool = option(
        True, "Use GPUs when there are any.", Resume.PER_LAUNCH, Compare.NEVER, section="machine"
    )
    gpu: int | None = option(
        None, "The index of the GPU to use in a single-process run.",
        Resume.PER_LAUNCH, Compare.NEVER, min=0,
    )  # fmt: skip
    num_workers: int | None = option(
        None, "Data loader processes for each rank. Default: the rank's share of the cores.",
        Resume.PER_LAUNCH, Compare.NEVER, min=0, max=1024,
    )  # fmt: skip
    workers: int | None = option(
        None, "Data loader processes on each machine, divided among its ranks.",
        Resume.PER_LAUNCH, Compare.NEVER, min=0, max=4096,
    )  # fmt: skip
    timeout: float = option(
        600.0,
        "Fail the job, or the trial of the fused kernels, after this many seconds without "
        "progress.",
        Resume.MAY_CHANGE, Compare.NEVER, Trait.NEEDED_AT_START, above=0, max=1e9,
    )  # fmt: skip
    start_timeout: float = option(
        3600.0, "As --timeout, for start-up, the first batch and waiting for the disk.",
        Resume.MAY_CHANGE, Compare.NEVER, Trait.NEEDED_AT_START, above=0, max=1e9,
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Options that say where the images are and how they are split."""

    data: str | None = option(
        None, "The data set. Default: $HVDARTS_DATA.",
        Resume.DATA_PATH, Compare.BY_CONTENT, Trait.NEEDED_AT_START, section="data",
    )  # fmt: skip
    train_dir: str | None = option(
        None, "Training images, in a folder for each class.",
        Resume.DATA_PATH, Compare.BY_CONTENT, Trait.NEEDED_AT_START, metavar="DIR",
    )  # fmt: skip
    val_dir: str | None = option(
        None, "Validation images, in a folder for each class.",
        Resume.DATA_PATH, Compare.BY_CONTENT, Trait.NEEDED_AT_START, metavar="DIR",
    )  # fmt: skip
    val_labels: str | None = option(
        None, "Labels for a validation folder that has no class folders.",
        Resume.DATA_PATH, Compare.BY_CONTENT, Trait.NEEDED_AT_START, metavar="FILE",
    )  # fmt: skip
    val_fraction: float = option(
        0.1, "Fraction of the images to hold out if the data has no validation split.",
        Trait.NEEDED_AT_START, above=0, below=1,
    )  # fmt: skip
    val_from_train: float | None = option(
        None,
        "Validate on this fraction of the training images, and keep the data's validation split "
        "as the test set.",
        Trait.NEEDED_AT_START, above=0, below=1,
    )  # fmt: skip
    group_by: str | None = option(
        None,
        "What makes images related, so that they are held out together: a manifest's column, "
        "folder, a regular expression over the path, or none. Default: a column such as "
        "patient_id, a folder between the class and its images, or Roboflow's file names.",
        Resume.KEPT_UNLESS_NAMED, Compare.BY_CONTENT, Trait.NEEDED_AT_START,
        metavar="COLUMN|folder|PATTERN|none",
    )  # fmt: skip
    classes: str | None = option(
        None, "Use only this many classes, or those that a file lists.",
        Trait.NEEDED_AT_START, metavar="N|FILE",
    )  # fmt: skip
    train_fraction: float = option(
        1.0, "Train on this fraction of each class.", Trait.NEEDED_AT_START, above=0, max=1
    )
    class_folders: str | None = option(
        None, "Which level of nested folders gives the classes; see docs/data.md.",
        Trait.NEEDED_AT_START, choices=CLASS_FOLDERS,
    )  # fmt: skip
    class_order: str | None = option(
        None,
        "How to sort numbered classes: by number (0 1 2, the default), or as text (0 1 10, as "
        "ImageFolder does).",
        Trait.NEEDED_AT_START, choices=CLASS_ORDERS,
    )  # fmt: skip
    encoding: str | None = option(
        None, "The encoding of label files that are neither UTF-8 nor UTF-16, such as cp1252.",
        Resume.KEPT_UNLESS_NAMED, Compare.BY_CONTENT, Trait.NEEDED_AT_START, metavar="NAME",
    )  # fmt: skip
    exif: bool | None = option(
        None, "Rotate photos as their EXIF tags say. Default: on, except for ImageNet.",
        Trait.DEFINES_SUPERNET,
    )  # fmt: skip
    max_damaged: float = option(
        1.0, "Stop when more than this percentage of the images cannot be read.",
        Resume.MAY_CHANGE, Compare.NEVER, Trait.NEEDED_AT_START, min=0, max=100,
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class NetworkOptions:
    """Options for the network's stem, width, depth, input size and user-defined operations."""

    operations: str | None = option(
        None, "Import user-defined operations from this file's OPS dictionary.",
        Resume.PER_LAUNCH, Compare.BY_CONTENT, Trait.CELL_NETWORKS_ONLY,
        section="network", metavar="FILE.py",
    )  # fmt: skip
    network: str | None = option(
        None,
        "The stem and head around the cells. Default: cifar if all image files have one size of "
        "64 px or less, otherwise imagenet.",
        Trait.DEFINES_SUPERNET, choices=("imagenet", "cifar"),
    )  # fmt: skip
    init_channels: int = option(
        48, "Number of channels in the first cells.",
        Trait.CELL_NETWORKS_ONLY, Trait.DEFINES_SUPERNET, min=2, max=4096,
    )  # fmt: skip
    layers: int = option(
        14, "Number of cells.", Trait.CELL_NETWORKS_ONLY, Trait.DEFINES_SUPERNET, min=1, max=1000
    )
    image_size: int | None = option(
        None, "The network's input size in pixels. Default: 224, or the size of small images.",
        Trait.DEFINES_SUPERNET, min=MIN_IMAGE_SIZE, max=MAX_IMAGE_SIZE,
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class CellOptions:
    """Options that choose the cell or baseline network to train."""

    arch: str = option(
        "MSRDARTS",
        "The cell or network to train: a name from genotypes.py, Genotype(...) or NAS-Bench-201 "
        "text, a log, FILE.py:NAME, JSON, a search's folder, resnet50, or timm/NAME.",
        Resume.SAME_CONTENT, Compare.BY_CONTENT,
    )  # fmt: skip
    pretrained: bool = option(
        False, "Download the weights of --arch timm/NAME, and fine-tune with their preprocessing."
    )
    max_params: str | None = option(
        None,
        "Limit on the parameters, such as 500K. The widest network that fits is trained, unless "
        "the width is given. A given network that does not fit is refused.",
        metavar="N",
    )
    max_mult_adds: str | None = option(
        None, "As --max-params, for the multiply-adds of one image, such as 600M.",
        Trait.CELL_NETWORKS_ONLY, metavar="N",
    )  # fmt: skip
    max_latency: float | None = option(
        None, "As --max-params, for one image in onnxruntime on one core of this machine.",
        above=0, metavar="MS",
    )  # fmt: skip
    auxiliary: bool = option(True, "Train with the auxiliary head.", Trait.CELL_NETWORKS_ONLY)
    variant: str = option(
        "plain", "Add BatchNorm to the auxiliary head or after pooling, as some papers do.",
        Trait.CELL_NETWORKS_ONLY, choices=("plain", "aux_bn", "pool_bn"),
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Options for a run's recipe, folder, seed and length."""

    recipe: str | None = option(
        None,
        "A named set of defaults. Default: small for under 100,000 training images, msr-darts for "
        "more, and demo when there is no data.",
        section="run", choices=RECIPES,
    )  # fmt: skip
    recipe_version: int | None = option(
        None,
        "Version 1 has the recipes finetune and fast of releases before 0.4.0, and msr-darts as "
        "the default for any data. Default: the latest.",
        Resume.INHERITED, Compare.NEVER, min=1, max=LATEST_VERSION,
    )  # fmt: skip
    config: str | None = option(
        None, "Read options from this TOML file. Flags override the file.",
        Resume.COMMAND_LINE_ONLY, Compare.NEVER, metavar="FILE",
    )  # fmt: skip
    save: str | None = option(
        None, "The run folder. Default: runs/CELL-RECIPE-seedN.",
        Resume.COMMAND_LINE_ONLY, Compare.NEVER, metavar="DIR",
    )  # fmt: skip
    resume: str | None = option(
        None,
        "Resume with the stored settings, and fail if there is no checkpoint. PATH is a "
        "checkpoint or a run folder, by default that of --save.",
        Resume.COMMAND_LINE_ONLY, Compare.NEVER, bare="", metavar="PATH",
    )  # fmt: skip
    resume_dir: str | None = option(
        None, "The same as --resume DIR.", Resume.COMMAND_LINE_ONLY, Compare.NEVER, metavar="DIR"
    )
    init_from: str | None = option(
        None, "Fine-tune: start from these weights, with the finetune recipe.", metavar="FILE"
    )
    name: str | None = option(
        None, "The run's label in reports.", Resume.KEPT_UNLESS_NAMED, Compare.NEVER, metavar="TEXT"
    )
    note: str | None = option(
        None, "A note to write into the log.", Resume.MAY_CHANGE, Compare.NEVER, metavar="TEXT"
    )
    seed: int = option(
        0, "Seed for the initial weights, the data order and the augmentation.",
        Resume.FIXED, Compare.NEVER, min=0,
    )  # fmt: skip
    epochs: int = option(
        300, "Number of epochs, including warm-up.",
        Resume.MAY_CHANGE, Compare.BY_VALUE, Trait.SETS_OTHER_OPTIONS, min=1,
    )  # fmt: skip
    dry_run: int | None = option(
        None,
        "Show the plan for N workers and estimate time, memory and disk, without writing "
        "anything.",
        Resume.COMMAND_LINE_ONLY, Compare.NEVER, min=0, max=100_000, bare="0",
    )  # fmt: skip
    max_steps: int | None = option(
        None, "Validate, save and stop at this step, to try a command out.",
        Resume.PER_LAUNCH, Compare.NEVER, min=1,
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class LearningOptions:
    """Options for the batch size, learning-rate schedule, optimizer and augmentation."""

    batch_size: int = option(
        128, "Images in one micro-batch of one worker.",
        Resume.MAY_CHANGE, Compare.BY_EFFECT, Trait.SETS_OTHER_OPTIONS,
        section="batch and learning rate, per worker", min=2,
    )  # fmt: skip
    learning_rate: float | None = option(
        None,
        "Learning rate for one micro-batch. It is multiplied by the number of workers and by "
        "--batches-per-allreduce.",
        aliases=("base_lr",), above=0,
    )  # fmt: skip
    batches_per_allreduce: int | None = option(
        None, "Micro-batches whose gradients are accumulated in each step.",
        Trait.SETS_OTHER_OPTIONS, min=1,
    )  # fmt: skip

    global_batch_size: int | None = option(
        None, "Images in one step, over all workers. --batch-size is then the largest micro-batch.",
        section="batch and learning rate, global", min=2,
    )  # fmt: skip
    peak_lr: float | None = option(None, "The learning rate after warm-up.", above=0)

    scheduler: str = option(
        "cosine",
        "How the learning rate decays. triangular falls linearly at every step, and the others "
        "fall once an epoch.",
        section="schedule", choices=("cosine", "linear", "triangular", "step", "multistep"),
        aliases=("lr_scheduler",),
    )  # fmt: skip
    warmup_epochs: float = option(
        0.0,
        "Epochs of learning-rate warm-up. The recipe's value is scaled if you change --epochs.",
        min=0,
    )
    warmup: str = option(
        "smooth",
        "Whether the learning rate rises at every step (smooth), once an epoch (stairs), or once "
        "an epoch while the decay already applies (decaying-stairs).",
        choices=("smooth", "stairs", "decaying-stairs"),
    )
    warmup_from: float | None = option(
        None,
        "Fraction of the peak learning rate at which a smooth warm-up starts. Default: 1/workers.",
        Trait.NOT_IN_PAPERS, min=0, max=1,
    )  # fmt: skip
    gamma: float | None = option(
        None,
        "Factor of each drop in the learning rate. Default: 0.97 for step, 0.1 for multistep.",
        above=0, max=1,
    )  # fmt: skip
    learning_rate_min: float = option(
        0.0,
        "The learning rate at the end of the decay. Where --global-batch-size scales the peak "
        "learning rate, it scales the recipe's value of this option too.",
        min=0,
    )
    decay_period: int = option(1, "Epochs between two drops of --scheduler step.", min=1)
    milestones: tuple[int, ...] = option(
        (30, 60, 80), "The epochs at which --scheduler multistep drops the learning rate.", min=1
    )

    optimizer: str = option(
        "sgd",
        "The optimizer of the weights. muon is for train.py, and leaves the classifier, biases and "
        "BatchNorm layers to SGD.",
        section="optimizer and loss", choices=("sgd", "adam", "adamw", "muon"),
    )  # fmt: skip
    momentum: float = option(0.9, "SGD's momentum, or Adam's first beta.", min=0, below=1)
    nesterov: bool = option(False, "Nesterov momentum, for SGD.")
    weight_decay: float = option(3e-5, "Weight decay.", aliases=("wd",), min=0)
    decay_norms: bool = option(True, "Apply weight decay to BatchNorm parameters and biases too.")
    grad_clip: float = option(
        5.0, "Clip the averaged gradient to this norm; 0 turns clipping off.", min=0
    )
    label_smooth: float = option(
        0.1, "Label smoothing: the probability mass that is spread over all classes.",
        aliases=("label_smoothing",), min=0, below=1,
    )  # fmt: skip

    crop_scale: float = option(
        0.08, "Smallest fraction of the image's area in a random crop.",
        section="augmentation", above=0, max=1,
    )  # fmt: skip
    pad: int = option(
        4, "Padding before the random crop of the CIFAR network.",
        Trait.DEFINES_SUPERNET, min=0, max=64,
    )  # fmt: skip
    flip: bool | None = option(
        None, "Flip half the images horizontally. Default: on, except for idx files."
    )
    color_jitter: tuple[float, ...] = option(
        (0.4, 0.4, 0.4, 0.2), "Jitter of brightness, contrast, saturation and hue; 0 turns it off.",
        min=0,
    )  # fmt: skip
    auto_augment: str | None = option(
        None, "RandAugment, TrivialAugment, or an AutoAugment policy.",
        choices=("rand", "trivial", "imagenet", "cifar10"),
    )  # fmt: skip
    balance: bool = option(False, "Sample every class equally often.")
    cutout: int = option(
        0, "Cutout: blank out a random square with this side in pixels.", min=0, bare="16"
    )
    mixup: float = option(0.0, "Mixup's alpha; 0 turns it off.", min=0, bare="0.2")
    cutmix: float = option(0.0, "CutMix's alpha; 0 turns it off.", min=0, bare="1")
    mean: tuple[float, ...] = option(
        (0.485, 0.456, 0.406), "Mean of red, green and blue, for normalisation.",
        Trait.DEFINES_SUPERNET,
    )  # fmt: skip
    std: tuple[float, ...] = option(
        (0.229, 0.224, 0.225), "Standard deviation of red, green and blue, for normalisation.",
        Trait.DEFINES_SUPERNET, above=0,
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TechniqueOptions:
    """Options for training techniques such as EMA and drop-path, which search.py does not use."""

    muon_lr: float = option(
        0.05,
        "Muon's peak learning rate: about the fraction of its norm by which a weight moves in a "
        "step. It is not scaled with the batch size.",
        section="training aids", above=0, max=1,
    )  # fmt: skip
    bias_lr: float | None = option(
        None, "SGD's peak learning rate for the biases. Default: that of --peak-lr.", above=0
    )
    linear_probe: bool = option(
        False,
        "Before the first epoch, fit the classifier on frozen features and validate it. The "
        "finetune recipe does so if the classifier is new.",
    )
    freeze_epochs: int = option(
        0, "Train only the classifier for this many epochs at the start.", min=0
    )
    freeze_batch_norm: str = option(
        "with-body",
        "When BatchNorm keeps its stored statistics in training. with-body means during "
        "--freeze-epochs.",
        choices=("with-body", "always", "never"),
    )
    ema: float = option(
        0.0, "Validate and save an exponential moving average of the weights, with this decay.",
        min=0, below=1, bare="0.9998",
    )  # fmt: skip
    auxiliary_weight: float = option(
        0.4, "Weight of the auxiliary loss.", Trait.CELL_NETWORKS_ONLY, min=0
    )
    drop_path_prob: float = option(
        0.0, "The drop-path probability of the cells rises linearly from 0 towards this value.",
        Trait.CELL_NETWORKS_ONLY, min=0, below=1,
    )  # fmt: skip
    start_size: float = option(
        1.0, "Progressive resizing: start at this fraction of --image-size.", above=0, max=1
    )
    growth_epochs: int | None = option(
        None,
        "With --start-size: the run length that the resizing schedule assumes. Default: the "
        "--epochs with which the run was first started.",
        Resume.INHERITED, min=1,
    )  # fmt: skip
    schedule_version: int = option(
        2,
        "Version 1 repeats the schedule of hvdarts 0.1.0, whose last epoch could have a learning "
        "rate of 0.",
        Resume.INHERITED, Trait.NOT_IN_PAPERS, choices=(1, 2),
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class OperatingOptions:
    """Options for a run's numerical precision, speed, logging and checkpoints."""

    precision: str = option(
        "auto", "The precision of training. Validation is always fp32.",
        Resume.MAY_CHANGE, Compare.BY_VALUE, section="speed", choices=PRECISIONS,
    )  # fmt: skip
    cuda_graphs: bool = option(
        True, "On a GPU, replay forward and backward as one CUDA graph.",
        Resume.KEPT_UNLESS_NAMED, Compare.NEVER,
    )  # fmt: skip
    self_test: bool | None = option(
        None, "Test each kind of operation against float64 at the start. Default: on a GPU.",
        Resume.PER_LAUNCH, Compare.NEVER,
    )  # fmt: skip
    profile: bool = option(
        False, "Write a PyTorch trace of a few steps to the run folder.",
        Resume.PER_LAUNCH, Compare.NEVER,
    )  # fmt: skip
    fp16_allreduce: bool = option(
        False, "Send gradients as fp16.", Resume.MAY_CHANGE, Compare.BY_VALUE
    )
    gradient_predivide_factor: float = option(
        1.0,
        "Divide gradients by this before an fp16 sum, against overflow. NCCL already divides "
        "first.",
        Resume.MAY_CHANGE, Compare.BY_VALUE, above=0,
    )  # fmt: skip
    allow_no_nccl: bool = option(
        False, "Allow several GPUs without NCCL, which is slow.",
        Resume.MAY_CHANGE, Compare.NEVER, Trait.NEEDED_AT_START,
    )  # fmt: skip
    val_batch_size: int = option(
        128, "Images in one validation batch.", Resume.MAY_CHANGE, Compare.NEVER, min=1
    )

    report_freq: int = option(
        100, "Print a progress line at least every N steps.",
        Resume.MAY_CHANGE, Compare.NEVER, section="logging and saving", min=1,
    )  # fmt: skip
    log_dir: str | None = option(
        None, "The folder for TensorBoard events. Default: the run folder.",
        Resume.MAY_CHANGE, Compare.NEVER,
    )  # fmt: skip
    wandb: str | None = option(
        None, "Also log to Weights & Biases.", Resume.MAY_CHANGE, Compare.NEVER, metavar="PROJECT"
    )
    eval_steps: int | None = option(
        None, "Also validate every N steps.", Resume.MAY_CHANGE, Compare.BY_VALUE, min=1
    )
    checkpoint_steps: int | None = option(
        None, "Also save every N steps.", Resume.MAY_CHANGE, Compare.NEVER, min=1
    )
    checkpoint_minutes: float = option(
        15.0, "Also save every N minutes; 0 turns this off.",
        Resume.MAY_CHANGE, Compare.NEVER, min=0,
    )  # fmt: skip
    keep_checkpoints: int = option(
        2, "Number of recent checkpoints to keep.",
        Resume.MAY_CHANGE, Compare.NEVER, min=1, max=1000,
    )  # fmt: skip
    checkpoint_format: str | None = option(
        None,
        "Also keep every epoch's checkpoint, under a name such as {exp}/epoch-{epoch}.pth.tar.",
        Resume.MAY_CHANGE, Compare.NEVER, metavar="PATTERN",
    )  # fmt: skip
    accept_changed_data: bool = option(
        False,
        "Resume although the images have changed, or use a pack whose source images have changed.",
        Resume.COMMAND_LINE_ONLY, Compare.NEVER,
    )  # fmt: skip
    accept_changed_code: bool = option(
        False, "Continue although a file of --operations or --method has changed.",
        Resume.COMMAND_LINE_ONLY, Compare.NEVER,
    )  # fmt: skip
    time_limit: str | None = option(
        None,
        "Save and stop before this much time has passed: 90s, 30m, 12h or D-HH:MM:SS. Default: "
        "the Slurm job's limit.",
        Resume.PER_LAUNCH, Compare.NEVER, metavar="TIME",
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class KernelOptions:
    """Options that choose which implementation of the cells' layers train.py runs."""

    kernels: str = option(
        "auto",
        "On a GPU, auto uses the fused kernels if a trial shows that they are correct and faster "
        "than torch's layers.",
        Resume.PER_LAUNCH, Compare.NEVER, section="kernels", choices=KERNELS,
    )  # fmt: skip
    compile: bool = option(
        False, "Use torch.compile; it costs minutes at every start.",
        Resume.MAY_CHANGE, Compare.NEVER,
    )  # fmt: skip
    grad_checkpointing: bool = option(
        False, "Save memory by recomputing each cell in the backward pass.",
        Resume.MAY_CHANGE, Compare.NEVER,
    )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class SharedOptions(
    MachineOptions, OperatingOptions, LearningOptions, NetworkOptions, DataOptions, RunOptions
):
    """The options that train.py and search.py share. Each script adds its own in a subclass."""

    command: ClassVar[str] = "another command"
    default_recipe: ClassVar[str]
    init_recipe: ClassVar[str | None] = None  # The default with --init-from or --pretrained.
    recipe_folder: ClassVar[Path] = Path(__file__).with_name("recipes")
    stored_config_keys: ClassVar[frozenset[str]]  # Only a run's own config.toml has all of these.
    recipes_without_data: ClassVar[tuple[str, ...]] = ()
    papers: ClassVar[Mapping[str, PaperSettings]]
    superseded: ClassVar[Mapping[tuple[str, int | None], SupersededRecipe]] = {}
    # Further TensorBoard curves: each has a tag, a key of the epoch's metrics, and a scale factor.
    curves: ClassVar[tuple[tuple[str, str, float], ...]] = ()

    @staticmethod
    def resolved_type() -> type["ResolvedOptions"]:
        raise NotImplementedError

    @staticmethod
    def expand_shorthands(overrides: dict[str, Any]) -> dict[str, Any]:
        """Override this to expand one option that the user set into several options.

        For example, search.py turns `--method FILE.py` into `method` and `method_file`.
        """
        return overrides

    @staticmethod
    def variant(recipe: str, given: dict[str, Any], large: bool) -> str:
        """Override this to swap the --recipe preset for a variant that suits the run.

        For example, search.py returns "pc-darts-imagenet" for "pc-darts" on a large data set.
        `given` holds the option values that the user set.
        """
        return recipe

    @staticmethod
    def has_versions(values: Mapping[str, Any]) -> bool:
        """Override this to return whether a run with these option `values` has a revised recipe."""
        return False

    @staticmethod
    def add_implied_values(
        values: dict[str, Any],
        stated: dict[str, Any],  # The values that came from the user or a checkpoint.
        flags: dict[str, Any],  # Only the values from the command line.
    ) -> dict[str, Any]:
        """Override this to return the option `values` with any options that they imply added.

        For example, search.py's --space implies --candidates.
        """
        return values


@dataclass(frozen=True, kw_only=True)
class ResolvedOptions(SharedOptions):
    """A run's final options, including the defaults that depend on the data or worker count."""

    recipe: str = field()
    network: str = field()
    image_size: int = field()
    global_batch_size: int = field()
    peak_lr: float = field()
    warmup_from: float = field()
    gamma: float = field()
    flip: bool = field()
    exif: bool = field()
    unresolved_type: ClassVar[type[SharedOptions]]  # The class of these options before resolving.

    @staticmethod
    def for_command(command: str) -> type["ResolvedOptions"]:
        """Return the `ResolvedOptions` subclass for a command, such as "train" or "search".

        If no such subclass has been imported, return `ResolvedOptions` itself.
        """
        return next(
            (
                subclass
                for subclass in ResolvedOptions.__subclasses__()
                if subclass.command == command
            ),
            ResolvedOptions,
        )

    def check(self) -> None:
        """Override this to raise a UsageError when a subclass's options conflict."""

    def format_option(self, name: str) -> str:
        """Return the value of the option `name` as a user would type it."""
        value = getattr(self, name)
        return format_value((value or 1) if name == "recipe_version" else value)

    def has_paper_dataset(self, counts: dict[str, int], paper: dict[str, int]) -> bool:
        """Return whether the run has as many classes and images as the paper it reproduces.

        `counts` holds the run's numbers, and `paper` holds the paper's.
        """
        return counts == paper

    def extra_departures(self, paper: Any) -> list[tuple[str, Any, Any]]:
        """Override this to compare more settings between a run and the paper it reproduces.

        `paper` holds the option values that the paper used. Return a (label, the run's value, the
        paper's value) tuple for each setting. The caller reports the settings that differ.
        """
        return []


# --help lists the fields in the reverse order of the base classes.
@dataclass(frozen=True, kw_only=True)
class TrainOptions(
    ExchangeOptions,
    SharedOptions,
    MachineOptions,
    KernelOptions,
    OperatingOptions,
    TechniqueOptions,
    LearningOptions,
    CellOptions,
    NetworkOptions,
):
    """All the options of train.py."""

    command, default_recipe, init_recipe, papers = "train", "msr-darts", "finetune", PAPER_SETTINGS
    superseded = SUPERSEDED_TRAINING
    stored_config_keys = frozenset({"recipe", "gamma", "max_damaged", "start_timeout", "profile"})

    @staticmethod
    def has_versions(values: Mapping[str, Any]) -> bool:
        return True

    @staticmethod
    def add_implied_values(
        values: dict[str, Any], stated: dict[str, Any], flags: dict[str, Any]
    ) -> dict[str, Any]:
        values = {"recipe_version": LATEST_VERSION} | values
        implied: dict[str, Any] = {}
        if values["recipe_version"] is None and values.get("freeze_epochs"):
            implied["freeze_batch_norm"] = "never"
        shapes_auxiliary = "auxiliary_weight" in stated or stated.get("variant") == "aux_bn"
        if shapes_auxiliary and values["recipe"] in (SMALL_RECIPE, "fast"):
            implied["auxiliary"] = True
        return values | {name: value for name, value in implied.items() if name not in stated}

    @staticmethod
    def resolved_type() -> type[ResolvedOptions]:
        return ResolvedTraining


@dataclass(frozen=True, kw_only=True)
class ResolvedTraining(ResolvedOptions, TrainOptions):
    """The final options of train.py, with every default filled in."""

    unresolved_type = TrainOptions

    def check(self) -> None:
        if self.freeze_epochs > self.epochs:
            raise UsageError(
                "--freeze-epochs is longer than the whole run. Lower it, or raise --epochs."
            )
        if self.optimizer == "muon" and not self.momentum:
            raise UsageError("--optimizer muon needs momentum. Raise --momentum.")
        if self.bias_lr and self.optimizer in ("adam", "adamw"):
            raise UsageError(
                f"--bias-lr is a learning rate of SGD, and does not go with --optimizer "
                f"{self.optimizer}. Leave it out, also from any --config file."
            )
        if self.freeze_batch_norm == "always" and self.kernels == "fused":
            raise UsageError(
                "--kernels fused cannot keep BatchNorm's statistics, as this run does. Leave it "
                "out, or pass --freeze-batch-norm with-body."
            )
        if self.compile and self.kernels == "fused":
            raise UsageError(
                "--compile works on torch's layers, not on --kernels fused. Leave one out."
            )

    def extra_departures(self, paper: Any) -> list[tuple[str, Any, Any]]:
        return [("cell", self.arch if "(" not in self.arch else "custom", paper.arch)]
