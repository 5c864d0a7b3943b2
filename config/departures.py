"""Lists the settings in which a run differs from the paper that its --recipe reproduces."""

import math
from dataclasses import asdict

from hvdarts.config.options import ResolvedOptions
from hvdarts.config.papers import DATASET_SIZES
from hvdarts.config.request import RunRequest
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import method_flags
from hvdarts.utils.option_rules import Compare, Trait
from hvdarts.utils.options import extract_options, flag_name, format_value, options_with


def _paper_options(options: ResolvedOptions) -> ResolvedOptions:
    """Return the option values that reproduce the paper behind the run's --recipe."""
    paper = options.papers[options.recipe]
    flags = {"global_batch_size": paper.global_batch, "peak_lr": paper.peak_lr}
    traits = DataTraits(is_imagenet=True) if paper.data == "ImageNet" else DataTraits(small_size=32)
    return resolve(
        RunRequest(options.recipe, {}, flags, options_type=options.unresolved_type), 1, traits
    )


def departures(
    options: ResolvedOptions, micro_batch_sizes: list[int], counts: dict[str, int]
) -> list[str]:
    """List the settings in which a run differs from the paper that its --recipe reproduces.

    Each difference is a phrase such as "epochs 9 (paper: 250)". `counts` gives the size of the
    run's data set: its numbers of classes, training images and validation images.
    """
    paper, published = options.papers[options.recipe], _paper_options(options)
    sizes = join_with_or(micro_batch_sizes)
    gradient_type = "fp16" if options.fp16_allreduce else "fp32"
    exchange = method_flags(extract_options(ExchangeOptions, options)) or "all-reduce"
    # The options that are described in words: a label, the run's value and the paper's value.
    described = {
        "global_batch_size": ("global batch", options.global_batch_size, paper.global_batch),
        "batch_size": ("micro-batch", sizes, str(paper.micro_batch or sizes)),
        "peak_lr": ("peak learning rate", options.peak_lr, paper.peak_lr),
        "epochs": ("epochs", options.epochs, published.epochs),
        "precision": ("precision", options.precision, "fp32"),
        "fp16_allreduce": ("gradients sent as", gradient_type, "fp32"),
        "exchange": ("exchange", exchange, "all-reduce"),
    }
    comparisons = [*options.extra_departures(published), *described.values()]
    if not options.has_paper_dataset(counts, DATASET_SIZES[paper.data]):
        size = "{classes:,} classes, {train:,} + {val:,} images".format(**counts)
        comparisons.append(("data", size, paper.data))

    cls = type(options)
    others = options_with(cls, Compare.BY_VALUE) - options_with(cls, Trait.NOT_IN_PAPERS)
    others -= set(described)
    # In a longer or shorter run, a warm-up in the paper's proportion is no further departure.
    scaled_warmup = published.warmup_epochs * options.epochs / published.epochs
    if math.isclose(options.warmup_epochs, scaled_warmup):
        others -= {"warmup_epochs"}
    comparisons += [
        (flag_name(name), options.format_option(name), published.format_option(name))
        for name in asdict(options)
        if name in others
    ]
    return [
        f"{label} {format_value(ours)} (paper: {format_value(theirs)})"
        for label, ours, theirs in comparisons
        if ours != theirs
    ]


def join_with_or(numbers: list[int]) -> str:
    return " or ".join(map(str, numbers))
