"""Builds hints about flags whose meaning in hvdarts differs from DARTS's or Horovod's scripts."""

from hvdarts.config.adapting import SGD_OPTIONS
from hvdarts.config.options import SMALL_RECIPE, ResolvedOptions, TrainOptions
from hvdarts.config.recipes import read_recipe
from hvdarts.config.request import RunRequest
from hvdarts.utils.options import flag_name

MSR_SCRIPT_EPOCHS = 290


def _per_worker_notice(request: RunRequest, options: ResolvedOptions) -> list[str]:
    """Return a notice if the user may have mistaken the per-worker batch flags for global ones.

    Here --batch-size and --learning-rate are per worker, but in DARTS's scripts they are global.
    """
    flags, recipe = request.flags, read_recipe(options.recipe, request.options_type)
    batch, lr = options.batch_size, request.merged.learning_rate or options.peak_lr
    named = {"batch_size", "learning_rate"} & flags.keys()
    if (
        options.recipe not in (*request.options_type.papers, SMALL_RECIPE)
        or not named
        or "global_batch_size" in request.user_values
    ):
        return []
    if (batch, lr) == (recipe.get("batch_size"), recipe.get("learning_rate")):
        return []
    matching_recipes = [
        f"--recipe {name}"
        for name, paper in request.options_type.papers.items()
        if (paper.global_batch, paper.peak_lr) == (batch, lr) and name != options.recipe
    ]
    if (batch, lr) == (options.global_batch_size, options.peak_lr):
        recipes = " and ".join(matching_recipes)
        return [f"This batch size and learning rate are those of {recipes}."] if recipes else []
    return [
        "Here --batch-size is one worker's micro-batch, so the global batch size is "
        f"{options.global_batch_size:,}, with a peak learning rate of {options.peak_lr:g}. In the "
        "scripts of DARTS, P-DARTS and PC-DARTS, both flags are global. If you meant that, pass: "
        f"--global-batch-size {batch} --peak-lr {lr:g}"
        + (
            f", or for the paper's whole run, {' or '.join(matching_recipes)}"
            if matching_recipes
            else ""
        )
    ]


def optimizer_notices(request: RunRequest, options: ResolvedOptions) -> list[str]:
    """Return a notice if the user's flags have implied SGD in place of the recipe's optimizer."""
    usual, stated = read_recipe(options.recipe).get("optimizer"), request.user_values
    causes = sorted(stated.keys() & SGD_OPTIONS.get(usual or "", ()))
    is_chosen = "optimizer" in stated or stated.get("recipe_version") == 1
    if not causes or is_chosen or options.optimizer == usual:
        return []
    return [
        f"Notice: with {flag_name(causes[0])}, the whole network trains with SGD. To keep the "
        f"optimizer of the recipe {options.recipe}, add --optimizer {usual}."
    ]


def notices(
    request: RunRequest, options: ResolvedOptions, recipe_of_cell: str | None = None
) -> list[str]:
    """Return hints to print when a new run's flags may not do what the user expects.

    For example, a hint may suggest the --recipe with which the cell's authors trained it.
    `recipe_of_cell` is that recipe's name, if the cell is a published one.
    """
    flags, lines = request.flags, _per_worker_notice(request, options)
    if options.recipe != request.recipe:
        lines.append(
            f"For this data and these flags, --recipe {request.recipe} is {options.recipe}."
        )
    if not isinstance(options, TrainOptions) or options.recipe not in ("msr-darts", SMALL_RECIPE):
        return lines
    if "recipe" not in request.user_values:
        if recipe_of_cell not in (None, options.recipe):
            lines.append(
                f"{options.arch} is trained by the default recipe, {options.recipe}. To train it "
                f"as its paper did, pass --recipe {recipe_of_cell}."
            )
        example = read_recipe("horovod")
        matches_example = any(
            flags.get(name) == example[name] for name in ("learning_rate", "weight_decay")
        )
        if (
            matches_example
            or options.arch == example["arch"]
            or {"train_dir", "val_dir"} <= flags.keys()
        ):
            lines.append(
                "For the network and schedule of Horovod's example, pass --recipe horovod."
            )
    if flags.get("epochs") == MSR_SCRIPT_EPOCHS or {"epochs", "warmup_epochs"} <= flags.keys():
        warmup = flags.get("warmup_epochs", read_recipe("msr-darts")["warmup_epochs"])
        if warmup and warmup % 1 == 0:
            lines.append(
                "Here --epochs includes the warm-up, whereas MSR-DARTS's script adds it. To "
                f"match that script, pass --epochs {options.epochs + warmup:g} "
                f"--warmup-epochs {warmup:g}."
            )
    return lines
