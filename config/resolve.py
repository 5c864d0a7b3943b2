"""Computes a run's final options from its recipe, config file, flags and defaults."""

import re
import string
from dataclasses import dataclass, replace

from hvdarts.config.adapting import PER_WORKER, adapt_recipe
from hvdarts.config.options import MIN_IMAGE_SIZE, ResolvedOptions, TechniqueOptions
from hvdarts.config.recipes import read_recipe
from hvdarts.config.request import Overrides, RunRequest
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import (
    NAMES,
    check_exchange_options,
    has_synchronous_weights,
    method_flags,
)
from hvdarts.utils.durations import parse_duration
from hvdarts.utils.errors import UsageError, require_extra
from hvdarts.utils.option_rules import Trait
from hvdarts.utils.options import extract_options, flag_name, options_with

MAX_CIFAR_IMAGE_SIZE = 64


@dataclass(frozen=True)
class DataTraits:
    """The facts about a data set, such as its image size, that decide some options' defaults."""

    small_size: int | None = None  # The side of the images, if all are small and of one size.
    can_flip: bool = True  # Whether a horizontal flip keeps an image's class.
    is_imagenet: bool = False  # Published scores ignore its EXIF tags.
    classes: int = 0
    all_classes: int = 0  # Before --classes chose some.
    images: int = 0  # The number of training images.


def _refuse_mixed_styles(base: Overrides, overrides: Overrides, origin: str) -> None:
    """Raise a UsageError if per-worker and global batch or learning-rate options are mixed.

    For example, --learning-rate (per worker) cannot be combined with --global-batch-size.
    """
    # `base` holds the values being overridden, and `origin` names their source for the message.
    global_names = [name for name in PER_WORKER.values() if name in overrides]
    if "global_batch_size" in base:
        cause = f"{origin} sets a global batch size and learning rate"
    elif global_names:
        cause = f"{flag_name(global_names[0])} is global"
    else:
        return
    for name, instead in PER_WORKER.items():
        if name in overrides:
            raise UsageError(
                f"{flag_name(name)} is per worker, but {cause}, and the two styles do not mix. "
                f"Use {flag_name(instead)} instead."
            )


def _to_global(values: Overrides, workers: int) -> Overrides:
    """Return option `values` with the per-worker batch size and learning rate made global.

    Both are multiplied by the number of micro-batches that all workers together run in one step.
    """
    if "learning_rate" not in values:
        return values
    micro_batches = workers * values.get("batches_per_allreduce", 1)
    return {key: value for key, value in values.items() if key not in PER_WORKER} | {
        "global_batch_size": values["batch_size"] * micro_batches,
        "peak_lr": values["learning_rate"] * micro_batches,
    }


