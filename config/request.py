"""What the user asked for: a recipe, a config file and flags, in rising order of precedence."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hvdarts.config.options import Options, SharedOptions
from hvdarts.config.recipes import read_recipe
from hvdarts.utils.errors import UsageError
from hvdarts.utils.options import read_toml

Layer = dict[str, Any]
# These describe one launch or place one run, so a config file never passes them on.
NOT_INHERITED = (
    *("config", "save", "resume", "resume_dir", "dry_run"),
    *("accept_changed_data", "accept_changed_code"),
)


@dataclass(frozen=True)
class Request:
    recipe: str
    config: Layer
    flags: Layer
    inherited: Layer = field(default_factory=dict)  # From a checkpoint; just above the recipe.
    asks: type[SharedOptions] = Options

    @property
    def given(self) -> Layer:
        return self.config | self.flags

    @property
    def stated(self) -> SharedOptions:
        """The options as written, before anything is derived from the data or the workers."""
        values = read_recipe(self.recipe, self.asks) | self.inherited | self.given
        return replace(self.asks(**values), recipe=self.recipe)

    @property
    def resume_from(self) -> str | None:
        """None: resume if there is a run. Empty: there must be one. Else: where it is."""
        return self.flags.get("resume_dir", self.flags.get("resume"))

    @property
    def operations(self) -> str | None:
        """The file to import: only ever one that this command names, and never a stored one."""
        return self.given.get("operations")

    @property
    def has_data(self) -> bool:
        return any(self.given.get(name) for name in ("data", "train_dir", "val_dir"))

    def with_flags(self, flags: Layer) -> "Request":
        """None takes a flag away."""
        return replace(self, flags={k: v for k, v in (self.flags | flags).items() if v is not None})


def read_request(flags: Layer, asks: type[SharedOptions] = Options) -> Request:
    config: Layer = {}
    flags = asks.spelled_out(flags)
    if "config" in flags:
        config = asks.spelled_out(read_toml(asks, Path(flags["config"])))
        skipped = (*NOT_INHERITED, "recipe_version")  # Only a recipe or a checkpoint sets that.
        config = {key: value for key, value in config.items() if key not in skipped}
    if "data" in flags:  # New data replaces the file's, rather than being mixed with it.
        config = {
            k: v for k, v in config.items() if k not in ("train_dir", "val_dir", "val_labels")
        }
    request = Request("demo", config, flags, asks=asks)
    tunes = request.given.get("init_from") or request.given.get("pretrained")
    recipe = request.given.get("recipe") or (asks.init_recipe if tunes else None)
    if not request.has_data and recipe != "demo" and os.environ.get("HVDARTS_DATA"):
        request = request.with_flags({"data": os.environ["HVDARTS_DATA"]})
    if request.has_data or recipe in asks.recipes_without_data:
        return replace(request, recipe=recipe or asks.default_recipe)
    if recipe != "demo":
        _refuse_sample(recipe, request)
    return request


def _refuse_sample(recipe: str | None, request: Request) -> None:
    """An unset variable in a job script must not turn days of training into a demo."""
    if recipe:
        reason = f"--recipe {recipe} needs it" + " to repeat its paper" * (
            recipe in request.asks.papers
        )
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
