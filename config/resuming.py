"""Which options a resumed run keeps, which it may change, and which changes are refused."""

from dataclasses import asdict, dataclass, fields, replace

from hvdarts.config.options import (
    AidOptions,
    DataOptions,
    KernelOptions,
    MachineOptions,
    OperatingOptions,
    Resolved,
)
from hvdarts.config.request import NOT_INHERITED, Layer, Request
from hvdarts.config.resolve import DataTraits, check_options, resolve
from hvdarts.exchange.rules import NAMES as EXCHANGE_OPTIONS
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import flag_name, group, shown

_DATA_PATHS = ("data", "train_dir", "val_dir", "val_labels")
MAY_CHANGE = frozenset(
    [f.name for own in (MachineOptions, OperatingOptions, KernelOptions) for f in fields(own)]
    + [*NOT_INHERITED, "name", "note", "max_steps", "epochs", "batch_size", "max_damaged"]
    + [*_DATA_PATHS, *EXCHANGE_OPTIONS]
    + ["arch"]  # Compared by its wiring, not by its text.
    + ["operations"]  # Compared by its hash, not by its path.
    + ["encoding"]  # Compared by the labels that it gives.
)
# A limit that ended one launch must not end the next one at once, nor a device be pinned.
_PER_LAUNCH = (
    *("max_steps", "time_limit", "profile", "reset_exchange_state"),
    *("gpu", "cuda", "num_workers", "workers", "self_test", "operations", "kernels"),
)
# No command has to repeat these.
_KEPT = ("schedule_version", "growth_epochs", "recipe_version")
# A later launch keeps these, unless it names them.
_CHOSEN_ONCE = {"cuda_graphs", "name", "encoding"}
# The flags that may change, although the first start derived fixed options from them.
_DERIVED_FROM = ("epochs", "batch_size", "batches_per_allreduce")


@dataclass(frozen=True)
class FirstStart:
    """What a checkpoint must remember of the first start to recognise the same command."""

    workers: int
    flags: Layer
    inherited: Layer

    @classmethod
    def of(cls, request: Request, workers: int) -> "FirstStart":
        flags = {name: request.flags.get(name) for name in _DERIVED_FROM}
        return cls(workers, flags, request.inherited)


def with_stored_settings(request: Request, stored: Resolved) -> Request:
    """For --resume: what start-up reads before `resumed_options`, as if it had been typed again."""
    names = {field.name for own in (DataOptions, MachineOptions) for field in fields(own)}
    names |= {"allow_no_nccl", *stored.divides_data}
    same_place = request.stated.data == stored.data
    skipped = {*_PER_LAUNCH, *(() if same_place else _DATA_PATHS), "exif"}
    kept = {name: getattr(stored, name) for name in names - skipped}
    config = {name: value for name, value in kept.items() if value is not None} | request.config
    return replace(request, config=config, recipe=request.given.get("recipe", stored.recipe))


def resumed_options(
    request: Request,
    stored: Resolved,
    start: FirstStart,
    workers: int,
    traits: DataTraits,
    where: str,
) -> Resolved:
    kept = {name: value for name, value in vars(stored).items() if name in _KEPT}
    request = replace(request, inherited=start.inherited | kept)
    insists = request.resume_from is not None
    # A command fits if it gives the stored value as it stands, or did so at the first start.
    now = asdict(resolve(request, workers, traits))
    then = asdict(resolve(_as_at(request, start.flags), start.workers, traits))
    asked = set(request.given) | ({"peak_lr"} if "learning_rate" in request.given else set())
    considered = asked if insists else set(now)
    may_change = MAY_CHANGE | {*stored.per_launch, *stored.rederived}
    differing = [
        f"{_flag_for(name, request)} ({shown(value)} there, {shown(then[name])} here)"
        for name, value in asdict(stored).items()
        if name in considered - may_change and value not in (now[name], then[name])
    ]
    if "epochs" in considered and now["epochs"] < stored.epochs:
        differing.append(
            f"--epochs ({stored.epochs} there, {now['epochs']} here; it may only grow)"
        )
    if differing:
        raise other_settings(where, ", ".join(differing))
    considered -= _CHOSEN_ONCE - asked
    changes: Layer = {
        name: now[name]
        for name in (may_change - {"arch"}) & now.keys()
        if name in considered
        or name in (*_PER_LAUNCH, *stored.per_launch, *NOT_INHERITED, *_DATA_PATHS)
    }
    aids = group(AidOptions, stored)
    if changes.get("epochs", 0) > stored.epochs and aids.start_size < 1:  # Or images would shrink.
        changes["growth_epochs"] = aids.growth_epochs or stored.epochs
    options = replace(stored, **changes)
    check_options(options)
    return options


def _as_at(request: Request, first_flags: Layer) -> Request:
    """The request with the first start's flags, as far as they can be combined with it."""
    then = request.with_flags(first_flags)
    if then.stated.global_batch_size or then.stated.peak_lr:
        then = then.with_flags({"batches_per_allreduce": None})
    if then.stated.warmup_epochs > then.stated.epochs and "warmup_epochs" in then.given:
        then = then.with_flags({"epochs": request.stated.epochs})
    return then


def _flag_for(name: str, request: Request) -> str:
    per_worker = name == "peak_lr" and "learning_rate" in request.given
    return "--learning-rate, as the peak rate" if per_worker else flag_name(name)


def other_settings(where: str, what: str) -> UsageError:
    return UsageError(
        f"{where} holds a run with other settings: {what}. To continue it, give its settings "
        "(they are in its config.toml); for a new run, choose another --save."
    )
