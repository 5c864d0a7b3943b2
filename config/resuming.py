"""Works out the options of a resumed run, and refuses changes that their fields do not allow."""

from dataclasses import asdict, dataclass, replace

from hvdarts.config.options import AidOptions, Resolved
from hvdarts.config.request import Layer, Request
from hvdarts.config.resolve import DataTraits, check_options, resolve
from hvdarts.utils.errors import UsageError
from hvdarts.utils.option_rules import NOT_CARRIED_OVER, UNCHANGEABLE, Resume, Trait
from hvdarts.utils.options import flag_name, group, options_with, shown


@dataclass(frozen=True)
class FirstStart:
    """Facts of a run's first launch that the checkpoint keeps to recognise the same command.

    With another number of workers, the same flags may resolve to another global batch size.
    """

    workers: int
    flags: Layer  # Those from which fixed options were derived.
    inherited: Layer

    @classmethod
    def of(cls, request: Request, workers: int) -> "FirstStart":
        names = sorted(options_with(request.asks, Trait.SETS_OTHER_OPTIONS))
        return cls(workers, {name: request.flags.get(name) for name in names}, request.inherited)


def with_stored_settings(request: Request, stored: Resolved) -> Request:
    """Add the stored options that start-up needs, such as the data's, to a --resume request.

    Start-up opens the data before `resumed_options` can restore the other options.
    """
    names = options_with(type(stored), Trait.NEEDED_AT_START)
    if request.stated.data != stored.data:
        names -= options_with(type(stored), Resume.DATA_PATH)
    restored = {name: getattr(stored, name) for name in names}
    config = {name: value for name, value in restored.items() if value is not None} | request.config
    return replace(request, config=config, recipe=request.given.get("recipe", stored.recipe))


def resumed_options(
    request: Request,
    stored: Resolved,
    start: FirstStart,
    workers: int,
    traits: DataTraits,
    where: str,
) -> Resolved:
    """Return the stored options, updated with the changes that the request may make.

    Raise a UsageError that names the folder `where` if the request changes a fixed option.
    """
    cls = type(stored)
    inherited = {name: getattr(stored, name) for name in options_with(cls, Resume.INHERITED)}
    request = replace(request, inherited=start.inherited | inherited)
    current = asdict(resolve(request, workers, traits))
    original = asdict(resolve(_as_first_launched(request, start.flags), start.workers, traits))
    named = set(request.given) | ({"peak_lr"} if "learning_rate" in request.given else set())
    # With --resume, the options that the command leaves out keep their stored values.
    requested = set(current) if request.resume_from is None else named

    # A command matches if it gives the stored value now, or would have at the first launch.
    fixed = options_with(cls, *UNCHANGEABLE)
    differing = [
        f"{_flag_for(name, request)} ({shown(value)} there, {shown(original[name])} here)"
        for name, value in asdict(stored).items()
        if name in requested & fixed and value not in (current[name], original[name])
    ]
    if "epochs" in requested and current["epochs"] < stored.epochs:
        differing.append(
            f"--epochs ({stored.epochs} there, {current['epochs']} here; it may only grow)"
        )
    if differing:
        raise other_settings(where, ", ".join(differing))

    replaced = (
        options_with(cls, *NOT_CARRIED_OVER)
        | (options_with(cls, Resume.MAY_CHANGE, Resume.REDERIVES_CELL) & requested)
        | (options_with(cls, Resume.KEPT_UNLESS_NAMED) & named)
    )
    changes: Layer = {name: current[name] for name in replaced}
    aids = group(AidOptions, stored)
    if changes.get("epochs", 0) > stored.epochs and aids.start_size < 1:
        # Progressive resizing keeps its pace, or the images would shrink in the longer run.
        changes["growth_epochs"] = aids.growth_epochs or stored.epochs
    options = replace(stored, **changes)
    check_options(options)
    return options


def _as_first_launched(request: Request, first_flags: Layer) -> Request:
    """Return the request with the first launch's flags, except those that conflict with it."""
    first = request.with_flags(first_flags)
    if first.stated.global_batch_size or first.stated.peak_lr:
        first = first.with_flags({"batches_per_allreduce": None})
    if first.stated.warmup_epochs > first.stated.epochs and "warmup_epochs" in first.given:
        first = first.with_flags({"epochs": request.stated.epochs})
    return first


def _flag_for(name: str, request: Request) -> str:
    """Return the flag by which the user set the option `name`, for an error message."""
    per_worker = name == "peak_lr" and "learning_rate" in request.given
    return "--learning-rate, as the peak learning rate" if per_worker else flag_name(name)


def other_settings(where: str, what: str) -> UsageError:
    """Return the error for a command whose settings differ from those of the stored run."""
    return UsageError(
        f"{where} holds a run with other settings: {what}. To continue it, give its settings "
        "(they are in its config.toml); for a new run, choose another --save."
    )
