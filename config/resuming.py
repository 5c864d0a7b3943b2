"""Works out the options of a resumed run, and refuses to change those that must stay fixed."""

from dataclasses import asdict, dataclass, replace

from hvdarts.config.adapting import PER_WORKER
from hvdarts.config.data_defaults import recipe_follows_data
from hvdarts.config.migration import earlier_defaults
from hvdarts.config.options import SMALL_RECIPE, ResolvedOptions, TechniqueOptions
from hvdarts.config.request import Overrides, RunRequest
from hvdarts.config.resolve import DataTraits, check_options, resolve
from hvdarts.utils.errors import UsageError
from hvdarts.utils.option_rules import NOT_CARRIED_OVER, UNCHANGEABLE, Resume, Trait
from hvdarts.utils.options import extract_options, flag_name, options_with


@dataclass(frozen=True)
class FirstLaunch:
    """Remembers the worker count and flags with which a run was first started.

    This lets the user resume the run with the same command on a different number of workers.
    """

    workers: int  # On another worker count, the same command can give another global batch size.
    flags: Overrides  # Those from which fixed options were derived.
    inherited: Overrides

    @classmethod
    def of(cls, request: RunRequest, workers: int) -> "FirstLaunch":
        names = sorted(options_with(request.options_type, Trait.SETS_OTHER_OPTIONS))
        return cls(workers, {name: request.flags.get(name) for name in names}, request.inherited)


def with_stored_settings(request: RunRequest, stored: ResolvedOptions) -> RunRequest:
    """Return `request` plus the checkpoint's values for the options needed at start-up.

    `stored` holds all the options saved in the checkpoint. Only a few, such as the data paths, are
    copied here, so that the data set can be opened before the run is resumed.
    """
    names = options_with(type(stored), Trait.NEEDED_AT_START)
    if request.merged.data != stored.data:
        names -= options_with(type(stored), Resume.DATA_PATH)
    restored = {name: getattr(stored, name) for name in names}
    config = {name: value for name, value in restored.items() if value is not None} | request.config
    return replace(request, config=config, recipe=request.user_values.get("recipe", stored.recipe))


def earlier_flags(request: RunRequest, options: ResolvedOptions, traits: DataTraits) -> Overrides:
    """Return the flags with which `request` gets the defaults of earlier releases.

    The run's `options` give its network, and its recipe, which may be a variant of the named one.
    """
    requested = replace(request, recipe=options.recipe).merged
    return earlier_defaults(requested, options.network, traits.small_size)


def resumed_options(
    request: RunRequest,
    stored: ResolvedOptions,
    first_launch: FirstLaunch,
    workers: int,
    traits: DataTraits,
    where: str,
) -> ResolvedOptions:
    """Return a resumed run's options: those `stored` in its checkpoint, plus allowed changes.

    `request` holds the flags and config file of the resuming command. Raise a UsageError if they
    change an option that must stay fixed. `where` is the run folder, for the error message.
    """
    cls = type(stored)
    if stored.recipe == SMALL_RECIPE and recipe_follows_data(request):
        request = replace(request, recipe=SMALL_RECIPE)
    inherited = {name: getattr(stored, name) for name in options_with(cls, Resume.INHERITED)}
    request = replace(request, inherited=first_launch.inherited | inherited)
    earlier = earlier_flags(request, stored, traits)
    request = request.with_flags({k: v for k, v in earlier.items() if v == getattr(stored, k)})
    current = asdict(resolve(request, workers, traits))
    first_request = _as_first_launched(request, first_launch.flags)
    original = resolve(first_request, first_launch.workers, traits)
    named = set(request.user_values)
    if "learning_rate" in named:
        named.add("peak_lr")
    # With --resume, the options that the command leaves out keep their stored values.
    requested = set(current) if request.resume_from is None else named

    # A command matches if it gives the stored value now, or would have at the first launch.
    fixed = options_with(cls, *UNCHANGEABLE)
    differing = [
        f"{_flag_for(name, request)} ({stored.format_option(name)} there, "
        f"{original.format_option(name)} here)"
        for name, value in asdict(stored).items()
        if name in requested & fixed and value not in (current[name], getattr(original, name))
    ]
    if "epochs" in requested and current["epochs"] < stored.epochs:
        differing.append(
            f"--epochs ({stored.epochs} there, {current['epochs']} here; it may only grow)"
        )
    if differing:
        raise settings_mismatch(where, ", ".join(differing))

    replaced = (
        options_with(cls, *NOT_CARRIED_OVER)
        | (options_with(cls, Resume.MAY_CHANGE, Resume.REDERIVES_CELL) & requested)
        | (options_with(cls, Resume.KEPT_UNLESS_NAMED) & named)
    )
    changes: Overrides = {name: current[name] for name in replaced}
    aids = extract_options(TechniqueOptions, stored)
    if changes.get("epochs", 0) > stored.epochs and aids.start_size < 1:
        # Progressive resizing keeps its pace, or the images would shrink in the longer run.
        changes["growth_epochs"] = aids.growth_epochs or stored.epochs
    options = replace(stored, **changes)
    check_options(options)
    return options


def _as_first_launched(request: RunRequest, first_flags: Overrides) -> RunRequest:
    """Return a copy of `request` with the flags that the run was originally started with.

    An original flag is not restored if it would conflict with the other options in `request`.
    """
    first = request.with_flags(first_flags)
    if first.user_values.keys() & PER_WORKER.values():
        first = first.with_flags({"batches_per_allreduce": None})
    if first.merged.warmup_epochs > first.merged.epochs and "warmup_epochs" in first.user_values:
        first = first.with_flags({"epochs": request.merged.epochs})
    return first


def _flag_for(name: str, request: RunRequest) -> str:
    """Return the flag by which the user set the option `name`, for an error message."""
    per_worker = name == "peak_lr" and "learning_rate" in request.user_values
    return "--learning-rate, as the peak learning rate" if per_worker else flag_name(name)


def settings_mismatch(where: str, what: str) -> UsageError:
    """Return the error for an attempt to resume a run with different settings.

    `where` is the run folder, and `what` describes the settings that differ.
    """
    return UsageError(
        f"{where} holds a run with other settings: {what}. To continue it, give its settings "
        "(they are in its config.toml); for a new run, choose another --save."
    )
