"""Refuses the options that do nothing to a torchvision or timm model, or that it cannot follow."""

from dataclasses import replace

from hvdarts.config.options import ResolvedTraining, TrainOptions
from hvdarts.config.request import Overrides, RunRequest
from hvdarts.models.baselines import Baseline
from hvdarts.models.files.loading import read_checkpoint
from hvdarts.models.genotype.arch import resolve_arch
from hvdarts.models.spec import NetworkSpec
from hvdarts.runfolder.checkpoint import Experiment
from hvdarts.training.schedules import Schedule
from hvdarts.utils.errors import UsageError
from hvdarts.utils.option_rules import Resume, Trait
from hvdarts.utils.options import extract_options, flag_name, options_with

# These values are true of every baseline, so its run stores them in place of the recipe's.
BASELINE_VALUES: Overrides = {"auxiliary": False, "drop_path_prob": 0.0}
_CELL_OPTIONS = options_with(TrainOptions, Trait.CELL_NETWORKS_ONLY)


def names_baseline(settings: Overrides) -> bool:
    """Return whether the `arch`, or else the `init_from`, of train.py's settings is a baseline."""
    operations = settings.get("operations")
    if "arch" in settings:
        return resolve_arch(settings["arch"], operations).cells is None
    return read_checkpoint(settings["init_from"], None, operations).spec.is_baseline


def refuse_cell_options(spec: NetworkSpec, values: Overrides) -> None:
    """Raise a UsageError if `spec` is a baseline, and `values` sets an option of cell networks."""
    idle = [
        flag_name(name)
        for name, value in values.items()
        if name in _CELL_OPTIONS and (name, value) not in BASELINE_VALUES.items()
    ]
    if spec.is_baseline and idle:
        has, them = ("has", "it") if len(idle) == 1 else ("have", "them")
        raise UsageError(
            f"{', '.join(idle)} {has} no effect on {spec.name}, which is not built from cells. "
            f"Leave {them} out."
        )


def chosen_values(request: RunRequest) -> Overrides:
    """Return the flags, and those values of the config file that differ from the recipe's."""
    # A run's config.toml lists every option, whether or not the user chose its value.
    usual = vars(replace(request, config={}, flags={}).merged)
    superseded = TrainOptions.superseded.get((request.recipe, None))
    if superseded and request.user_values.get("recipe_version") == 1:
        usual = usual | superseded.values
    return {k: v for k, v in request.config.items() if v != usual[k]} | request.flags


def check_growing_images(network: Baseline, options: ResolvedTraining) -> None:
    """Raise a UsageError if the network cannot take every size of progressive resizing."""
    for side in sorted(extract_options(Schedule, options).image_sizes() - {options.image_size}):
        fault = network.size_fault(side)
        if fault:
            raise UsageError(
                f"With --start-size {options.start_size:g}, the images grow during the run, but "
                f"{fault}. Pass --start-size 1."
            )


def with_stored_cell_options(request: RunRequest, stored: Experiment) -> RunRequest:
    """Return `request` for resuming `stored`. A baseline need not repeat the options it ignores."""
    if not stored.network.is_baseline:
        return request
    names = _CELL_OPTIONS & options_with(TrainOptions, Resume.FIXED)
    values = {name: getattr(stored.options, name) for name in names}
    return replace(request, config=values | request.config)
