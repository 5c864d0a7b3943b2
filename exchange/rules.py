"""Checks the flags that choose how ranks combine their updates, such as --exchange and --codec.

The checks cover which flags work together, and which may change when a run is resumed. This module
does not import torch.
"""

import re
from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

from hvdarts.exchange.options import ExchangeOptions
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import flag_name, format_value

NAMES = tuple(field.name for field in fields(ExchangeOptions))
MAX_SLOWDOWN = 1000


def unused_options(options: ExchangeOptions) -> dict[str, str]:
    """Map each option that currently has no effect to the flag that would give it an effect.

    For example, without top-k compression the result includes {"topk_ratio": "--codec topk"}.
    """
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


def _find_conflict(options: ExchangeOptions) -> tuple[str, str, str] | None:
    """Return the first pair of incompatible flags in `options` as (flag, flag, reason), or None."""
    schedule, codec = f"--exchange {options.exchange}", f"--codec {options.codec}"
    server = options.exchange == "server"
    asynchronous = None
    if server and options.consistency != "bsp":
        asynchronous = f"--consistency {options.consistency}"
    elif options.exchange == "overlap" and options.adaptive_steps:
        asynchronous = "--adaptive-steps"
    if options.combiner != "mean":
        robust = f"--combiner {options.combiner}"
        if options.codec == "topk":
            return robust, codec, "most entries are zero, so honest values look like outliers"
        if asynchronous or options.codec == "powersgd":
            return robust, asynchronous or codec, "there is no comparable message from each worker"
    if options.codec == "change" and (asynchronous or options.exchange in ("local", "overlap")):
        return codec, asynchronous or schedule, "it needs a combined gradient at every step"
    if options.codec == "powersgd" and (server or options.exchange == "overlap"):
        return codec, schedule, "it needs blocking all-reduces"
    if server and options.faulty and options.fault == "collude":
        return "--fault collude", schedule, "it needs a blocking all-reduce"
    return None


def parse_stragglers(options: ExchangeOptions, workers: int) -> dict[int, float]:
    """Parse --straggler RANK:FACTOR, which simulates slow ranks, into {rank: slowdown factor}.

    Raises a UsageError for a malformed entry, or a rank that is not one of the training ranks.
    """
    first_rank, factors = int(options.exchange == "server"), {}
    for text in options.straggler:
        match = re.fullmatch(r"([0-9]{1,9}):([0-9]+\.?[0-9]*)", text)
        if not match or not 1 <= float(match[2]) <= MAX_SLOWDOWN:
            raise UsageError(
                f"--straggler {text} must be RANK:FACTOR, with a factor from 1 to "
                f"{MAX_SLOWDOWN}. Example: 1:3"
            )
        if not first_rank <= int(match[1]) < first_rank + workers:
            raise UsageError(
                f"--straggler {text} names no worker. Choose a rank from {first_rank} to "
                f"{first_rank + workers - 1}."
            )
        factors[int(match[1])] = float(match[2])
    return factors


def require_workers(options: ExchangeOptions, ranks: int) -> int:
    """Return how many of `ranks` train on data: all, or one fewer with a parameter server.

    Raises a UsageError if no rank is left to train.
    """
    if not options.count_workers(ranks):
        raise UsageError(
            "--exchange server keeps rank 0 for itself, which leaves no worker. Start two or "
            "more processes with horovodrun or torchrun."
        )
    return options.count_workers(ranks)


def check_exchange_options(options: ExchangeOptions, workers: int, given: Collection[str]) -> None:
    """Raise a UsageError if options such as --exchange and --codec cannot be used as given.

    It is an error if two options conflict, if an option needs more than `workers` training ranks,
    or if the user set an option that has no effect. `given` names the options that the user set.
    """
    clash = _find_conflict(options)
    if clash:
        raise UsageError("{} does not go with {}: {}. Leave one out.".format(*clash))
    for name, needs in unused_options(options).items():
        if name in given:
            raise UsageError(f"{flag_name(name)} has no effect: it needs {needs}. Leave it out.")
    min_workers = 2 * options.tolerate + (3 if options.combiner == "krum" else 1)
    if options.combiner != "mean" and workers < min_workers:
        raise UsageError(
            f"--combiner {options.combiner} with --tolerate {options.tolerate} needs at least "
            f"{min_workers} workers, but has {workers}. Add workers, or lower --tolerate."
        )
    if options.faulty >= workers:
        raise UsageError(
            f"--faulty {options.faulty} leaves none of the {workers} worker(s) honest. Lower it."
        )
    parse_stragglers(options, workers)


