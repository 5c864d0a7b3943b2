"""Collects the option values that the user asked for.

Flags override the config file, and the config file overrides the --recipe preset.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hvdarts.config.migration import read_config, with_stored_version
from hvdarts.config.options import SharedOptions, TrainOptions
from hvdarts.config.recipes import read_recipe
from hvdarts.utils.errors import UsageError
from hvdarts.utils.option_rules import Resume
from hvdarts.utils.options import merge_options, options_with

Overrides = dict[str, Any]  # Option values by name, which override those of a lower precedence.


@dataclass(frozen=True)
class RunRequest:
    """The options that the user asked for, kept separate by where they came from.

    It holds the name of the --recipe preset, the values in the --config file, and the flags.
    """

    recipe: str
    config: Overrides
    flags: Overrides
    inherited: Overrides = field(default_factory=dict)  # From a checkpoint. Overrides the recipe.
    options_type: type[SharedOptions] = TrainOptions

    @property
    def user_values(self) -> Overrides:
        """The option values that the user set, in the config file or with command-line flags."""
        return self.config | self.flags

    @property
    def merged(self) -> SharedOptions:
        """The options that result from merging the --recipe preset, config file and flags.

        Defaults that depend on the data set or the number of workers are not filled in yet.
        """
        values = read_recipe(self.recipe, self.options_type) | self.inherited | self.user_values
        return replace(self.options_type(**values), recipe=self.recipe)

    @property
    def resume_from(self) -> str | None:
        """The path given to --resume: "" if the flag has no path, or None if it is absent."""
        return self.flags.get("resume_dir", self.flags.get("resume"))

    @property
    def operations(self) -> str | None:
        """The path of the user's Python file of custom operations (--operations), or None."""
        # Only the user's own values count, since a path from a checkpoint must never be imported.
        return self.user_values.get("operations")

    @property
    def has_data(self) -> bool:
        return any(self.user_values.get(name) for name in ("data", "train_dir", "val_dir"))

    def with_flags(self, flags: Overrides) -> "RunRequest":
        """Return a copy with these flags added or replaced. A value of None removes the flag."""
        return replace(self, flags={k: v for k, v in (self.flags | flags).items() if v is not None})


def read_request(flags: Overrides, options_type: type[SharedOptions] = TrainOptions) -> RunRequest:
    """Combine command-line `flags` with their --config file and --recipe preset in a RunRequest.

    Without --recipe, a default preset is chosen. If no data set is given, that default is "demo".
    """
    config: Overrides = {}
    flags = options_type.expand_shorthands(flags)
    if "config" in flags:
        ignored = options_with(options_type, Resume.COMMAND_LINE_ONLY)
        if "data" in flags:  # New data replaces the file's, rather than being mixed with it.
            ignored |= options_with(options_type, Resume.DATA_PATH) - {"data"}
        config = options_type.expand_shorthands(read_config(options_type, Path(flags["config"])))
        config = with_stored_version(options_type, config)
        config = {key: value for key, value in config.items() if key not in ignored}
        merged = merge_options(options_type, config, flags)
        flags = {name: merged[name] for name in flags}
    request = RunRequest("demo", config, flags, options_type=options_type)
    is_finetuning = request.user_values.get("init_from") or request.user_values.get("pretrained")
    recipe = request.user_values.get("recipe") or (
        options_type.init_recipe if is_finetuning else None
    )
    if not request.has_data and recipe != "demo" and os.environ.get("HVDARTS_DATA"):
        request = request.with_flags({"data": os.environ["HVDARTS_DATA"]})
    if request.has_data or recipe in options_type.recipes_without_data:
        return replace(request, recipe=recipe or options_type.default_recipe)
    if recipe != "demo":
        _refuse_sample(recipe, request)
    return request


def _refuse_sample(recipe: str | None, request: RunRequest) -> None:
    """Raise a UsageError if --data is missing and the user probably did not want the demo.

    Without data, hvdarts runs a short demo on built-in images. An unset variable in a job script
    must not silently turn days of training into that demo.
    """
    if recipe in request.options_type.papers:
        reason = f"--recipe {recipe} needs it to repeat its paper"
    elif recipe:
        reason = f"--recipe {recipe} needs it"
    elif request.resume_from is not None:
        reason = "--resume needs it"
    elif "SLURM_JOB_ID" in os.environ:
        reason = "this is a Slurm job"
    else:
        return
    raise UsageError(
        f"No data was given, and {reason}. Pass --data or set HVDARTS_DATA; for the embedded "
        "sample, pass --recipe demo."
    )
