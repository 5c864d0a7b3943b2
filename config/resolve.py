"""From a request to options with nothing left open. Imports no torch."""

import re
import string
from dataclasses import dataclass, replace

from hvdarts.config.options import AidOptions, Resolved
from hvdarts.config.recipes import read_recipe
from hvdarts.config.request import Layer, Request
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import NAMES, check_method, method_flags, shares_each_step
from hvdarts.utils.durations import parse_duration
from hvdarts.utils.errors import UsageError, require_extra
from hvdarts.utils.options import flag_name, group

PER_WORKER = {"learning_rate": "peak_lr", "batches_per_allreduce": "global_batch_size"}
LARGEST_CIFAR_INPUT = 64


@dataclass(frozen=True)
class DataTraits:
    small_size: int | None = None  # The side of the images, if all are small and alike.
    mirror: bool = True
    imagenet: bool = False  # Published scores ignore its EXIF tags.
    classes: int = 0


def _refuse_mixed_styles(below: Layer, layer: Layer, origin: str) -> None:
    if "global_batch_size" in below:
        cause = f"{origin} sets a global batch and rate"
    elif own := [name for name in PER_WORKER.values() if name in layer]:
        cause = f"{flag_name(own[0])} is global"
    else:
        return
    for name, instead in PER_WORKER.items():
        if name in layer:
            raise UsageError(
                f"{flag_name(name)} is per worker, but {cause}, and the two styles do not mix. "
                f"Use {flag_name(instead)} instead."
            )


def _made_global(values: Layer, workers: int) -> Layer:
    if "learning_rate" not in values:
        return values
    passes = workers * values.get("batches_per_allreduce", 1)
    return {key: value for key, value in values.items() if key not in PER_WORKER} | {
        "global_batch_size": values["batch_size"] * passes,
        "peak_lr": values["learning_rate"] * passes,
    }


def _override(
    below: Layer, layer: Layer, workers: int, origin: str, scaled_epochs: tuple[str, ...]
) -> Layer:
    """Apply one layer. A batch changed alone scales the rate; a length, the warm-up."""
    _refuse_mixed_styles(below, layer, origin)
    # Version 1 forgot to, where --peak-lr came alone. Horovod's example never does.
    forgets = below.get("schedule_version") == 1 and "learning_rate" in below and "peak_lr" in layer
    fixed = below["recipe"] == "horovod" or (forgets and "global_batch_size" not in layer)
    if "epochs" in layer and "warmup_epochs" in below and not fixed:
        scaled = below["warmup_epochs"] * layer["epochs"] / below["epochs"]
        below = below | {"warmup_epochs": scaled}
    if "epochs" in layer:
        counts = (name for name in scaled_epochs if name in below)
        below = below | {name: below[name] * layer["epochs"] // below["epochs"] for name in counts}
    if "global_batch_size" in layer:
        below = _made_global(below, workers)
        scale = layer["global_batch_size"] / below["global_batch_size"]
        below = below | {"peak_lr": below["peak_lr"] * scale}
    elif "peak_lr" in layer:
        below = _made_global(below | layer, workers)
    return below | layer


def _tidy(number: float) -> float:
    """0.1 × 3 workers is 0.3 in logs and comparisons."""
    return float(f"{number:.12g}")


def resolve(request: Request, workers: int, traits: DataTraits = DataTraits()) -> Resolved:
    asks, large = request.asks, traits.classes >= 1000 and not traits.small_size
    asked = request.inherited | request.given
    request = replace(request, recipe=asks.variant(request.recipe, asked, large))
    values = read_recipe(request.recipe, asks) | request.inherited
    superseded = asks.superseded.get((request.recipe, values.get("recipe_version")))
    values |= superseded.values if superseded else {}
    origin = f"--recipe {request.recipe}"
    values |= {"recipe": request.recipe}
    values |= {name: value for name, value in request.given.items() if name == "schedule_version"}
    values = _override(values, request.config, workers, origin, asks.scaled_epochs)
    if request.config.keys() & PER_WORKER.values():
        origin = f"--config {request.flags.get('config')}"
    values = _override(values, request.flags, workers, origin, asks.scaled_epochs)
    values = asks.completed(_made_global(values, workers), asked, request.flags)
    paper = superseded or asks.papers.get(request.recipe)
    if paper and values["global_batch_size"] <= paper.warms_up_above:
        values["warmup_epochs"] = request.given.get("warmup_epochs", 0.0)

    stated = asks(**values)
    small = traits.small_size and (stated.image_size or 0) <= LARGEST_CIFAR_INPUT
    network = stated.network or ("cifar" if small else "imagenet")
    usual_size = max(28, traits.small_size or 32) if network == "cifar" else 224
    derived: Layer = dict(  # noqa: C408
        recipe=request.recipe,
        network=network,
        image_size=stated.image_size or usual_size,
        flip=traits.mirror if stated.flip is None else stated.flip,
        exif=not traits.imagenet if stated.exif is None else stated.exif,
        peak_lr=_tidy(values["peak_lr"]),
        warmup_epochs=_tidy(stated.warmup_epochs),
        warmup_from=1 / workers if stated.warmup_from is None else stated.warmup_from,
        gamma=stated.gamma or (0.1 if stated.scheduler == "multistep" else 0.97),
        color_jitter=(0.0,) * 4 if stated.color_jitter == (0,) else stated.color_jitter,
    )
    options = asks.resolved_type()(**vars(stated) | derived)
    check_options(options)
    return options


def check_options(options: Resolved) -> None:
    """What no single flag's own limits can catch."""
    if options.warmup_epochs > options.epochs and options.recipe != "horovod":
        raise UsageError(
            f"--warmup-epochs {options.warmup_epochs:g} is longer than the whole run of "
            f"{options.epochs} epochs. Lower it, or raise --epochs."
        )
    if options.learning_rate_min > (options.peak_lr or 0):
        raise UsageError(
            "--learning-rate-min is above the peak rate. Lower it, or raise --peak-lr."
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
    try:
        fields = [(f, spec, how) for _, f, spec, how in string.Formatter().parse(pattern)]
    except ValueError:
        return False
    specs = {"exp": "", "epoch": r"(0\d)?d?", None: ""}
    return "{epoch" in pattern.rpartition("/")[2] and all(
        field in specs and re.fullmatch(specs[field], spec or "") and how is None
        for field, spec, how in fields
    )


def _asked_for(request: Request) -> set[str]:
    """A run's config.toml lists every option, and flags may pick another method than it did."""
    flags, plain = request.flags.keys() & set(NAMES), ExchangeOptions()
    changed = {n for n in NAMES if request.config.get(n, getattr(plain, n)) != getattr(plain, n)}
    return flags or changed


def check_exchange(options: Resolved, request: Request, workers: int) -> None:
    exchange = group(ExchangeOptions, options)
    check_method(exchange, workers, _asked_for(request))
    if options.fp16_allreduce and exchange.codec not in ("dense", "fp16"):
        raise UsageError(
            f"--fp16-allreduce is the same as --codec fp16, so it does not go with --codec "
            f"{exchange.codec}. Leave one out."
        )
    if options.gradient_predivide_factor != 1 and not exchange.plain_all_reduce:
        flags = method_flags(exchange)
        raise UsageError(f"--gradient-predivide-factor has no effect with {flags}. Leave it out.")
    if group(AidOptions, options).ema and not shares_each_step(exchange):
        raise UsageError(
            f"--ema does not go with {method_flags(exchange)}: the ranks would each average other "
            "weights. Leave one out."
        )