def has_synchronous_weights(options: ExchangeOptions) -> bool:
    """Return whether all ranks take the same number of steps between weight exchanges.

    This is False for a parameter server, and for local SGD with --adaptive-steps.
    """
    adaptive = options.exchange == "overlap" and options.adaptive_steps
    return options.exchange != "server" and not adaptive


def state_signature(options: ExchangeOptions, workers: int) -> dict[str, Any]:
    """Return a dict of the number of workers, the --exchange method and the --codec compressor.

    Per-worker state in a checkpoint can be restored only if these three are unchanged.
    """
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
    """Format the `options` that differ from their defaults as flags, such as "--codec topk".

    Options that have no effect on how the ranks combine their updates are left out.
    """
    idle = {*unused_options(options), "server_timeout", "measure_exchange", "reset_exchange_state"}
    defaults = ExchangeOptions()
    changed = (
        name
        for name in NAMES
        if name not in idle and getattr(options, name) != getattr(defaults, name)
    )
    return " ".join(
        flag_name(name)
        if name == "adaptive_steps"
        else f"{flag_name(name)} {format_value(getattr(options, name))}"
        for name in changed
    )


def _describe_method(options: ExchangeOptions) -> str:
    """Return the flags that say how the ranks combine their updates, such as "--codec topk".

    Returns "the default exchange" for a plain all-reduce.
    """
    codec = "dense" if options.codec == "fp16" else options.codec
    return method_flags(replace(options, codec=codec, straggler=())) or "the default exchange"


def check_resume(
    stored: ExchangeOptions,
    options: ExchangeOptions,
    workers: int,
    state: dict[str, Any],
    explicit_resume: bool,
) -> list[str]:
    """Check that a resumed run may change its communication options from `stored` to `options`.

    Returns log lines that describe the changes. Raises a UsageError if a change needs a confirming
    flag (--resume or --reset-exchange-state) that the user did not pass.
    """
    notes, states = [], state.get("private", ())
    saved, current = state.get("signature", {}), state_signature(options, workers)
    if any(states) and saved != current:
        changes = ", ".join(
            f"{key} {saved[key]} → {current[key]}" for key in current if saved[key] != current[key]
        )
        if not options.reset_exchange_state:
            raise UsageError(
                f"The checkpoint holds state for each worker that does not fit this job "
                f"({changes}). Resume it as it was, pass --reset-exchange-state to discard that "
                "state, or choose another --save for a new run."
            )
        notes.append(f"Discarding each worker's exchange state ({changes}).")
        ahead = sum(worker_state.get("lead", 0) for worker_state in states)
        if ahead:
            notes.append(f"The images of {ahead:,} step(s) of faster workers will be seen again.")
    if _describe_method(stored) != _describe_method(options):
        if not (explicit_resume or options.reset_exchange_state):
            raise UsageError(
                f"The run folder holds a run with {_describe_method(stored)}, but this job asks "
                f"for {_describe_method(options)}. For a new run, choose another --save; to change "
                "the method of this one, add --resume."
            )
        notes.append(f"Changing from {_describe_method(stored)} to {_describe_method(options)}.")
    return notes


def experiment_warnings(options: ExchangeOptions, workers: int) -> list[str]:
    """Return warnings about experimental compression and simulated slow or faulty workers."""
    warnings = [
        f"Experiment: rank {rank} is made {factor:g} times slower."
        for rank, factor in parse_stragglers(options, workers).items()
    ]
    if options.faulty:
        warnings.append(
            f"Experiment: the first {options.faulty} worker(s) corrupt every message "
            f"({options.fault})."
        )
        tolerated = 0 if options.combiner == "mean" else options.tolerate
        if options.faulty > tolerated:
            warnings.append(
                f"--faulty {options.faulty} is more than the {tolerated} that --combiner "
                f"{options.combiner} tolerates here."
            )
    if options.codec == "change":
        warnings.append("--codec change is experimental: it may send more than dense, or diverge.")
    return warnings
