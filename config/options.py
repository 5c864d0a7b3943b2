"""Every option of a training run. Flags, --help, recipes and config.toml derive from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from hvdarts.config.papers import PUBLISHED, Published, Superseded
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import option

RECIPES = (
    "msr-darts",
    "darts",
    "pdarts",
    "pc-darts",
    "drnas",
    "cifar10",
    "nb201",
    "horovod",
    "fast",
    "finetune",
    "demo",
)

CLASS_FOLDERS, CLASS_ORDERS = ("outer", "inner", "both", "none", "literal"), ("number", "text")
PRECISIONS, KERNELS = ("auto", "fp32", "bf16", "fp16"), ("auto", "fused", "torch")

RETIRED = {
    "--parallel": "For several GPUs, run: horovodrun -np N python train.py",
    "--tmp-data-dir": "Pass --data with the folder that holds train/ and val/.",
    "--lr": "Pass --peak-lr for the global rate, or --learning-rate for one worker's.",
    "--cutout-length": "Give the length to --cutout, as in --cutout 16.",
    **dict.fromkeys(
        ("--cifar100", "--set", "--dataset"),
        "The files decide: give their folder to --data. The papers train CIFAR-100 with --recipe "
        "cifar10 --mean 0.5071 0.4867 0.4408 --std 0.2675 0.2565 0.2761.",
    ),
    **dict.fromkeys(
        ("--model-path", "--evaluate"),
        "Fine-tune from weights with --init-from FILE, or score them with infer.py --checkpoint.",
    ),
    **dict.fromkeys(
        ("--gpus", "--world-size", "--local-rank", "--dist-url", "--multiprocessing-distributed"),
        "The launcher decides that: horovodrun -np N python train.py",
    ),
    "--amp": "That is the default on a GPU; see --precision.",
    "--start-epoch": "The same command resumes; for another program's run, pass --resume FILE.",
    "--use-adasum": (
        "Adasum leaves no averaged gradient to clip. For large batches, use --warmup-epochs."
    ),
}


@dataclass(frozen=True, kw_only=True)
class MachineOptions:
    """Shared by every command that runs a network."""

    cuda: bool = option(True, "Use GPUs when there are any.", section="machine")
    gpu: int | None = option(None, "The GPU of a lone process.", least=0)
    num_workers: int | None = option(
        None, "Loader processes for each rank. Default: a share of the cores.", least=0, most=1024
    )
    workers: int | None = option(
        None, "Loader processes on each machine, in all.", least=0, most=4096
    )
    timeout: float = option(
        600.0, "Seconds without progress before the job, or a trial of the fused kernels, fails.",
        above=0, most=1e9,
    )  # fmt: skip
    start_timeout: float = option(
        3600.0, "The same for start-up, a first batch and a wait for the disk.", above=0, most=1e9
    )


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    data: str | None = option(None, "The data set. Default: $HVDARTS_DATA.", section="data")
    train_dir: str | None = option(None, "Class folders to train on.", metavar="DIR")
    val_dir: str | None = option(None, "Class folders to validate on.", metavar="DIR")
    val_labels: str | None = option(None, "Labels for a flat validation folder.", metavar="FILE")
    val_fraction: float = option(0.1, "Held out when the data has no split.", above=0, below=1)
    val_from_train: float | None = option(
        None, "Validate on this share of the training images; the validation set is then the test.",
        above=0, below=1,
    )  # fmt: skip
    classes: str | None = option(
        None, "Use only this many classes, or those that a file lists.", metavar="N|FILE"
    )
    train_fraction: float = option(1.0, "Train on this share of each class.", above=0, most=1)
    class_folders: str | None = option(
        None, "Which folders are the classes, where they nest; see docs/data.md.",
        choices=CLASS_FOLDERS,
    )  # fmt: skip
    class_order: str | None = option(
        None, "Of numbered classes: 0 1 2 (the default), or 0 1 10 as ImageFolder has them.",
        choices=CLASS_ORDERS,
    )  # fmt: skip
    encoding: str | None = option(
        None, "Of label files that are neither UTF-8 nor UTF-16, such as cp1252.", metavar="NAME"
    )
    exif: bool | None = option(None, "Turn photos upright. Default: on, except for ImageNet.")
    max_damaged: float = option(
        1.0, "Stop when over this percentage of the images cannot be read.", least=0, most=100
    )


@dataclass(frozen=True, kw_only=True)
class NetworkOptions:
    operations: str | None = option(
        None, "Import operations of your own from this file's OPS.", section="network",
        metavar="FILE.py",
    )  # fmt: skip
    network: str | None = option(
        None, "Default: cifar for files of 64 px or less.", choices=("imagenet", "cifar")
    )
    init_channels: int = option(48, "Width of the first cells.", least=2, most=4096)
    layers: int = option(14, "Number of cells.", least=1, most=1000)
    image_size: int | None = option(
        None, "Default: 224, or the size of small images.", least=28, most=4096
    )


@dataclass(frozen=True, kw_only=True)
class CellOptions:
    arch: str = option(
        "MSRDARTS",
        "A name from genotypes.py, Genotype(...) or NAS-Bench-201 text, a log, FILE.py:NAME, "
        "JSON, a search's folder, resnet50, or timm/NAME.",
    )
    pretrained: bool = option(
        False, "Download the weights of --arch timm/NAME, and fine-tune with their preprocessing."
    )
    max_mult_adds: str | None = option(
        None, "Take the widest network within this budget, such as 600M.", metavar="N"
    )
    auxiliary: bool = option(True, "Train with the auxiliary head.")
    variant: str = option(
        "plain", "Where a paper adds BatchNorm.", choices=("plain", "aux_bn", "pool_bn")
    )


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    recipe: str | None = option(
        None, "Default: msr-darts, or demo when there is no data.", section="run", choices=RECIPES
    )
    config: str | None = option(None, "Options as TOML; flags override it.", metavar="FILE")
    save: str | None = option(
        None, "The run folder. Default: runs/CELL-RECIPE-seedN.", metavar="DIR"
    )
    resume: str | None = option(
        None,
        "Insist on resuming, with the stored settings: the run folder, or this file or folder.",
        bare="",
        metavar="PATH",
    )
    resume_dir: str | None = option(None, "The same as --resume DIR.", metavar="DIR")
    init_from: str | None = option(
        None, "Fine-tune: start from these weights, with the finetune recipe.", metavar="FILE"
    )
    name: str | None = option(None, "The run's label in reports.", metavar="TEXT")
    note: str | None = option(None, "A label for the log.", metavar="TEXT")
    seed: int = option(0, "Seeds the weights, the order and all augmentation.", least=0)
    epochs: int = option(300, "Length of the whole run, warm-up included.", least=1)
    dry_run: int | None = option(
        None, "Write nothing: show the plan for N workers, and estimate time, memory and disk.",
        least=0, most=100_000, bare="0",
    )  # fmt: skip
    max_steps: int | None = option(
        None, "End a trial at this step: validate and save. That score can be the best.", least=1
    )


@dataclass(frozen=True, kw_only=True)
class LearningOptions:
    batch_size: int = option(
        128, "Images in one pass of one worker.", section="batch and rate, per worker", least=2
    )
    learning_rate: float | None = option(
        None, "Rate for one such pass; multiplied by workers and passes.",
        aliases=("base_lr",), above=0,
    )  # fmt: skip
    batches_per_allreduce: int | None = option(None, "Passes in each step.", least=1)

    global_batch_size: int | None = option(
        None,
        "Images in a step; --batch-size is then the most that one pass may hold.",
        section="batch and rate, global",
        least=2,
    )
    peak_lr: float | None = option(None, "The rate after warm-up.", above=0)

    scheduler: str = option(
        "cosine",
        "How the rate decays.",
        section="schedule",
        choices=("cosine", "linear", "step", "multistep"),
        aliases=("lr_scheduler",),
    )
    warmup_epochs: float = option(0.0, "Changing --epochs alone scales the recipe's.", least=0)
    warmup: str = option(
        "smooth",
        "Rise at every step, once an epoch, or once an epoch along the decay.",
        choices=("smooth", "stairs", "decaying-stairs"),
    )
    warmup_from: float | None = option(
        None, "Share of the peak at which smooth starts. Default: 1/workers.", least=0, most=1
    )
    gamma: float | None = option(
        None, "Factor of each drop. Default: 0.97 for step, 0.1 for multistep.", above=0, most=1
    )
    learning_rate_min: float = option(0.0, "The rate that the decay heads for.", least=0)
    decay_period: int = option(1, "Epochs between the drops of step.", least=1)
    milestones: tuple[int, ...] = option((30, 60, 80), "Epochs before multistep drops.", least=1)

    optimizer: str = option(
        "sgd", "The update rule.", section="optimizer and loss", choices=("sgd", "adam", "adamw")
    )
    momentum: float = option(0.9, "SGD's momentum, or Adam's first beta.", least=0, below=1)
    nesterov: bool = option(False, "Nesterov momentum, for SGD.")
    weight_decay: float = option(3e-5, "Weight decay.", aliases=("wd",), least=0)
    decay_norms: bool = option(True, "Apply weight decay to norms and biases too.")
    grad_clip: float = option(5.0, "Limit on the averaged gradient's norm; 0 for none.", least=0)
    label_smooth: float = option(
        0.1, "Target mass spread over all classes.", aliases=("label_smoothing",), least=0, below=1
    )

    crop_scale: float = option(
        0.08, "Least share of the area in a random crop.", section="augmentation", above=0, most=1
    )
    pad: int = option(4, "Padding before the random crop of the CIFAR network.", least=0, most=64)
    flip: bool | None = option(None, "Mirror half the images. Default: on, except for idx files.")
    color_jitter: tuple[float, ...] = option(
        (0.4, 0.4, 0.4, 0.2), "Brightness, contrast, saturation and hue; 0 for none.", least=0
    )
    auto_augment: str | None = option(
        None, "RandAugment, TrivialAugment, or an AutoAugment policy.",
        choices=("rand", "trivial", "imagenet", "cifar10"),
    )  # fmt: skip
    balance: bool = option(False, "Draw every class equally often.")
    cutout: int = option(0, "Side of a square to blank out.", least=0, bare="16")
    mixup: float = option(0.0, "Mixup's alpha; 0 for none.", least=0, bare="0.2")
    cutmix: float = option(0.0, "CutMix's alpha; 0 for none.", least=0, bare="1")
    mean: tuple[float, ...] = option((0.485, 0.456, 0.406), "Of red, green and blue.")
    std: tuple[float, ...] = option((0.229, 0.224, 0.225), "Of red, green and blue.", above=0)


@dataclass(frozen=True, kw_only=True)
class AidOptions:
    freeze_epochs: int = option(
        0, "Train only the classifier for the first epochs.", section="training aids", least=0
    )
    ema: float = option(
        0.0, "Score and save a moving average with this decay.", least=0, below=1, bare="0.9998"
    )
    auxiliary_weight: float = option(0.4, "Weight of the auxiliary loss.", least=0)
    drop_path_prob: float = option(0.0, "Drop-path rises towards this.", least=0, below=1)
    start_size: float = option(
        1.0, "Start on this share of the image size, and grow to all of it.", above=0, most=1
    )
    growth_epochs: int | None = option(
        None, "Grow them as in a run of this length. Default: the run's first --epochs.", least=1
    )
    schedule_version: int = option(
        2, "1 repeats hvdarts 0.1.0, whose cosine could end on an epoch at rate 0.", choices=(1, 2)
    )


@dataclass(frozen=True, kw_only=True)
class OperatingOptions:
    """How a run is carried out, logged and saved. A resumed run may change any of these."""

    precision: str = option(
        "auto", "Validation is always fp32.", section="speed", choices=PRECISIONS
    )
    cuda_graphs: bool = option(True, "On a GPU, replay forward and backward as one CUDA graph.")
    self_test: bool | None = option(
        None, "Test each kind of operation against float64 at the start. Default: on a GPU."
    )
    profile: bool = option(False, "Write a PyTorch trace of a few steps to the run folder.")
    fp16_allreduce: bool = option(False, "Send gradients as fp16.")
    gradient_predivide_factor: float = option(
        1.0, "Divide by this before an fp16 sum. NCCL already divides first.", above=0
    )
    allow_no_nccl: bool = option(False, "Use several GPUs even without NCCL, slowly.")
    val_batch_size: int = option(128, "Images in one validation pass.", least=1)

    report_freq: int = option(
        100, "Steps between progress lines, at most.", section="logging and saving", least=1
    )
    log_dir: str | None = option(None, "TensorBoard events. Default: the run folder.")
    wandb: str | None = option(None, "Also log to Weights & Biases.", metavar="PROJECT")
    eval_steps: int | None = option(None, "Also validate every N steps.", least=1)
    checkpoint_steps: int | None = option(None, "Also save every N steps.", least=1)
    checkpoint_minutes: float = option(15.0, "Also save this often; 0 for never.", least=0)
    keep_checkpoints: int = option(2, "Recent checkpoints to keep.", least=1, most=1000)
    checkpoint_format: str | None = option(
        None, "Also keep every epoch, as in {exp}/epoch-{epoch}.pth.tar.", metavar="PATTERN"
    )
    accept_changed_data: bool = option(
        False, "Resume although the images have changed, or start on a pack whose source has."
    )
    accept_changed_code: bool = option(False, "Go on although a file of your code has changed.")
    time_limit: str | None = option(
        None,
        "Save and stop in time: 90s, 30m, 12h or D-HH:MM:SS. Default: Slurm's.",
        metavar="TIME",
    )


@dataclass(frozen=True, kw_only=True)
class KernelOptions:
    """A resumed run may change these too."""

    kernels: str = option(
        "auto", "On a GPU, auto takes the fused kernels if they prove right and faster.",
        section="kernels", choices=KERNELS,
    )  # fmt: skip
    compile: bool = option(False, "Use torch.compile; it costs minutes at every start.")
    grad_checkpointing: bool = option(False, "Save memory by running each cell twice.")


@dataclass(frozen=True, kw_only=True)
class SharedOptions(
    MachineOptions, OperatingOptions, LearningOptions, NetworkOptions, DataOptions, RunOptions
):
    """Those of every command that trains. Each adds its own, and says what its recipes are."""

    command: ClassVar[str] = "another command"
    default_recipe: ClassVar[str]
    init_recipe: ClassVar[str | None] = None  # The default with --init-from or --pretrained.
    recipe_folder: ClassVar[Path] = Path(__file__).with_name("recipes")
    recipes_without_data: ClassVar[tuple[str, ...]] = ()
    papers: ClassVar[Mapping[str, Published]]
    superseded: ClassVar[Mapping[tuple[str, int | None], Superseded]] = {}
    scaled_epochs: ClassVar[tuple[str, ...]] = ()  # Whole numbers that follow --epochs.
    once_stored: ClassVar[Mapping[str, Any]] = {}  # Idle values in an earlier config.toml.
    divides_data: ClassVar[tuple[str, ...]] = ()  # Further options that say which images train.
    per_launch: ClassVar[tuple[str, ...]] = ()  # Further ones that a resume never takes over.
    rederived: ClassVar[tuple[str, ...]] = ()  # A resume may change these: no step reads them.
    known_by_content: ClassVar[tuple[str, ...]] = ()  # The provenance stands in for these.
    curves: ClassVar[tuple[tuple[str, str, float], ...]] = ()  # A tag, a row's key and a factor.

    @staticmethod
    def resolved_type() -> type["Resolved"]:
        raise NotImplementedError

    @staticmethod
    def spelled_out(layer: dict[str, Any]) -> dict[str, Any]:
        """Flags, or a config file's values, with any that stands for several replaced by them."""
        return layer

    @staticmethod
    def variant(recipe: str, given: dict[str, Any], large: bool) -> str:
        """The form of a recipe for what is `given`, on a `large` set of photos or another."""
        return recipe

    @staticmethod
    def completed(
        values: dict[str, Any], stated: dict[str, Any], flags: dict[str, Any]
    ) -> dict[str, Any]:
        """With those that follow from others. What is not `stated` is only the recipe's."""
        return values


