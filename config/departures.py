"""How a run differs from the paper of its recipe."""

import math
from dataclasses import asdict

from config.options import Options, Resolved
from config.recipes import DATA, papers
from config.request import Request
from config.resolve import DataTraits, resolve
from config.resuming import MAY_CHANGE
from config.search import SearchOptions
from exchange.rules import method_flags
from utils.options import flag_name, shown

_BATCH_AND_RATE = {"global_batch_size", "peak_lr", "warmup_from"}


def departures(options: Resolved, per_pass: list[int], counts: dict[str, int]) -> list[str]:
    """`counts` has the numbers of classes, and of images in each split."""
    recipe = options.recipe
    asks = SearchOptions if isinstance(options, SearchOptions) else Options
    paper, own = papers(asks)[recipe], asdict(options)
    batch = {"global_batch_size": paper.global_batch, "peak_lr": paper.peak_lr}
    traits = DataTraits(imagenet=True) if paper.data == "ImageNet" else DataTraits(small_size=32)
    theirs = asdict(resolve(Request(recipe, {}, batch, asks=asks), 1, traits))
    pairs = [
        ("cell", options.arch if "(" not in options.arch else "custom", theirs["arch"]),
        ("global batch", options.global_batch_size, paper.global_batch),
        ("peak rate", options.peak_lr, paper.peak_lr),
        ("epochs", options.epochs, theirs["epochs"]),
        ("precision", options.precision, "fp32"),
        ("gradients sent as", "fp16" if options.fp16_allreduce else "fp32", "fp32"),
        ("exchange", method_flags(options) or "all-reduce", "all-reduce"),
    ]
    full = DATA[paper.data]
    if asks.command == "search":  # Its two parts stand in for the training images.
        share = own["train_portion"] + (own["arch_portion"] or 1 - own["train_portion"])
        whole = (counts["train"] + counts["val"]) / share
        same = counts["classes"] == full["classes"]
        same = same and math.isclose(whole, full["train"], rel_tol=0.01)
        if own["beta_decay"] and own["unrolled"]:
            pairs.append(("β-decay in", "second order", "first order only"))
    else:
        same = counts == full
    if not same:
        size = "{classes:,} classes, {train:,} + {val:,} images".format(**counts)
        pairs.append(("data", size, paper.data))
    if paper.per_pass:
        pairs.insert(2, ("images per BatchNorm pass", either(per_pass), str(paper.per_pass)))
    skipped = MAY_CHANGE | _BATCH_AND_RATE | {"seed", "schedule_version", "recipe_version"}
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
