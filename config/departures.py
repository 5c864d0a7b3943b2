"""How a run differs from the paper of its recipe."""

import math
from dataclasses import asdict

from hvdarts.config.options import Resolved
from hvdarts.config.papers import DATA
from hvdarts.config.request import Request
from hvdarts.config.resolve import DataTraits, resolve
from hvdarts.config.resuming import MAY_CHANGE
from hvdarts.exchange.options import ExchangeOptions
from hvdarts.exchange.rules import method_flags
from hvdarts.utils.options import flag_name, group, shown

_BATCH_AND_RATE = {"global_batch_size", "peak_lr", "warmup_from"}


def departures(options: Resolved, per_pass: list[int], counts: dict[str, int]) -> list[str]:
    """`counts` has the numbers of classes, and of images in each split."""
    paper, own = options.papers[options.recipe], asdict(options)
    batch = {"global_batch_size": paper.global_batch, "peak_lr": paper.peak_lr}
    traits = DataTraits(imagenet=True) if paper.data == "ImageNet" else DataTraits(small_size=32)
    published = resolve(Request(options.recipe, {}, batch, asks=options.asked_type), 1, traits)
    theirs, exchange = asdict(published), method_flags(group(ExchangeOptions, options))
    pairs = [
        *options.own_departures(published),
        ("global batch", options.global_batch_size, paper.global_batch),
        *[("images per BatchNorm pass", either(per_pass), str(n)) for n in [paper.per_pass] if n],
        ("peak rate", options.peak_lr, paper.peak_lr),
        ("epochs", options.epochs, theirs["epochs"]),
        ("precision", options.precision, "fp32"),
        ("gradients sent as", "fp16" if options.fp16_allreduce else "fp32", "fp32"),
        ("exchange", exchange or "all-reduce", "all-reduce"),
    ]
    if not options.whole_data(counts, DATA[paper.data]):
        size = "{classes:,} classes, {train:,} + {val:,} images".format(**counts)
        pairs.append(("data", size, paper.data))
    skipped = MAY_CHANGE | _BATCH_AND_RATE | {"seed", "schedule_version", "recipe_version"}
    skipped |= set(options.known_by_content)
    if options.epochs != theirs["epochs"]:  # The warm-up is then expected to scale with it.
        scaled = theirs["warmup_epochs"] * options.epochs / theirs["epochs"]
        skipped |= {"warmup_epochs"} if math.isclose(options.warmup_epochs, scaled) else set()
    pairs += [(flag_name(name), own[name], theirs[name]) for name in own if name not in skipped]
    return [
        f"{what} {shown(here)} (paper: {shown(there)})"
        for what, here, there in pairs
        if here != there
    ]


def either(numbers: list[int]) -> str:
    return " or ".join(map(str, numbers))