@dataclass(frozen=True, kw_only=True)
class Resolved(SharedOptions):
    """The options of a run, with nothing left open. The others are those that were asked for."""

    recipe: str = field()
    network: str = field()
    image_size: int = field()
    global_batch_size: int = field()
    peak_lr: float = field()
    warmup_from: float = field()
    gamma: float = field()
    flip: bool = field()
    exif: bool = field()
    asked_type: ClassVar[type[SharedOptions]]

    @staticmethod
    def of_command(command: str) -> type["Resolved"]:
        """Where that command's are not imported, this class, with the shared ones."""
        return next((own for own in Resolved.__subclasses__() if own.command == command), Resolved)

    def check(self) -> None:
        """Refuse those of the command's own options that do not go together."""

    def whole_data(self, counts: dict[str, int], paper: dict[str, int]) -> bool:
        """Whether a run with these numbers of classes and images has all of its paper's data."""
        return counts == paper

    def own_departures(self, paper: Any) -> list[tuple[str, Any, Any]]:
        """What else to compare with the `paper`'s options: a name, the value here and there."""
        return []


@dataclass(frozen=True, kw_only=True)
class Options(
    ExchangeOptions,
    SharedOptions,
    MachineOptions,
    KernelOptions,
    OperatingOptions,
    AidOptions,
    LearningOptions,
    CellOptions,
    NetworkOptions,
):
    """Those of train.py. Fields come in the reverse order of the bases, as in --help."""

    command, default_recipe, init_recipe, papers = "train", "msr-darts", "finetune", PUBLISHED

    @staticmethod
    def resolved_type() -> type[Resolved]:
        return ResolvedTraining


@dataclass(frozen=True, kw_only=True)
class ResolvedTraining(Resolved, Options):
    asked_type = Options

    def check(self) -> None:
        if self.freeze_epochs > self.epochs:
            raise UsageError(
                "--freeze-epochs is longer than the whole run. Lower it, or raise --epochs."
            )
        if self.compile and self.kernels == "fused":
            raise UsageError(
                "--compile works on torch's layers, not on --kernels fused. Leave one out."
            )

    def own_departures(self, paper: Any) -> list[tuple[str, Any, Any]]:
        return [("cell", self.arch if "(" not in self.arch else "custom", paper.arch)]
