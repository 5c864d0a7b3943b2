"""Which exchange options go together, and what a resumed run may change. Imports no torch."""

import re
from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

from hvdarts.exchange.options import ExchangeOptions
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import flag_name, shown

NAMES = tuple(field.name for field in fields(ExchangeOptions))
MOST_SLOWDOWN = 1000


def unused(options: ExchangeOptions) -> dict[str, str]:
    """Each option that has no effect, and what it needs."""
    schedule, change = options.exchange, options.codec == "change"
    server = schedule == "server"
    groups = (
        ("local_steps", schedule in ("local", "overlap"), "--exchange local or overlap"),
        ("compensation adaptive_steps", schedule == "overlap", "--exchange overlap"),
        ("pull_prob", schedule == "pull", "--exchange pull"),
        ("consistency server_timeout", server, "--exchange server"),
        ("staleness", server and options.consistency == "ssp", "--consistency ssp"),
        ("topk_ratio", options.codec == "topk", "--codec topk"),
        ("change_topk change_window", change, "--codec change"),
        ("change_alpha change_beta change_sign", change, "--codec change"),
        (
            "change_threshold",
            change and not options.change_topk,
            "--codec change without --change-topk",
        ),
        ("quant_bits quant_bucket", options.codec == "qsgd", "--codec qsgd"),
        ("power_rank", options.codec == "powersgd", "--codec powersgd"),
        ("tolerate", options.combiner != "mean", "a --combiner other than mean"),
        ("fault", options.faulty > 0, "--faulty"),
        ("fault_scale", options.faulty > 0 and options.fault == "gaussian", "a gaussian --faulty"),
    )
    return {name: needs for names, used, needs in groups if not used for name in names.split()}


def _clash(options: ExchangeOptions) -> tuple[str, str, str] | None:
    """Two options that cannot work together, and why."""
    schedule, codec = f"--exchange {options.exchange}", f"--codec {options.codec}"
    server = options.exchange == "server"
    unaligned = None
    if server and options.consistency != "bsp":
        unaligned = f"--consistency {options.consistency}"
    elif options.exchange == "overlap" and options.adaptive_steps:
        unaligned = "--adaptive-steps"
    if options.combiner != "mean":
        robust = f"--combiner {options.combiner}"
        if options.codec == "topk":
            return robust, codec, "most entries are zero, so honest values look like outliers"
        if unaligned or options.codec == "powersgd":
            return robust, unaligned or codec, "there is no comparable message from each worker"
    if options.codec == "change" and (unaligned or options.exchange in ("local", "overlap")):
        return codec, unaligned or schedule, "it needs a combined gradient at every step"
    if options.codec == "powersgd" and (server or options.exchange == "overlap"):
        return codec, schedule, "it needs blocking all-reduces"
    if server and options.faulty and options.fault == "collude":
        return "--fault collude", schedule, "it needs a blocking all-reduce"
    return None


def stragglers(options: ExchangeOptions, workers: int) -> dict[int, float]:
    """Each slowed rank's factor."""
    first, found = int(options.exchange == "server"), {}
    for text in options.straggler:
        parts = re.fullmatch(r"([0-9]{1,9}):([0-9]+\.?[0-9]*)", text)
        if not parts or not 1 <= float(parts[2]) <= MOST_SLOWDOWN:
            raise UsageError(
                f"--straggler {text} must be RANK:FACTOR, with a factor from 1 to "
                f"{MOST_SLOWDOWN}. Example: 1:3"
            )
        if not first <= int(parts[1]) < first + workers:
            raise UsageError(
                f"--straggler {text} names no worker. Choose a rank from {first} to "
                f"{first + workers - 1}."
            )
        found[int(parts[1])] = float(parts[2])
    return found


def require_workers(options: ExchangeOptions, ranks: int) -> int:
    if not options.workers_among(ranks):
        raise UsageError(
            "--exchange server keeps rank 0 for itself, which leaves no worker. Start two or "
            "more processes with horovodrun or torchrun."
        )
    return options.workers_among(ranks)