def _override(
    base: Overrides, overrides: Overrides, workers: int, origin: str, scaled_counts: frozenset[str]
) -> Overrides:
    """Return the option values `base` updated with `overrides`, rescaling dependent values.

    A new global batch size rescales the peak and minimum learning rates, unless the peak is given
    too. A new number of epochs rescales the warm-up, and also the integer options named in
    `scaled_counts`. `origin` says where `base` came from, such as "--recipe darts", for error
    messages.
    """
    _refuse_mixed_styles(base, overrides, origin)
    if "epochs" in overrides:
        epochs = overrides["epochs"]
        if "warmup_epochs" in base and _scales_warmup(base, overrides):
            base = base | {"warmup_epochs": base["warmup_epochs"] * epochs / base["epochs"]}
        counts = scaled_counts & base.keys()
        base = base | {name: base[name] * epochs // base["epochs"] for name in counts}
    if "global_batch_size" in overrides:
        base = _to_global(base, workers)
        if "peak_lr" not in overrides:
            scale = overrides["global_batch_size"] / base["global_batch_size"]
            is_finetuning = base["recipe"] == "finetune" and base["recipe_version"]
            if is_finetuning and base["optimizer"] in ("adam", "adamw"):
                scale **= 0.5  # Adam normalises the gradient, so only the noise of a step falls.
            rates = base.keys() & {"peak_lr", "learning_rate_min"}
            base = base | {name: base[name] * scale for name in rates}
    elif "peak_lr" in overrides:
        base = _to_global(base | overrides, workers)
    return base | overrides


def _scales_warmup(base: Overrides, overrides: Overrides) -> bool:
    """Return whether the warm-up should be scaled in proportion when --epochs is overridden."""
    if base["recipe"] == "horovod":  # Horovod's example keeps its warm-up at any length.
        return False
    only_peak_lr = "peak_lr" in overrides and "global_batch_size" not in overrides
    # So does --schedule-version 1, if --peak-lr alone replaces a per-worker learning rate.
    return not (base.get("schedule_version") == 1 and "learning_rate" in base and only_peak_lr)


def _round_significant(number: float) -> float:
    """Round to 12 significant digits, so that 0.1 × 3 workers is 0.3 in logs and comparisons."""
    return float(f"{number:.12g}")


def _with_recipe_version(request: RunRequest) -> RunRequest:
    """Return `request`, with the user's choice of a recipe's first version as a run stores it.

    A recipe's first version has no number.
    """
    if request.user_values.get("recipe_version") != 1:
        return request
    config = {name: value for name, value in request.config.items() if name != "recipe_version"}
    inherited = request.inherited | {"recipe_version": None}
    return replace(request.with_flags({"recipe_version": None}), config=config, inherited=inherited)


def resolve(
    request: RunRequest, workers: int, traits: DataTraits = DataTraits()
) -> ResolvedOptions:
    """Merge the --recipe preset, config file and flags in `request` into a run's final options.

    Some defaults depend on the number of workers, and on `traits`: facts about the data set, such
    as its image size.
    """
    request = _with_recipe_version(request)
    options_type, is_large = request.options_type, traits.classes >= 1000 and not traits.small_size
    requested = request.inherited | request.user_values
    request = replace(request, recipe=options_type.variant(request.recipe, requested, is_large))
    values = read_recipe(request.recipe, options_type)
    version = (values | requested).get("recipe_version")
    superseded = options_type.superseded.get((request.recipe, version))
    values |= (superseded.values if superseded else {}) | request.inherited
    origin = f"--recipe {request.recipe}"
    values = adapt_recipe(values | {"recipe": request.recipe}, request.user_values)
    values |= {
        name: value for name, value in request.user_values.items() if name == "schedule_version"
    }
    scaled_counts = options_with(options_type, Trait.SCALES_WITH_EPOCHS)
    values = _override(values, request.config, workers, origin, scaled_counts)
    if request.config.keys() & PER_WORKER.values():
        origin = f"--config {request.flags.get('config')}"
    values = _override(values, request.flags, workers, origin, scaled_counts)
    values |= {"recipe": request.recipe}  # The user's own value does not name the variant.
    values = options_type.add_implied_values(_to_global(values, workers), requested, request.flags)
    paper = superseded or options_type.papers.get(request.recipe)
    if paper and values["global_batch_size"] <= paper.warms_up_above:
        values["warmup_epochs"] = request.user_values.get("warmup_epochs", 0.0)

    merged = options_type(**values)
    is_small = traits.small_size and (merged.image_size or 0) <= MAX_CIFAR_IMAGE_SIZE
    network = merged.network or ("cifar" if is_small else "imagenet")
    usual_size = max(MIN_IMAGE_SIZE, traits.small_size or 32) if network == "cifar" else 224
    derived: Overrides = dict(  # noqa: C408
        recipe=request.recipe,
        network=network,
        image_size=merged.image_size or usual_size,
        flip=traits.can_flip if merged.flip is None else merged.flip,
        exif=not traits.is_imagenet if merged.exif is None else merged.exif,
        peak_lr=_round_significant(values["peak_lr"]),
        learning_rate_min=_round_significant(merged.learning_rate_min),
        warmup_epochs=_round_significant(merged.warmup_epochs),
        warmup_from=1 / workers if merged.warmup_from is None else merged.warmup_from,
        gamma=merged.gamma or (0.1 if merged.scheduler == "multistep" else 0.97),
        color_jitter=(0.0,) * 4 if merged.color_jitter == (0,) else merged.color_jitter,
    )
    options = options_type.resolved_type()(**vars(merged) | derived)
    check_options(options)
    return options


def check_options(options: ResolvedOptions) -> None:
    """Raise a UsageError if options conflict with each other, or if a value is malformed."""
    if options.warmup_epochs > options.epochs and options.recipe != "horovod":
        raise UsageError(
            f"--warmup-epochs {options.warmup_epochs:g} is longer than the whole run of "
            f"{options.epochs} epochs. Lower it, or raise --epochs."
        )
    if options.learning_rate_min > (options.peak_lr or 0):
        raise UsageError(
            f"--learning-rate-min is {options.learning_rate_min:g}, which is above the peak "
            f"learning rate of {options.peak_lr:g}. Lower it, or raise --peak-lr."
        )
    options.check()
    if options.nesterov and not options.momentum:
        raise UsageError("--nesterov needs momentum. Raise --momentum, or pass --no-nesterov.")
    if len(options.color_jitter) != 4 or options.color_jitter[3] > 0.5:
        raise UsageError(
            "--color-jitter takes 0, or four numbers with a hue of at most 0.5: 0.4 0.4 0.4 0.2."
        )
    for name in ("mean", "std"):
        if len(getattr(options, name)) != 3:
            raise UsageError(f"--{name} takes three numbers: red, green and blue.")
    if options.wandb:
        require_extra("wandb", "--wandb")
    if options.time_limit is not None:
        try:
            parse_duration(options.time_limit)
        except ValueError:
            raise UsageError(
                f"--time-limit {options.time_limit} is not a time. Write 90s, 30m, 12h or 1:30:00."
            ) from None
    if options.checkpoint_format is not None and not _is_epoch_pattern(options.checkpoint_format):
        raise UsageError(
            f"--checkpoint-format {options.checkpoint_format} needs {{epoch}} in the file name, "
            "and may hold only that and {exp}. Example: {exp}/epoch-{epoch:03d}.pth.tar"
        )


def _is_epoch_pattern(pattern: str) -> bool:
    """Return whether `pattern` is a valid --checkpoint-format.

    The file name must contain {epoch}. The only other field allowed is {exp}.
    """
    try:
        fields = [(f, spec, how) for _, f, spec, how in string.Formatter().parse(pattern)]
    except ValueError:
        return False
    specs = {"exp": "", "epoch": r"(0\d)?d?", None: ""}
    return "{epoch" in pattern.rpartition("/")[2] and all(
        field in specs and re.fullmatch(specs[field], spec or "") and how is None
        for field, spec, how in fields
    )


def _chosen_exchange_options(request: RunRequest) -> set[str]:
    """Return the names of the gradient-communication options that the user set on purpose."""
    # The config file counts only if no flag sets any of these options. A default value there is no
    # choice, because a saved config.toml lists every option.
    flags, defaults = request.flags.keys() & set(NAMES), ExchangeOptions()
    changed = {
        n for n in NAMES if request.config.get(n, getattr(defaults, n)) != getattr(defaults, n)
    }
    return flags or changed


def check_exchange(options: ResolvedOptions, request: RunRequest, workers: int) -> None:
    """Raise a UsageError if a gradient-communication option conflicts with any other option."""
    exchange = extract_options(ExchangeOptions, options)
    check_exchange_options(exchange, workers, _chosen_exchange_options(request))
    if options.fp16_allreduce and exchange.codec not in ("dense", "fp16"):
        raise UsageError(
            f"--fp16-allreduce is the same as --codec fp16, so it does not go with --codec "
            f"{exchange.codec}. Leave one out."
        )
    if options.gradient_predivide_factor != 1 and not exchange.is_plain_all_reduce:
        flags = method_flags(exchange)
        raise UsageError(f"--gradient-predivide-factor has no effect with {flags}. Leave it out.")
    if extract_options(TechniqueOptions, options).ema and not has_synchronous_weights(exchange):
        raise UsageError(
            f"--ema does not go with {method_flags(exchange)}: each rank would average "
            "different weights. Leave one out."
        )