def check_method(options: ExchangeOptions, workers: int, given: Collection[str]) -> None:
    if clash := _clash(options):
        raise UsageError("{} does not go with {}: {}. Leave one out.".format(*clash))
    for name, needs in unused(options).items():
        if name in given:
            raise UsageError(f"{flag_name(name)} has no effect: it needs {needs}. Leave it out.")
    least = 2 * options.tolerate + (3 if options.combiner == "krum" else 1)
    if options.combiner != "mean" and workers < least:
        raise UsageError(
            f"--combiner {options.combiner} with --tolerate {options.tolerate} needs at least "
            f"{least} workers, but has {workers}. Add workers, or lower --tolerate."
        )
    if options.faulty >= workers:
        raise UsageError(
            f"--faulty {options.faulty} leaves none of the {workers} worker(s) honest. Lower it."
        )
    stragglers(options, workers)


def shares_each_step(options: ExchangeOptions) -> bool:
    """Whether all ranks hold the same global weights after the same number of steps."""
    adaptive = options.exchange == "overlap" and options.adaptive_steps
    return options.exchange != "server" and not adaptive


def signature(options: ExchangeOptions, workers: int) -> dict[str, Any]:
    """Per-worker state fits only a run with the same signature."""
    schedule, codec = options.exchange, options.codec
    if schedule == "server":
        schedule += f" {options.consistency}"
    elif schedule == "overlap" and options.adaptive_steps:
        schedule += " with adaptive steps"
    if codec == "powersgd":
        codec += f" of rank {options.power_rank}"
    elif codec == "fp16":  # Neither has state, and --fp16-allreduce turns one into the other.
        codec = "dense"
    return {"workers": workers, "schedule": schedule, "codec": codec}


def method_flags(options: ExchangeOptions) -> str:
    """The options that differ from their defaults and have an effect."""
    idle = {*unused(options), "server_timeout", "measure_exchange", "reset_exchange_state"}
    plain = ExchangeOptions()
    changed = (n for n in NAMES if n not in idle and getattr(options, n) != getattr(plain, n))
    return " ".join(
        flag_name(n) + f" {shown(getattr(options, n))}" * (n != "adaptive_steps") for n in changed
    )


def _method(options: ExchangeOptions) -> str:
    """As far as it shapes the result."""
    codec = "dense" if options.codec == "fp16" else options.codec
    return method_flags(replace(options, codec=codec, straggler=())) or "the default exchange"


def check_resume(
    stored: ExchangeOptions,
    options: ExchangeOptions,
    workers: int,
    state: dict[str, Any],
    insists: bool,
) -> list[str]:
    """`state` is a checkpoint's "exchange"; `insists` is --resume. Returns notes for the log."""
    notes, states = [], state.get("private", ())
    then, now = state.get("signature", {}), signature(options, workers)
    if any(states) and then != now:
        changes = ", ".join(f"{k} {then[k]} → {now[k]}" for k in now if then[k] != now[k])
        if not options.reset_exchange_state:
            raise UsageError(
                f"The checkpoint holds state for each worker that does not fit this job "
                f"({changes}). Resume it as it was, pass --reset-exchange-state to discard that "
                "state, or choose another --save for a new run."
            )
        notes.append(f"Discarding each worker's exchange state ({changes}).")
        if ahead := sum(own.get("lead", 0) for own in states):
            notes.append(f"The images of {ahead:,} step(s) of faster workers will be seen again.")
    if _method(stored) != _method(options):
        if not (insists or options.reset_exchange_state):
            raise UsageError(
                f"The run folder holds a run with {_method(stored)}, but this job asks for "
                f"{_method(options)}. For a new run, choose another --save; to change the method "
                "of this one, add --resume."
            )
        notes.append(f"Changing from {_method(stored)} to {_method(options)}.")
    return notes


def warnings_about(options: ExchangeOptions, workers: int) -> list[str]:
    found = [
        f"Experiment: rank {rank} is made {factor:g} times slower."
        for rank, factor in stragglers(options, workers).items()
    ]
    if options.faulty:
        found.append(
            f"Experiment: the first {options.faulty} worker(s) corrupt every message "
            f"({options.fault})."
        )
        if options.faulty > (tolerated := options.tolerate * (options.combiner != "mean")):
            found.append(
                f"--faulty {options.faulty} is more than the {tolerated} that --combiner "
                f"{options.combiner} tolerates here."
            )
    if options.codec == "change":
        found.append("--codec change is experimental: it may send more than dense, or diverge.")
    return found
